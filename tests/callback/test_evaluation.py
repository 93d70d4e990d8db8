"""What validation measures and reports."""

import math

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, get_worker_info

from tests.support import (
    MEAN,
    QUICK_ATTACK,
    STD,
    Module,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    create_trainer,
    normalise,
    run_validation,
    train_network,
)
from usmm_lightning import MIFGSM, USMM, Classifier, Ensemble, TransferReport, USMMCallback
from usmm_lightning.transforms.partners import PartnerPool


class Stream(IterableDataset):
    """Can be read only once."""

    def __init__(self, x, y):
        self.samples = zip(x, y, strict=True)

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_figures_equal_a_calculation_by_hand(stage, device):
    (x, y), live, other, surrogates = (
        create_learnable_images(30),
        train_network(0),
        train_network(1),
        {"a": train_network(2), "b": train_network(3)},
    )
    attacks = {"strong": MIFGSM(eps=24 / 255, steps=3), "weak": MIFGSM(steps=2)}
    examples = {
        (attack, name): attacks[attack](Classifier(model).frozen(), x.to(device), y).cpu()
        for attack in attacks
        for name, model in surrogates.items()
    }
    right = {source: live(z).argmax(1) == y for source, z in examples.items()}
    clean, robust = live(x).argmax(1) == y, torch.stack(list(right.values())).all(0)
    assert 0 < robust.sum() < clean.sum()

    callback = USMMCallback(attack=attacks, surrogates=surrogates, victims={"other": other})
    run = getattr(create_trainer(callback, accelerator=device.type), stage)
    (logged,) = run(Module(live), create_data_loader(x, y, batch_size=7), verbose=False)

    prefix = "test_usmm" if stage == "test" else "val_usmm"
    expected = {"n": 30, "clean_acc": clean.sum() / 30, "robust_acc": robust.sum() / 30}
    expected |= {"success_rate": (~robust).sum() / 30, "flip_rate": (clean & ~robust).sum() / clean.sum()}
    for (attack, name), z in examples.items():
        expected[f"{attack}_{name}_live_robust_acc"] = right[attack, name].sum() / 30
        expected[f"{attack}_{name}_other_success_rate"] = (other(z).argmax(1) != y).sum() / 30
    assert {key: logged[f"{prefix}_{key}"] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )
    assert len(callback.report.to_frame()) == 8
    assert callback.report.worst_case["live"].robust_correct == robust.sum()


def test_defaults_attack_the_live_module_with_a_control():
    callback = USMMCallback(report_path="out/report.json")
    logged = run_validation(callback, Module(train_network()), create_data_loader(*create_learnable_images(8)))
    frame = callback.report.to_frame()
    assert (list(frame.attack), list(frame.white_box)) == (["usmm", "strongtransfer", "mifgsm"], [True] * 3)
    assert logged["val_usmm_robust_acc"] < logged["val_usmm_clean_acc"]
    assert TransferReport.load("out/report.json") == callback.report


def test_white_box_and_weights_are_told_by_content():
    callback = USMMCallback(
        attack="fgsm",
        surrogates=[create_network(0), create_network(1), Ensemble(create_network(2), create_network(1))],
        victims={"one": create_network(1)},
    )
    run_validation(callback, Module(create_network(0)))
    assert list(callback.report.to_frame().white_box) == [True, False, False, True, False, True]
    models = callback.report.models
    assert models["Sequential"]["sha256"] != models["Sequential_2"]["sha256"] == models["one"]["sha256"]


def test_different_models_never_share_a_name_or_count_as_one():
    first, second = create_network(1), create_network(2)
    functions = [Classifier(lambda x: first(x)), Classifier(lambda x: second(x))]
    callback = USMMCallback(attack="fgsm", surrogates=[first, functions[0]], victims=[second, functions[1]])
    run_validation(callback)
    assert not callback.report.to_frame().white_box.any()
    assert len(callback.report.models) == 5


def test_normalisation_must_be_declared_and_then_changes_nothing():
    x, y = create_learnable_images()
    with pytest.raises(ValueError, match="mean= and std="):
        run_validation(USMMCallback(), data=create_data_loader(normalise(x), y))
    with pytest.raises(ValueError, match="Check that mean and std"):
        run_validation(USMMCallback(mean=0.5, std=0.5), data=create_data_loader(normalise(x), y))
    with pytest.raises(ValueError, match="as if it were not normalised"):
        run_validation(USMMCallback(attack="fgsm", mean=MEAN, std=STD), data=create_data_loader(x, y))
    declared = USMMCallback(attack="mifgsm", surrogates=[train_network(1)], mean=MEAN, std=STD)
    wrapped = USMMCallback(attack="mifgsm", surrogates={"Sequential": Classifier(train_network(1), MEAN, STD)})
    assert run_validation(declared, Module(train_network()), create_data_loader(normalise(x), y)) == run_validation(
        wrapped, Module(Classifier(train_network(), MEAN, STD)), create_data_loader(x, y)
    )


