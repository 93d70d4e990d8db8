"""The output directory and the terminal."""

from pathlib import Path

import pytest

from usmm_lightning import Classifier
from usmm_lightning.cli import output

TRANSFER = "transfer --surrogates {a} --attacks fgsm"


def test_a_second_run_on_one_directory_is_refused(run_usmm):
    with output.lock_directory(Path("out"), {"command": "first"}):
        with pytest.raises(SystemExit, match="Another run is using --out"):
            run_usmm(TRANSFER)
        assert output.read_settings(Path("out")) == {"command": "first"}


@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff{"])
def test_a_corrupt_settings_file_is_named(run_usmm, content):
    run_usmm(TRANSFER)
    Path("out/settings.json").write_bytes(content)
    with pytest.raises(SystemExit, match=r"settings\.json is corrupt"):
        run_usmm(TRANSFER)


def test_an_emptied_example_is_named_and_can_be_regenerated(run_usmm):
    command, path = "craft --surrogates {a} --attacks fgsm", Path("out/class 0/é0.png")
    run_usmm(command)
    expected = path.read_bytes()
    path.write_bytes(b"")
    with pytest.raises(SystemExit, match=r"é0\.png was removed or corrupted"):
        run_usmm(command)
    Path("out", output.PROGRESS).rename("discarded")
    run_usmm(command)
    assert path.read_bytes() == expected


def test_an_unidentifiable_model_never_matches_stored_results(run_usmm, monkeypatch):
    monkeypatch.setattr(Classifier, "compute_identity", lambda self: None)
    run_usmm(TRANSFER)
    with pytest.raises(SystemExit, match="has no identity"):
        run_usmm(TRANSFER)


def test_default_attacks_run_without_control_codes_in_piped_output(run_usmm, capsys):
    report = run_usmm("transfer --surrogates {a} --steps 1 --copies 1")
    assert list(report.attacks) == ["usmm", "strongtransfer", "mifgsm"]
    assert not {"\r", "\x1b"} & set("".join(capsys.readouterr()))
