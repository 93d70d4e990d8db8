"""Listing a directory's images with their labels."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from usmm_lightning.data.image_files import get_image_suffixes, is_hidden, is_image_file
from usmm_lightning.data.labels import WORDNET_ID, LabelRow, get_imagenet_names, get_wordnet_indices, read_labels

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


@dataclass(frozen=True)
class Record:
    path: Path
    name: str  # relative to the directory, with forward slashes
    label: int | None = None
    target: int | None = None


@dataclass(frozen=True)
class Listing:
    """The images under ``directory``, in order of label, then name."""

    directory: Path
    records: list[Record]
    class_names: list[str] | None
    notes: list[str]


def list_class_directories(directory: Path) -> list[str]:
    """The names of the subdirectories, without links to an ancestor."""
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory.")
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name)]
    return sorted(name for name in names if not directory.resolve().is_relative_to((directory / name).resolve()))


def _walk_images(directory: Path, visited: dict[Path, Path]) -> Iterator[Path]:
    if (first_path := visited.setdefault(directory.resolve(), directory)) != directory:
        raise ValueError(
            f"{directory} and {first_path} are the same directory, so its images would count twice. Remove the link."
        )
    for name in list_class_directories(directory):
        yield from _walk_images(directory / name, visited)
    with os.scandir(directory) as entries:
        files = [entry for entry in entries if not entry.is_dir() and not is_hidden(entry.name)]
    for entry in files:
        if entry.is_symlink() and not Path(entry).exists():
            raise ValueError(f"{entry.path} is a broken link. Repair or remove it.")
        if is_image_file(path := Path(entry)):
            yield path


def list_image_names(directory: Path) -> list[str]:
    """The relative paths of the images at any depth, sorted."""
    names = sorted(path.relative_to(directory).as_posix() for path in _walk_images(directory, {}))
    if not names:
        raise ValueError(f"{directory} holds no images.")
    for name in names:
        if name != name.encode(errors="replace").decode():
            escaped_path = os.fsencode(directory / name).decode(errors="backslashreplace")
            raise ValueError(f"The file name {escaped_path} is not valid UTF-8. Rename it.")
    return names


def find_splits(root: Path) -> dict[str, Path]:
    """The directories of "train", "val" and "test", or nothing if ``root`` holds class directories."""
    names = list_class_directories(root)
    splits = {_SPLITS[name.lower()]: root / name for name in reversed(names) if name.lower() in _SPLITS}
    # One such name among other directories is a class, such as "train" beside "bus", unless it holds classes.
    if len(splits) == 1 < len(names) and not list_class_directories(*splits.values()):
        return {}
    return splits


def select_split(root: Path, preference: Sequence[str] = ("test", "val", "train")) -> Path:
    """The first split in ``preference`` that ``root`` has, or else ``root``."""
    splits = find_splits(root)
    return next((splits[split] for split in preference if split in splits), root)


class NameIndex:
    """Finds a file by name: exactly if possible, else without case, suffix or directories."""

    def __init__(self, directory: Path, names: list[str]) -> None:
        self._directory = directory
        self._by_form: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in names:
            for form in enumerate(self._normalize_name(name)):
                self._by_form[form].append(name)

    @staticmethod
    def _normalize_name(name: str) -> list[str]:
        exact = unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")
        path = PurePosixPath(exact.casefold())
        stem = path.with_suffix("") if path.suffix in get_image_suffixes() else path
        return [exact, str(path), str(stem), "/".join(stem.parts[-2:]), stem.name]

    def find(self, name: str, location: str) -> str:
        for level, form in enumerate(self._normalize_name(name)):
            matches = self._by_form.get((level, form), [])
            # A file of that name in another class's directory is another image.
            if level == 4 and "/" in name.replace("\\", "/"):
                matches = [match for match in matches if "/" not in match]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise ValueError(f"{location}: {name!r} could be {matches[0]} or {matches[1]}. Give its relative path.")
        raise ValueError(f"{location}: there is no image {name!r} in {self._directory}.")


def get_directory_labels(
    directories: list[str], class_count: int, location: Path, class_names: Sequence[str] | None = None
) -> dict[str, int]:
    """Each class directory's label, for a model with ``class_count`` outputs and, if known, ``class_names``."""
    indices_by_name = {unicodedata.normalize("NFC", name): index for index, name in enumerate(class_names or ())}
    unknown_names = [name for name in directories if unicodedata.normalize("NFC", name) not in indices_by_name]
    if not unknown_names:
        return {name: indices_by_name[unicodedata.normalize("NFC", name)] for name in directories}
    if all(name.isdecimal() for name in directories) and max(map(int, directories)) < class_count:
        return {name: int(name) for name in directories}
    wordnet_indices = get_wordnet_indices(class_count)
    if all(name.lower() in wordnet_indices for name in directories):
        return {name: wordnet_indices[name.lower()] for name in directories}
    if class_names:
        raise ValueError(
            f"{location / unknown_names[0]} is not one of the model's classes ({', '.join(class_names[:5])}...). "
            "Rename the directory, or pass --labels."
        )
    if len(directories) == class_count:
        return {name: index for index, name in enumerate(directories)}
    if wordnet_indices and any(map(WORDNET_ID.fullmatch, directories)):
        unknown_name = next(name for name in directories if name.lower() not in wordnet_indices)
        raise ValueError(
            f"{location / unknown_name} is not one of ImageNet's {class_count} classes. Move it out, or pass --labels."
        )
    raise ValueError(
        f"{location} has {len(directories)} class directories ({', '.join(directories[:3])}...) and the models "
        f"{class_count} classes. Pass --labels, name the directories by class index, or pass --no-labels."
    )


