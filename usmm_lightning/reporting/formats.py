"""A report as text: for the terminal, CSV, Markdown and LaTeX."""

__lazy_modules__ = ["pandas"]

import re

import pandas as pd

from usmm_lightning.reporting.frames import build_frame
from usmm_lightning.reporting.overview import format_checks, format_headline, format_overview
from usmm_lightning.reporting.results import Results
from usmm_lightning.reporting.table import Entry, Table

# Styler's own escaping misses the last line, which LaTeX misprints or reads as arguments of the preceding line break.
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
_LATEX_TABLE = r"""%% Needs \usepackage{booktabs,graphicx}
\begin{table}\centering
\caption{%s}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\par\smallskip\raggedright\footnotesize %s
\end{table}
"""


def to_text(report: Results) -> str:
    table = Table.from_report(report)
    rows = [[surrogate, attack, *map(Entry.format, entries)] for surrogate, attack, entries in table.rows]
    body = pd.DataFrame(rows, columns=table.header).to_string(index=False)
    return "\n".join([*format_overview(report), "", table.caption, body, *table.notes])


def to_csv(report: Results) -> str:
    # A leading apostrophe keeps a spreadsheet from running a name as a formula.
    frame = build_frame(report, "cell").replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return str(frame.to_csv(index=False, lineterminator="\n"))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(text.split()))


def to_markdown(report: Results) -> str:
    from tabulate import tabulate  # It is in the report extra.

    table = Table.from_report(report)
    rows = [
        [*map(_escape_markdown, names), *(entry.format("**%s**", r"\*") for entry in entries)]
        for *names, entries in table.rows
    ]
    body = tabulate(rows, list(map(_escape_markdown, table.header)), "github", disable_numparse=True)
    overview = [*(format_headline(report, headline) for headline in report.headlines), *format_checks(report)]
    return (
        "\n\n".join([*map(_escape_markdown, overview), table.caption, body, *map(_escape_markdown, table.notes)]) + "\n"
    )


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def to_latex(report: Results) -> str:
    """Return a ``table`` for a document that loads booktabs and graphicx."""
    table = Table.from_report(report)
    rows, previous_surrogate = [], None
    for surrogate, attack, entries in table.rows:
        rule = "" if previous_surrogate is None else "\\midrule\n"
        group = "" if surrogate == previous_surrogate else rule + _escape_latex(surrogate)
        figures = (entry.format(r"\textbf{%s}", "$^*$", r"{\scriptsize %s}") for entry in entries)
        rows.append([group, _escape_latex(attack), *figures])
        previous_surrogate = surrogate
    style = pd.DataFrame(rows, columns=list(map(_escape_latex, table.header))).style.hide()
    tabular = style.to_latex(column_format="ll".ljust(len(table.header), "r"), hrules=True)
    verdict, *failures = format_checks(report)
    caption = " ".join([table.caption, verdict, *table.notes])
    footer = [*(format_headline(report, headline) for headline in report.headlines), *failures]
    return _LATEX_TABLE % (_escape_latex(caption), tabular.rstrip(), "\\par\n".join(map(_escape_latex, footer)))
