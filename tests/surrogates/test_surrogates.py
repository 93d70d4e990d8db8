"""Fitting pools and named surrogates, with tiny random networks in the role of pretrained ones."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from tests.support import have_equal_weights
from usmm_lightning import MIFGSM, BitDepth, Classifier, Ensemble, transfer_report
from usmm_lightning.surrogates import adaptation, fit_pretrained_surrogate, fit_surrogates, members, pool
from usmm_lightning.surrogates.architectures import create_strided_network
from usmm_lightning.surrogates.fitting import Schedule, fit_model
from usmm_lightning.surrogates.fitting_data import FittingData


def create_cnn(*head):
    body = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*body, *(head or (nn.Flatten(), nn.Linear(16, 7))))


def load_tiny_model(name, **_):
    torch.manual_seed(0)
    if "deit" in name:
        network = VisionTransformer(32, 8, num_classes=7, embed_dim=16, depth=1, num_heads=2)
        network.pretrained_cfg = {"fixed_input_size": True}
    else:
        network = create_cnn()
    return Classifier(network, (0.4, 0.5, 0.6), (0.2, 0.2, 0.3), 32, name=name, source=name)


@pytest.fixture(autouse=True)
def _use_tiny_models(monkeypatch, tmp_path):
    monkeypatch.setenv("USMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Classifier, "pretrained", load_tiny_model)
    limit_epochs(monkeypatch, 1)


def limit_epochs(monkeypatch, max_epochs):
    for role, entries in list(members.POOLS.items()):
        shortened = [replace(m, schedule=replace(m.schedule, max_epochs=max_epochs)) for m in entries]
        monkeypatch.setitem(members.POOLS, role, shortened)


def create_batch(count=32, shape=(3, 8, 8), class_count=2, seed=0):
    """Class-sorted images whose brightness is their class."""
    y = torch.arange(count) * class_count // count
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))
    return 0.3 * noise + 0.7 * y.view(-1, 1, 1, 1) / (class_count - 1), y


def compute_accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean()


def get_identities(models):
    return {name: model.compute_identity() for name, model in models.items()}


def get_fingerprints(models):
    return {fingerprint for model in models.values() for fingerprint in model.compute_fingerprints()}


def test_every_member_learns_the_task(monkeypatch):
    shape, class_count = (1, 7, 12), 3
    limit_epochs(monkeypatch, 5)
    models = fit_surrogates([create_batch(96, shape, class_count)])
    assert list(models) == ["auto_ensemble", "auto_scratch", "auto_adversarial"]
    x, y = create_batch(30, shape, class_count, seed=1)
    for model in [*models["auto_ensemble"].members, *models.values()]:
        assert model(x).shape == (30, class_count)
        assert compute_accuracy(model, x, y) > 0.9, model.name


def test_results_are_picklable_attackable_and_in_eval_mode(device):
    x, y = create_batch(shape=(5, 8, 8))
    for name, model in pickle.loads(pickle.dumps(fit_surrogates([(x, y)], device=device))).items():
        assert model.name == name
        assert "32 images" in model.source
        assert not any(layer.training for layer in model.modules())
        assert all(weight.is_cpu and weight.grad is None for weight in model.parameters())
        assert (MIFGSM(steps=1)(model.frozen(), x[:2], y[:2]) != x[:2]).any()


def test_second_run_loads_identical_weights_without_fitting(monkeypatch):
    x, y = create_batch()
    first = fit_surrogates([(x, y)])
    monkeypatch.setattr(pool, "fit_model", lambda *_: pytest.fail("The cache was not used."))
    second = fit_surrogates([(x.flip(0), y.flip(0))])
    assert get_identities(second) == get_identities(first)
    assert all(torch.equal(second[name](x), first[name](x)) for name in first)


def test_second_audit_loads_the_cache_and_gives_an_identical_report(monkeypatch):
    options = {"surrogates": "auto", "surrogate_data": [create_batch(class_count=4)], "attack": MIFGSM(steps=2)}
    options |= {"victims": [create_cnn(nn.Flatten(), nn.Linear(16, 4))], "accelerator": "cpu"}
    first = transfer_report([create_batch(8, class_count=4, seed=1)], **options)
    monkeypatch.setattr(pool, "fit_model", lambda *_: pytest.fail("The cache was not used."))
    assert transfer_report([create_batch(8, class_count=4, seed=1)], **options) == first


def test_effort_multiplies_the_number_of_steps(monkeypatch):
    schedules = []
    monkeypatch.setattr(pool, "fit_model", lambda model, data, schedule, *_: schedules.append(schedule))
    for effort in (1, 3):
        fit_surrogates([create_batch()], role="training", effort=effort)
    default, longer = schedules[0], schedules[len(schedules) // 2]
    assert (longer.sample_count, longer.max_epochs) == (3 * default.sample_count, 3 * default.max_epochs)
    with pytest.raises(ValueError, match="effort must be positive"):
        fit_surrogates([create_batch()], effort=0)


def test_other_seed_data_or_role_shares_no_weights():
    expected = get_fingerprints(fit_surrogates([create_batch()]))
    assert not expected & get_fingerprints(fit_surrogates([create_batch()], seed=1))
    assert not expected & get_fingerprints(fit_surrogates([create_batch(seed=1)]))
    assert not expected & get_fingerprints(fit_surrogates([create_batch()], role="training"))


def test_result_ignores_and_preserves_the_callers_state(tmp_path, capfd):
    expected = get_identities(fit_surrogates([create_batch()], cache_directory=tmp_path / "a", device="cpu"))
    torch.manual_seed(9)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        models = fit_surrogates([create_batch()], cache_directory=tmp_path / "b", device="cpu")
    assert get_identities(models) == expected
    assert not any(value.is_inference() for model in models.values() for value in model.state_dict().values())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert capfd.readouterr() == ("", "")


def test_adversarial_training_ignores_a_feature_smaller_than_eps():
    y = torch.arange(256) % 2
    x = torch.full((256, 2, 4, 4), 128)
    x[:, 0] += (4 * y - 2).view(-1, 1, 1)  # Always predictive, but within eps.
    x[:, 1] += (120 * (y ^ (torch.arange(256) % 7 == 0)) - 60).view(-1, 1, 1)  # Robust, and predictive for 6 in 7.
    accuracies = []
    for eps in (0.0, 8 / 255):
        model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(32, 2)), 0.5, 0.05)
        fit_model(model, FittingData(x.byte(), y, 2), Schedule(2048, 8, 0.05, eps=eps), torch.device("cpu"), False)
        accuracies.append(compute_accuracy(model, MIFGSM(eps="8/255")(model, x / 255, y), y))
    assert accuracies[0] < 0.5 < 0.8 < accuracies[1]


def test_missing_weights_are_reported_before_any_fitting(monkeypatch):
    def load_cnn_only(name, **_):
        if "deit" in name:
            raise FileNotFoundError("No connection.")
        return load_tiny_model(name)

    monkeypatch.setattr(Classifier, "pretrained", load_cnn_only)
    monkeypatch.setattr(pool, "fit_model", lambda *_: pytest.fail("Fitting started."))
    with pytest.raises(OSError, match=r"pretrained weights 'deit.*No connection.*Download"):
        fit_surrogates([create_batch()])


def test_unknown_role_is_rejected():
    with pytest.raises(ValueError, match=r"role must be .* got 'test'"):
        fit_surrogates([create_batch()], role="test")


@pytest.mark.parametrize(
    "create_model",
    [
        create_cnn,
        lambda: create_cnn(nn.Flatten(), nn.Linear(16, 7), nn.Softmax(1)),
        lambda: create_cnn(nn.Flatten(), nn.Linear(16, 1)),
        lambda: create_cnn(nn.Conv2d(16, 7, 1)),
        lambda: Classifier(create_cnn()).frozen(),
        lambda: Classifier(nn.Sequential(nn.AvgPool2d(20), nn.Flatten(), nn.Linear(48, 7)), size=80),
        lambda: Ensemble(create_cnn(), "deit"),
    ],
    ids=["linear head", "softmax", "one logit", "convolutional head", "frozen", "fixed size", "ensemble"],
)
def test_pretrained_model_is_fitted_and_not_modified(create_model):
    original = Classifier.wrap(create_model())
    identity = original.compute_identity()
    fitted = fit_pretrained_surrogate(original, [create_batch(96)])
    x, y = create_batch(seed=1)
    assert fitted(x).shape == (32, 2)
    assert compute_accuracy(fitted, x, y) > 0.9
    assert fitted.name == original.name
    assert original.compute_identity() == identity


def test_pretrained_models_of_one_name_have_separate_cache_entries():
    first, second = (fit_pretrained_surrogate(create_cnn(), [create_batch()]) for _ in range(2))
    assert first.compute_identity() != second.compute_identity()


def test_function_cannot_be_fine_tuned():
    with pytest.raises(ValueError, match="no parameters"):
        fit_pretrained_surrogate(Classifier(lambda x: x.mean((2, 3))), [create_batch()])


@pytest.mark.parametrize(("side", "expected"), [(28, 64), (100, 96), (224, 160)])
@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_input_size_follows_the_images_up_to_the_native_size(architecture, side, expected):
    pretrained = Classifier.wrap(timm.create_model(architecture))
    model = adaptation.adapt_classifier(pretrained, torch.rand(2, 3, side, side), 5)
    assert model.size == (expected, expected)
    assert model(torch.rand(1, 3, side, side)).shape == (1, 5)


def test_one_channel_is_treated_as_grey_rgb():
    mean, std, x = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.25, 0.3]), torch.rand(2, 1, 4, 4)
    expected = (x - mean.view(3, 1, 1)) / std.view(3, 1, 1)
    torch.testing.assert_close(adaptation.ChannelAdapter(1, mean, std)(x), expected)


def test_scratch_network_accepts_a_single_pixel():
    assert create_strided_network(2, 3)(torch.rand(4, 2, 1, 1)).shape == (4, 3)


def test_the_cache_directory_overrides_the_environment_variable(tmp_path):
    fit_pretrained_surrogate(create_cnn(), [create_batch()], cache_directory=tmp_path / "other")
    assert [path.parent for path in tmp_path.rglob("*.result")] == [tmp_path / "other" / "surrogates"]


def test_networks_that_differ_only_in_a_setting_have_separate_cache_entries(tmp_path):
    def fit_with_stride(stride, directory):
        torch.manual_seed(0)
        (network := create_cnn())[0].stride = stride
        return fit_pretrained_surrogate(network, [create_batch()], cache_directory=tmp_path / directory)

    fit_with_stride(1, "shared")
    assert have_equal_weights(fit_with_stride(2, "shared"), fit_with_stride(2, "empty"))


def test_a_model_without_an_identity_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "compute_identity", lambda self: None)
    fit_pretrained_surrogate(create_cnn(), [create_batch()])
    assert not list(tmp_path.rglob("*.result"))


def test_a_defense_is_kept_and_the_network_is_fitted_to_its_outputs():
    inversion = nn.Conv2d(3, 3, 1, groups=3)
    inversion.weight.data.fill_(-1), inversion.bias.data.fill_(1)
    fitted = fit_pretrained_surrogate(Classifier(create_cnn(), defense=inversion), [create_batch(96)])
    assert fitted.defense is not inversion
    assert have_equal_weights(fitted.defense, inversion)
    assert compute_accuracy(fitted, *create_batch(seed=1)) > 0.9


def test_nested_ensembles_keep_their_settings():
    inner = Ensemble(create_cnn(), Classifier(create_cnn(), defense=BitDepth(1)), weights=(1, 4))
    outer = Ensemble(inner, create_cnn(), weights=(3, 1), reduction="gradients")
    fitted = fit_pretrained_surrogate(outer, [create_batch()])
    assert (fitted.weights, fitted.reduction, fitted.members[0].weights) == ((0.75, 0.25), "gradients", (0.2, 0.8))
    assert isinstance(fitted.members[0].members[1].defense, BitDepth)
    assert fitted(create_batch()[0]).shape == (32, 2)


def test_an_auxiliary_head_does_not_run():
    class AuxiliaryHeadNetwork(nn.Sequential):
        """As in Inception-v3, the auxiliary head needs larger images than the main one."""

        def forward(self, x):
            logits = super().forward(x)
            return (logits, nn.functional.avg_pool2d(x, 100)) if self.training else logits

    fitted = fit_pretrained_surrogate(AuxiliaryHeadNetwork(*create_cnn()), [create_batch(96)])
    assert compute_accuracy(fitted, *create_batch(seed=1)) > 0.9
    assert fitted.network[1].num_batches_tracked > 0


def test_classes_within_one_8_bit_level_are_learned(monkeypatch):
    def create_scans(count, seed):
        x, y = create_batch(count, seed=seed)
        return (1980 + 150 * x).round() / 65535, y

    monkeypatch.setitem(
        members.POOLS,
        "training",
        [members.ScratchMember("cnn", create_strided_network, Schedule(512, 8, 5e-3, eps=0.02))],
    )
    published = load_tiny_model("cnn")
    published.fit_to_classes = True
    assert len((create_scans(64, 0)[0] * 255).round().unique()) == 1
    scratch = fit_surrogates([create_scans(64, 0)], role="training")["cnn"]
    for model in (scratch, fit_pretrained_surrogate(published, [create_scans(64, 0)])):
        assert compute_accuracy(model.frozen(torch.bfloat16), *create_scans(32, 1)) > 0.9
