"""The report's JSON format."""

import json
from dataclasses import asdict
from pathlib import Path

from usmm_lightning.reporting.migrations import FORMAT_VERSION, MIGRATIONS, Document, parse_predictions
from usmm_lightning.reporting.results import Results


def to_json(report: Results) -> str:
    document: Document = {"format_version": FORMAT_VERSION, "is_conclusive": report.is_conclusive} | vars(report)
    del document["examples"]
    if report.predictions is not None:
        columns = document["predictions"] = {name: column.tolist() for name, column in vars(report.predictions).items()}
        columns["image_ids"] = [f"{value:015x}" for value in columns["image_ids"]]  # JavaScript would round integers.
    # Not indented: every prediction would take a line of its own.
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False, default=asdict) + "\n"


def _parse_document(document: Document) -> Results:
    from pydantic import TypeAdapter  # Only loading needs it, and its import is slow.

    for migrate in MIGRATIONS[document["format_version"] - 1 :]:
        document = migrate(document)
    return TypeAdapter(Results).validate_python(document | {"predictions": parse_predictions(document)})


def read_json(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) in range(1, FORMAT_VERSION + 1):
            return _parse_document(document)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path} is not a report saved as JSON ({cause}). Pass the report.json of a run.") from error
    raise ValueError(
        f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade usmm-lightning."
    )
