"""The labelled image files that surrogates are fitted on."""

from pathlib import Path

from usmm_lightning.data.listing import Listing, Record, list_images, select_split


def list_surrogate_data(
    root: Path | None, listing: Listing, class_count: int, class_names: list[str] | None, is_required: bool
) -> list[Record]:
    """Return the images of ``root``, preferring its train split, or those of ``listing`` if ``root`` is None.

    Unlabelled images are an error if ``is_required``, and otherwise give an empty list.
    """
    if root is not None:
        directory = select_split(root, ("train", "val", "test"))
        # The evaluation data's names, so that a directory of one name has one label in both.
        listing = list_images(directory, class_count, class_names=class_names or listing.class_names)
    if listing.records[0].label is not None:
        return listing.records
    if is_required:
        raise ValueError(
            f"Surrogates are fitted on labelled images, and {listing.directory} has no labels. "
            "Pass class directories as --surrogate-data."
        )
    return []
