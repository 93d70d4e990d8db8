"""Whether two headlines measured the same thing, so that only the victims explain their difference."""

import json
from typing import Any

from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.reporting.results import Cell, Results

# The budget is compared on its own, and the chunk size changes only rounding.
IGNORED_SETTINGS = {"eps", "norm", "max_change", "chunk_size"}

Descriptions = dict[str, dict[str, Any]]  # by the name that the report shows


def _describe_attack(report: Results, cell: Cell) -> dict[str, Any]:
    settings = report.attacks[cell.attack]
    description = {key: value for key, value in settings.items() if key not in IGNORED_SETTINGS}
    if AttackInfo.from_settings(settings).kind == "external":  # A function or a directory has little but its name.
        description["name"] = cell.attack
    return description


def _describe_surrogate(report: Results, cell: Cell) -> dict[str, Any]:
    """Whatever follows the victim is described by its role: the automatic pool, and the victim's own weights."""
    model = report.models.get(f"{cell.surrogate} (surrogate)") or report.models[cell.surrogate]
    if "pool" in model:
        return {"pool": model["pool"]}
    hashes, victim_hashes = model.get("sha256", []), report.models[cell.victim]["sha256"]
    description: dict[str, Any] = {"sha256": sorted("victim" if value in victim_hashes else value for value in hashes)}
    if hashes != victim_hashes:
        description |= {key: model.get(key) for key in ("size", "mean", "std", "defense")}
    return description | {"white_box": cell.white_box}


def _describe_sources(report: Results, headline: Headline) -> tuple[Descriptions, Descriptions]:
    victim_cells = [cell for cell in report.cells if cell.victim == headline.victim]
    cells = [victim_cells[source] for source in headline.sources]
    attacks = {cell.attack: _describe_attack(report, cell) for cell in cells}
    return attacks, {cell.surrogate: _describe_surrogate(report, cell) for cell in cells}


def _find_difference(before: Descriptions, after: Descriptions) -> str | None:
    """Names and order do not matter, and neither does an unset option that only one release has."""
    first, second = (
        {json.dumps({k: v for k, v in item.items() if v is not None}, sort_keys=True) for item in side.values()}
        for side in (before, after)
    )
    if first == second:
        return None
    if before.keys() != after.keys():
        return f"{', '.join(before)} against {', '.join(after)}"
    return ", ".join(
        f"{name} has {key}={item.get(key)} against {after[name].get(key)}"
        for name, item in before.items()
        for key in item | after[name]
        if item.get(key) != after[name].get(key)
    )


def _get_targets_by_image(report: Results) -> dict[int, int]:
    table = report.get_predictions()
    return dict(zip(table.get_unique_ids().tolist(), table.targets.tolist(), strict=True))


def check_comparable(baseline: Results, before: Headline, candidate: Results, after: Headline) -> None:
    """Raise a ValueError that names everything but the victim in which ``before`` and ``after`` differ."""
    first, second = _get_targets_by_image(baseline), _get_targets_by_image(candidate)
    sources = _describe_sources(baseline, before), _describe_sources(candidate, after)
    differences = dict(zip(("attacks", "surrogates"), map(_find_difference, *sources), strict=True))
    if str(before.budget) != str(after.budget):
        differences["budget"] = f"{before.budget} against {after.budget}; use the same eps and norm"
    if first.keys() != second.keys():
        differences["images"] = (
            f"{len(first.keys() & second.keys())} in common, of {len(first)} and {len(second)}; use the same files, "
            "labels, resizing and seed, without random augmentation"
        )
    elif first != second and not differences["attacks"] and any(map(baseline.is_targeted, sources[0][0])):
        differences["targets"] = "use the same target for each image"
    if causes := [f"{name} ({text})" for name, text in differences.items() if text]:
        raise ValueError(
            f"The reports are not comparable for {after.victim}: they differ in their {' and '.join(causes)}. "
            "Evaluate both with the same settings."
        )
