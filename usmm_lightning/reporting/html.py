"""A report as one self-contained HTML page."""

import base64
import io
from collections import defaultdict
from importlib.resources import files

import jinja2
from matplotlib import colormaps
from matplotlib.colors import to_hex
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from usmm_lightning.reporting.figures import overlay_heatmap, plot_eps_curves, to_rgb
from usmm_lightning.reporting.overview import describe_measure, find_weakest_classes, format_checks
from usmm_lightning.reporting.results import Results
from usmm_lightning.reporting.table import Table

THUMBNAIL_SIDE = 224
MAX_EXAMPLES = 24


def _to_data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _encode_thumbnail(image: Tensor) -> str:
    pil_image = to_pil_image((to_rgb(image) * 255).round().byte())
    pil_image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    pil_image.save(content := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return _to_data_url(content, "jpeg")


def to_html(report: Results) -> str:
    curve = None
    if figure := plot_eps_curves(report):
        figure.savefig(content := io.BytesIO(), format="png", dpi=110)
        curve = _to_data_url(content, "png")
    grouped = defaultdict(list)
    for example in report.examples:
        grouped[example.surrogate, example.attack].append(example)
    by_row = list(grouped.values())[:MAX_EXAMPLES]
    template = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        .from_string(template)
        .render(
            report=report,
            table=Table.from_report(report),
            verdict=format_checks(report)[0],
            describe_measure=describe_measure,
            curve=curve,
            galleries=[examples[: max(1, MAX_EXAMPLES // len(by_row))] for examples in by_row],
            shade=lambda rate: to_hex(colormaps["OrRd"](0.65 * rate)),
            thumbnail=_encode_thumbnail,
            overlay_heatmap=overlay_heatmap,
            class_name=report.get_class_name,
            weakest_classes=find_weakest_classes(report),
        )
    )
