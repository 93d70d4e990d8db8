"""One function for each earlier version of the JSON format, which returns the next version."""

from statistics import fmean
from typing import Any

import torch

from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.predictions import PredictionTable

Document = dict[str, Any]


def parse_predictions(document: Document) -> PredictionTable | None:
    if not (columns := document["predictions"]):
        return None
    columns = columns | {"image_ids": [int(value, 16) for value in columns["image_ids"]]}
    return PredictionTable(**{name: torch.tensor(column, dtype=torch.long) for name, column in columns.items()})


def _get_source_settings(document: Document) -> list[Document]:
    sources = dict.fromkeys((cell["surrogate"], cell["attack"]) for cell in document["cells"])
    return [document["attacks"].get(attack, {}) for _, attack in sources]


def _list_victims(document: Document) -> list[str]:
    return list(dict.fromkeys(cell["victim"] for cell in document["cells"]))


def _migrate_version_1(document: Document) -> Document:
    """Derive the headlines from the one worst case, which pooled the budgets and left out the clean image."""
    budget, *_ = group_by_budget(_get_source_settings(document))
    headlines = []
    for victim in _list_victims(document):
        cells = [cell for cell in document["cells"] if cell["victim"] == victim]
        is_transfer = victim in document["worst_case"]
        counts = document["worst_case"].get(victim, cells[0]["counts"] if len(cells) == 1 else {})
        counts = counts | {"robust_correct": counts.get("clean_correct", 0) - counts.get("flipped", 0), "on_target": 0}
        sources = [index for index, cell in enumerate(cells) if not (is_transfer and cell["white_box"])]
        headline = {"victim": victim, "threat_model": "transfer" if is_transfer else "white-box", **budget._asdict()}
        headlines.append(headline | {"counts": counts, "sources": sources})
    return document | {"headlines": headlines, "checks": [], "predictions": None}


def _migrate_version_2(document: Document) -> Document:
    """Mark the automatic pool's surrogates, and derive each headline's ``targeted`` and ``mean_class_accuracy``."""
    surrogates = {cell["surrogate"] for cell in document["cells"]}
    for name in surrogates & {"auto_ensemble", "auto_scratch", "auto_adversarial"}:
        document["models"][name]["pool"] = "auto"
    settings, victims, table = _get_source_settings(document), _list_victims(document), parse_predictions(document)
    for headline in document["headlines"]:
        infos = [AttackInfo.from_settings(settings[source]) for source in headline["sources"]]
        headline["targeted"] = {info.targeted for info in infos if info.kind != "noise"} == {True}
        if table and document["labelled"]:
            outcomes = table.select_worst_case(headline["sources"], victims.index(headline["victim"]), settings)
            rates = [counts.rate("robust_acc") for counts in outcomes.count_by_class().values()]
            headline["mean_class_accuracy"] = fmean(rates) if rates else None
    return document


MIGRATIONS = [_migrate_version_1, _migrate_version_2]
FORMAT_VERSION = len(MIGRATIONS) + 1
