"""A report survives saving and loading."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import create_data_loader, create_images, create_network
from usmm_lightning import TransferReport, transfer_report

names = st.text(min_size=1).filter(lambda name: name not in ("live", "auto"))


@settings(max_examples=15)
@given(st.lists(names, min_size=1, max_size=2, unique=True), names, st.integers(1, 9), st.booleans())
def test_report_survives_saving_and_loading(victim_names, attack_name, image_count, labelled):
    report = transfer_report(
        create_data_loader(*create_images(image_count, seed=image_count)[: 1 + labelled]),
        surrogates=[create_network(1)],
        victims={name: create_network(seed) for seed, name in enumerate(victim_names)},
        attack={attack_name: "fgsm"},
        accelerator="cpu",
        progress=False,
    )
    report.save("report.json")
    loaded = TransferReport.load("report.json")
    assert loaded == report
    assert (str(loaded), loaded.to_json()) == (str(report), report.to_json())