def _label_from_file(directory: Path, names: list[str], rows: list[LabelRow], class_count: int) -> list[Record]:
    index = NameIndex(directory, names)
    records: dict[str, Record] = {}
    for row in rows:
        name = index.find(row.name, row.location)
        if name in records:
            raise ValueError(f"{row.location}: {row.name} is listed twice. Remove one row.")
        if (max_label := max(row.label, row.target or 0)) >= class_count:
            raise ValueError(f"{row.location}: {row.name}'s class {max_label} is out of range, 0 to {class_count - 1}.")
        records[name] = Record(directory / name, name, row.label, row.target)
    return list(records.values())


def list_images(
    root: Path,
    class_count: int,
    labels: Path | None = None,
    labelled: bool = True,
    class_names: list[str] | None = None,
) -> Listing:
    """The images under ``root``, labelled by the file ``labels``, or else by their class directories if they have any.

    Of a ``root`` that is divided into splits, one split is listed, unless ``labels`` selects the images.
    """
    directory = select_split(root) if labels is None else root
    names = list_image_names(directory)
    notes = [] if directory == root else [f"The images are those of the split {directory.name}/."]
    top_level_names = [name for name in names if "/" not in name]
    if labels is not None:
        records = _label_from_file(directory, names, read_labels(labels, class_count, class_names), class_count)
        if len(records) < len(names):
            notes.append(f"{len(names) - len(records)} of the directory's images are not in the labels file.")
    elif not labelled or len(top_level_names) == len(names):
        records = [Record(directory / name, name) for name in names]
    elif top_level_names:
        raise ValueError(
            f"{directory / top_level_names[0]} is in no class directory. Move it, or pass --labels or --no-labels."
        )
    else:
        indices = get_directory_labels(list_class_directories(directory), class_count, directory, class_names)
        records = [Record(directory / name, name, indices[name.split("/")[0]]) for name in names]
        if class_names is None and len(indices) == class_count:
            class_names = sorted(indices, key=indices.__getitem__)
    wordnet_ids = list(get_wordnet_indices(class_count))
    if wordnet_ids and (class_names is None or class_names[-len(wordnet_ids) :] == wordnet_ids):
        class_names = get_imagenet_names(class_count)
    records.sort(key=lambda record: (record.label or 0, record.name))
    return Listing(directory, records, class_names, notes)
