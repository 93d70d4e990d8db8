"""Every model form of the command line."""

import pickle
import sys
import tarfile
from argparse import Namespace
from pathlib import Path
from zipfile import ZipFile

import lightning as L
import numpy as np
import pytest
import timm
import torch
import torchvision
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LightningCLI
from PIL import Image
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms.functional import to_tensor

from tests import support
from usmm_lightning.data.image_files import apply_resize
from usmm_lightning.loading.preprocessing import measure_preprocessing
from usmm_lightning.loading.pretrained import get_timm_preprocessing
from usmm_lightning.models import Classifier
from usmm_lightning.models.loaded_model import load_spec

X = torch.rand(2, 3, 32, 32, generator=support.create_generator())
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 130, 3), dtype=np.uint8))
SOURCE = """
import lightning as L
from torch import nn

class Module(L.LightningModule):
    def __init__(self, activation: nn.Module, width: int = 2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Conv2d(3, width, 32), activation, nn.Flatten())

    def forward(self, x):
        return self.net(x)
"""


def add_prefix(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def create_timm(name="test_resnet", **arguments):
    return timm.create_model(name, **{"num_classes": 2} | arguments).eval()


@pytest.fixture
def without_downloads(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **arguments: create_model(name, **arguments))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, weights: support.create_network())


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        lambda used, other: AveragedModel(used).state_dict(),
        lambda used, other: {"model_state_dict": used.state_dict(), "loss": np.float64(1), "root": Path("data")},
        lambda used, other: {"state_dict": other.state_dict(), "state_dict_ema": used.state_dict()},
        lambda used, other: {"model": other.state_dict(), "model_ema": AveragedModel(used).state_dict()},
        lambda used, other: add_prefix("module._orig_mod.", used),
        lambda used, other: {"state_dict": add_prefix("net.", other) | add_prefix("ema.", AveragedModel(used))},
    ],
)
@pytest.mark.parametrize("origin", ["tests.support:create_network", "test_resnet"])
def test_the_validated_weights_are_loaded(origin, create_checkpoint):
    used, other = (create_timm() if origin == "test_resnet" else support.create_network(seed) for seed in (1, 2))
    torch.save(create_checkpoint(used, other), "weights.pt")
    assert support.have_equal_weights(Classifier.pretrained(f"{origin}@weights.pt").network, used)


@pytest.mark.parametrize(
    "extra_state",
    [{"mean": torch.zeros(3)}, add_prefix("teacher.", support.create_network())],
    ids=["buffer", "second network"],
)
def test_tensors_that_may_affect_the_output_are_not_dropped(extra_state):
    torch.save(add_prefix("net.", support.create_network()) | extra_state, "weights.pt")
    with pytest.raises(ValueError, match="do not fit"):
        Classifier.pretrained("tests.support:create_network@weights.pt")


def test_a_pickled_object_is_refused():
    torch.save({"state_dict": support.create_network().state_dict(), "model": support.create_network()}, "weights.pt")
    with pytest.raises(ValueError, match="plain weights"):
        Classifier.pretrained("tests.support:create_network@weights.pt")


def test_lightning_weight_averaging_loads_the_validated_weights():
    class Recorder(L.Callback):
        def on_validation_batch_start(self, trainer, module, *arguments):
            self.weight = module.model[0].weight.clone()

    trainer = support.create_trainer(WeightAveraging(), recorder := Recorder())
    trainer.fit(support.Module(), support.create_data_loader(), support.create_data_loader())
    trainer.save_checkpoint("last.ckpt")
    assert torch.equal(Classifier.pretrained("tests.support:Module@last.ckpt").network.model[0].weight, recorder.weight)


