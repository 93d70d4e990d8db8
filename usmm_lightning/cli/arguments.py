"""The commands' flags."""

import argparse
import math
from pathlib import Path
from typing import NoReturn

AUTO = "auto"
DEFAULT_EPS = "16/255"
LIGHTNING_COMMANDS = {
    "fit": "train a timm classifier, adversarially if asked (LightningCLI)",
    "validate": "validate one (LightningCLI)",
    "test": "test one (LightningCLI)",
}
_MODEL_FORMS = (
    "A MODEL is a timm, torchvision or Hugging Face name, a checkpoint of `usmm fit` or timm, ARCHITECTURE@WEIGHTS, "
    "or FILE.py:CLASS@WEIGHTS (also MODULE:CLASS@WEIGHTS)."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"usmm: error: {message} (see {self.prog} --help)\n")


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_accuracy(text: str) -> float:
    try:
        accuracy = float(text)
    except ValueError:
        accuracy = math.nan
    if not 0 <= accuracy <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction between 0 and 1, such as 0.4")
    return accuracy


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        required=True,
        metavar="DIR",
        help="images: class directories, WordNet-id directories, or flat",
    )
    labels = parser.add_mutually_exclusive_group().add_argument
    labels("--labels", type=Path, metavar="CSV", help="filename,label[,targeted_label] or NIPS 2017's file")
    labels("--no-labels", action="store_true", help="ignore directory names, and count changed predictions")
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory; the same command resumes there")
    for flag, description in (
        ("--mean", "the normalisation that your weights expect; with several, start with a MODEL or `all`"),
        ("--std", "see --mean"),
    ):
        add(flag, nargs="+", action="append", default=[], metavar=("[MODEL] X", "X"), help=description)
    add("--batch-size", type=_parse_positive_int, metavar="N", help="images per batch (default: chosen for the device)")
    add("--accelerator", default="auto", choices=["auto", "cpu", "cuda", "mps"])


def _add_attack_arguments(parser: argparse.ArgumentParser, multiple: bool) -> None:
    add, count = parser.add_argument, "+" if multiple else 1
    budget = "the budgets; several give a curve" if multiple else "the budget"
    add(
        "--attacks",
        nargs=count,
        default=["usmm", "strongtransfer", "mifgsm"] if multiple else ["usmm"],
        metavar="NAME",
        help="default: %(default)s",
    )
    add("--eps", nargs=count, help=f"{budget} (default: {DEFAULT_EPS}; required with --norm l2)")
    add("--steps", type=_parse_positive_int, metavar="N", help="default: the method's own")
    add(
        "--copies",
        type=_parse_positive_int,
        metavar="N",
        help="copies per step, which sets the cost (default: the method's own)",
    )
    add("--norm", default="linf", choices=["linf", "l2"])
    add("--targeted", action="store_true", help="target the labels file's targets, or else the next class")
    add("--chunk-size", type=_parse_positive_int, metavar="N", help="rows per model call; lower it to save memory")
    add("--limit", type=_parse_positive_int, metavar="N", help="use N images, stratified over the classes")
    add("--size", type=_parse_positive_int, metavar="PIXELS", help="the side of the images, and of timm models' input")
    add("--devices", type=_parse_positive_int, default=1, metavar="N", help="GPUs, or CPU processes")
    add("--seed", type=int, default=0)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="usmm", description="Measure and improve robustness to transferred adversarial examples.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="attack four photographs and save a figure and a report")
    demo.add_argument("--out", type=Path, default=Path("usmm-demo.png"), metavar="PNG", help="default: %(default)s")

    transfer = commands.add_parser("transfer", help="make the surrogate x victim table", epilog=_MODEL_FORMS)
    craft = commands.add_parser("craft", help="save adversarial examples as PNGs", epilog=_MODEL_FORMS)
    auto_help = f"; `{AUTO}` fits a pool to your classes"
    for command, surrogates in (
        (transfer, "to generate examples on"),
        (craft, "to generate examples on; several are an ensemble"),
    ):
        _add_data_arguments(command)
        command.add_argument("--surrogates", nargs="+", required=True, metavar="MODEL", help=surrogates + auto_help)
        command.add_argument(
            "--surrogate-data",
            type=Path,
            metavar="DIR",
            help="class directories to fit surrogates on (default: --data)",
        )
        command.add_argument("--victims", nargs="+", metavar="MODEL", help="to score (default: the surrogates)")
        _add_attack_arguments(command, multiple=command is transfer)

    score = commands.add_parser("score", help="score saved examples, from any tool", epilog=_MODEL_FORMS)
    _add_data_arguments(score)
    score.add_argument("--adversarial", type=Path, required=True, metavar="DIR", help="examples, named as in --data")
    score.add_argument("--victims", nargs="+", required=True, metavar="MODEL")
    score.add_argument("--size", type=_parse_positive_int, metavar="PIXELS", help="the side of timm models' input")

    compare = commands.add_parser("compare", help="the paired change in robust accuracy between two reports")
    compare.add_argument("baseline", type=Path, metavar="BASELINE.json")
    compare.add_argument("candidate", type=Path, metavar="CANDIDATE.json")
    compare.add_argument(
        "--max-drop",
        type=_parse_accuracy,
        metavar="X",
        help="exit with status 3 on a significant drop of more than X, or 4 if a report is inconclusive",
    )

    for command in (transfer, score, compare):
        command.add_argument(
            "--fail-under",
            type=_parse_accuracy,
            metavar="X",
            help="exit with status 3 if a victim's worst-case robust accuracy is below X, or 4 if it is inconclusive",
        )

    for name, summary in LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
