"""Time per pass and peak memory on the CPU, as ratios from alternating runs.

Needs `pip install --no-deps --ignore-requires-python --group peers`.
"""

import argparse
from functools import partial

import pandas as pd
import torch
import torchattack
import torchattacks
from peers import peer_attack, plain_usmm
from timing import (
    MODELS,
    SMALL,
    Contender,
    create_labelled_batch,
    describe_hardware,
    has_bf16,
    random_batch,
    random_model,
    time_alternately,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from trainers import Module, create_trainer

from usmm_lightning import PRESETS, USMM, AdversarialTransform, USMMCallback
from usmm_lightning.freezing.linear import FrozenLinear


def get_step_count(name: str, rows: int) -> int:
    """Enough for a turn to outlast the clock's noise and the start of a call."""
    return -(-(1920 if name == SMALL else 45) // rows)


def create_own(name, batch, dtype=None, preset=USMM, **options) -> Contender:
    def build():
        model = random_model(name)
        (x, y), partners = random_batch(model, batch), random_batch(model, 8)
        attack = preset(**{"steps": get_step_count(name, batch * options.get("copies", 15))} | options)
        surrogate = model.frozen(dtype)
        return lambda: len(attack(surrogate, x, y, partners=partners)) * attack.passes

    return build


def create_torchattack(name, batch, kind=torchattack.Admix, copies=15, bf16=False, **settings) -> Contender:
    def build():
        model = random_model(name)
        (x, y), steps = random_batch(model, batch), get_step_count(name, batch * copies)
        classes = {"num_classes": model(x[:1]).shape[1]} if kind is torchattack.Admix else {}
        attack = peer_attack(kind, model, **{"steps": steps} | classes | settings)
        if bf16:
            model.to(memory_format=torch.channels_last)
            x = x.contiguous(memory_format=torch.channels_last)
        return torch.autocast("cpu", enabled=bf16)(lambda: len(attack(x, y)) * copies * attack.steps)

    return build


def create_torchattacks(name, batch) -> Contender:
    def build():
        model = random_model(name).requires_grad_(False)
        (x, y), steps = random_batch(model, batch), get_step_count(name, batch * 5)
        attack = torchattacks.SINIFGSM(model, steps=steps)  # It has no Admix; this is its attack with scaled copies.
        return lambda: len(attack(x, y)) * 5 * steps

    return build


def create_literal(name, batch) -> Contender:
    def build():
        model = random_model(name)
        x, y = random_batch(model, batch)
        return lambda: len(plain_usmm(model, x, y, 1, one_batch=False)) * 15

    return build


def create_limit(name) -> Contender:
    """A matrix product in the default precision, counted in passes' worth of arithmetic."""

    def build():
        model = random_model(name).requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            model(random_batch(model, 1)[0])
        layer = nn.Linear(1024, 1024, dtype=torch.bfloat16 if has_bf16() else torch.float32).requires_grad_(False)
        product, matrix = FrozenLinear(layer), layer.weight  # On some processors torch's own is slower.
        return lambda: sum(2 * len(product(matrix)) ** 3 for _ in range(100)) / (2 * counter.get_total_flops())

    return build


def create_peers(name, admix_batches, other_batches) -> dict[str, Contender]:
    admix = {f"torchattack Admix, batch {batch}": create_torchattack(name, batch) for batch in admix_batches}
    return admix | {
        f"torchattacks SINIFGSM, batch {batch}": create_torchattacks(name, batch) for batch in other_batches
    }


def create_fastest_peers(name) -> dict[str, Contender]:
    return create_peers(name, (4, 16), (64, 256)) if name == SMALL else create_peers(name, (1,), (4,))


def get_fastest_time(results, prefix="torchattack") -> float:
    return min(
        result.seconds_per_pass for key, result in results.items() if key.startswith(prefix) and "bf16" not in key
    )


def create_own_rows(name, batch) -> dict[str, Contender]:
    return {"ours": create_own(name, batch)} | (
        {"ours, float32": create_own(name, batch, torch.float32)} if has_bf16() else {}
    )


def measure_detail(arguments):
    """One model against every peer and batch size."""
    name = arguments.models[0] if arguments.models else "ResNet-50"
    contenders = (
        create_own_rows(name, 2)
        | create_peers(name, (1, 2, 8), (1, 4, 8))
        | {"literal Algorithm 1, batch 2": create_literal(name, 2)}
    )
    if has_bf16():
        contenders["torchattack Admix, bf16 and channels-last, batch 1"] = create_torchattack(name, 1, bf16=True)
    results = time_alternately(contenders | {"limit": create_limit(name)}, arguments.rounds)
    for key, result in results.items():
        ratio = result.seconds_per_pass / results["ours"].seconds_per_pass
        yield {name: key, "ms per pass": 1e3 * result.seconds_per_pass, "time / ours": ratio, "peak GB": result.peak_gb}


def measure_models(arguments):
    """Each architecture against the peers at the batch sizes that suit them."""
    for name in arguments.models or MODELS:
        results = time_alternately(
            create_own_rows(name, 64 if name == SMALL else 1)
            | create_fastest_peers(name)
            | {"limit": create_limit(name)},
            arguments.rounds,
        )
        own = results["ours"].seconds_per_pass
        row = {"model": name, "ms per pass": 1e3 * own, "x Admix": get_fastest_time(results, "torchattack Admix") / own}
        row["x fastest peer"] = get_fastest_time(results) / own
        if has_bf16():
            row["the same in float32"] = get_fastest_time(results) / results["ours, float32"].seconds_per_pass
        yield row | {"time / limit": own / results["limit"].seconds_per_pass, "peak GB": results["ours"].peak_gb}


def create_interface_run(interface, name, batch_size, batch_count, attack) -> Contender:
    def build():
        model = random_model(name)
        x, y = create_labelled_batch(model, batch_size * batch_count)
        loader, surrogates = DataLoader(TensorDataset(x, y), batch_size), "live" if "live" in interface else [model]
        # A new callback for each run, so that frozen and live runs both include building their fast copy.
        create_callback = partial(
            USMMCallback, attack=attack, train_attack=attack, surrogates=surrogates, train_fraction=1
        )
        transform = AdversarialTransform(attack, model)
        run = {
            "transform": lambda: [transform(*batch) for batch in loader],
            "training": lambda: create_trainer(create_callback()).fit(Module(model), loader),
            "validation": lambda: create_trainer(create_callback()).validate(Module(model), loader, verbose=False),
        }[interface.split(",")[0]]
        return lambda: (run(), len(x) * attack.passes)[1]

    return build


def measure_interfaces(arguments):
    """Speed over the fastest peer. Trainer rows include start-up, and validation includes scoring."""
    columns = []
    for name in arguments.models or ("ResNet-18", SMALL):
        is_small = name == SMALL
        contenders = {f"call, batch {n}": create_own(name, n, copies=15 if n == 1 or is_small else 1) for n in (1, 64)}
        evaluation = (32 if is_small else 2, 1, USMM())
        training = (*((64, 60) if is_small else (32, 4)), USMM(steps=2, copies=1))  # as short as the default attack
        for kind in ("transform", "training, frozen", "training, live", "validation, frozen", "validation, live"):
            contenders[kind] = create_interface_run(kind, name, *(training if "training" in kind else evaluation))
        results = time_alternately(contenders | create_fastest_peers(name), arguments.rounds)
        ratios = {key: get_fastest_time(results) / results[key].seconds_per_pass for key in contenders}
        columns.append(pd.Series(ratios, name=name))
    return pd.concat(columns, axis=1).reset_index(names="interface")


def measure_presets(arguments):
    """Presets that torchattack also has, on ResNet-18."""
    name = "ResNet-18"
    peer_contenders = {
        "admix": create_torchattack(name, 1),
        "bsr": create_torchattack(name, 1, torchattack.BSR, 20),
        "dim": create_torchattack(name, 4, torchattack.DIFGSM, 1, steps=4, resize_rate=1.1, diversity_prob=0.7),
        "tim": create_torchattack(name, 4, torchattack.TIFGSM, 1, steps=4, kern_len=7),
    }
    for key, peer in peer_contenders.items():
        copies = PRESETS[key]().passes // PRESETS[key]().steps
        own = create_own(name, -(-16 // copies), preset=PRESETS[key], copies=copies, steps=3)
        results = time_alternately({"ours": own, "peer": peer}, arguments.rounds)
        yield {"preset": key, "x torchattack": results["peer"].seconds_per_pass / results["ours"].seconds_per_pass}


def measure_memory(arguments):
    """The whole process, on ResNet-50."""
    for batch, copies in ((8, 1), (8, 10), (64, 1)):
        (result,) = time_alternately({"": create_own("ResNet-50", batch, copies=copies)}, 1, warm_up=False).values()
        yield {"batch": batch, "copies": copies, "peak GB": result.peak_gb}


TABLES = {"detail": measure_detail, "models": measure_models, "interfaces": measure_interfaces}
TABLES |= {"presets": measure_presets, "memory": measure_memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_hardware())
    for table in arguments.tables or TABLES:
        frame = pd.DataFrame(TABLES[table](arguments))
        print(f"\n{TABLES[table].__doc__}\n\n{frame.round(2).to_markdown(index=False)}", flush=True)
