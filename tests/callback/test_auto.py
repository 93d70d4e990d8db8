"""Which data and models the callback fits surrogates with. The fitting itself is replaced."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support import (
    Module,
    create_data_loader,
    create_network,
    create_self_labelled_images,
    create_separating_network,
    create_trainer,
    evaluate_model,
    get_check,
)
from usmm_lightning import Classifier, USMMCallback
from usmm_lightning.surrogates import resolution


@pytest.fixture
def fitted(monkeypatch):
    """The images and options of each fit."""
    calls = []

    def fit(loader, **options):
        calls.append((torch.cat([batch[0] for batch in loader]), options))
        return Classifier(create_separating_network())

    monkeypatch.setattr(resolution, "fit_surrogates", lambda **options: {"pool": fit(**options)})
    monkeypatch.setattr(resolution, "fit_pretrained_surrogate", lambda _, **options: fit(**options))
    return calls


@pytest.fixture
def published(monkeypatch):
    def load(name, **_):
        classifier = Classifier(create_separating_network(class_count=int(name)), name=name)
        classifier.fit_to_classes = True
        return classifier

    monkeypatch.setattr(Classifier, "pretrained", load)


def test_fit_uses_the_training_loader_once_for_each_role(fitted):
    callback = USMMCallback(attack="fgsm", surrogates=["auto", "live"], train_surrogates="auto", train_fraction=0.5)
    run = create_trainer(callback, max_epochs=2, num_sanity_val_steps=1)
    run.fit(
        Module(create_separating_network()),
        create_data_loader(*create_self_labelled_images(12)),
        create_data_loader(*create_self_labelled_images(8)),
    )
    assert [(len(x), options["role"]) for x, options in fitted] == [(12, "evaluation"), (12, "training")]
    assert fitted[0][1]["class_count"] == 4
    assert set(callback.report.to_frame().surrogate) == {"pool", "live"}
    assert [model.get("pool") for model in callback.report.models.values()] == [None, "auto"]


@pytest.mark.parametrize(
    ("surrogate_data", "expected"), [(None, 8), (create_data_loader(*create_self_labelled_images(20)), 20)]
)
def test_validation_uses_surrogate_data_or_else_its_own_loader(fitted, surrogate_data, expected):
    _, report = evaluate_model(
        create_separating_network(),
        create_data_loader(*create_self_labelled_images(8)),
        surrogates="auto",
        surrogate_data=surrogate_data,
    )
    assert [len(x) for x, _ in fitted] == [expected]
    assert ("evaluation data" in str(report)) == (surrogate_data is None)


@pytest.mark.parametrize("is_single_use", [False, True])
def test_evaluation_stream_is_fitted_on_only_if_it_restarts(fitted, is_single_use):
    samples = list(zip(*create_self_labelled_images(12), strict=True))
    source = iter(samples) if is_single_use else samples

    class Stream(IterableDataset):
        def __iter__(self):
            for sample in source:  # noqa: UP028 (yield from would close the source)
                yield sample

    with pytest.raises(ValueError, match="surrogate_data") if is_single_use else nullcontext():
        values, _ = evaluate_model(create_separating_network(), DataLoader(Stream(), 2), surrogates="auto")
        assert (values["val_usmm_n"], len(fitted[0][0])) == (12, 12)


def test_fitting_data_passes_through_the_batch_hooks(fitted):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return create_data_loader((x * 255).byte(), y)

        val_dataloader = train_dataloader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 255, batch[1]

    x, y = create_self_labelled_images(8)
    create_trainer(USMMCallback(attack="fgsm", surrogates="auto")).validate(Module(), datamodule=Data(), verbose=False)
    torch.testing.assert_close(fitted[0][0], x, atol=1.01 / 255, rtol=0)


@pytest.mark.usefixtures("published")
@pytest.mark.parametrize(("name", "fit_count"), [("4", 0), ("1000", 1)])
def test_published_surrogate_is_fitted_if_its_classes_differ(fitted, name, fit_count):
    data = create_data_loader(*create_self_labelled_images(32), batch_size=16)
    _, report = evaluate_model(create_separating_network(), data, surrogates=[name])
    assert get_check(report, "surrogate_accuracy").passed
    create_trainer(USMMCallback(surrogates=[name], train_fraction=0.5, score_module=False)).fit(
        Module(create_network()), data
    )
    assert len(fitted) == 2 * fit_count


@pytest.mark.usefixtures("published")
def test_published_surrogate_that_cannot_be_fitted_fails_a_check():
    _, report = evaluate_model(
        create_separating_network(), create_data_loader(*create_self_labelled_images(8)), surrogates=["1000"]
    )
    assert "Too few images" in str(report)
    assert not get_check(report, "surrogate_accuracy").passed


def test_without_surrogates_the_report_says_white_box():
    assert "(white-box, Linf 16/255, n = 8)" in str(
        evaluate_model(create_separating_network(), create_data_loader(*create_self_labelled_images(8)))[1]
    )