def test_a_lightning_cli_checkpoint_instantiates_its_nested_classes(monkeypatch):
    Path("cli_module.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "cli_module", raising=False)
    from cli_module import Module

    arguments = ["--model.width=5", "--model.activation=torch.nn.Tanh", "--trainer.accelerator=cpu"]
    cli = LightningCLI(Module, run=False, args=arguments, seed_everything_default=False)
    cli.trainer.strategy.connect(cli.model)
    cli.trainer.save_checkpoint("last.ckpt")
    assert torch.equal(Classifier.pretrained("cli_module.py:Module@last.ckpt")(X), cli.model(X))


def test_two_files_of_one_name_are_not_confused():
    for directory in ("first", "second"):
        Path(directory).mkdir()
        Path(directory, "duplicate_name.py").write_text("from torch.nn import Flatten")
    assert isinstance(Classifier.pretrained("first/duplicate_name.py:Flatten").network, nn.Flatten)
    with pytest.raises(ValueError, match="same module name"):
        Classifier.pretrained("second/duplicate_name.py:Flatten")


@pytest.mark.parametrize("spec", ["test_vit@best.pth.tar", "best.pth.tar"])
def test_a_timm_training_checkpoint_supplies_its_preprocessing(spec):
    network = create_timm("test_vit", img_size=32)
    arguments = Namespace(model="test_vit", img_size=32, mean=[0.2], std=[0.1], crop_pct=0.8)
    torch.save({"state_dict": network.state_dict(), "args": arguments}, "best.pth.tar")
    model = load_spec(spec)
    torch.testing.assert_close(model.classifier(X), network((X - 0.2) / 0.1))
    assert (model.resize.size, model.resize.crop_fraction, model.classifier.fit_to_classes) == ((32, 32), 0.8, False)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_size_and_channel_count_override_the_pretrained_configuration(name):
    network = create_timm(name, in_chans=1, **{"img_size": 32} if name == "test_vit" else {})
    torch.save(network.state_dict(), "weights.pt")
    grey = X[:, :1]
    torch.testing.assert_close(
        Classifier.pretrained(f"{name}@weights.pt", size=32)(grey.expand_as(X)), network(grey * 2 - 1)
    )


def test_timm_preprocessing_follows_the_constructor_arguments():
    network = create_timm("test_vit", img_size=(32, 48), in_chans=1)
    assert get_timm_preprocessing(network) == {"mean": (0.5,), "std": (0.5,), "size": (32, 48)}


@pytest.mark.usefixtures("without_downloads")
def test_keywords_override_published_preprocessing():
    model = Classifier.pretrained("test_vit", mean=0.2, std=0.1, size=32)
    torch.testing.assert_close(model(X), model.network((X - 0.2) / 0.1))
    assert model.fit_to_classes


@pytest.mark.usefixtures("without_downloads")
@pytest.mark.parametrize(
    "spec", ["test_resnet@headless.pt", "vit_small_patch14_dinov2", "vit_pe_core_tiny_patch16_384"]
)
def test_weights_without_a_head_are_refused(spec):
    torch.save(timm.models.test_resnet(num_classes=0).state_dict(), "headless.pt")
    with pytest.raises(ValueError, match="no classification head"):
        Classifier.pretrained(spec)


@pytest.mark.usefixtures("without_downloads")
@pytest.mark.parametrize("name", ["test_resnet", "resnet18.tv_in1k"])
def test_files_are_resized_as_timm_evaluates_them(name):
    model = load_spec(name)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.classifier.network))
    expected = model.classifier.network(transform(PHOTO)[None])
    torch.testing.assert_close(model.classifier(apply_resize(PHOTO, model.resize)[None]), expected)


@pytest.mark.usefixtures("without_downloads")
def test_files_are_resized_as_torchvision_evaluates_them():
    model = load_spec("torchvision/resnet50")
    expected = torchvision.models.ResNet50_Weights.DEFAULT.transforms()(PHOTO)
    torch.testing.assert_close(support.normalise(apply_resize(PHOTO, model.resize)), expected)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the hf extra")


@pytest.mark.parametrize(
    ("processor_class", "settings"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}, "image_mean": [0.1, 0.2, 0.3]}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 56}, "crop_size": 56}),
        ("PoolFormerImageProcessor", {"size": {"shortest_edge": 384}, "crop_size": 384}),
        ("PoolFormerImageProcessor", {"size": {"height": 57, "width": 57}, "crop_size": 57}),
        ("DeiTImageProcessor", {"size": {"height": 39, "width": 39}, "crop_size": 32}),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 48}, "do_normalize": False}),
        ("ViTImageProcessor", {"do_resize": False}),
    ],
)
def test_a_hugging_face_classifier_gets_its_processors_input(transformers, processor_class, settings):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "dog", 1: "cat"})
    network, processor = (
        transformers.ResNetForImageClassification(config),
        getattr(transformers, processor_class)(**settings),
    )
    for part in (network.eval(), processor):
        part.save_pretrained("model")
    model, inputs = load_spec("model"), []
    model.classifier.network.model.resnet.embedder.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    logits = model.classifier(apply_resize(PHOTO, model.resize)[None])
    expected = processor(PHOTO, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(inputs[0], expected, atol=0.04, rtol=0)  # PIL and torch round differently.
    torch.testing.assert_close(logits, network(inputs[0]).logits)
    assert model.class_names == ["dog", "cat"]


def test_a_hugging_face_backbone_is_refused(transformers):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    for part in (transformers.ResNetModel(config), transformers.ViTImageProcessor()):
        part.save_pretrained("model")
    with pytest.raises(ValueError, match="no classification head"):
        Classifier.pretrained("model")


def save_hugging_face_model(transformers, processor, **options):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **options)
    network = transformers.ResNetForImageClassification(config).eval()
    for part in (network, processor):
        part.save_pretrained("model")
    return network


