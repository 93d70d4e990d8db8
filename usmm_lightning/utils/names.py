"""Unique names."""

from collections.abc import Iterable


def deduplicate_names[T](items: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the items by name. A repeated name gets the suffix ``_2``, ``_3`` and so on."""
    named: dict[str, T] = {}
    for name, item in items:
        unique_name, number = name, 1
        while unique_name in named:
            number += 1
            unique_name = f"{name}_{number}"
        named[unique_name] = item
    return named


def to_log_keys(names: Iterable[str]) -> list[str]:
    """Return distinct keys without a slash, which would make ModelCheckpoint create a directory."""
    return list(deduplicate_names((name.replace("/", "-"), None) for name in names))
