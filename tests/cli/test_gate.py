"""The exit statuses of ``--fail-under`` and ``--max-drop``."""

from pathlib import Path

import pytest

from tests.reporting.support import create_report
from usmm_lightning.cli import gate, main

TRANSFER = "transfer --surrogates {a} --victims {b} --attacks fgsm"


def get_status(function, *arguments):
    try:
        function(*arguments)
    except SystemExit as error:
        return error.code
    return 0


def run_compare(baseline, candidate, options=""):
    baseline.save("baseline.json")
    candidate.save("candidate.json")
    return get_status(main, ["compare", "baseline.json", "candidate.json", *options.split()])


@pytest.mark.parametrize(
    ("options", "threshold", "expected"),
    [
        ({}, 0.6, 0),
        ({}, 0.61, 3),
        ({"failed_check": "sample_size"}, 0.6, 0),
        ({"failed_check": "beats_noise"}, None, 0),
        ({"failed_check": "beats_noise"}, 0, 4),
        ({"failed_check": "beats_noise"}, 0.61, 3),
        ({"is_valid": False}, 0.6, 4),
    ],
)
def test_fail_under_status(options, threshold, expected):
    assert get_status(gate.check_threshold, create_report(**options), threshold) == expected


@pytest.mark.parametrize(
    ("baseline", "candidate", "options", "expected"),
    [
        ((60,), (50,), "--max-drop 0.09", 3),
        ((60,), (50,), "--max-drop 0.1", 0),
        ((60,), (55,), "--max-drop 0", 0),  # p = 2 / 2**5
        ((60,), (54,), "--max-drop 0", 3),  # p = 2 / 2**6
        ((60,), (90,), "--max-drop 0", 0),
        ((60,), (60, "beats_noise"), "--max-drop 0.02", 4),
        ((60,), (40, "beats_noise"), "--max-drop 0.02", 3),
        ((60, "beats_noise"), (40,), "--max-drop 0.02", 4),
        ((60,), (60, None, False), "--max-drop 0.02", 4),
        ((60, "beats_noise"), (40, "beats_noise"), "", 0),
        ((60, "beats_noise"), (50,), "--fail-under 0.5", 0),
        ((60,), (50, "beats_noise"), "--fail-under 0.5", 4),
        ((60,), (50,), "--fail-under 0.55 --max-drop 0.2", 3),
        ((60,), (60,), "--max-drop 2", 2),
    ],
)
def test_compare_status(baseline, candidate, options, expected):
    assert run_compare(create_report(*baseline), create_report(*candidate), options) == expected


def test_compare_prints_the_change_and_the_verdict(capsys):
    run_compare(create_report(60), create_report(45))
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["mine", "-0.15"]
    run_compare(create_report(60), create_report(45, "beats_noise"))
    lines = capsys.readouterr().out.splitlines()
    assert "inconclusive" in lines[0]
    assert lines[-1] == "  beats_noise: The beats remedy."


def test_compare_refuses_one_victim_audited_with_two_surrogates(run_usmm):
    for name in "ac":
        run_usmm(f"{TRANSFER} --surrogates {{{name}}}", name)
    with pytest.raises(SystemExit, match=r"usmm: error: .* differ in their surrogates \(a against c\)"):
        main(["compare", "a/report.json", "c/report.json"])
    with pytest.raises(SystemExit, match=r"usmm: error: labels\.csv is not a report"):
        main(["compare", "labels.csv", "a/report.json"])


def test_a_percentage_threshold_is_a_usage_error(run_usmm):
    assert get_status(run_usmm, f"{TRANSFER} --fail-under 40") == 2


@pytest.mark.parametrize("command", [TRANSFER, "score --adversarial examples --victims {a}"])
def test_fail_under_exits_with_status_3_after_saving(run_usmm, command):
    run_usmm("craft --surrogates {a} --attacks fgsm", "examples")
    assert get_status(run_usmm, f"{command} --fail-under 1") == 3
    assert Path("out/report.json").exists()


def test_an_attack_that_is_only_noise_cannot_pass_the_gate(run_usmm, capsys):
    assert get_status(run_usmm, f"{TRANSFER} --attacks randomnoise --fail-under 0.1") == 4
    assert "inconclusive" in capsys.readouterr().out.strip().splitlines()[0]
