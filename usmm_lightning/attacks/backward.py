"""Contexts in which a surrogate's derivative changes, and the tools to write them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.models import Classifier
from usmm_lightning.transforms import Draws, Rows


class ModifierInputs(NamedTuple):
    """One forward pass over a chunk of rows.

    Attributes:
        model: The model about to run.
        x: The rows that it will receive.
        draws: These rows' part of ``draw``'s result.
        state: The result of ``initialize``.
        memory: These rows' values from the previous forward pass. Replace an entry to pass it to the next one.
    """

    model: Classifier
    x: Tensor
    draws: Draws
    state: Any
    memory: dict[str, Tensor]


class BackwardModifier:
    """A context around the surrogate's forward pass. The base class leaves the true derivative.

    Subclasses hold settings only and override ``apply``. Most change the derivative and not the output.

    Attributes:
        needs_partners: Whether ``initialize`` reads ``context.partner_images``.

    Examples:
        >>> import torch
        >>> from usmm_lightning.attacks import MIFGSM, BackwardModifier, hook_layers, map_gradient
        >>> class SignGradient(BackwardModifier):
        ...     def apply(self, inputs):
        ...         return hook_layers(inputs.model, inputs.x, {"layer2": lambda z: map_gradient(z, torch.sign)})
        >>> MIFGSM(backward=SignGradient()).passes
        10
    """

    @property
    def needs_partners(self) -> bool:
        return False

    def initialize(self, context: AttackContext) -> Any:
        """Return the state for one call."""

    def initialize_memory(self, context: AttackContext) -> dict[str, Tensor]:
        """Return one row's initial values for ``inputs.memory``, which passes from each forward pass to the next."""
        return {}

    def draw(self, rows: Rows, state: Any) -> Draws:
        """Return one step's random parameters for each row."""
        return Draws()

    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        """Return the context for one forward pass. It must leave the model unchanged on exit."""
        return nullcontext()


@dataclass(frozen=True)
class ComposedModifier(BackwardModifier):
    """Applies several modifiers. The later one sees each operation first."""

    parts: tuple[BackwardModifier, ...]

    @property
    @override
    def needs_partners(self) -> bool:
        return any(part.needs_partners for part in self.parts)

    @override
    def initialize(self, context: AttackContext) -> tuple[Any, ...]:
        return tuple(part.initialize(context) for part in self.parts)

    @override
    def initialize_memory(self, context: AttackContext) -> dict[str, Tensor]:
        return {name: value for part in self.parts for name, value in part.initialize_memory(context).items()}

    @override
    def draw(self, rows: Rows, state: tuple[Any, ...]) -> Draws:
        return Draws({str(index): part.draw(rows, state[index]) for index, part in enumerate(self.parts)})

    @override
    @contextmanager
    def apply(self, inputs: ModifierInputs) -> Iterator[None]:
        with ExitStack() as stack:
            for index, part in enumerate(self.parts):
                part_inputs = inputs._replace(draws=inputs.draws[str(index)], state=inputs.state[index])
                stack.enter_context(part.apply(part_inputs))
            yield


class _MapGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        return output.clone()  # A view could not be modified in place by the next layer.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.function(gradient), None, None


def map_gradient(x: Tensor, function: Callable[[Tensor], Tensor], output: Tensor | None = None) -> Tensor:
    """Change a tensor's gradient without changing its value.

    Args:
        x: The tensor that receives the gradient.
        function: Maps the result's gradient to that of ``x``.
        output: The value to return; ``x`` by default.

    Returns:
        A copy of ``output`` whose backward pass is ``function``.

    Examples:
        >>> import torch
        >>> from usmm_lightning.attacks import map_gradient
        >>> x = torch.ones(2, requires_grad=True)
        >>> torch.autograd.grad(map_gradient(x, lambda gradient: 3 * gradient).sum(), x)
        (tensor([3., 3.]),)
    """
    result: Tensor = _MapGradientFunction.apply(x, (x if output is None else output).detach(), function)
    return result


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return the value of ``x``, with its gradient multiplied by ``factor``."""
    return map_gradient(x, lambda gradient: gradient * factor)


def _requires_gradient(*arguments: Any) -> bool:
    # Not only the first: a learned query is a constant in a frozen model, while its keys depend on the image.
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in arguments)


class _InterceptionMode(TorchFunctionMode):
    def __init__(self, handlers: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.handlers, self.has_fired = handlers, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.handlers and args and _requires_gradient(*args, *kwargs.values()):
            result = self.handlers[func](func, *args, **kwargs)
            if result is not NotImplemented:
                self.has_fired = True
                return result
        return func(*args, **kwargs)


@contextmanager
def intercept_functions(handlers: Mapping[Any, Callable[..., Any]], required: str | None = None) -> Iterator[None]:
    """Route calls of torch functions that have a differentiable argument to ``handler(function, *arguments)``.

    Args:
        handlers: A handler for each function. It returns ``NotImplemented`` to leave a call unchanged.
        required: A description of the operation, if it must occur.

    Raises:
        RuntimeError: On exit, if ``required`` is given and no call was handled.

    Examples:
        >>> import torch
        >>> from usmm_lightning.attacks import intercept_functions
        >>> with intercept_functions({torch.relu: lambda function, x: x.abs()}):
        ...     torch.relu(torch.tensor(-2.0, requires_grad=True)).item()
        2.0
    """
    mode = _InterceptionMode(handlers)
    with mode:
        yield
    if required and not mode.has_fired:
        raise RuntimeError(
            f"The hook on {required} never fired: the surrogate's forward pass has no such operation, or a later "
            "modifier replaces it. Choose an attack or a backward modifier for its architecture."
        )
