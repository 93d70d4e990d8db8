"""A whole attack as an augmentation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.models import Classifier
from usmm_lightning.transforms.partners import Partners
from usmm_lightning.transforms.samples import apply_to_inputs


class AdversarialTransform(nn.Module):
    """``transform(x, y)`` returns adversarial images made on a frozen copy of ``surrogate``.

    ``partners`` is a pool for mixing attacks, for batches that may hold a single class. Like any augmentation it
    draws from the global random state unless it is given a generator. It adds nothing to a ``state_dict``.
    """

    def __init__(
        self, attack: Callable[..., Tensor], surrogate: str | nn.Module, partners: Partners | None = None
    ) -> None:
        super().__init__()
        self.attack, self.partners = attack, partners
        self.surrogate = Classifier.wrap(surrogate).frozen()

    def forward(
        self,
        x: Any,
        y: Any = None,
        *others: Any,
        partners: Partners | None = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Take and return the same forms as ``Transform.forward``."""
        options: dict[str, Any] = {}
        if hasattr(self.attack, "needs_partners"):  # Third-party attacks take only (model, x, y).
            generator = generator or torch.Generator().manual_seed(int(torch.randint(2**62, ())))
            options = {"partners": partners or self.partners, "generator": generator}
        return apply_to_inputs(partial(self.attack, self.surrogate, **options), x, y, *others)
