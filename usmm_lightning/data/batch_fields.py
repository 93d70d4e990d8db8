"""Finding images and labels in a batch, and making a new batch with other images."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from torch import Tensor

Key = str | int | list[str | int] | tuple[str | int, ...]
Path = tuple[Any, ...]

_IMAGE_NAMES = ("image", "images", "img", "imgs", "pixel_values", "x", "input", "inputs")
_LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class", "cls")


def _get_children(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node)
    if is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in fields(node)}
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return {}


def iterate_tensors(node: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
    for key, child in _get_children(node).items():
        yield from iterate_tensors(child, (*path, key))


def _resolve_key(batch: Any, key: Key, argument: str) -> Path:
    """A user's key as a path; namedtuples take positions as well as names."""
    path, node = [], batch
    for step in key if isinstance(key, list | tuple) else [key]:
        children = _get_children(node)
        if isinstance(node, tuple | list) and isinstance(step, int) and -len(node) <= step < len(node):
            step = list(children)[step]
        if step not in children:
            raise ValueError(f"{argument}={key!r} is not in the batch, which has {_describe_batch(batch)}.")
        path.append(step)
        node = children[step]
    return tuple(path)


def _describe_batch(batch: Any) -> str:
    entries = [
        f"{list(path) if len(path) != 1 else path[0]!r}: {tuple(t.shape)}" for path, t in iterate_tensors(batch, ())
    ]
    return ", ".join(entries) or f"no tensors ({type(batch).__name__})"


def get_value(batch: Any, path: Path) -> Any:
    for key in path:
        batch = _get_children(batch)[key]
    return batch


def replace_value(batch: Any, path: Path, value: Any) -> Any:
    """A batch like ``batch`` with ``value`` at ``path``. The original is not changed."""
    if not path:
        return value
    key, children = path[0], _get_children(batch)
    children[key] = replace_value(children[key], path[1:], value)
    if isinstance(batch, tuple):
        return type(batch)(*children.values()) if hasattr(batch, "_fields") else tuple(children.values())
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return children
    changed = copy.copy(batch)
    if isinstance(changed, MutableMapping | MutableSequence):
        changed[key] = children[key]
    else:
        setattr(changed, key, children[key])
    return changed


@dataclass(frozen=True)
class BatchFields:
    """One set of images in a batch. A ``CombinedLoader``'s batch has one for each loader."""

    path: Path
    images: Tensor
    labels: Tensor | None
    targets: Tensor | None


@dataclass(frozen=True)
class BatchReader:
    image_key: Key | None = None
    label_key: Key | None = None
    target_key: Key | None = None

    def find_fields(self, batch: Any) -> list[BatchFields]:
        if self.image_key is not None:
            paths = [_resolve_key(batch, self.image_key, "image_key")]
        else:
            paths = list(self._find_image_paths(batch, (), batch))
        if not paths:
            raise ValueError(
                f"There are no images shaped (N, C, H, W) in the batch, which has {_describe_batch(batch)}. "
                "Load them in that shape; volumes and videos must be split into 2-D images."
            )
        targets = (
            None if self.target_key is None else get_value(batch, _resolve_key(batch, self.target_key, "target_key"))
        )
        entries = [BatchFields(path, get_value(batch, path), self._find_labels(batch, path), targets) for path in paths]
        return [group for group in entries if group.labels is not None] or entries

    def _find_image_paths(self, node: Any, path: Path, batch: Any) -> Iterator[Path]:
        if isinstance(node, Tensor) and node.ndim == 4:
            yield path
        children = _get_children(node)
        images = [key for key, child in children.items() if isinstance(child, Tensor) and child.ndim == 4]
        images = [key for key in images if children[key].is_floating_point()] or images
        if images:
            yield (*path, self._select_path([(key,) for key in images], _IMAGE_NAMES, "image", batch)[0])
        else:
            for key, child in children.items():
                yield from self._find_image_paths(child, (*path, key), batch)

    def _find_labels(self, batch: Any, images: Path) -> Tensor | None:
        if self.label_key is not None:
            labels: Tensor = get_value(batch, _resolve_key(batch, self.label_key, "label_key"))
            return labels
        rows = len(get_value(batch, images))
        # Look beside the images, and further out only if no other images there could own the labels.
        for depth in reversed(range(len(images))):
            tensors = dict(iterate_tensors(get_value(batch, images[:depth]), images[:depth]))
            candidates = {path: t for path, t in tensors.items() if t.ndim in (1, 2) and len(t) == rows}
            others = [path for path, t in tensors.items() if t.ndim == 4 and path[:-1] != images[:-1]]
            if depth < len(images) - 1 and others:
                break
            if images[depth] == 0 and (second := (*images[:depth], 1)) in candidates:
                return candidates[second]  # the (images, labels, ...) convention
            if candidates:
                return candidates[self._select_path(list(candidates), _LABEL_NAMES, "label", batch)]
        return None

    @staticmethod
    def _select_path(paths: list[Path], names: tuple[str, ...], kind: str, batch: Any) -> Path:
        named = [path for path in paths if str(path[-1]).lower() in names] or paths
        if len(named) > 1:
            raise ValueError(
                f"Cannot infer which entry holds the {kind}s; the batch has {_describe_batch(batch)}. Pass {kind}_key=."
            )
        return named[0]
