"""The labelled images that a command fits surrogates on."""

from argparse import Namespace
from pathlib import Path

from usmm_lightning.cli.arguments import AUTO
from usmm_lightning.data.listing import Listing, Record, find_splits, list_images, select_split


def list_surrogate_data(
    arguments: Namespace, listing: Listing, class_count: int, class_names: list[str] | None
) -> list[Record]:
    """``--surrogate-data``, or the train split of ``--data``, or all of ``listing``. Empty without labels."""
    directory: Path | None
    if arguments.surrogate_data:
        directory = select_split(arguments.surrogate_data, ("train", "val", "test"))
    else:
        has_class_directories = arguments.labels is None and not arguments.no_labels
        directory = find_splits(arguments.data).get("train") if has_class_directories else None
    # The evaluation data's names, so that a directory of one name has one label in both.
    class_names = class_names or listing.class_names
    records = list_images(directory, class_count, class_names=class_names).records if directory else listing.records
    if records[0].label is not None:
        return records
    if AUTO in arguments.surrogates or arguments.surrogate_data:
        raise ValueError(
            f"Surrogates are fitted on labelled images, and {directory or arguments.data} has no labels. "
            "Pass class directories as --surrogate-data."
        )
    return []
