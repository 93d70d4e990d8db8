"""The surrogate x victim table that the terminal, Markdown, LaTeX and HTML show."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from usmm_lightning.evaluation.budgets import assign_budgets
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.reporting.results import Cell, Results, compute_transfer_mean


@dataclass(frozen=True)
class Entry:
    """One figure of the table."""

    rate: float = math.nan
    interval: tuple[float, float] | None = None
    white_box: bool = False
    best: bool = False

    @staticmethod
    def from_counts(counts: Counts | None, rate: str, white_box: bool = False) -> "Entry":
        return Entry(counts.rate(rate), counts.interval(rate), white_box) if counts and counts.n else Entry()

    @property
    def figure(self) -> str:
        return "-" if math.isnan(self.rate) else f"{100 * self.rate:.1f}"

    @property
    def bounds(self) -> str:
        return f"[{100 * self.interval[0]:.0f}, {100 * self.interval[1]:.0f}]" if self.interval else ""

    def format(self, bold: str = "%s", star: str = "*", small: str = "%s") -> str:
        """``bold`` is the template of the best figure, and ``small`` that of the interval."""
        text = bold % self.figure if self.best else self.figure
        if self.white_box:
            text += star
        return f"{text} {small % self.bounds}" if self.interval else text


Row = tuple[str, str, list[Entry]]  # surrogate, attack, and an entry for each victim and the mean


@dataclass(frozen=True)
class Table:
    """What every format shows: success rates with a row per surrogate and attack, and a column per victim."""

    header: list[str]
    rows: list[Row]
    caption: str
    notes: list[str]

    @staticmethod
    def from_report(report: Results) -> "Table":
        rows: list[Row] = []
        targeted_rows: list[Row] = []
        groups: dict[object, list[int]] = defaultdict(list)
        budgets = assign_budgets(report.get_source_settings())
        for budget, ((surrogate, attack), cells) in zip(budgets, report.rows().items(), strict=True):
            name = f"{surrogate} (seen)" if cells[0].seen_in_training else surrogate
            groups[surrogate, budget].append(len(rows))
            rows.append((name, attack, _create_entries(cells, "success_rate")))
            if report.is_targeted(attack):
                targeted_rows.append((name, f"{attack}: on target", _create_entries(cells, "target_rate")))
        for indices in groups.values():
            _mark_best([rows[index][2] for index in indices])
        if len(rows) > 1:
            rows += _create_worst_case_rows(report)
        rows += targeted_rows
        clean = [report.count_clean(victim) for victim in report.victims]
        if report.labelled:
            rows.append(("none", "clean accuracy", [*(Entry.from_counts(c, "clean_acc") for c in clean), Entry()]))
        caption = f"Attack success rate in %, with 95% intervals; n = {max(counts.n for counts in clean)}."
        legend = []
        if any(cell.white_box for cell in report.cells):
            legend.append("* White-box: left out of the mean and the worst case.")
        if any(cell.seen_in_training for cell in report.cells):
            legend.append("(seen) Training also used this surrogate.")
        return Table(["surrogate", "attack", *report.victims, "mean"], rows, caption, legend + report.notes)


def _create_entries(cells: list[Cell], rate: str) -> list[Entry]:
    entries = [Entry.from_counts(cell.counts, rate, cell.white_box) for cell in cells]
    return [*entries, Entry(compute_transfer_mean(cells, rate))]


def _create_worst_case_rows(report: Results) -> list[Row]:
    by_name: dict[str, dict[str, Counts]] = defaultdict(dict)
    has_several_budgets = len({headline.budget for headline in report.headlines}) > 1
    for headline in report.headlines:
        if headline.threat_model == "transfer":
            name = "targeted worst case" if headline.targeted else "worst case"
            by_name[f"{name}, {headline.budget}" if has_several_budgets else name][headline.victim] = headline.counts
    victims = report.victims
    return [
        ("any", name, [*(Entry.from_counts(counts.get(victim), "success_rate") for victim in victims), Entry()])
        for name, counts in by_name.items()
    ]


def _mark_best(rows: list[list[Entry]]) -> None:
    """Mark the highest rate of each column, in place."""
    for index, column in enumerate(zip(*rows, strict=True) if len(rows) > 1 else ()):
        best = max((entry.rate for entry in column if not math.isnan(entry.rate)), default=math.inf)
        for row in rows:
            row[index] = replace(row[index], best=row[index].rate == best)
