"""What an evaluation needs to know about an attack."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class AttackInfo:
    """``eps`` is None if the attack declares no budget. An external attack's ``norm`` is not known for certain."""

    kind: Literal["gradient", "noise", "external"]
    norm: str
    eps: float | None
    targeted: bool

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read the settings as a report stores them."""
        passes, eps = settings.get("passes"), settings.get("eps")
        return cls(
            "external" if passes is None else "gradient" if passes else "noise",
            "l2" if str(settings.get("norm")).lower() in ("l2", "2") else "linf",
            float(eps) if isinstance(eps, int | float) else None,
            bool(settings.get("targeted")),
        )
