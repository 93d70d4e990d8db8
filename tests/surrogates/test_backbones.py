"""Surrogates built on the public checkpoint that a victim started from. Seeded networks stand in for the hub's."""

from dataclasses import replace

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from tests.support import Module, create_data_loader, create_images, evaluate_model
from usmm_lightning import Classifier, transfer_report
from usmm_lightning.loading.origins import find_origins
from usmm_lightning.surrogates import members

BACKBONE, HEADLESS = "test_resnet.r160_in1k", "vit_small_patch14_dinov2.lvd142m"
CREATE_MODEL = timm.create_model


def create_public_model(name, pretrained=False, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        extra = {"depth": 1, "embed_dim": 12, "num_heads": 1} if name == HEADLESS else {"zero_init_last": False}
        return CREATE_MODEL(name, **options, **extra).eval()


@pytest.fixture(autouse=True)
def _use_tiny_pool(monkeypatch):
    monkeypatch.setattr(timm, "create_model", create_public_model)
    scratch = members.POOLS["evaluation"][-1]
    scratch = replace(scratch, schedule=replace(scratch.schedule, sample_count=1))
    monkeypatch.setitem(members.POOLS, "evaluation", [scratch] * 5)


def create_data():
    x, y = create_images(32, (3, 16, 16), classes=2)
    return create_data_loader(0.5 * x + 0.5 * y.view(-1, 1, 1, 1), y, batch_size=32)


def create_victim(seed):
    """A fine-tuned backbone, which a wrapper gives enlarged images."""
    backbone = create_public_model(BACKBONE, num_classes=0)
    torch.manual_seed(seed)
    for weight in backbone.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return nn.Sequential(nn.Upsample(24), backbone, nn.Linear(backbone.num_features, 2))


def test_auto_fits_a_head_on_the_public_backbone_of_a_lightning_module():
    _, report = evaluate_model(Module(create_victim(1)), create_data(), surrogates="auto")
    member = report.models["auto_backbone"]
    assert member["weights"] == f"timm/{BACKBONE}, with a head fitted on 32 images"
    assert (member["size"], member["pool"]) == ([24, 24], "auto")
    assert not report.to_frame().white_box.any()
    assert f"The attacker knew the public backbone {BACKBONE}" in str(report)


def test_changing_the_trained_weights_changes_no_example(monkeypatch):
    def generate_examples(seed):
        monkeypatch.setenv("USMM_CACHE_DIR", f"cache{seed}")
        examples = {}
        transfer_report(
            create_data(),
            surrogates="auto",
            victims=[create_victim(seed)],
            attack="fgsm",
            on_examples=lambda _, surrogate, __, x: examples.update({surrogate: x}),
        )
        return examples

    first = generate_examples(1)
    assert "auto_backbone" in first
    torch.testing.assert_close(first, generate_examples(2), rtol=0, atol=0)


def test_headless_backbone_gets_a_head_as_a_surrogate_and_is_no_victim():
    report = transfer_report(create_data(), surrogates=[HEADLESS], victims=[create_victim(1)], attack="fgsm")
    assert "with a head fitted" in report.models[HEADLESS]["weights"]
    assert next(check for check in report.checks if check.name == "surrogate_accuracy").passed
    with pytest.raises(ValueError, match="no classification head"):
        transfer_report(create_data(), surrogates=[HEADLESS], attack="fgsm")
    with pytest.raises(ValueError, match=r"no classification head\. The images have no labels"):
        transfer_report([create_images(4, (3, 16, 16))[0]], surrogates=[HEADLESS], victims=[create_victim(1)])


def test_unavailable_backbone_is_named(monkeypatch):
    def fail(name, **_):
        raise OSError("There is no network.")

    victim = create_victim(1)
    monkeypatch.setattr(Classifier, "pretrained", fail)
    with pytest.warns(UserWarning, match=f"{BACKBONE} could not be loaded.*no network"):
        report = transfer_report(create_data(), surrogates="auto", victims=[victim], attack="fgsm")
    assert "could not be loaded" in str(report)


def list_origins(network, class_count=2):
    return [name for name, _ in find_origins(nn.Sequential(network), class_count)]


def test_origin_of_a_torchvision_network_is_found_by_its_shapes():
    with torch.device("meta"):
        resnet, mobilenet = (torchvision.models.get_model(name, num_classes=2) for name in ("resnet34", "mobilenet_v2"))
    assert list_origins(resnet) == ["resnet34.tv_in1k"]
    assert list_origins(mobilenet) == [f"torchvision/mobilenet_v2.IMAGENET1K_V{version}" for version in (1, 2)]
    assert list_origins(resnet, 1000) == []


def test_checkpoint_that_may_hold_the_trained_weights_is_no_origin(monkeypatch):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=7)
    transformers.ResNetForImageClassification(config).save_pretrained("trained")
    network = transformers.AutoModel.from_pretrained("trained")
    assert list_origins(network) == []
    stored = transformers.AutoConfig.from_pretrained("trained")
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda *_, **__: stored)
    network.name_or_path = "publisher/model"
    assert (list_origins(network), list_origins(network, 7)) == (["publisher/model"], [])
    assert list_origins(create_public_model(BACKBONE), 1000) == []