def test_a_processor_that_crops_before_it_resizes_is_reproduced(transformers):
    processor = transformers.PerceiverImageProcessor(size=56, crop_size=64)
    save_hugging_face_model(transformers, processor)
    image = PHOTO.resize((12, 8)).resize((192, 128), Image.Resampling.BICUBIC)
    expected = processor(image, return_tensors="pt")["pixel_values"][0]
    assert (support.normalise(apply_resize(image, load_spec("model").resize)) - expected).abs().mean() < 0.01


def test_a_processor_that_cannot_be_reproduced_is_refused(transformers):
    save_hugging_face_model(transformers, transformers.BitImageProcessor(size=32, do_center_crop=False))
    with pytest.raises(ValueError, match="preprocessing of model"):
        load_spec("model")


@pytest.mark.parametrize("distort", [lambda x: x.flip(0), lambda x: x**2, lambda x: x.roll(2, 2), lambda x: x.mT])
def test_preprocessing_that_differs_from_its_reconstruction_is_refused(distort):
    with pytest.raises(ValueError, match="cannot be reproduced"):
        measure_preprocessing(lambda image: distort(to_tensor(image.resize((32, 32)))), "model")


def test_a_one_channel_hugging_face_classifier_takes_grey_images(transformers):
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.3], image_std=[0.2])
    network, grey = save_hugging_face_model(transformers, processor, num_channels=1), X[:, :1]
    model = Classifier.pretrained("model")
    torch.testing.assert_close(model(grey), network((grey - 0.3) / 0.2).logits)
    assert model.channel_count == 1


@pytest.mark.usefixtures("transformers")
def test_a_timm_directory_is_resized_as_timm_evaluates_it():
    network = create_timm(pretrained_cfg_overlay={"input_size": (3, 56, 56), "crop_pct": 0.9})
    timm.models.save_for_hf(network, "model", safe_serialization=True)
    model = load_spec("model")
    expected = network(timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None])
    torch.testing.assert_close(model.classifier(apply_resize(PHOTO, model.resize)[None]), expected)


def test_a_checkpoint_with_numpy_1_values_loads():
    network = support.create_network(1)
    torch.save({"state_dict": network.state_dict(), "best": np.float32(0.9), "counts": np.eye(2, dtype=int)}, "new.pt")
    with ZipFile("new.pt") as source, ZipFile("old.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert support.have_equal_weights(Classifier.pretrained("tests.support:create_network@old.pt").network, network)


def test_torchs_old_formats_are_named():
    torch.save(support.create_network(), "pickle.pt", _use_new_zipfile_serialization=False)
    with tarfile.open("archive.pt", "w") as archive:
        archive.add("pickle.pt")
    for name in ("pickle.pt", "archive.pt"):
        with pytest.raises(ValueError, match=r"old format, from before 1\.6"):
            Classifier.pretrained(f"tests.support:create_network@{name}")


def test_a_source_file_leaves_sys_path_unchanged_and_unpickles_where_it_is_not_imported():
    files = {
        "sibling_layer": "from torch import nn\nclass Layer(nn.Flatten): pass",
        "sibling_constant": "OFFSET = 1",
        "user_network": "from sibling_layer import Layer\nclass Network(Layer):\n"
        "    def forward(self, x):\n"
        "        from sibling_constant import OFFSET\n"
        "        return super().forward(x) + OFFSET",
    }
    Path("source").mkdir()
    for name, text in files.items():
        Path("source", f"{name}.py").write_text(text)
    expected_path = list(sys.path)
    pickled = pickle.dumps(Classifier.pretrained("source/user_network.py:Network").frozen())
    for name in files:
        del sys.modules[name]
    assert torch.equal(pickle.loads(pickled)(X), X.flatten(1) + 1)
    assert sys.path == expected_path


@pytest.mark.parametrize(("side", "resized_side", "interpolation"), [(256, 260, "bicubic"), (600, 633, "bilinear")])
def test_measured_preprocessing_is_exact(side, resized_side, interpolation):
    transforms = torchvision.transforms
    resize = transforms.Resize(resized_side, transforms.InterpolationMode(interpolation))
    transform = transforms.Compose([resize, transforms.CenterCrop(side), to_tensor])
    options, recipe = measure_preprocessing(lambda image: 255 * (transform(image) - 0.4), "model")
    assert options == {"mean": [0.4] * 3, "std": pytest.approx([1 / 255] * 3), "size": (side, side)}
    assert torch.equal(apply_resize(PHOTO, recipe), transform(PHOTO))
