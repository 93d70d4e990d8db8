"""Hugging Face image classifiers, with the preprocessing of their image processors."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers
from PIL import Image
from torch import Tensor, nn

from usmm_lightning.loading.loaded_network import LoadedNetwork
from usmm_lightning.loading.preprocessing import measure_preprocessing


class HuggingFaceLogits(nn.Module):
    """``is_bgr`` reverses the channel order first."""

    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self.is_bgr = model, is_bgr

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=x.flip(1) if self.is_bgr else x).logits
        return logits


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Its progress bars and loading report contain control codes even when the output is piped."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if was_enabled:
            transformers.logging.enable_progress_bar()


def load_huggingface(name: str) -> LoadedNetwork:
    """``name`` is a repository on the hub, or a directory written by ``save_pretrained``."""
    try:
        with _silence_transformers():
            model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                name, output_loading_info=True, trust_remote_code=False
            )
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load {name!r} as a Hugging Face image classifier: {str(error)[:300]}") from error
    missing_keys = sorted(loading_info["missing_keys"])
    if body_keys := [key for key in missing_keys if "classifier" not in key]:
        raise ValueError(f"{name}'s weights lack {body_keys[0]}, so they do not fit {type(model).__name__}.")
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    timm_input_size = getattr(model.config, "pretrained_cfg", {}).get("input_size", [3])
    channel_count = getattr(model.config, "num_channels", timm_input_size[0])

    def preprocess(image: Image.Image) -> Tensor:
        pixels: Tensor = processor(images=image, return_tensors="pt")["pixel_values"][0]
        return pixels.flip(0) if is_bgr else pixels

    options, resize = measure_preprocessing(preprocess, name, channel_count)
    options["source"] = f"huggingface/{name}"
    class_names = [str(label) for _, label in sorted(model.config.id2label.items())]
    has_names = not all(label.startswith("LABEL_") for label in class_names)
    module = HuggingFaceLogits(model, is_bgr)
    return LoadedNetwork(
        module,
        options,
        resize,
        class_names if has_names else None,
        channel_count=channel_count,
        needs_head=bool(missing_keys),
    )
