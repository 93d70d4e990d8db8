"""From an evaluator's predictions to a report."""

from collections.abc import Container
from statistics import fmean

from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.checks import run_checks
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.victim import describe_model
from usmm_lightning.reporting.report import Cell, TransferReport


def build_report(
    evaluator: Evaluator, table: PredictionTable, seed: int | None = None, seen_surrogates: Container[str] = ()
) -> TransferReport:
    sources, settings, diagnostics = evaluator.sources, evaluator.get_settings(), evaluator.diagnostics
    if len(table) and any(source.info.targeted for source in sources) and (table.targets == table.labels).all():
        raise ValueError("The targets equal the labels, so a targeted attack would help the model. Check target_key.")
    models = {name: describe_model(victim.model, victim.fingerprints) for name, victim in evaluator.victims.items()}
    attacks = {source.attack_name: item for source, item in zip(sources, settings, strict=True)}
    report = TransferReport([], {}, attacks, models, seed, diagnostics.labelled, list(diagnostics.notes))
    for index, source in enumerate(sources):
        surrogate = source.surrogate_name
        for column, name in enumerate(evaluator.victims):
            counts = table.select_cell(index, column).count(source.info.targeted)
            flags = evaluator.is_white_box(index, name), surrogate in seen_surrogates
            report.cells.append(Cell(source.attack_name, surrogate, name, *flags, counts))
        is_name_taken = models.get(surrogate, source.description) != source.description
        models[f"{surrogate} (surrogate)" if is_name_taken else surrogate] = source.description
    budgets = group_by_budget(settings)
    for column, name in enumerate(evaluator.victims):
        for rank, (budget, indices) in enumerate(budgets.items()):
            transferred = [index for index in indices if not evaluator.is_white_box(index, name)]
            outcomes = table.select_worst_case(covered := transferred or indices, column, settings)
            counts, by_class = outcomes.count(), outcomes.count_by_class().values()
            targeted = {sources[i].info.targeted for i in covered if sources[i].info.kind != "noise"} == {True}
            class_mean = fmean(c.rate("robust_acc") for c in by_class) if by_class and diagnostics.labelled else None
            threat_model = "transfer" if transferred else "white-box"
            report.headlines.append(Headline(name, threat_model, *budget, counts, covered, targeted, class_mean))
            if transferred and counts.n and not rank:
                report.worst_case[name] = counts
    report.notes += [
        f"{name} is at chance on clean images: the labels or preprocessing probably do not match it."
        for name in evaluator.find_victims_at_chance(table)
    ]
    report.checks = run_checks(diagnostics, sources, table, report.headlines)
    report.predictions, report.examples = table, evaluator.examples
    return report
