"""What the terminal and HTML reports lead with."""

from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.reporting.results import Results

WEAKEST_CLASS_COUNT, MIN_CLASS_IMAGES = 5, 5


def describe_headline(report: Results, headline: Headline) -> str:
    scope = f"{headline.threat_model}, {headline.budget}, n = {headline.counts.n}"
    if not headline.counts.n:
        return f"{headline.victim}: robust accuracy is undefined ({scope})."
    clean = f"; {headline.clean_accuracy:.1%} clean" if report.labelled else ""
    measure = "worst-case accuracy" if report.labelled else "of predictions unchanged"
    low, high = (100 * bound for bound in headline.interval)
    return f"{headline.victim}: {headline.robust_accuracy:.1%} {measure} [{low:.1f}, {high:.1f}]{clean} ({scope})."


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
    lines = [describe_headline(report, headline) for headline in report.headlines]
    failed = [f"  {check.name}: {check.message}" for check in report.checks if not check.passed]
    if report.checks:
        lines += [f"{len(failed)} of {len(report.checks)} checks failed:" if failed else "All checks passed.", *failed]
    for victim, classes in find_weakest_classes(report).items():
        rates = (f"{name} {counts.rate('robust_acc'):.0%} (n = {counts.n})" for name, counts in classes)
        lines.append(f"Weakest classes of {victim}: {', '.join(rates)}.")
    return lines