def test_a_surrogate_with_other_classes_has_its_own_predictions_attacked():
    attack, surrogate = RecordingAttack(), create_network(classes=100)
    callback = USMMCallback(attack=[attack, QUICK_ATTACK], surrogates=[surrogate])
    run_validation(callback)
    assert torch.equal(torch.cat([y for *_, y in attack.calls]), surrogate(attack.images).argmax(1))
    assert "its own predictions" in str(callback.report)
    with pytest.raises(ValueError, match="classes="):
        run_validation(USMMCallback(attack="fgsm", victims=[surrogate]))


def test_without_labels_success_is_a_changed_prediction():
    x, model, callback = (
        create_learnable_images()[0],
        train_network(),
        USMMCallback(attack=[RecordingAttack(0.5), QUICK_ATTACK]),
    )
    run_validation(callback, Module(model), DataLoader(x, 5))
    row = callback.report.to_frame().iloc[0]
    changed = model.eval()((x + 0.5).clamp(0, 1)).argmax(1) != model(x).argmax(1)
    assert row.success_rate == pytest.approx(float(changed.float().mean()))
    assert math.isnan(row.clean_acc)
    assert "no labels" in str(callback.report)


@pytest.mark.parametrize("given", [False, True])
def test_targeted_attacks_report_hits(given):
    x, y = create_learnable_images()
    callback = USMMCallback(attack=USMM(eps=0.5, steps=5, copies=2, targeted=True), target_key=2 if given else None)
    run_validation(callback, Module(train_network()), create_data_loader(x, y, 3 - y))
    assert callback.report.to_frame().target_rate[0] > 0.9
    assert callback.report.examples[0].predictions["live"][1] == (3 if given else 1)


def test_a_module_at_chance_warns():
    with pytest.warns(UserWarning, match=r"at chance.*forward="):
        run_validation(USMMCallback(attack="fgsm"), data=create_data_loader(*create_images(40)))


class NoForward(Module):
    forward = L.LightningModule.forward

    def logits(self, x):
        return self.model(x)


@pytest.mark.parametrize("forward", ["logits", lambda module, x: module.model(x)])
def test_the_forward_override(forward):
    with pytest.raises(ValueError, match="forward="):
        run_validation(USMMCallback(), NoForward())
    assert run_validation(USMMCallback(attack=QUICK_ATTACK, forward=forward), NoForward()) == run_validation(
        USMMCallback(attack=QUICK_ATTACK)
    )


def test_nan_logits_are_never_counted_as_correct():
    broken, x = create_network(), create_images()[0]
    broken[-1].bias.data[0] = math.nan
    callback = USMMCallback(attack="fgsm", surrogates=[create_network(1)])
    assert (
        run_validation(callback, Module(broken), create_data_loader(x, torch.zeros(8).long()))["val_usmm_robust_acc"]
        == 0
    )


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("streamed", [False, True])
def test_class_sorted_data_gets_partners_of_other_classes(streamed, batch_size, monkeypatch):
    (x, y), pairs, choose = create_learnable_images(16), [], PartnerPool.select_indices
    class_of = {float(image.sum()): int(label) for image, label in zip(x, y, strict=True)}

    def recording(self, image, uniform):
        chosen = choose(self, image, uniform)
        pairs.append({class_of[float(partner.sum())] for partner in self.images[chosen]})
        return chosen

    monkeypatch.setattr(PartnerPool, "select_indices", recording)
    data = DataLoader(Stream(x, y), batch_size) if streamed else create_data_loader(x, y, batch_size=batch_size)
    assert run_validation(USMMCallback(attack=USMM(steps=1)), data=data)["val_usmm_n"] == 16
    assert all(int(own) not in partners for own, partners in zip(y[::batch_size], pairs, strict=True))


@pytest.mark.parametrize("streamed", [False, True])
def test_one_class_is_an_error_unless_partners_are_given(streamed):
    def data():
        batch = create_images(classes=1)
        return DataLoader(Stream(*batch), 4) if streamed else create_data_loader(*batch)

    with pytest.raises(ValueError, match="second class"):
        run_validation(USMMCallback(attack=QUICK_ATTACK), data=data())
    assert run_validation(USMMCallback(attack=QUICK_ATTACK, partners=create_images()), data=data())["val_usmm_n"] == 8


def test_the_pool_holds_only_images_that_the_sampler_reads():
    x, y = create_learnable_images(16)
    x[1::2] = math.nan
    for sampler in (SubsetRandomSampler(range(0, 16, 2)), range(0, 16, 2)):
        assert (
            run_validation(
                USMMCallback(attack=QUICK_ATTACK), data=create_data_loader(x, y, batch_size=1, sampler=sampler)
            )["val_usmm_n"]
            == 8
        )


