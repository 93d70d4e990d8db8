"""Images, directories and their labels."""

import os
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from usmm_lightning.data import image_files
from usmm_lightning.data.image_files import decode_image, encode_png, read_image
from usmm_lightning.data.listing import list_images
from usmm_lightning.loading.loaded_network import ResizeRecipe


def save_images(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("data", name), "PNG")


def read_levels(name, max_level=255, channel_count=3):
    return (read_image(Path(name), channel_count) * max_level).round().permute(1, 2, 0).int().numpy()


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
    assert read_levels(name)[0, 0].tolist() == pytest.approx(colour, abs=1)


def test_exif_rotation():
    stored, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save("rotated.png", exif=exif)
    assert (read_levels("rotated.png")[..., 0] == np.rot90(stored, -1)).all()


def test_the_pixel_limit(monkeypatch):
    save_images("a.png")
    monkeypatch.setattr(image_files, "MAX_PIXELS", 15)
    with pytest.raises(ValueError, match=r"a\.png has over 15 pixels"):
        decode_image(Path("data/a.png"))


def test_a_subset_of_imagenet_gets_the_true_indices():
    save_images("n02102040/a.JPEG", "n01440764/b.jpeg", ".cache/c.png", "n01440764/._b.jpeg", "__MACOSX/d.png")
    assert get_labels() == {"n01440764/b.jpeg": 0, "n02102040/a.JPEG": 217}
    assert get_labels(class_count=2) == {"n01440764/b.jpeg": 0, "n02102040/a.JPEG": 1}


@pytest.mark.parametrize(("class_count", "label"), [(1001, 1), (11821, 216), (21843, 359)])
def test_wordnet_directories_follow_the_models_label_set(class_count, label):
    save_images("n01440764/a.png")
    listing = list_images(Path("data"), class_count)
    assert (listing.records[0].label, listing.class_names[label]) == (label, "tench")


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
    assert read_levels(f"data/{name}")[0, 0].tolist() == pytest.approx((200, 100, 50), abs=2)


@pytest.mark.parametrize("name", ["a.HEIC", "a.svg", "a.dcm"])
def test_an_unsupported_image_is_listed_and_named(name):
    save_images("b.png")
    Path("data", name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert name in get_labels()
    with pytest.raises(ValueError, match=f"{name}.*Convert it"):
        decode_image(Path("data", name))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_samples_of_unknown_range_are_refused(dtype):
    Image.fromarray(np.full((4, 4), 100, dtype)).save("wide.tif")
    with pytest.raises(ValueError, match=r"wide\.tif.*range is unknown"):
        decode_image(Path("wide.tif"))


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
    assert read_levels("tagged.png")[0, 0].tolist() == pytest.approx((0, 0, 255), abs=1)


def test_an_srgb_profile_changes_no_pixel():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(pixels).save("tagged.png", icc_profile=profile)
    assert (read_levels("tagged.png") == pixels).all()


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


def create_deep_levels(band_count, shape=(6, 5)):
    return np.random.default_rng(0).integers(2**16, size=(*shape, band_count), dtype=np.uint16)


def save_deep_image(name, levels, **options):
    if name.endswith(".png"):
        Path(name).write_bytes(imagecodecs.png_encode(levels.squeeze()))
        return
    if name.startswith("planar") and levels.shape[2] > 1:
        levels, options = np.moveaxis(levels, 2, 0), options | {"planarconfig": "separate"}
    tifffile.imwrite(name, levels.squeeze(), photometric="minisblack" if 1 in levels.shape else "rgb", **options)


@pytest.mark.parametrize("band_count", [1, 3, 4])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.png", {}), ("a.tif", {"compression": "lzw"}), ("a.tif", {"byteorder": ">"}), ("planar.tif", {})],
)
def test_deep_files_keep_every_level(name, options, band_count):
    save_deep_image(name, levels := create_deep_levels(band_count), **options)
    assert (read_levels(name, 65535, band_count) == levels).all()
    Path("copy.png").write_bytes(encode_png(read_image(Path(name), band_count), 16))
    assert (np.atleast_3d(imagecodecs.png_decode(Path("copy.png").read_bytes())) == levels).all()


