"""From an evaluator's predictions to a report."""

from collections.abc import Container

from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.checks import run_checks
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.reporting.report import Cell, TransferReport


def _check_targets(evaluator: Evaluator, table: PredictionTable) -> None:
    if (
        len(table)
        and any(s.get("targeted") for s in evaluator.get_settings())
        and (table.targets == table.labels).all()
    ):
        raise ValueError("The targets equal the labels, so a targeted attack would help the model. Check target_key.")


def build_report(
    evaluator: Evaluator, table: PredictionTable, seed: int | None = None, seen_surrogates: Container[str] = ()
) -> TransferReport:
    _check_targets(evaluator, table)
    infos, settings, summary = (
        [source.info for source in evaluator.sources],
        evaluator.get_settings(),
        evaluator.summary,
    )
    models = {name: victim.describe() for name, victim in evaluator.victims.items()}
    attacks = {info.attack: item for info, item in zip(infos, settings, strict=True)}
    report = TransferReport([], {}, attacks, models, seed, summary.labelled, list(summary.notes))
    for index, info in enumerate(infos):
        for column, (name, victim) in enumerate(evaluator.victims.items()):
            counts = table.select_cell(index, column).count(bool(info.settings.get("targeted")))
            flags = evaluator.is_white_box(index, victim), info.surrogate in seen_surrogates
            report.cells.append(Cell(info.attack, info.surrogate, name, *flags, counts))
        name_is_taken = models.get(info.surrogate, info.description) != info.description
        models[info.surrogate + " (surrogate)" * name_is_taken] = info.description
    budgets = group_by_budget(settings)
    for column, (name, victim) in enumerate(evaluator.victims.items()):
        for rank, (budget, sources) in enumerate(budgets.items()):
            transferred = [source for source in sources if not evaluator.is_white_box(source, victim)]
            counts = table.select_worst_case(transferred or sources, column, settings).count()
            threat_model = "transfer" if transferred else "white-box"
            report.headlines.append(Headline(name, threat_model, *budget, counts, transferred or sources))
            if transferred and counts.n and not rank:
                report.worst_case[name] = counts
        clean_counts = table.select_cell(0, column).count_clean()
        if summary.labelled and summary.class_count and clean_counts.is_at_chance(summary.class_count):
            report.notes.append(
                f"{name} is at chance on clean images: the labels or preprocessing probably do not match it."
            )
    report.checks = run_checks(summary, infos, table, report.headlines)
    report.predictions, report.examples = table, evaluator.examples
    return report
