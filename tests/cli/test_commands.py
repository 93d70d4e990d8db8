import json
import multiprocessing
import pickle
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.support import train_network
from usmm_lightning import Attack, TransferReport
from usmm_lightning.cli import main
from usmm_lightning.cli.output import FORMATS
from usmm_lightning.data.image_files import read_image

TRANSFER = "transfer --surrogates {a} {b} --victims {a} {c} --steps 2 --copies 2 --batch-size 4 --attacks usmm mifgsm"


def test_transfer_writes_every_format_with_or_without_a_labels_file(run_usmm):
    report = run_usmm(TRANSFER + " --limit 8", formats=FORMATS)
    assert {path.name for path in Path("out").glob("report.*")} == {
        f"report.{s}" for s in ("json", "html", "csv", "md", "tex")
    }
    frame = report.to_frame()
    assert (len(frame), set(frame.n), frame.white_box.sum()) == (8, {8}, 2)
    assert run_usmm(TRANSFER + " --limit 8 --labels labels.csv", "other") == report


def test_the_classes_that_a_limit_leaves_out_are_named(run_usmm):
    report = run_usmm("transfer --surrogates {a} --attacks fgsm --limit 3")
    (label,) = set(range(4)) - set(report.to_frame("image").label)
    assert f"--limit left 1 class(es) without an image: {label}." in report.notes


def test_checkpoints_of_one_name_are_distinguished_by_their_directories(run_usmm):
    for seed, run in enumerate(("plain", "hardened")):
        Path(run).mkdir()
        torch.save(train_network(seed).state_dict(), f"{run}/last.pt")
    net = "tests.support:create_network"
    frame = run_usmm(
        f"transfer --surrogates {{c}} --victims {net}@plain/last.pt {net}@hardened/last.pt --steps 1"
    ).to_frame()
    assert (set(frame.surrogate), set(frame.victim)) == ({"c"}, {"plain/last", "hardened/last"})


def test_an_interrupted_run_resumes_without_redoing_work(run_usmm, monkeypatch):
    uninterrupted, calls, call = run_usmm(TRANSFER, "uninterrupted", ("json", "html")), [], Attack.__call__

    def call_or_fail(*args, **kwargs):
        if args[0].steps == 2:  # The report's controls take other step counts.
            calls.append(1)
            if len(calls) == 7:
                raise MemoryError
        return call(*args, **kwargs)

    monkeypatch.setattr(Attack, "__call__", call_or_fail)
    with pytest.raises(SystemExit, match="MemoryError"):
        run_usmm(TRANSFER)
    assert run_usmm(TRANSFER, formats=("json", "html")) == uninterrupted
    assert len(calls) == 4 * 4 + 1
    assert Path("out/report.html").read_bytes() == Path("uninterrupted/report.html").read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_terminated_run_exits_immediately_with_the_signal(run_usmm):
    def run_and_terminate():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        Attack.__call__ = lambda _, model, x, *args, **kwargs: signal.raise_signal(signal.SIGTERM) or x
        run_usmm(TRANSFER)

    process = multiprocessing.get_context("fork").Process(target=run_and_terminate)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGTERM
    assert run_usmm(TRANSFER) == run_usmm(TRANSFER, "uninterrupted")


def test_other_results_are_never_mixed_in_or_overwritten(run_usmm, data):
    before = run_usmm(TRANSFER)
    with pytest.raises(SystemExit, match="other attacks"):
        run_usmm(TRANSFER + " --eps 8/255")
    Image.new("RGB", (8, 8)).save(data / "class 0/é0.bmp")
    with pytest.raises(SystemExit, match="other data"):
        run_usmm(TRANSFER)
    Path("out/settings.json").unlink()
    with pytest.raises(SystemExit, match="other files"):
        run_usmm(TRANSFER)
    assert TransferReport.load("out/report.json") == before


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_two_processes_count_each_image_once(run_usmm, monkeypatch):
    def fork_processes(function, args, start_method, **options):
        """As spawning does, this pickles the arguments, but it does not import every library again."""
        *payload, queue, snapshot = args
        content = pickle.dumps((function, payload))

        def run_rank(rank):
            torch.set_num_threads(1)
            function, payload = pickle.loads(content)
            function(rank, *payload, queue, snapshot)

        start_processes(run_rank, start_method="fork", **options)

    start_processes = torch.multiprocessing.start_processes
    monkeypatch.setattr(torch.multiprocessing, "start_processes", fork_processes)
    single, distributed = run_usmm(TRANSFER + " --limit 7"), run_usmm(TRANSFER + " --limit 7 --devices 2", "two")
    assert distributed.to_frame()[["n", "clean_acc"]].equals(single.to_frame()[["n", "clean_acc"]])


