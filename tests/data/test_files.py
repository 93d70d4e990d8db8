"""Images, directories and their labels."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from usmm_lightning.data import image_files
from usmm_lightning.data.image_files import open_image, to_tensor
from usmm_lightning.data.listing import list_images


def save_images(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("data", name), "PNG")


def get_labels(class_count=1000, class_names=None):
    listing = list_images(Path("data"), class_count, class_names=class_names)
    return {record.name: record.label for record in listing.records}


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 100), "grey.png", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (255, 0, 255, 0)), "cmyk.jpg", (0, 255, 0)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 255)), "opaque.png", (10, 20, 30)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 0)), "clear.png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).quantize(), "palette.gif", (255, 0, 0)),
        (Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "deep.png", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "deep.tif", (100, 100, 100)),
    ],
)
def test_image_modes(image, name, colour):
    image.save(name)
    torch.testing.assert_close(
        to_tensor(open_image(Path(name)))[:, 0, 0] * 255, torch.tensor(colour).float(), atol=1, rtol=0
    )


def test_exif_rotation():
    stored, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save("rotated.png", exif=exif)
    assert (np.array(open_image(Path("rotated.png")))[..., 0] == np.rot90(stored, -1)).all()


def test_the_pixel_limit(monkeypatch):
    save_images("a.png")
    monkeypatch.setattr(image_files, "MAX_PIXELS", 15)
    with pytest.raises(ValueError, match=r"a\.png has over 15 pixels"):
        open_image(Path("data/a.png"))


def test_a_subset_of_imagenet_gets_the_true_indices():
    save_images("n02102040/a.JPEG", "n01440764/b.jpeg", ".cache/c.png", "n01440764/._b.jpeg", "__MACOSX/d.png")
    assert get_labels() == {"n01440764/b.jpeg": 0, "n02102040/a.JPEG": 217}
    assert get_labels(class_count=2) == {"n01440764/b.jpeg": 0, "n02102040/a.JPEG": 1}


def test_numbered_directories_are_their_numbers():
    save_images("10/a.png", "2/b.png")
    assert get_labels() == {"2/b.png": 2, "10/a.png": 10}


def test_directories_that_do_not_match_the_model_are_refused():
    save_images("cat/a.png", "dog/b.png")
    with pytest.raises(ValueError, match="--labels"):
        get_labels()
    save_images("unlabelled.png")
    with pytest.raises(ValueError, match=r"unlabelled\.png"):
        get_labels(class_count=2)


@pytest.mark.parametrize("name", ["a.jpe", "a.jp2", "a.TGA", "a.pcx", "a.qoi", "a", "a.v2"])
def test_every_format_of_pillow_is_read(name):
    Path("data").mkdir()
    Image.new("RGB", (8, 8), (200, 100, 50)).save(Path("data", name), "PNG" if name in ("a", "a.v2") else None)
    for other_name in ("LICENSE", "notes.txt", "features.h5"):
        Path("data", other_name).write_text("Not an image.")
    assert list(get_labels()) == [name]
    assert open_image(Path("data", name)).getpixel((0, 0)) == pytest.approx((200, 100, 50), abs=2)


@pytest.mark.parametrize("name", ["a.HEIC", "a.svg", "a.dcm"])
def test_an_unsupported_image_is_listed_and_named(name):
    save_images("b.png")
    Path("data", name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert name in get_labels()
    with pytest.raises(ValueError, match=f"{name}.*Convert it"):
        open_image(Path("data", name))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_samples_of_unknown_range_are_refused(dtype):
    Image.fromarray(np.full((4, 4), 100, dtype)).save("wide.tif")
    with pytest.raises(ValueError, match=r"wide\.tif.*range is unknown"):
        open_image(Path("wide.tif"))


def create_swapped_profile():
    """sRGB with the red and blue primaries exchanged, and its description unchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    table_end = 132 + 12 * struct.unpack(">I", profile[128:132])[0]
    table = profile[:table_end].replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    return table + profile[table_end:]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_icc_profile_is_applied(mode):
    image = Image.new("RGB", (4, 4), (255, 0, 0))
    image.convert(mode).save("tagged.png", icc_profile=create_swapped_profile())
    assert open_image(Path("tagged.png")).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=1)


def test_an_srgb_profile_changes_no_pixel():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(pixels).save("tagged.png", icc_profile=profile)
    assert (np.array(open_image(Path("tagged.png"))) == pixels).all()


@pytest.mark.parametrize(("splits", "expected"), [(("train", "test"), "test"), (("Training", "valid"), "valid")])
def test_splits_are_not_classes(splits, expected):
    save_images(*(f"{split}/{name}/{split}.png" for split in splits for name in ("cat", "dog")))
    assert get_labels(2) == {f"cat/{expected}.png": 0, f"dog/{expected}.png": 1}


def test_a_class_named_train_is_not_a_split():
    save_images("bus/a.png", "train/b.png")
    assert get_labels(2) == {"bus/a.png": 0, "train/b.png": 1}


def test_directories_take_the_index_of_the_models_class_name():
    save_images("cat/a.png", "dog/b.png")
    assert get_labels(3, ["dog", "ant", "cat"]) == {"dog/b.png": 0, "cat/a.png": 2}
    with pytest.raises(ValueError, match="cat is not one of the model's classes"):
        get_labels(2, ["dog", "wolf"])


def test_linked_class_directories_are_named():
    save_images("cat/a.png", "dog/b.png")
    Path("data/cat/parent").symlink_to("..")
    assert get_labels(2) == {"cat/a.png": 0, "dog/b.png": 1}
    Path("data/cat/link").symlink_to("../dog")
    Path("data/dog/link").symlink_to("../cat")
    with pytest.raises(ValueError, match=r"cat/link.* are the same directory"):
        get_labels(2)


def test_a_file_name_that_is_not_utf8_is_named():
    save_images(os.fsdecode(b"caf\xe9.png"))
    with pytest.raises(ValueError, match=r"caf\\xe9\.png is not valid UTF-8"):
        get_labels()
