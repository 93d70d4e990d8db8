"""A timm architecture that is small enough for a stored checkpoint, and data for it."""

from pathlib import Path

from timm.models import register_model
from timm.models._builder import resolve_pretrained_cfg
from torchvision.transforms.functional import to_pil_image

from tests.support import create_learnable_images, create_network

default_cfgs = {"fixture_net": {"mean": (0.5,) * 3, "std": (0.25,) * 3, "input_size": (3, 8, 8)}}


@register_model
def fixture_net(pretrained=False, num_classes=4, **_):
    model = create_network(classes=num_classes)
    model.num_classes, model.pretrained_cfg = num_classes, resolve_pretrained_cfg("fixture_net").to_dict()
    return model


def save_images(directory):
    for index, (image, label) in enumerate(zip(*create_learnable_images(32), strict=True)):
        path = Path(directory, str(int(label)), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(path)
