"""Measure and improve a classifier's robustness to transferred adversarial examples."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from usmm_lightning.utils.version import __version__ as __version__

# Their exports are imported on first use, in this order: `usmm --help` needs no torch, and an attack no Lightning.
_PACKAGES = "models", "transforms", "attacks", "metrics", "training", "reporting", "callback"

if TYPE_CHECKING:
    from usmm_lightning.attacks import *  # noqa: F403
    from usmm_lightning.callback import *  # noqa: F403
    from usmm_lightning.metrics import *  # noqa: F403
    from usmm_lightning.models import *  # noqa: F403
    from usmm_lightning.reporting import *  # noqa: F403
    from usmm_lightning.training import *  # noqa: F403
    from usmm_lightning.transforms import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        packages = (import_module(f"{__name__}.{package}") for package in _PACKAGES)
        if name == "__all__":
            return sorted(export for package in packages for export in package.__all__)
        if name.isidentifier() and not name.startswith("_"):
            if find_spec(f"{__name__}.{name}"):
                return import_module(f"{__name__}.{name}")
            for package in packages:
                if name in package.__all__:
                    return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
