"""Measure and improve a classifier's robustness to transferred adversarial examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from usmm_lightning import transforms as transforms
    from usmm_lightning.attacks import *  # noqa: F403
    from usmm_lightning.callback import *  # noqa: F403
    from usmm_lightning.metrics import *  # noqa: F403
    from usmm_lightning.models import *  # noqa: F403
    from usmm_lightning.transforms import *  # noqa: F403

__version__ = "0.1.0"

# Loaded on first use, lightest first: `usmm --help` needs no torch, and an attack needs no Lightning.
_PACKAGES = ("models", "transforms", "attacks", "metrics", "callback")


def __getattr__(name: str) -> Any:
    packages = (import_module(f"{__name__}.{package}") for package in _PACKAGES)
    if name == "__all__":
        return [exported for package in packages for exported in package.__all__]
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    for package in packages if not name.startswith("_") else ():
        if name in package.__all__:
            return getattr(package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]
