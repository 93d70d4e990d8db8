"""Pixels-to-logits models."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.freezing.network import FrozenNetwork, OptimizedNetwork
from usmm_lightning.loading.loaded_network import LoadedNetwork
from usmm_lightning.loading.pretrained import get_timm_preprocessing
from usmm_lightning.loading.specification import load_network
from usmm_lightning.models.defenses import apply_defense
from usmm_lightning.models.heap import HeapAnchor
from usmm_lightning.models.identity import compute_identity
from usmm_lightning.models.outputs import OutputFormat, compute_preactivation_scores, probe_output_format, to_logits
from usmm_lightning.models.resize import resize
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.labels import NO_CLASS
from usmm_lightning.utils.modules import Function, ModuleCall, enable_recurrent_backward, get_parameter_dtype
from usmm_lightning.utils.pixels import (
    Statistic,
    broadcast_statistic,
    check_count,
    get_working_dtype,
    parse_channel_statistics,
)
from usmm_lightning.utils.scores import extract_outputs, extract_scores

# Half-precision gradients underflow unless the loss is scaled up.
FP16_LOSS_SCALE = 256.0


@dataclass
class CallCache:
    """What a ``Classifier`` keeps between calls, so that it need not find it again. It is no part of its identity."""

    output_format: OutputFormat | None = None
    returns_scores: bool = False
    channels_last: bool = True
    anchor: HeapAnchor = field(default_factory=HeapAnchor)
    gradient_checks: dict[object, bool] = field(default_factory=dict)
    constants: dict[object, Tensor] = field(default_factory=dict)

    def get_constant(self, key: object, create: Callable[[], Tensor]) -> Tensor:
        """Copying to the device on every call would stall a GPU."""
        if key not in self.constants:
            with torch.inference_mode(False):
                self.constants[key] = create().clone()
        return self.constants[key]


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * factor)
    return x


def _convert_channels(x: Tensor, channel_count: int | None) -> Tensor:
    if (x.shape[1], channel_count) == (3, 1):
        return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
    return x.repeat(1, 3, 1, 1) if (x.shape[1], channel_count) == (1, 3) else x


class Classifier(nn.Module):
    """Makes any network a model from pixels in [0, 1] to logits.

    Args:
        module: Returns logits, probabilities or log-probabilities: alone, first in a tuple, or under ``logits``. A
            victim may instead return class indices, and either may be an array or a list.
        mean: The mean of the normalisation that ``module`` expects.
        std: Its standard deviation.
        size: The side, or (height, width), that images are resized to.
        classes: A class map: label i is the module's output ``classes[i]``.
        name: Its name in reports.
        source: Where its weights came from, for reports.
        defense: A pixels-to-pixels module that runs before resizing, such as ``JPEG()``.

    Raises:
        TypeError: If ``module`` is not callable.
        ValueError: If only one of ``mean`` and ``std`` is given, or ``std`` is not positive.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))
        >>> model = Classifier(network, mean=0.5, std=0.25, size=8, classes=[7, 2])
        >>> model(torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        module: Callable[[Tensor], Any],
        mean: Statistic | None = None,
        std: Statistic | None = None,
        size: int | tuple[int, int] | None = None,
        *,
        classes: Sequence[int] | None = None,
        name: str | None = None,
        source: str | None = None,
        defense: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(
                f"A model must be a module or a callable, got {module!r}. Load names with Classifier.pretrained."
            )
        self.module = module if isinstance(module, nn.Module) else Function(module)
        self.mean, self.std = parse_channel_statistics(mean, std)
        self.size = (size, size) if isinstance(size, int) else size and (size[0], size[1])
        self.classes = None if classes is None else torch.tensor(classes)
        self.name, self.source = name or type(module).__name__, source
        self.defense = defense
        self.fit_to_classes = False  # Set on published models, which are fitted to the user's classes if those differ.
        self.needs_head = False  # Set on a published backbone, whose head is a placeholder until it is fitted.
        self.channel_count: int | None = None  # If it is 1 or 3, grey and RGB images are converted to it.
        self._call_cache = CallCache()
        self._user_import: object = None

    def __getstate__(self) -> dict[str, Any]:
        # First, because it imports the file that defines the module's class.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {"_user_import": self._user_import} | state

    @property
    def output_format(self) -> OutputFormat:
        """What the network's outputs are, which the first forward pass finds."""
        return self._call_cache.output_format or OutputFormat(0, False)

    @property
    def class_count(self) -> int:
        """The number of logits. Before the first forward pass it is 0, unless there is a class map."""
        return self.output_format.class_count if self.classes is None else len(self.classes)

    @staticmethod
    def pretrained(name: str, allows_headless: bool = False, **options: Any) -> "Classifier":
        """Load a model with its weights' own size and statistics.

        Args:
            name: A timm, torchvision or Hugging Face name, a ``usmm fit`` checkpoint, ``ARCHITECTURE@WEIGHTS``, or
                ``FILE.py:CLASS@WEIGHTS``.
            allows_headless: Whether to accept a published backbone without a head. It is then only a surrogate to fit.
            options: ``Classifier`` arguments, such as ``classes`` or ``size``. They replace the weights' own.

        Returns:
            The model, in eval mode.

        Raises:
            ValueError: If ``name`` is unknown, or its weights do not fit or have no classification head.
        """
        if isinstance(size := options.get("size"), int):
            check_count("size", size)
            size = size, size
        return create_classifier(load_network(name, size, allows_headless), **options)

    @staticmethod
    def wrap(
        model: str | Callable[[Tensor], Any], mean: Statistic | None = None, std: Statistic | None = None
    ) -> "Classifier":
        """A name, module or ``Classifier`` as a ``Classifier``.

        A timm network with its original head knows its preprocessing; any other module gets ``mean`` and ``std``.
        """
        if isinstance(model, str):
            return Classifier.pretrained(model)
        if isinstance(model, Classifier):
            return model
        config = getattr(model, "pretrained_cfg", None)
        if isinstance(model, nn.Module) and config and config.get("num_classes") == getattr(model, "num_classes", None):
            return Classifier(model, **get_timm_preprocessing(model), name=config.get("architecture"))
        return Classifier(model, mean, std)

    def frozen(self, dtype: torch.dtype | None = None) -> "Classifier":
        """A private, fast, eval-only copy, for making examples. It runs on whichever device its input is on.

        Args:
            dtype: Its precision: by default bfloat16 where the hardware has that natively, and otherwise the weights'.

        Returns:
            The copy, or this model, with a warning, if it cannot be copied.
        """
        if isinstance(self.module, FrozenNetwork) and dtype is None:
            return self
        try:
            network = FrozenNetwork(self.network, dtype)
        except (TypeError, RuntimeError) as error:
            warnings.warn(f"{self.name} cannot be copied ({error}), so it is used as it is, more slowly.", stacklevel=2)
            return self
        return self.replace_module(network).eval()

    def replace_module(self, module: nn.Module) -> "Classifier":
        """Return a classifier with the same preprocessing around ``module``."""
        result = copy.copy(self)
        result._modules, result._call_cache = self._modules | {"module": module}, CallCache()
        return result

    @property
    def network(self) -> nn.Module:
        """The wrapped network, as it was before any freezing."""
        return self.module.source if isinstance(self.module, OptimizedNetwork) else self.module

    def compute_fingerprints(self) -> list[str]:
        """A hash of each member network's weights. Models that share one are white-box to each other."""
        weights: list[Tensor] = list(self.network.parameters())
        if weights and not any("quantized" in type(module).__module__ for module in self.network.modules()):
            return [compute_hash(weights)]
        digest, weights = compute_identity(self.network)
        # An unreadable function is the same model only as itself.
        fallback = digest or compute_hash([], id(getattr(self.network, "function", self.network)))
        return [compute_hash(weights) if weights else fallback]

    def compute_identity(self) -> str | None:
        """A hash of everything that determines this model's output, or None if part of that cannot be read."""
        dtype = self.module.dtype if isinstance(self.module, FrozenNetwork) else None
        parts = type(self), self.network, self.mean, self.std, self.size, self.classes, self.defense, dtype
        return compute_identity((*parts, self.channel_count)).digest

    def prepare(self, x: Tensor) -> None:
        """Build the optimised network for images like ``x`` now, so that no attack step has to."""
        for member in getattr(self, "members", []):
            member.prepare(x)
        self._call_cache.gradient_checks.clear()
        # The module may since have gained a softmax. One that has lost it is read correctly as it is.
        if not (isinstance(self.module, FrozenNetwork) or self.output_format.is_probability):
            self._call_cache.output_format = None
        self.get_search_module(x)

    def get_search_module(self, x: Tensor) -> nn.Module:
        """The module that runs on images like ``x``. Its layers have the original's names."""
        module = self.module
        if isinstance(module, OptimizedNetwork):
            # Only the shape, dtype and device are read.
            like_x = x.new_empty(0, x.shape[1], *(self.size or x.shape[2:]), dtype=get_working_dtype(x.dtype))
            module = module.get_variant(_convert_channels(like_x, self.channel_count)).network
        owner = module.owner if isinstance(module, Function | ModuleCall) else None
        return owner if isinstance(owner, nn.Module) else module

    def _preprocess(self, x: Tensor) -> Tensor:
        x = x.to(get_working_dtype(x.dtype))
        if self.defense is not None:
            x = apply_defense(self.defense, x, self._call_cache.gradient_checks)
        x = _convert_channels(x, self.channel_count)
        if self.size and x.shape[2:] != self.size:
            x = resize(x, self.size)
        if self.mean is None or self.std is None:
            return x
        mean, std = (
            self._call_cache.get_constant((name, x.device, x.dtype, x.shape[1]), partial(broadcast_statistic, value, x))
            for name, value in (("mean", self.mean), ("std", self.std))
        )
        return (x - mean).div_(std)

    def forward(self, x: Tensor, allow_indices: bool = False) -> Tensor:
        """Return logits. With ``allow_indices``, a module that returns class indices gives those, shaped (N,)."""
        x = self._preprocess(x)
        if isinstance(self.module, OptimizedNetwork):
            network, dtype = (variant := self.module.get_variant(x)).network, variant.dtype
        else:
            network = self.module
            dtype = get_parameter_dtype(network) or x.dtype
        if dtype == torch.float16:
            x = _scale_gradient(x, 1 / FP16_LOSS_SCALE)
        x = x.to(dtype)
        with enable_recurrent_backward(network, x):
            logits = self._compute_logits(x, allow_indices)
        if logits.device != x.device:  # A function's array or list is float64, which not every device has.
            logits = logits.to(x.device, get_working_dtype(x.dtype) if logits.ndim == 2 else None)
        if logits.ndim == 1:
            return self._map_indices(logits)
        if x.requires_grad and x.is_cpu and type(x) is Tensor and not torch.compiler.is_compiling():
            self._call_cache.anchor.update()
        if self.classes is not None:
            logits = self._select_classes(logits, self.classes)
        return _scale_gradient(logits, FP16_LOSS_SCALE) if dtype == torch.float16 else logits

    def _compute_logits(self, x: Tensor, allow_indices: bool) -> Tensor:
        # A function may return indices as floats. A single logit is a whole number only by chance.
        may_be_indices = allow_indices and isinstance(self.module, Function) and not self._call_cache.returns_scores
        if may_be_indices or not self.output_format.is_probability:
            scores = (extract_outputs if allow_indices else extract_scores)(self._run(x), len(x))
            if scores.ndim == 1:
                return scores
            if may_be_indices and scores.shape[1] == 1 and not scores.nan_to_num().frac().any():
                return scores[:, 0].nan_to_num(NO_CLASS).long()
            self._call_cache.returns_scores |= may_be_indices
            if max(2, scores.shape[1]) != self.output_format.class_count:  # The first pass, or another head.
                self._call_cache.output_format = probe_output_format(self.module, x, scores)
            if not self.output_format.is_probability:
                return to_logits(scores)
        logits = to_logits(compute_preactivation_scores(self._run, x))
        if logits.shape[1] != self.output_format.class_count:
            self._call_cache.output_format = OutputFormat(logits.shape[1], True)
        return logits

    def _map_indices(self, indices: Tensor) -> Tensor:
        if self.classes is None:
            return indices.clamp(min=NO_CLASS)
        matches = indices[:, None] == self.classes.to(indices.device)
        return torch.where(matches.any(1), matches.long().argmax(1), NO_CLASS)

    def _run(self, x: Tensor) -> Any:
        # A CPU's convolutions follow their input's layout, so even a model that is not frozen gains from this one.
        if self._call_cache.channels_last and x.requires_grad and x.is_cpu:
            try:
                return self.module(x.contiguous(memory_format=torch.channels_last))
            except RuntimeError:  # view() may reject it; any other error comes again below.
                self._call_cache.channels_last = False
        return self.module(x.contiguous() if x.requires_grad and not self._call_cache.channels_last else x)

    def _select_classes(self, logits: Tensor, classes: Tensor) -> Tensor:
        def create() -> Tensor:
            if classes.min() < 0 or classes.max() >= logits.shape[1]:
                raise ValueError(f"classes must be outputs of {self.name}, from 0 to {logits.shape[1] - 1}.")
            return classes.to(logits.device)

        return logits.index_select(1, self._call_cache.get_constant((logits.device, logits.shape[1]), create))


def create_classifier(network: LoadedNetwork, **overrides: Any) -> Classifier:
    """``overrides`` are ``Classifier`` arguments that replace the weights' own, unless they are None."""
    options = network.options | {name: value for name, value in overrides.items() if value is not None}
    classifier = Classifier(network.module, **options).eval()
    classifier.fit_to_classes = network.is_published and classifier.classes is None
    classifier.needs_head = network.needs_head
    classifier.channel_count, classifier._user_import = network.channel_count, network.user_import
    return classifier
