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

    Like any augmentation, it draws from the global random state unless it is given a generator. It adds nothing to a
    ``state_dict``.

    Args:
        attack: One of our attacks, or any ``(model, x, y)`` callable.
        surrogate: A model, or a name for ``Classifier.pretrained``.
        partners: ``(images, labels)`` for mixing attacks, for batches that may hold a single class.

    Examples:
        >>> import torch
        >>> from usmm_lightning import FGSM, AdversarialTransform
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> AdversarialTransform(FGSM(), model)(x, y).shape
        torch.Size([2, 3, 8, 8])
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
