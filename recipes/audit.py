"""Audit a checkpoint from `usmm fit` against examples made on other models, and against a white-box attack.

    python recipes/audit.py runs/finetune/best.ckpt PHOTOS/test --surrogates auto

The default of 200 images suits a CPU; on a GPU raise --limit. Run it again to resume.
"""

import argparse
from pathlib import Path

from usmm_lightning.cli import main as run_usmm

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="class directories of images that training never saw")
    parser.add_argument("--surrogates", nargs="+", required=True, help="auto, or other models")
    parser.add_argument("--out", type=Path, default=Path("runs/audit"))
    arguments, extra_arguments = parser.parse_known_args()
    common = [
        "transfer",
        "--data",
        arguments.data,
        "--victims",
        arguments.checkpoint,
        "--eps",
        "8/255",
        "--limit",
        "200",
    ]
    for name, surrogates, attacks in (
        ("transfer", arguments.surrogates, ["strongtransfer", "usmm", "mifgsm"]),
        ("white-box", [arguments.checkpoint], ["pgd"]),
    ):
        run_usmm(
            [
                *common,
                "--surrogates",
                *surrogates,
                "--attacks",
                *attacks,
                "--out",
                str(arguments.out / name),
                *extra_arguments,
            ]
        )
