import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

from tests.support import MEAN, STD, create_images, create_network, normalise
from usmm_lightning import Classifier, Ensemble


def test_resizes_then_normalises():
    x = create_images()[0]
    expected = create_network()(normalise(F.interpolate(x, (12, 16), mode="bilinear")))
    torch.testing.assert_close(Classifier(create_network(), MEAN, STD, (12, 16))(x), expected)


def test_a_class_map_selects_outputs():
    x, model = create_images()[0], create_network(classes=10)
    torch.testing.assert_close(Classifier(model, classes=[7, 2]).frozen(torch.float32)(x), model(x)[:, [7, 2]])
    with pytest.raises(ValueError, match="0 to 9"):
        Classifier(model, classes=[10])(x)


def test_bad_statistics():
    with pytest.raises(ValueError, match="together"):
        Classifier(create_network(), mean=MEAN)
    with pytest.raises(ValueError, match="1 channel"):
        Classifier(create_network(channels=1), MEAN, STD)(create_images(shape=(1, 8, 8))[0])


@pytest.fixture
def no_download(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, weights: create_network())


@pytest.mark.usefixtures("no_download")
@pytest.mark.parametrize(
    ("name", "side", "mean", "source"),
    [
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224, 0.5, "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        ("inception_v3.tv_in1k", 299, 0.5, "timm/inception_v3.tv_in1k"),
        ("resnet18", 224, 0.485, "timm/resnet18.a1_in1k"),
        ("torchvision/resnet50", 224, 0.485, "torchvision/resnet50.IMAGENET1K_V2"),
        ("resnet50.IMAGENET1K_V1", 224, 0.485, "torchvision/resnet50.IMAGENET1K_V1"),
        ("efficientnet_v2_l", 480, 0.5, "torchvision/efficientnet_v2_l.IMAGENET1K_V1"),
    ],
)
def test_names_bring_their_own_preprocessing_and_record_their_weights(name, side, mean, source):
    model = Classifier.pretrained(name)
    assert (model.size, float(model.mean[0]), model.source) == ((side, side), mean, source)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("resnett18", "resnet18"), ("resnet18.nope", "resnet18.tv_in1k"), ("alexnet.V9", "IMAGENET1K_V1")],
)
def test_a_wrong_name_suggests_right_ones(name, hint):
    with pytest.raises(ValueError, match=hint):
        Classifier.pretrained(name)


def test_only_a_timm_network_with_its_own_head_overrides_the_batch_statistics():
    assert float(Classifier.wrap(timm.create_model("test_vit"), MEAN, STD).mean[0]) == 0.5
    assert float(Classifier.wrap(timm.create_model("test_vit", num_classes=4), MEAN, STD).mean[0]) == MEAN[0]


def test_an_ensemble_keeps_each_members_preprocessing():
    x = create_images()[0]
    expected = (create_network(1)(normalise(x)) + create_network(2)(x)) / 2
    torch.testing.assert_close(Ensemble([Classifier(create_network(1), MEAN, STD), create_network(2)])(x), expected)
    with pytest.raises(ValueError, match="classes="):
        Ensemble(create_network(), create_network(classes=5))(x)


def test_grey_and_rgb_images_are_converted_to_the_channel_count():
    rgb, grey = create_images()[0], create_images(shape=(1, 8, 8))[0]
    rgb_model, grey_model = Classifier(create_network(), MEAN, STD), Classifier(create_network(channels=1))
    expected = rgb_model(grey.expand_as(rgb)), grey_model(torchvision.transforms.functional.rgb_to_grayscale(rgb))
    rgb_model.channel_count, grey_model.channel_count = 3, 1
    actual = rgb_model.frozen(torch.float32)(grey), grey_model.frozen(torch.float32)(rgb)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
