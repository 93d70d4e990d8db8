"""Examples made on frozen surrogates, kept between epochs as small integers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Steps of eps / 2, 3, 4, 5, 6, 8, 10, 12, 15, 20... all land on 120ths of eps.
LINF_LEVELS, OTHER_LEVELS = 120, 32767


def _encode(delta: Tensor, linf_eps: float | None) -> tuple[Tensor, Tensor]:
    """Return integers and their scale."""
    if linf_eps and delta.abs().max() <= linf_eps * 1.004:
        scale = delta.new_tensor(linf_eps / LINF_LEVELS)
        return (delta / scale).round_().to(torch.int8).cpu(), scale.cpu()
    # Truncation shrinks every norm, so whatever budget the attack had still holds.
    scale = (delta.abs().amax((1, 2, 3), keepdim=True) / OTHER_LEVELS).clamp_(min=torch.finfo(delta.dtype).tiny)
    return (delta / scale).to(torch.int16).cpu(), scale.cpu()


class ExampleCache:
    """Holds at most ``megabytes`` of perturbations. Examples are always decoded, so a hit and a miss are equal."""

    def __init__(self, megabytes: float) -> None:
        if megabytes < 0:
            raise ValueError(f"cache_mb must not be negative, got {megabytes}. Use 0 to turn the cache off.")
        self.limit, self.bytes = megabytes * 2**20, 0
        self._entries: dict[tuple[str, str], tuple[Tensor, Tensor, Any]] = {}
        self._used: set[tuple[str, str]] = set()

    def get_or_compute[T](
        self, key: tuple[str, str], x: Tensor, linf_eps: float | None, compute: Callable[[], tuple[Tensor, T]]
    ) -> tuple[Tensor, T]:
        """``key`` is (stage, hash). ``compute`` returns the examples of ``x``, and metadata to keep with them."""
        entry = self._entries.get(key)
        if entry is None:
            adversarial, metadata = compute()
            entry = *_encode(adversarial - x, linf_eps), metadata
            # A full cache keeps its entries: evicting the oldest would miss on every batch of every epoch.
            if self.bytes + entry[0].nbytes <= self.limit:
                self._entries[key] = entry
                self.bytes += entry[0].nbytes
        self._used.add(key)
        return entry[0].to(x.device).to(x.dtype).mul_(entry[1].to(x.device)).add_(x).clamp_(0, 1), entry[2]

    def drop_unused(self, stage: str) -> None:
        """Evict the entries that the last epoch of ``stage`` did not read."""
        self._entries = {key: entry for key, entry in self._entries.items() if key[0] != stage or key in self._used}
        self.bytes = sum(entry[0].nbytes for entry in self._entries.values())
        self._used.clear()
