"""The report that users hold: results, and their conversion to and from each format."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from usmm_lightning.reporting import formats, frames, serialization
from usmm_lightning.reporting.results import Cell, Results
from usmm_lightning.utils.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Cell", "TransferReport", "get_writer"]

_WRITERS = {
    ".json": serialization.to_json,
    ".csv": formats.to_csv,
    ".md": formats.to_markdown,
    ".tex": formats.to_latex,
}


def get_writer(path: str | Path) -> Callable[[Results], str]:
    suffix = Path(path).suffix.lower()
    if suffix == ".html":
        from usmm_lightning.reporting.html import to_html  # It needs the report extra.

        return to_html
    if suffix not in _WRITERS:
        raise ValueError(f"Cannot infer the format of {path}. Its suffix must be one of {', '.join(_WRITERS)}, .html.")
    return _WRITERS[suffix]


class TransferReport(Results):
    """Results by attack, surrogate and victim. ``transfer_report`` and ``USMMCallback`` create it.

    Args:
        cells: The counts of each attack, surrogate and victim.
        worst_case: The counts of each victim's transfer headline at the primary budget.
        attacks: Each attack's settings.
        models: Each model's weights and preprocessing.
        seed: The seed of the attacks' random draws.
        labelled: False if there were no labels, so that each victim's clean prediction was the label.
        notes: What a reader must know to interpret the figures.
        versions: The versions of this library and of its main dependencies.
        examples: A few images for galleries. They are not saved in JSON, so publishing that leaks no data.
        class_names: The name of each class index.
        headlines: Each victim's worst case per image, at each budget.
        checks: Self-checks, each with ``name``, ``passed`` and ``message``.
        predictions: The predicted class for every image and cell.

    Examples:
        >>> import torch
        >>> from usmm_lightning import transfer_report
        >>> batches = [(0.25 + 0.5 * torch.eye(3).view(3, 3, 1, 1), torch.arange(3))]
        >>> model = torch.nn.Flatten()  # It predicts the brightest channel.
        >>> report = transfer_report(batches, surrogates={"model": model}, attack="fgsm", progress=False)
        >>> report.headlines[0].robust_accuracy
        1.0
        >>> report.to_frame()[["attack", "victim", "n"]]
          attack victim  n
        0   fgsm  model  3
    """

    def to_frame(self, level: Literal["cell", "class", "image"] = "cell") -> pd.DataFrame:
        """Convert the results to a data frame.

        Args:
            level: Whether a record is a cell, a (cell, class) or a (cell, image).

        Returns:
            Rates and intervals for a cell or a class, and predicted classes for an image. Every record also has
            ``is_conclusive`` and the names of the ``failed_checks``.

        Raises:
            ValueError: If ``level`` is unknown, or needs per-image results that the report lacks.
        """
        return frames.build_frame(self, level)

    def __str__(self) -> str:
        return formats.to_text(self)

    def to_json(self) -> str:
        """Return the text that ``save`` writes to a ``.json`` file."""
        return serialization.to_json(self)

    def save(self, path: str | Path) -> None:
        """Write the report atomically, and create any missing directory.

        Args:
            path: A file whose suffix is ``.json``, ``.csv``, ``.md``, ``.tex`` or ``.html``.

        Raises:
            ValueError: If the suffix is none of those.
            ModuleNotFoundError: For Markdown or HTML without the ``report`` extra.
        """
        write_atomically(Path(path), get_writer(path)(self).encode())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a report that this release or an earlier one saved as JSON.

        Args:
            path: The JSON file.

        Returns:
            The report in today's form, without ``examples``.

        Raises:
            ValueError: If the file is not a report, or a later release wrote it.
        """
        return cls(**vars(serialization.read_json(Path(path))))