class OpenedInWorkers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def open_files(_):
    dataset = get_worker_info().dataset
    dataset.x, dataset.y = create_learnable_images(8)


def test_a_data_set_that_only_workers_can_read():
    data = DataLoader(OpenedInWorkers(), 2, num_workers=1, worker_init_fn=open_files, multiprocessing_context="fork")
    assert run_validation(USMMCallback(attack=QUICK_ATTACK), data=data)["val_usmm_n"] == 8


def test_several_loaders_are_counted_apart_and_together():
    callback = USMMCallback(attack=QUICK_ATTACK)
    logged = run_validation(
        callback, data=[create_data_loader(*create_images(5)), create_data_loader(*create_images(9, (3, 6, 6)))]
    )
    assert [logged[f"val_usmm_n{end}"] for end in ("", "/dataloader_idx_0", "/dataloader_idx_1")] == [14, 5, 9]
    assert [report.cells[0].counts.n for report in (callback.report, *callback.reports)] == [14, 5, 9]


def test_images_of_many_sizes():
    samples = [(create_images(1, (3, 6 + i, 9 - i))[0][0], i // 2) for i in range(4)]
    assert run_validation(USMMCallback(attack=QUICK_ATTACK), data=DataLoader(samples, 1))["val_usmm_n"] == 4


def test_the_limit_spreads_over_a_sorted_loader_and_is_reported():
    attack = RecordingAttack()
    callback = USMMCallback(attack=attack, max_images=8)
    assert (
        run_validation(callback, data=create_data_loader(*create_learnable_images(64), batch_size=5))["val_usmm_n"] == 8
    )
    assert torch.cat([y for *_, y in attack.calls]).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert "max_images" in str(callback.report)
    assert (
        run_validation(
            callback, data=create_data_loader(*create_learnable_images(64), batch_size=5), limit_val_batches=3
        )["val_usmm_n"]
        == 8
    )
    assert run_validation(callback, data=DataLoader(Stream(*create_learnable_images(64)), 5))["val_usmm_n"] == 8
    assert run_validation(callback, data=DataLoader([create_images(6)] * 4, batch_size=None))["val_usmm_n"] == 8


def test_the_sanity_check_is_cheap_and_unreported():
    class StopAfterSanity(Module):
        def on_train_start(self):
            raise InterruptedError

    module, passes, callback = StopAfterSanity(), [], USMMCallback()
    module.register_forward_pre_hook(lambda _, args: passes.append(len(args[0]) * args[0].requires_grad))
    with pytest.raises(InterruptedError):
        create_trainer(callback, num_sanity_val_steps=2).fit(
            module, create_data_loader(), create_data_loader(*create_learnable_images(64), batch_size=8)
        )
    assert sum(passes) == 2 * 3
    assert callback.report is None


def test_chunk_size_bounds_victims_too():
    module, victim, rows = Module(), create_network(2), []
    for model in (module, victim):
        model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    run_validation(
        USMMCallback(attack=USMM(steps=1, chunk_size=8), victims=[victim]),
        module,
        create_data_loader(*create_images(20), batch_size=20),
    )
    assert max(rows) == 8


def test_an_external_attack_runs_and_leaves_no_gradients(torchattack):
    def run_external_attack(model, x, y):
        return torchattack.MIFGSM(model, device=x.device, eps=16 / 255)(x, y)

    module, callback = Module(train_network()), USMMCallback(attack=[run_external_attack, "MI-FGSM"])
    logged = run_validation(callback, module, create_data_loader(*create_learnable_images()))
    assert (
        logged["val_usmm_run_external_attack_live_live_robust_acc"]
        == logged["val_usmm_mifgsm_live_live_robust_acc"]
        < 0.9
    )
    assert all(weight.grad is None and weight.requires_grad for weight in module.parameters())


def test_a_tensor_cached_in_inference_mode_names_the_remedy():
    class Caching(Module):
        def on_validation_start(self):
            self.gain = torch.ones(1)

        def forward(self, x):
            return self.model(x * self.gain)

    with pytest.raises(RuntimeError, match="inference_mode=False"):
        run_validation(USMMCallback(attack="fgsm"), Caching())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train_fraction": 50}, ValueError, "train_fraction must lie in"),
        ({"eps": 8}, ValueError, "Did you mean 8/255"),
        ({"attack": USMM(), "eps": "2/255"}, ValueError, "differs from usmm's own eps"),
        ({"attack": USMM}, TypeError, "an instance such as USMM"),
        ({"attack": []}, ValueError, "at least one entry"),
        ({"mean": 0.5}, ValueError, "mean and std must be given together"),
        ({"report_path": "report.pdf"}, ValueError, "suffix must be one of"),
    ],
)
def test_bad_arguments_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        USMMCallback(**options)