@pytest.mark.parametrize(
    ("options", "levels"), [("--eps 24/255", 24), ("--eps 0.03 --targeted --labels labels.csv", 7)]
)
def test_crafted_files_are_within_budget_and_score_as_reported(run_usmm, data, options, levels):
    Image.open(data / "class 1/é4.bmp").resize((11, 9)).save(data / "class 1/é4.bmp")
    crafted = run_usmm("craft --surrogates {a} {b} --victims {a} {c} --steps 3 " + options)
    correct_count, victim = 0, train_network(2)
    for path in data.glob("*/*"):
        example = read_image(Path("out", path.relative_to(data)).with_suffix(".png"))
        assert round(float((example - read_image(path)).abs().max()) * 255) == levels
        correct_count += int(victim(example[None]).argmax()) == int(path.parent.name[-1])
    assert crafted.cells[1].counts.robust_correct == correct_count
    assert Path("out/labels.csv").read_text(encoding="utf-8").splitlines()[1].startswith("class 0/é0.png,0")
    labels = " --labels labels.csv" if "--labels" in options else ""
    assert run_usmm("score --adversarial out --victims {a} {c}" + labels, "scored").cells == crafted.cells


def test_another_tools_flat_directory_is_scored(run_usmm, data):
    Path("external").mkdir()
    for path in list(data.glob("*/*"))[:5]:
        Image.open(path).point(lambda value: value + 9).save(f"external/{path.stem}.png")
    report = run_usmm("score --adversarial external --victims {a}")
    assert (report.cells[0].surrogate, report.cells[0].counts.n) == ("unknown", 5)
    assert "9/255" in str(report)


def test_no_labels_and_wrong_labels_are_reported(run_usmm):
    assert "no labels" in str(run_usmm(TRANSFER + " --no-labels"))
    Path("labels.csv").write_text(
        Path("labels.csv").read_text("utf-8").replace("label,targeted_label", "x,label"), "utf-8"
    )
    assert "at chance" in str(run_usmm(TRANSFER + " --labels labels.csv", "wrong"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eps 16", "16/255"),
        ("--norm l2", "--norm l2 needs --eps"),
        ("--attacks nope", "Choose from"),
        ("--victims resnett18", "Did you mean"),
        ("--victims labels.csv", "plain weights"),
        ("--victims tests.support:nothing", "Cannot build"),
        ("--labels missing.csv", "does not exist"),
        ("--size 100000", "--size 100000 is over the limit"),
        ("", "é13.PNG"),
    ],
)
def test_an_error_is_one_line_before_any_work(run_usmm, data, options, message):
    if not options:
        (truncated := data / "class 3/é13.PNG").write_bytes(truncated.read_bytes()[:60])
    with pytest.raises(SystemExit, match=message) as caught:
        run_usmm(f"{TRANSFER} {options}")
    assert "\n" not in caught.value.code
    assert not Path("out").exists()


def test_fit_validate_test_and_audit(run_usmm, data, capsys):
    options = "--model.name test_resnet --model.pretrained false --data.size 32 --usmm.attack fgsm --usmm.eps 8/255"
    options += " --trainer.accelerator cpu --trainer.enable_progress_bar false"
    main(f"fit {options} --data.root data --usmm.train_fraction 0.5 --trainer.max_epochs 1".split())
    checkpoint = next(Path().rglob("*.ckpt"))
    Path("splits").mkdir()
    for split in ("val", "test"):
        Path("splits", split).symlink_to(data.resolve())
    for command in ("validate", "test"):
        main(
            f"{command} {options} --data.root splits --ckpt_path {checkpoint} --usmm.report_path {command}.json".split()
        )
    assert "n = 14" in capsys.readouterr().out
    assert json.loads(Path("test.json").read_text())["attacks"]["fgsm"]["eps"] == 8 / 255

    state = torch.load(checkpoint)["state_dict"]
    torch.save({key.removeprefix("net."): value for key, value in state.items() if key.startswith("net.")}, "bare.pt")
    audit = run_usmm(
        f"transfer --surrogates {checkpoint} --victims {checkpoint} test_resnet@bare.pt --attacks fgsm --size 32"
    )
    assert [cell.white_box for cell in audit.cells] == [True, True]
    assert audit.cells[0].counts.clean_correct == TransferReport.load("test.json").cells[0].counts.clean_correct
