"""Transfer success for each attack, against passes and against seconds. Finished work is cached in --work.

An attack is PRESET[:COPIES][,NAME=VALUE...], or one of the peers' rows. Add +bf16 to one of ours to search in bfloat16,
which is emulated on a processor without it. A surrogate is a name, or several joined by + for an ensemble.
"""

import argparse
import ast
import random
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from emulation import EmulatedBfloat16
from images import load_split
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from peers import peer_attack
from timing import has_bf16
from torch import Tensor

from usmm_lightning import Attack, Classifier, Ensemble, make_attack
from usmm_lightning.models.chunks import compute_logits

VICTIMS = {
    "Inc-v3": "inception_v3.tv_in1k",
    "IncRes-v2": "inception_resnet_v2.tf_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
    "ViT-B": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
# Class name, settings equal to ours, passes, and batch size. Admix takes partners from its batch.
PEERS = {
    "torchattack-bsr": ("BSR", {}, 200, 1),
    "torchattack-admix-1": ("Admix", {"size": 1}, 50, 5),
    "torchattack-dim": ("DIFGSM", {"resize_rate": 1.1, "diversity_prob": 0.7}, 10, 5),
    "torchattack-tim": ("TIFGSM", {"kern_len": 7}, 10, 5),
}
GROUP_SIZE, BF16_SUFFIX, DEFAULT_EPS = 10, "+bf16", 16
TARGET_OFFSET = 501  # Adjacent ImageNet classes are similar, so a distant index is an unrelated class.
load_pretrained = cache(Classifier.pretrained)


@cache
def load_frozen(name: str, dtype: torch.dtype | None = None) -> Classifier:
    if "+" in name:
        return Ensemble([load_frozen(member, dtype) for member in name.split("+")])
    return load_pretrained(name).frozen(dtype)


def build_attack(name: str, **options) -> Attack:
    method, *assignments = name.removesuffix(BF16_SUFFIX).replace("admix-1", "admix,mixes=1").split(",")
    preset, _, copies = method.partition(":")
    options |= {key: ast.literal_eval(value) for key, value in (item.split("=") for item in assignments)}
    return make_attack(preset, **options, **({"copies": int(copies)} if copies else {}))


def build_peer_attack(name: str, surrogate: str, **options):
    import torchattack

    class_name, settings, _, _ = PEERS[name]
    return peer_attack(getattr(torchattack, class_name), load_pretrained(surrogate), **settings, **options)


def generate_examples(name: str, arguments: argparse.Namespace, x: Tensor, y: Tensor, start: int) -> Tensor:
    group = slice(start, start + GROUP_SIZE)
    if name == "clean":
        return x[group]
    if name in PEERS:
        attack, batch_size = build_peer_attack(name, arguments.surrogate), PEERS[name][3]
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(start)
        return torch.cat(list(map(attack, x[group].split(batch_size), y[group].split(batch_size)))).detach()
    dtype = torch.bfloat16 if name.endswith(BF16_SUFFIX) else torch.float32 if arguments.float32 else None
    model = load_frozen(arguments.surrogate, dtype)
    attack = build_attack(name, eps=arguments.eps / 255, targeted=arguments.targeted)
    with EmulatedBfloat16() if dtype == torch.bfloat16 and not has_bf16() else nullcontext():
        if dtype and any(member.module.get_variant(x).dtype != dtype for member in getattr(model, "members", [model])):
            raise SystemExit(f"{arguments.surrogate} does not run in {dtype}. Choose another surrogate.")
        labels, generator = get_goal_labels(y[group], arguments), torch.Generator().manual_seed(start)
        return attack(model, x[group], labels, classes=y[group], partners=(x, y), generator=generator)


def get_goal_labels(y: Tensor, arguments: argparse.Namespace) -> Tensor:
    return (y + TARGET_OFFSET) % 1000 if arguments.targeted else y


def load_or_compute(path: Path, compute, *arguments) -> Tensor:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(*arguments), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path)


def compute_successes(name: str, arguments: argparse.Namespace, x: Tensor, y: Tensor) -> Tensor:
    """Return whether the attack succeeds, for each (image, victim)."""
    setting = f"{arguments.split}-eps{arguments.eps}{'-targeted' if arguments.targeted else ''}"
    directory = arguments.work / setting / f"{arguments.surrogate}{'-float32' if arguments.float32 else ''}" / name
    dtype = torch.float32 if arguments.float32 else None

    def predict_group(start: int) -> Tensor:
        examples = load_or_compute(directory / f"{start}.pt", generate_examples, name, arguments, x, y, start)
        logits = [compute_logits(load_frozen(victim, dtype), examples) for victim in VICTIMS.values()]
        return torch.stack(logits, 1).argmax(2)

    starts = range(0, len(x), GROUP_SIZE)
    predictions = torch.cat([load_or_compute(directory / f"{i}.predictions.pt", predict_group, i) for i in starts])
    return (predictions == get_goal_labels(y, arguments)[:, None]) == arguments.targeted


def compute_half_width(percent: Tensor) -> float:
    """Return half of the mean's 95% interval. It is over images, since an image's victims are not independent."""
    return round(1.96 * float(percent.mean(1).std()) / len(percent) ** 0.5, 1)


