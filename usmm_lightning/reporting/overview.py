"""What every format leads with: the headlines, the verdict and the failed checks."""

from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.reporting.results import Results

WEAKEST_CLASS_COUNT, MIN_CLASS_IMAGES = 5, 5


def describe_measure(report: Results, headline: Headline) -> str:
    if headline.targeted:
        return f"{'accuracy' if report.labelled else 'of predictions unchanged'} under targeted attacks only"
    return "worst-case accuracy" if report.labelled else "of predictions unchanged"


def format_headline(report: Results, headline: Headline) -> str:
    """The verdict is on the same line, so that no search or ``head`` shows the figure without it."""
    name = headline.victim if report.is_conclusive else f"(inconclusive) {headline.victim}"
    scope = f"{headline.threat_model}, {headline.budget}, n = {headline.counts.n}"
    if not headline.counts.n:
        return f"{name}: robust accuracy is undefined ({scope})."
    low, high = (100 * bound for bound in headline.interval)
    figures = [f"{headline.robust_accuracy:.1%} {describe_measure(report, headline)} [{low:.1f}, {high:.1f}]"]
    if headline.mean_class_accuracy is not None:
        figures.append(f"{headline.mean_class_accuracy:.1%} mean over classes")
    if report.labelled:
        figures.append(f"{headline.clean_accuracy:.1%} clean")
    return f"{name}: {'; '.join(figures)} ({scope})."


def format_checks(report: Results) -> list[str]:
    """Return the verdict as a sentence, followed by each failed check."""
    if reasons := report.find_inconclusive_reasons():
        verdict = f"The audit is inconclusive, and the accuracy may be far too high: {', '.join(reasons)}."
    elif report.failed_checks:
        verdict = f"The audit is conclusive, but {len(report.failed_checks)} of {len(report.checks)} checks failed."
    else:
        verdict = "All checks passed."
    return [verdict, *(f"{check.name}: {check.message}" for check in report.failed_checks)]


def find_weakest_classes(report: Results) -> dict[str, list[tuple[str, Counts]]]:
    """For each victim at the primary budget, the classes with the lowest worst-case accuracy."""
    weakest: dict[str, list[tuple[str, Counts]]] = {}
    if report.predictions is None or not report.labelled:
        return weakest
    for headline in report.headlines:
        if headline.victim not in weakest:
            by_class = report.get_outcomes(headline).count_by_class().items()
            classes = [(report.get_class_name(label), c) for label, c in by_class if c.n >= MIN_CLASS_IMAGES]
            classes.sort(key=lambda item: item[1].rate("robust_acc"))
            weakest[headline.victim] = classes[:WEAKEST_CLASS_COUNT]
    return {victim: classes for victim, classes in weakest.items() if classes}


def format_overview(report: Results) -> list[str]:
    lines = [format_headline(report, headline) for headline in report.headlines]
    lines.append("\n  ".join(format_checks(report)))
    for victim, classes in find_weakest_classes(report).items():
        rates = (f"{name} {counts.rate('robust_acc'):.0%} (n = {counts.n})" for name, counts in classes)
        lines.append(f"Weakest classes of {victim}: {', '.join(rates)}.")
    return lines