def test_deep_colour_is_converted_to_grey_and_composited_on_white():
    save_deep_image("a.png", np.array([[[1000, 2000, 3000, 65535], [1000, 2000, 3000, 0]]] * 2, np.uint16))
    assert read_levels("a.png", 65535)[0].tolist() == [[1000, 2000, 3000], [65535] * 3]
    assert read_levels("a.png", 65535, channel_count=1)[0].tolist() == [[299 + 1174 + 342], [65535]]


@pytest.mark.parametrize("band_count", [1, 3])
def test_deep_files_are_made_upright(band_count):
    save_deep_image("a.tif", levels := create_deep_levels(band_count), extratags=[(274, "H", 1, 6)])
    assert (read_levels("a.tif", 65535, band_count) == np.rot90(levels, -1)).all()


def test_deep_files_follow_their_icc_profile():
    levels, srgb = create_deep_levels(3), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save_deep_image("srgb.tif", levels, iccprofile=srgb)
    assert (read_levels("srgb.tif", 65535) == levels).all()
    save_deep_image("swapped.tif", levels, iccprofile=create_swapped_profile())
    assert np.abs(read_levels("swapped.tif", 65535) - levels[..., ::-1]).max() < 257
    save_deep_image(
        "linear.tif", np.full((2, 2, 1), 16384, np.uint16), iccprofile=imagecodecs.cms_profile("gray", gamma=1)
    )
    assert read_levels("linear.tif", 1000)[0, 0, 0] == pytest.approx(1055 * 0.25 ** (1 / 2.4) - 55, abs=2)


@pytest.mark.parametrize("mode", ["fit", "center", "squash", "border"])
def test_deep_files_are_resized_as_8_bit_ones_are(mode):
    levels = create_deep_levels(1, (20, 30)) // 1024 + 96
    Image.fromarray(levels[..., 0].astype(np.uint8)).save("shallow.png")
    save_deep_image("deep.png", levels * 257)
    shallow, deep = (read_image(Path(name), 1, ResizeRecipe((8, 8), mode, 0.8)) for name in ("shallow.png", "deep.png"))
    torch.testing.assert_close(deep, shallow, atol=1.5 / 255, rtol=0)
    assert not torch.equal(deep, (deep * 255).round() / 255)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_a_file_with_several_frames_is_refused(name):
    first, *others = (Image.new("RGB", (4, 4), (80 * index, 0, 0)) for index in range(3))
    first.save(name, save_all=True, append_images=others)
    with pytest.raises(ValueError, match=f"{name}.*3 pages or frames"):
        decode_image(Path(name))


def test_previews_after_the_first_frame_are_ignored():
    Image.new("RGB", (8, 8), "white").save("a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(np.full((8, 8), 255, np.uint8))
        writer.write(np.zeros((4, 4), np.uint8), subfiletype=1)
    assert all(torch.equal(read_image(Path(name)), torch.ones(3, 8, 8)) for name in ("a.jpg", "a.tif"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_band_is_read_only_for_a_model_that_takes_it(dtype):
    save_deep_image("a.tif", levels := create_deep_levels(4).astype(dtype), extrasamples=["unspecified"])
    assert (read_levels("a.tif", np.iinfo(dtype).max, channel_count=4) == levels).all()
    for channel_count in (2, 3):
        with pytest.raises(ValueError, match=r"a\.tif.*it has 4 band"):
            decode_image(Path("a.tif"), channel_count)


@pytest.mark.parametrize(("mode", "is_grey"), [("1", True), ("L", True), ("LA", True), ("P", True), ("RGB", False)])
def test_grey_files_are_recognised(mode, is_grey):
    Image.new("RGB", (4, 4), (102, 102, 102)).convert(mode).save("a.png")
    assert decode_image(Path("a.png")).is_grey == is_grey
