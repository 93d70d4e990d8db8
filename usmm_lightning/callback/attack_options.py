"""The callback's attacks, with their defaults and one consistent budget."""

import math
from dataclasses import replace
from typing import Any

from usmm_lightning.attacks import FGSM, MIFGSM, PGD, USMM, Attack, StrongTransfer
from usmm_lightning.attacks.runner import AnyAttack, Attacks, build_named_attacks, create_runner

DEFAULT_ATTACKS = ["usmm", "strongtransfer", "mifgsm"]
# Variety and more updates in the same time harden a model more than longer attacks do.
TRAIN_PRESETS, TRAIN_STEPS = (USMM, MIFGSM, StrongTransfer), 2
# Training cannot mask a frozen model's gradient, so on the automatic pool one step is enough.
POOL_PRESETS, POOL_STEPS = (StrongTransfer, StrongTransfer, FGSM), 1


def build_evaluation_attacks(attack: Attacks | None, eps: float | None) -> dict[str, AnyAttack]:
    attacks = build_named_attacks(
        DEFAULT_ATTACKS if attack is None else attack, **({} if eps is None else {"eps": eps})
    )
    for name, item in attacks.items():
        own = create_runner(item).info.eps
        if eps is not None and own is not None and not math.isclose(own, eps, rel_tol=1e-6):
            raise ValueError(f"eps={eps:.6g} differs from {name}'s own eps={own:.6g}. Set it in one place, or equally.")
    return attacks


def build_training_attacks(
    train_attack: Attacks | None, first: AnyAttack, eps: float | None, is_training: bool, is_auto_pool: bool
) -> dict[str, AnyAttack]:
    """``first`` is the first evaluation attack, whose budget is the default."""
    budget: dict[str, Any] = {}
    if isinstance(first, Attack):
        budget = {"eps": first.eps, "norm": first.norm, "chunk_size": first.chunk_size}
    elif (known := create_runner(first, eps).info.eps) is not None:
        budget = {"eps": known}
    elif is_training and train_attack is None:
        raise ValueError("The budget of an external attack is unknown, so training needs eps= or train_attack=.")
    if train_attack is None:
        presets, steps = (POOL_PRESETS, POOL_STEPS) if is_auto_pool else (TRAIN_PRESETS, TRAIN_STEPS)
        train_attack = [preset(steps=steps, copies=1, **budget) for preset in presets]
    return build_named_attacks(train_attack, **budget)


def build_pgd_attacks(default_attacks: dict[str, AnyAttack], loss: str | None) -> dict[str, AnyAttack]:
    """Return 10-step PGD, as TRADES and MART specify, with the budget of the default training attacks."""
    first = next(attack for attack in default_attacks.values() if isinstance(attack, Attack))
    return {"pgd": PGD(eps=first.eps, norm=first.norm, chunk_size=first.chunk_size, loss=loss)}


def limit_to_one_pass(attack: AnyAttack) -> AnyAttack:
    return replace(attack, steps=min(attack.steps, 1), copies=1) if isinstance(attack, Attack) else attack
