"""Figures of a report. Names are drawn with ``parse_math=False``, so that a dollar sign stays text."""

from collections import defaultdict

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from usmm_lightning.evaluation.gallery import Example
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.reporting.results import Results

MAX_CURVES = 48


def to_rgb(image: Tensor) -> Tensor:
    """The first three channels, or the first one in gray if there are fewer."""
    return image[:3].float() if len(image) >= 3 else image[:1].float().expand(3, -1, -1)


def overlay_heatmap(image: Tensor, heat: Tensor) -> Tensor:
    colors = torch.from_numpy(colormaps["turbo"](heat.numpy())[..., :3]).permute(2, 0, 1)
    return (to_rgb(image) + colors.float()) / 2


def plot_examples(report: Results, examples: list[Example]) -> Figure:
    """A row for each example: clean image, perturbation and adversarial image, with each victim's prediction."""
    figure = Figure(figsize=(9, (2.6 + 0.2 * len(report.victims)) * len(examples)), layout="constrained")
    for index, (axes, example) in enumerate(
        zip(figure.subplots(len(examples), 3, squeeze=False), examples, strict=True)
    ):
        before, after = (
            "\n".join(f"{victim}: {report.get_class_name(pair[side])}" for victim, pair in example.predictions.items())
            for side in (0, 1)
        )
        panels = (
            ("Clean", example.clean, before),
            ("Perturbation, magnified", example.magnified(), f"{example.attack} on {example.surrogate}"),
            ("Adversarial", example.adversarial, after),
        )
        for axis, (title, image, caption) in zip(axes, panels, strict=True):
            axis.imshow(to_rgb(image).permute(1, 2, 0).numpy())
            axis.set(xticks=[], yticks=[], title=title if not index else "")
            axis.set_xlabel(caption, fontsize=9, parse_math=False)
    return figure


def plot_eps_curves(report: Results) -> Figure | None:
    """Robust accuracy against ``eps``, a panel per victim, for attacks that were run at several budgets."""
    curves: dict[tuple[str, str, str], list[tuple[float, Counts]]] = defaultdict(list)
    for cell in report.cells:
        settings = report.attacks.get(cell.attack, {})
        if "eps" in settings:
            other_settings = repr({key: value for key, value in settings.items() if key != "eps"})
            label = f"{settings['method']} on {cell.surrogate}{'*' if cell.white_box else ''}"
            curves[cell.victim, label, other_settings].append((settings["eps"], cell.counts))
    curves = {key: sorted(points, key=lambda point: point[0]) for key, points in curves.items() if len(points) > 1}
    if not curves or len(curves) > MAX_CURVES:
        return None
    victims = list(dict.fromkeys(victim for victim, *_ in curves))
    figure = Figure(figsize=(3.6 * len(victims), 3.4), layout="constrained")
    axes = dict(zip(victims, figure.subplots(1, len(victims), sharey=True, squeeze=False)[0], strict=True))
    for (victim, label, _), points in curves.items():
        budgets = [0, *(255 * eps for eps, _ in points)]
        rates = [(points[0][1], "clean_acc"), *((counts, "robust_acc") for _, counts in points)]
        axes[victim].plot(budgets, [100 * counts.rate(rate) for counts, rate in rates], marker="o", label=label)
        low, high = zip(*((100 * bound for bound in counts.interval(rate)) for counts, rate in rates), strict=True)
        axes[victim].fill_between(budgets, low, high, alpha=0.12)
    for victim, axis in axes.items():
        axis.set(xlabel="eps, in 255ths", ylim=(0, 100))
        axis.set_title(victim, fontsize=10, parse_math=False)
        for text in axis.legend(fontsize=7).get_texts():
            text.set_parse_math(False)
    figure.axes[0].set_ylabel("robust accuracy, %")
    return figure
