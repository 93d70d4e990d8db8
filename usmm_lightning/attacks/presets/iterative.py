"""Presets that differ in how they step, not in the copies they make."""

from dataclasses import dataclass, field

from torch import Tensor

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.estimators import GradientEstimator, NesterovEstimator, SmoothingEstimator
from usmm_lightning.attacks.step import step_within_range
from usmm_lightning.utils.pixels import compute_norms


@dataclass(kw_only=True, eq=False)
class MIFGSM(Attack):
    """Momentum iterative FGSM (Dong et al., 2018): the loop on the image itself. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> import torch
        >>> from usmm_lightning import MIFGSM
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> MIFGSM(eps="8/255")(model, x, y).shape
        torch.Size([2, 3, 8, 8])
    """


@dataclass(kw_only=True, eq=False)
class FGSM(Attack):
    """One step of ``eps`` (Goodfellow et al., 2015). 1 pass.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> from usmm_lightning import FGSM
        >>> FGSM(eps="8/255").passes
        1
    """

    steps: int = 1


@dataclass(kw_only=True, eq=False)
class BIM(Attack):
    """Iterative FGSM without momentum (Kurakin et al., 2017). 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> from usmm_lightning import BIM
        >>> BIM(steps=20).passes
        20
    """

    momentum: float = 0.0


@dataclass(kw_only=True, eq=False)
class PGD(BIM):
    """BIM from a uniform random start, with steps of 2.5 eps / steps (Madry et al., 2018). 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> import torch
        >>> from usmm_lightning import PGD
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> PGD(norm="l2", eps=0.5)(model, x, y).shape
        torch.Size([2, 3, 8, 8])
    """

    def get_default_step_size(self) -> float:
        return 2.5 * super().get_default_step_size()

    def draw_start(self, context: AttackContext) -> Tensor:
        x = context.x
        if self.norm == "linf":
            return x.add(2 * context.random.draw_uniform(*x.shape) - 1, alpha=context.eps)
        radius = context.random.draw_uniform(len(x), 1, 1, 1) ** (1 / x[0].numel())
        direction = context.random.draw_normal(*x.shape)
        return x.add(direction / compute_norms(direction, 2) * radius, alpha=context.eps)


@dataclass(kw_only=True, eq=False)
class NIFGSM(Attack):
    """MI-FGSM with the gradient taken where the momentum leads (Lin et al., 2020). 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> from usmm_lightning import NIFGSM
        >>> NIFGSM(momentum=0.9).passes
        10
    """

    def build_estimator(self) -> GradientEstimator:
        return NesterovEstimator()


@dataclass(kw_only=True, eq=False)
class TIM(Attack):
    """MI-FGSM with the gradient blurred by a Gaussian sampled over 3 sigma (Dong et al., 2019). 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        kernel_size: The side of the Gaussian kernel, which must be odd.

    Examples:
        >>> from usmm_lightning import TIM
        >>> TIM(kernel_size=15).passes
        10
    """

    kernel_size: int = 7

    def build_estimator(self) -> GradientEstimator:
        return SmoothingEstimator(self.kernel_size)


@dataclass(kw_only=True, eq=False)
class RandomNoise(Attack):
    """A control: a random perturbation that uses the whole budget. No passes.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Examples:
        >>> from usmm_lightning import RandomNoise
        >>> RandomNoise(eps="8/255").passes
        0
    """

    steps: int = 0
    step_size: float | str | None = field(default=0.0, repr=False)

    def draw_start(self, context: AttackContext) -> Tensor:
        direction = context.random.draw_normal(*context.x.shape)
        if self.norm == "l2":
            return step_within_range(context.x, direction, context.eps)
        return context.x.add(direction.sign(), alpha=context.eps)
