"""A figure belongs to the model that was scored."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from tests.support import (
    Lambda,
    Module,
    create_data_loader,
    create_self_labelled_images,
    create_separating_network,
    create_trainer,
    evaluate_model,
)
from usmm_lightning import JPEG, Classifier, USMMCallback, transfer_report

SCRIPT = (
    "import torch; from usmm_lightning.models import Classifier; torch.manual_seed(0); layer = torch.nn.Linear(2, 2); "
    "layer.register_forward_hook(lambda _, __, output: output + 1); model = Classifier(layer, 0.5, 0.2)"
)


def compute_identity(model, **options):
    return Classifier(model, **options).compute_identity()


def create_scaled(factor):
    return nn.Sequential(Lambda(lambda x: x * factor), create_separating_network())


def create_hooked(offset):
    model = create_separating_network()
    model[0].register_forward_hook(lambda _, __, output: output + offset)
    return model


def create_with_buffer(value):
    model = create_separating_network()
    model[1].running_mean.fill_(value)
    return model


def create_quantized(seed):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(create_separating_network(seed)[-1]))


def create_closure(seed):
    model = create_separating_network(seed)
    return lambda x: model(x)


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@pytest.mark.parametrize(
    "create",
    [
        create_separating_network,
        create_scaled,
        create_hooked,
        create_with_buffer,
        create_quantized,
        create_closure,
        lambda size: nn.Sequential(nn.AvgPool2d(2 * size + 1, 1, size), create_separating_network()),
        lambda index: nn.Sequential(Lambda([torch.sin, torch.cos][index - 1]), create_separating_network()),
        lambda index: nn.Sequential(Lambda([lambda x: x + 1, lambda x: x - 1][index - 1]), create_separating_network()),
        lambda size: Classifier(create_separating_network(), size=size),
        lambda quality: Classifier(create_separating_network(), defense=JPEG(quality)),
    ],
)
def test_identity_follows_everything_that_determines_the_output(create):
    first, again, other = (compute_identity(create(value)) for value in (1, 1, 2))
    assert None not in (first, other)
    assert first == again != other


def test_identity_ignores_mode_and_use_and_is_equal_across_processes():
    model = Classifier(create_hooked(1), 0.5, 0.2)
    expected = model.compute_identity()
    model.train()
    model.eval()(create_self_labelled_images(2)[0])
    assert model.train().compute_identity() == expected
    code = f"{SCRIPT}; print(model.compute_identity())"  # It avoids the tests' slow imports.
    exec(SCRIPT, names := {"__name__": "__main__"})
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert output.strip() == names["model"].compute_identity()


def compute_clean_accuracy(victim, resume_dir):
    options = {"surrogates": [create_separating_network(1)], "attack": "fgsm", "resume_dir": resume_dir}
    return (
        transfer_report(
            create_data_loader(*create_self_labelled_images(), batch_size=32), victims={"v": victim}, **options
        )
        .to_frame()
        .clean_acc[0]
    )


def test_resume_scores_a_changed_victim_again():
    blurred = nn.Sequential(nn.AvgPool2d(5, 1, 2), create_separating_network())
    assert compute_clean_accuracy(create_separating_network(), "progress") == 1
    assert compute_clean_accuracy(blurred, "progress") == compute_clean_accuracy(blurred, None) < 0.9


def test_unidentifiable_victim_is_never_resumed():
    victim = create_separating_network()
    victim.lock = threading.Lock()
    assert compute_identity(victim) is None
    assert compute_clean_accuracy(victim, "progress") == 1
    assert not list(Path().glob("progress/*"))


@pytest.mark.parametrize("corrupt", [lambda content: b"", lambda content: content[:-40] + bytes(40)])
def test_corrupt_progress_is_recomputed(corrupt):
    compute_clean_accuracy(create_separating_network(), "progress")
    for path in Path("progress").iterdir():
        path.write_bytes(corrupt(path.read_bytes()))
    assert compute_clean_accuracy(create_separating_network(), "progress") == 1


def test_surrogates_with_shared_weights_have_their_own_examples():
    model, data = create_separating_network(), create_data_loader(*create_self_labelled_images(), batch_size=32)
    surrogates = {"blurred": nn.Sequential(nn.AvgPool2d(3, 1, 1), model), "plain": model}
    cached, uncached = (
        evaluate_model(model, data, surrogates=surrogates, cache_mb=size, eps=0.01)[1].cells for size in (9, 0)
    )
    assert cached == uncached
    assert cached[0].counts != cached[1].counts


def test_submodule_surrogate_is_frozen_after_the_restore():
    def run(seed, **options):
        module = Module(create_separating_network(seed))
        module.teacher = create_separating_network(seed)
        run = create_trainer(callback := USMMCallback(attack="pgd", surrogates=[module.teacher]))
        run.validate(
            module, create_data_loader(*create_self_labelled_images(), batch_size=64), verbose=False, **options
        )
        run.save_checkpoint("last.ckpt")
        return callback.report

    assert run(0) == run(3, ckpt_path="last.ckpt")


@pytest.mark.parametrize("order", [1, -1])
def test_report_has_the_hash_of_the_averaged_weights(order):
    class Hashing(Module):
        def validation_step(self, batch, batch_idx):
            hashes.append(Classifier(self).compute_fingerprints())

    hashes, module, callback = [], Hashing(), USMMCallback(attack="fgsm")
    create_trainer(*[callback, EMAWeightAveraging(decay=0.9)][::order]).fit(
        module, create_data_loader(), create_data_loader()
    )
    assert callback.report.models["live"]["sha256"] == hashes[0]


def test_report_has_the_hash_of_a_victim_that_changes_between_epochs():
    class Updating(Module):
        def on_train_epoch_start(self):
            victim[0].weight.data += 1

    victim = create_separating_network()
    callback = USMMCallback(attack="fgsm", victims={"average": victim})
    create_trainer(callback, max_epochs=2).fit(Updating(), create_data_loader(), create_data_loader())
    assert callback.report.models["average"]["sha256"] == Classifier(victim).compute_fingerprints()
