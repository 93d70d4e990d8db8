"""Reasons to distrust a robustness figure."""

from dataclasses import dataclass

from usmm_lightning.evaluation.diagnostics import EvaluationDiagnostics
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import INVALID, PredictionTable
from usmm_lightning.evaluation.sources import ExampleSource
from usmm_lightning.metrics.paired import compute_mcnemar_p_value

CRITICAL_CHECKS = {"surrogate_accuracy", "beats_noise"}
MAX_HALF_WIDTH = 0.05
MIN_RELATIVE_ACCURACY = 0.5
MAX_SATURATED_ACCURACY = 0.1  # Attacks this successful need not beat noise.
MAX_WHITE_BOX_FAILURE_RATE = 0.25


@dataclass(frozen=True)
class Check:
    """One self-check of a report. If it failed, ``message`` says what to do."""

    name: str
    passed: bool
    message: str

    @property
    def is_critical(self) -> bool:
        """Whether a failure means that the headline may be far too high."""
        return self.name in CRITICAL_CHECKS


def _create_check(name: str, failures: list[str], success: str, remedy: str) -> Check:
    return Check(name, not failures, f"{'. '.join(failures)}. {remedy}" if failures else success)


def _check_surrogates(diagnostics: EvaluationDiagnostics, headlines: list[Headline]) -> Check:
    required = MIN_RELATIVE_ACCURACY * max((h.clean_accuracy for h in headlines if h.counts.n), default=0)
    failures = []
    for name, check in diagnostics.label_checks.items():
        if check.reason or check.mismatched_classes:
            failures.append(f"{name} {check.reason or 'has some classes in another order'}")
        elif check.accuracy is not None and check.accuracy < required:
            failures.append(f"{name} classifies only {check.accuracy:.0%} of a sample correctly")
    remedy = "Use surrogates='auto' with more surrogate_data, or surrogates trained on your classes."
    return _create_check("surrogate_accuracy", failures, "The surrogates have learned the task.", remedy)


def _check_noise(diagnostics: EvaluationDiagnostics, victims: list[str]) -> Check:
    failures = []
    for victim in victims:
        n, noise_only, attack_only = (
            diagnostics.counts[victim, k] for k in ("noise_images", "noise_only", "attack_only")
        )
        is_significant = attack_only > noise_only and compute_mcnemar_p_value(noise_only, attack_only) <= 0.1
        if not is_significant and diagnostics.counts[victim, "robust_images"] > MAX_SATURATED_ACCURACY * n:
            failures.append(
                f"On {victim}, the attacks do not clearly beat random noise: of {n} correct images, they alone fooled "
                f"{attack_only} and noise alone {noise_only}"
            )
    remedy = "The figure may be far too high. Use surrogates='auto', more images or a larger eps."
    return _create_check("beats_noise", failures, "The attacks beat random noise of the same budget.", remedy)


def _check_white_box(diagnostics: EvaluationDiagnostics, victims: list[str]) -> Check:
    counts = {
        v: (diagnostics.counts[v, "white_box_failures"], diagnostics.counts[v, "white_box_images"]) for v in victims
    }
    failures = [
        f"White-box PGD on {victim} failed on {failed} of {n} images that transferred examples fooled"
        for victim, (failed, n) in counts.items()
        if failed > MAX_WHITE_BOX_FAILURE_RATE * n
    ]
    remedy = "Its gradients are masked, so do not trust white-box figures; declare a defense with Classifier(defense=)."
    return _create_check("white_box", failures, "White-box attacks are at least as strong as transfer.", remedy)


def _check_gradients(sources: list[ExampleSource], table: PredictionTable) -> Check:
    counts = (table.adversarial[:, 0] == INVALID).sum(1).tolist()
    failures = []
    for source, count in zip(sources, counts, strict=True):
        cause = "a zero or non-finite gradient" + (", or a target equal to the label," if source.info.targeted else "")
        if count:
            failures.append(
                f"{source.attack_name} on {source.surrogate_name} had {cause} for {count} of {len(table)} images"
            )
    remedy = "Those examples were left out. Use a differentiable surrogate, or Classifier(defense=) for BPDA."
    return _create_check("gradients", failures, "Every image had a usable gradient.", remedy)


def _check_sample_size(headlines: list[Headline]) -> Check:
    widths = [((h.interval[1] - h.interval[0]) / 2 if h.counts.n else 0.5, h.counts.n) for h in headlines]
    half_width, n = max(widths, default=(0.5, 0))
    message = f"With n = {n}, the 95% interval is {200 * half_width:.1f} points wide"
    remedy = "Score at least 400 images for a width under 10; see max_images."
    return _create_check("sample_size", [message] if half_width > MAX_HALF_WIDTH else [], f"{message}.", remedy)


def run_checks(
    diagnostics: EvaluationDiagnostics, sources: list[ExampleSource], table: PredictionTable, headlines: list[Headline]
) -> list[Check]:
    victims = list(dict.fromkeys(headline.victim for headline in headlines))
    controlled = [victim for victim in victims if (victim, "noise_images") in diagnostics.counts]
    attacked = [victim for victim in victims if diagnostics.counts[victim, "white_box_images"]]
    checks, properties = [], diagnostics.properties.items()
    if any(check.reason or check.accuracy for check in diagnostics.label_checks.values()):
        checks.append(_check_surrogates(diagnostics, headlines))
    if controlled:
        checks.append(_check_noise(diagnostics, controlled))
    if attacked:
        checks.append(_check_white_box(diagnostics, attacked))
    return [
        *checks,
        _check_gradients(sources, table),
        _create_check(
            "deterministic_victim",
            [f"{victim} is randomised" for victim, found in properties if found.is_randomized],
            "No victim is randomised.",
            "Each image got one draw. Attack through the randomness too, with Classifier(defense=) on a surrogate.",
        ),
        _create_check(
            "logit_outputs",
            [f"{victim} returns softmax probabilities" for victim, found in properties if found.outputs_probabilities],
            "Every victim returns logits.",
            "Our attacks undo that, but external ones lose their gradient. Return logits.",
        ),
        _check_sample_size(headlines),
    ]
