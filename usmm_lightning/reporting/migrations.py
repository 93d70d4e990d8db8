"""One function for each earlier version of the JSON format, which returns the next version."""

from typing import Any

from usmm_lightning.evaluation.budgets import group_by_budget

Document = dict[str, Any]


def _migrate_version_1(document: Document) -> Document:
    """Derive the headlines from the one worst case, which pooled the budgets and left out the clean image."""
    cells, worst_case = document["cells"], document["worst_case"]
    budget, *_ = group_by_budget([document["attacks"].get(cell["attack"], {}) for cell in cells])
    headlines: list[Document] = []
    for victim in dict.fromkeys(cell["victim"] for cell in cells):
        cell_counts = [cell["counts"] for cell in cells if cell["victim"] == victim]
        counts = worst_case.get(victim, cell_counts[0] if len(cell_counts) == 1 else {})
        counts = counts | {"robust_correct": counts.get("clean_correct", 0) - counts.get("flipped", 0), "on_target": 0}
        headline = {"victim": victim, "threat_model": "transfer" if victim in worst_case else "white-box"}
        headlines.append(headline | budget._asdict() | {"counts": counts, "sources": []})
    return document | {"headlines": headlines, "checks": [], "predictions": None}


MIGRATIONS = [_migrate_version_1]
FORMAT_VERSION = len(MIGRATIONS) + 1
