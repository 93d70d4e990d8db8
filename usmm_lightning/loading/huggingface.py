"""Hugging Face image classifiers, with the preprocessing of their image processors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from usmm_lightning.loading.loaded_network import LoadedNetwork, ResizeRecipe, Size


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


def _measure_preprocessing(processor: Any, is_bgr: bool) -> dict[str, Any]:
    """Measured on a black and a white image, because each processor class combines its settings differently."""
    images = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]
    height, width = pixels.shape[2:]
    black, white = (pixels.flip(1) if is_bgr else pixels)[:, :, height // 2, width // 2].double()
    mean, std = torch.stack([-black / (white - black), 1 / (white - black)]).round(decimals=6).tolist()
    return {"mean": mean, "std": std, "size": (height, width)}


def _get_resize(processor: Any, size: Size) -> ResizeRecipe:
    interpolation = Image.Resampling(getattr(processor, "resample", Image.Resampling.BILINEAR)).name.lower()
    sides = dict(getattr(processor, "size", None) or {})
    shortest_edge, crop_fraction = sides.get("shortest_edge"), getattr(processor, "crop_pct", None)
    if crop_fraction and shortest_edge:  # ConvNeXt's processor, which does not crop from 384 pixels up.
        mode, crop_fraction = ("center", crop_fraction) if size[0] < 384 else ("squash", 1.0)
        return ResizeRecipe(size, mode, crop_fraction, interpolation)
    resized_side = shortest_edge or sides.get("height") or size[0]
    return ResizeRecipe.from_sides(size, resized_side, "center" if shortest_edge else "squash", interpolation)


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
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(
            f"{name} has no classification head: its weights lack {missing_keys[0]}. Choose fine-tuned weights."
        )
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    options: dict[str, Any] = _measure_preprocessing(processor, is_bgr) | {"source": f"huggingface/{name}"}
    class_names = [str(label) for _, label in sorted(model.config.id2label.items())]
    has_names = not all(label.startswith("LABEL_") for label in class_names)
    resize = _get_resize(processor, options["size"])
    return LoadedNetwork(HuggingFaceLogits(model, is_bgr), options, resize, class_names if has_names else None)
