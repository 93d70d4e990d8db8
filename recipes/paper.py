"""Table 1 and Figures 2 and 4 to 8 of the US-MM paper (arXiv:2311.12051).

    python recipes/paper.py table IMAGES --surrogates Res50 --images 10
    python recipes/paper.py figures IMAGES --surrogates Res18 --images 10

Those sizes suit a CPU; the defaults are the paper's and need a GPU. Finished batches are kept in --out, so a run
resumes, and a larger --images adds to a smaller one.
"""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import t
from timm.data import ImageNetInfo
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from tqdm.auto import tqdm

from usmm_lightning import DIM, SIM, SIMMM, SIT, TIM, USM, USMM, Admix, Attack, Classifier, transfer_report

VICTIMS = {
    "Inc-v3": "inception_v3.tv_in1k",
    "VGG16": "vgg16.tv_in1k",
    "Res50": "resnet50.tv_in1k",
    "Dense121": "densenet121.tv_in1k",
    "Inc-v4": "inception_v4.tf_in1k",
    "IncRes-v2": "inception_resnet_v2.tf_in1k",
}
MODELS = VICTIMS | {"Res18": "resnet18.tv_in1k"}
TABLE = {"DIM": DIM(), "TIM": TIM(), "SIM": SIM(), "SIT": SIT(), "Admix": Admix(), "US-MM": USMM()}
SCALES = (1, 3, 5, 8, 12)
# For each figure: its x axis, and an attack at each point of each curve. Figure 2 is the SIM curve of Figure 6.
FIGURES = {
    "4": ("lower bound", {"USM": {low: USM(scale_range=(low, 0.75)) for low in (0.0, 0.1, 0.2, 0.3)}}),
    "5": ("upper bound", {"USM": {high: USM(scale_range=(0.1, high)) for high in (0.5, 0.75, 1.0)}}),
    "6": ("scales", {"SIM": {m: SIM(scales=m) for m in SCALES}, "USM": {m: USM(scales=m) for m in SCALES}}),
    "7": ("mix range", {"US-MM": {r: USMM(mix_range=r) if r else USM() for r in (0, 0.25, 0.5, 0.8)}}),
    "8": ("mixing", {"on SIM's scales": {"Admix": Admix(), "SIM-MM": SIMMM()}}),
    "gradient": (
        "gradient taken",
        {
            name: {"through the copy": kind(at_copy=False), "at the copy": kind(at_copy=True)}
            for name, kind in {"Admix": Admix, "US-MM": USMM, "SIM": SIM, "SIM-12": partial(SIM, scales=12)}.items()
        },
    ),
}
PARTNER_COUNT = 64
KEYS = ["group", "method", "setting"]