def summarize_attack(name: str, arguments: argparse.Namespace, successes: Tensor, baseline: Tensor | None) -> dict:
    percent, passes = 100 * successes.float(), PEERS[name][2] if name in PEERS else 0
    if name not in ("clean", *PEERS):
        passes = build_attack(name, targeted=arguments.targeted).passes * len(arguments.surrogate.split("+"))
    row = {"surrogate": arguments.surrogate, "attack": name, "n": len(percent), "passes": passes}
    row |= dict(zip(VICTIMS, percent.mean(0).round().tolist(), strict=True))
    row |= {"mean": round(float(percent.mean()), 1), "±": compute_half_width(percent)}
    if baseline is not None:
        difference = percent - 100 * baseline.float()
        row |= {"difference": round(float(difference.mean()), 1), "± difference": compute_half_width(difference)}
    return row


def measure_seconds_per_pass(name: str, surrogate: str, x: Tensor, y: Tensor) -> float:
    """Time a shortened attack, after a warm-up run."""
    if name in PEERS:
        _, _, passes, batch_size = PEERS[name]
        run = partial(build_peer_attack(name, surrogate, steps=2), x[:batch_size], y[:batch_size])
        pass_count = batch_size * passes // 5
    else:
        attack = build_attack(name)
        options = {"samples": 2, "steps": 1} if hasattr(attack, "samples") else {}
        attack = replace(attack, **options)
        # Enough steps that one-off work, such as storing clean features, does not dominate.
        attack = replace(attack, steps=min(attack.steps, max(1, 10 * attack.steps // attack.passes)))
        run, pass_count = partial(attack, load_frozen(surrogate), x[:4], y[:4]), 4 * attack.passes
    run()
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) / pass_count


def plot_table(table: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    methods = table.attack.str.replace(r":\d+$", "", regex=True)
    is_main_surrogate = table.surrogate == table.surrogate.mode()[0]
    suffixes = " from " + table.surrogate.str.replace(r"_patch.*|\..*", "", regex=True)
    table = table.assign(method=methods.where(is_main_surrogate, methods + suffixes))
    for axis, cost in zip(figure.subplots(1, 2, sharey=True), ("passes", "seconds"), strict=True):
        for index, (method, rows) in enumerate(table.sort_values(["method", "passes"]).groupby("method")):
            marker = "os^xD"[index // 10 % 5]  # Colours repeat after ten.
            axis.errorbar(rows[cost], rows["mean"], rows["±"], label=method, marker=marker, elinewidth=0.4)
        axis.set(xscale="log", xlabel=f"{cost} per image")
        axis.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    figure.axes[0].set_ylim(top=100.5)  # A normal interval can extend beyond 100%.
    figure.axes[0].set_ylabel("mean success on five victims, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=9)
    figure.savefig(path, dpi=90)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ImageNet images, in directories named by WordNet id")
    parser.add_argument("--attacks", nargs="+", default=[])
    parser.add_argument("--against", metavar="ATTACK", help="add each attack's difference from this, paired by image")
    parser.add_argument("--surrogate", default="resnet18.tv_in1k")
    parser.add_argument("--eps", type=int, default=DEFAULT_EPS, help="the budget, in units of 1/255")
    parser.add_argument("--targeted", action="store_true", help=f"aim at class (label + {TARGET_OFFSET}) mod 1000")
    parser.add_argument("--split", choices=["tune", "report"], default="report")
    parser.add_argument("--images", type=int, choices=range(GROUP_SIZE, 1001, GROUP_SIZE), default=100, metavar="N")
    parser.add_argument("--float32", action="store_true", help="search and score in float32, not the default precision")
    parser.add_argument("--work", type=Path, default=Path("runs/strength"))
    parser.add_argument("--table", type=Path, metavar="CSV", help="add the rows to this file")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="time each row of the table, and plot it")
    arguments = parser.parse_args(command_line)
    if (arguments.targeted or arguments.eps != DEFAULT_EPS) and {*arguments.attacks, arguments.against} & {*PEERS}:
        parser.error(f"the peers' rows require --eps {DEFAULT_EPS} and no --targeted")
    x, y = load_split(arguments.data, arguments.split, arguments.images)
    baseline = compute_successes(arguments.against, arguments, x, y) if arguments.against else None
    table = pd.DataFrame(
        summarize_attack(name, arguments, compute_successes(name, arguments, x, y), baseline)
        for name in arguments.attacks
    )
    print(table.to_markdown(index=False), flush=True)
    if arguments.table:
        if arguments.table.exists():
            table = pd.concat([pd.read_csv(arguments.table), table])
        table = table.drop_duplicates(["surrogate", "attack"], keep="last")
        table.to_csv(arguments.table, index=False)
    if arguments.plot:
        table = table[table.passes > 0]
        rates = [measure_seconds_per_pass(row.attack, row.surrogate, x, y) for row in table.itertuples()]
        table = table.assign(seconds=table.passes * rates)
        print(table[["surrogate", "attack", "passes", "seconds"]].to_markdown(index=False))
        plot_table(table, arguments.plot)


if __name__ == "__main__":
    main()
