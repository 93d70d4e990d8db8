"""Reading a labels file."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from charset_normalizer import from_bytes
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

IMAGENET_CLASS_COUNT = 1000
WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)
# Header names without case, spaces or punctuation, in order of preference.
_FILE_COLUMNS = ("filename", "imageid", "file", "filepath", "path", "image", "imagename")
_LABEL_COLUMNS = ("label", "truelabel", "class", "classid")
_TARGET_COLUMNS = ("targetedlabel", "targetclass", "targetlabel")
# The encodings that spreadsheets save in. Unrestricted detection often misreads a short file.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SUMMARY_ROW = re.compile(r"((grand |sub)?totals?|sum|count|average|mean):?", re.IGNORECASE)


def _get_imagenet_info(class_count: int) -> tuple[ImageNetInfo | None, int]:
    """Return the ImageNet label set with ``class_count`` classes, if there is one, and the index of its first class."""
    first_index = int(class_count == IMAGENET_CLASS_COUNT + 1)  # TensorFlow's models put a background class first.
    subset = infer_imagenet_subset({"num_classes": class_count - first_index})
    return ImageNetInfo(subset) if subset else None, first_index


@cache
def get_wordnet_indices(class_count: int) -> dict[str, int]:
    """Return the output of each WordNet id. The result is empty unless ``class_count`` is that of an ImageNet set."""
    info, first_index = _get_imagenet_info(class_count)
    return {name: index for index, name in enumerate(info.label_names() if info else (), first_index)}


def get_imagenet_names(class_count: int = IMAGENET_CLASS_COUNT) -> list[str]:
    info, first_index = _get_imagenet_info(class_count)
    names = [description.split(",")[0] for description in info.label_descriptions()] if info else []
    return ["background", *names] if first_index else names


@dataclass(frozen=True)
class LabelRow:
    location: str
    name: str
    label: int
    target: int | None


def _normalize_column(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _parse_table(text: str, path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the rows after it with their line numbers. Anything above the header is a title."""
    for delimiter in ",;\t| ":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            columns = set(map(_normalize_column, header))
            if columns & set(_FILE_COLUMNS) and columns & set(_LABEL_COLUMNS):
                return header, [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    raise ValueError(
        f"{path} has no header line. Add filename,label[,targeted_label] or ImageId,TrueLabel,TargetClass."
    )


def _find_column(header: list[str], names: tuple[str, ...], path: Path) -> int | None:
    columns = list(map(_normalize_column, header))
    name = next((name for name in names if name in columns), None)
    if name is not None and columns.count(name) > 1:
        raise ValueError(f"{path} has two columns named {name}. Remove one.")
    return None if name is None else columns.index(name)


def _select_data_cells(header: list[str], lines: list[tuple[int, list[str]]], path: Path) -> list[list[str]]:
    """Each data row's location, file name, label and target."""
    columns = [_find_column(header, names, path) for names in (_FILE_COLUMNS, _LABEL_COLUMNS, _TARGET_COLUMNS)]
    lines = [(line_number, cells) for line_number, cells in lines if any(cells)]
    while lines and _SUMMARY_ROW.fullmatch(next(filter(None, lines[-1][1]))):
        last_cells, file_column = lines[-1][1], columns[0] or 0
        if any(last_cells[file_column:][:1]) and not _SUMMARY_ROW.fullmatch(last_cells[file_column]):
            break
        lines.pop()
    rows = []
    for line_number, cells in lines:
        location = f"{path}, line {line_number}"
        name, label, target = (cells[index] if index is not None and index < len(cells) else "" for index in columns)
        is_repeated_header = cells == [cell.strip() for cell in header]
        if is_repeated_header or (cells[0].startswith("#") and not label):
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"{location} has more cells than the header. Quote a name that contains the delimiter.")
        rows.append([location, name, label, target])
    return rows


def _parse_integer(cell: str) -> int | None:
    cell = unicodedata.normalize("NFKC", cell)  # East Asian keyboards type full-width digits.
    has_thousands_separator = re.search(r"[.,][0-9]{3}$", cell)
    is_number = re.fullmatch(r"\+?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?", cell) and not has_thousands_separator
    number = float(cell.replace(",", ".")) if is_number else math.nan
    return int(number) if number.is_integer() else None


def _get_first_index(header: list[str], rows: list[list[str]], class_count: int, path: Path) -> int:
    """The number of the first class: 1 in NIPS 2017's format, which reserves 0 for the background."""
    numbers = {_parse_integer(cell) for row in rows for cell in row[2:]} - {None}
    has_nips_columns = {"imageid", "truelabel"} <= set(map(_normalize_column, header))
    has_background_class = class_count == IMAGENET_CLASS_COUNT + 1
    if not has_nips_columns or not numbers or 0 in numbers or has_background_class:
        return 0
    spellings = {"".join(cell.split()).lower() for cell in header}
    is_nips_file = {"imageid", "truelabel"} <= spellings and (
        "targetclass" in spellings or class_count == IMAGENET_CLASS_COUNT
    )
    if is_nips_file or class_count in numbers:
        return 1
    raise ValueError(
        f"{path} is ambiguous: no label is 0 or {class_count}, so its classes could be numbered from 0 or from 1. "
        "Use the header filename,label for the first, or ImageId,TrueLabel,TargetClass for the second."
    )


def _parse_class(cell: str, first_index: int, indices_by_name: dict[str, int], class_count: int, location: str) -> int:
    number = _parse_integer(cell)
    if number is not None:
        return number - first_index
    index = indices_by_name.get(cell, get_wordnet_indices(class_count).get(cell.lower()))
    if index is None and WORDNET_ID.fullmatch(cell):
        raise ValueError(
            f"{location}: the WordNet id {cell} is in no known label set of {class_count} classes. "
            "Write the model's class index instead."
        )
    if index is None:
        raise ValueError(
            f"{location}: the label {cell!r} is not a class index, a WordNet id or one of the model's class names."
        )
    return index


def read_labels(path: Path, class_count: int, class_names: Sequence[str] | None = None) -> list[LabelRow]:
    """The rows of a labels file, with zero-based labels for a model with ``class_count`` classes."""
    if not path.is_file():
        raise ValueError(f"The labels file {path} does not exist.")
    text = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0, language_threshold=1.0).best()
    try:
        header, lines = _parse_table(str(text or ""), path)
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file ({error}). Save it as CSV.") from error
    if not (rows := _select_data_cells(header, lines, path)):
        raise ValueError(f"{path} lists no images.")
    first_index = _get_first_index(header, rows, class_count, path)
    indices_by_name = {name: index for index, name in enumerate(class_names or ())}
    return [
        LabelRow(
            location,
            name,
            _parse_class(label, first_index, indices_by_name, class_count, location),
            _parse_class(target, first_index, indices_by_name, class_count, location) if target else None,
        )
        for location, name, label, target in rows
    ]