def load_shuffled_images(directory: Path, size: int) -> Subset:
    prepare = v2.Compose([v2.Resize(size), v2.CenterCrop(size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    images, wordnet_ids = ImageFolder(directory, prepare), ImageNetInfo().label_names()
    images.target_transform = [wordnet_ids.index(name) for name in images.classes].__getitem__
    return Subset(images, torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).tolist())


def create_loader(images: Subset, count: int, batch_size: int) -> DataLoader:
    return DataLoader(Subset(images, range(min(count, len(images)))), batch_size)


def measure_attacks(attacks: dict[tuple, Attack], arguments: argparse.Namespace) -> pd.DataFrame:
    """A row for each group, attack, surrogate, victim and batch. Scoring batches apart lets attacks be paired."""
    images = load_shuffled_images(arguments.data, arguments.size)
    partners = tuple(next(iter(create_loader(images, PARTNER_COUNT, PARTNER_COUNT))))
    surrogates = {name: Classifier.pretrained(MODELS[name]).frozen() for name in arguments.surrogates}
    victims = {name: Classifier.pretrained(model) for name, model in VICTIMS.items()}
    # Named by their settings, so that the table and the figures share what they have in common.
    names = pd.DataFrame([(*key, str(a.settings())) for key, a in attacks.items()], columns=[*KEYS, "attack"])
    batches = [
        transfer_report(
            DataLoader(TensorDataset(*batch), arguments.batch_size),
            surrogates=surrogates,
            victims=victims,
            attack=dict(zip(names.attack, attacks.values(), strict=True)),
            partners=partners,
            resume_dir=arguments.out / "batches",
            progress=False,
        )
        .to_frame()
        .assign(batch=index)
        for index, batch in enumerate(tqdm(create_loader(images, arguments.images, arguments.batch_size)))
    ]
    return names.merge(pd.concat(batches)).assign(success=lambda cells: 100 * cells.success_rate)


def summarise_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Success in %. The mean leaves out the white-box victim, and the gap is to the best mean of the group.

    Each ± is half of a 95% t interval over batches; the gap's is paired.
    """
    rows = ["surrogate", *KEYS]
    by_batch = cells[~cells.white_box].pivot_table("success", rows, "batch", sort=False)
    leaders = by_batch.mean(axis=1).groupby(rows[:2]).idxmax()
    best = by_batch.loc[[leaders[row[:2]] for row in by_batch.index]].to_numpy()
    summary = cells.pivot_table("success", rows, "victim", sort=False).assign(n=cells.groupby("batch").n.first().sum())
    for name, values in (("mean", by_batch), ("gap", by_batch - best)):
        summary[name] = values.mean(axis=1)
        summary[f"± {name}"] = values.sem(axis=1) * t.ppf(0.975, values.shape[1] - 1)
    in_given_order = cells[rows].drop_duplicates().merge(summary.reset_index())
    return in_given_order.sort_values("surrogate", kind="stable")


def plot_results(results: pd.DataFrame, path: Path) -> None:
    panels = results.groupby("group", sort=False)
    row_count, column_count = -(-len(panels) // 3), min(len(panels), 3)
    drawing = Figure(figsize=(4 * column_count, 3.2 * row_count), layout="constrained")
    for index, (figure, panel) in enumerate(panels, 1):
        axis = drawing.add_subplot(row_count, column_count, index, xlabel=FIGURES[figure][0], ylabel="mean success, %")
        for (method, surrogate), line in panel.groupby(["method", "surrogate"], sort=False):
            label = f"{method}, {surrogate}"
            axis.errorbar(line.setting, line["mean"], line["± mean"], marker="o", elinewidth=0.5, label=label)
        axis.legend(title=f"Figure {figure}" if figure.isdigit() else None, fontsize=8)
    drawing.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["table", "figures"])
    parser.add_argument("data", type=Path, help="WordNet-id directories of ImageNet images")
    parser.add_argument("--surrogates", nargs="+", choices=MODELS, help="the paper's by default")
    parser.add_argument("--only", nargs="+", help=f"of the table, {' '.join(TABLE)}; of figures, {' '.join(FIGURES)}")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--size", type=int, default=299)
    parser.add_argument("--batch-size", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    arguments = parser.parse_args()
    parts, surrogates = (TABLE, VICTIMS) if arguments.job == "table" else (FIGURES, ["Inc-v3"])
    if not set(arguments.only or ()) <= set(parts):
        parser.error(f"--only takes any of {', '.join(parts)}.")
    if min(arguments.images, len(ImageFolder(arguments.data))) % arguments.batch_size:
        parser.error("Batches must be equal, so make --images a multiple of --batch-size.")
    arguments.surrogates = arguments.surrogates or list(surrogates)
    if arguments.job == "table":
        attacks = {("table", name, "default"): TABLE[name] for name in arguments.only or TABLE}
    else:
        attacks = {
            (figure, method, str(setting)): attack
            for figure in arguments.only or FIGURES
            for method, curve in FIGURES[figure][1].items()
            for setting, attack in curve.items()
        }
    results = summarise_cells(measure_attacks(attacks, arguments)).round(1)
    results.to_csv(arguments.out / f"{arguments.job}.csv", index=False)
    if arguments.job == "figures":
        plot_results(results, arguments.out / "figures.png")
    print(results.to_markdown(index=False))
