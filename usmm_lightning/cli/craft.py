"""``usmm craft``: adversarial examples as lossless PNGs, with a labels file and their report."""

from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

import pandas as pd
from torch import Tensor

from usmm_lightning.cli import output
from usmm_lightning.cli.crafted import save_invalid_names
from usmm_lightning.cli.transfer_run import TransferRun
from usmm_lightning.data.image_files import decode_image, encode_png
from usmm_lightning.data.listing import Record
from usmm_lightning.utils.files import write_atomically


def _save_examples(
    paths: list[Path], bit_depth: int, attack: str, surrogate: str, indices: Tensor, examples: Tensor
) -> None:
    for index, pixels in zip(indices.tolist(), examples.cpu(), strict=True):
        write_atomically(paths[index], encode_png(pixels, bit_depth))


def _check_examples(paths: list[Path], output_directory: Path) -> None:
    """A resumed run does not write the files of finished batches again."""
    for path in paths:
        try:
            decode_image(path)
        except ValueError as error:
            raise ValueError(
                f"{path} was removed or corrupted after it was written. "
                f"Delete {output_directory / output.PROGRESS} to generate the examples again."
            ) from error


def _save_labels(records: list[Record], names: list[str], path: Path) -> None:
    columns = {"label": [record.label for record in records], "targeted_label": [record.target for record in records]}
    frame = pd.DataFrame(columns, dtype="Int64").dropna(axis=1, how="all")
    # The prefix keeps a spreadsheet from evaluating a file name as a formula.
    frame.insert(0, "filename", [f"./{name}" if name[0] in "=+-@" else name for name in names])
    write_atomically(path, frame.to_csv(index=False, lineterminator="\n").encode())


def run(arguments: Namespace) -> None:
    transfer_run = TransferRun.prepare(arguments, is_craft=True)
    names = [str(PurePosixPath(record.name).with_suffix(".png")) for record in transfer_run.records]
    name, count = Counter(name.casefold() for name in names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} images would be saved as {name}. Rename them so that they differ in more than suffix or case."
        )
    paths = [arguments.out / name for name in names]
    with output.lock_directory(arguments.out, transfer_run.get_settings()):
        report = transfer_run.run(partial(_save_examples, paths, transfer_run.files.bit_depth))
        _check_examples(paths, arguments.out)
        if report.labelled:
            _save_labels(transfer_run.records, names, arguments.out / "labels.csv")
        save_invalid_names(report, names, arguments.out)
        output.publish_report(report, arguments.out)
