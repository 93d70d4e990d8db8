"""Reasons to distrust a robustness figure."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from usmm_lightning.evaluation.diagnostics import Controls, EvaluationDiagnostics
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import INVALID, PredictionTable
from usmm_lightning.evaluation.sources import ExampleSource
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.metrics.paired import compute_mcnemar_p_value, compute_paired_interval
from usmm_lightning.surrogates.label_check import LabelCheck

CRITICAL_CHECKS = {"surrogate_accuracy", "beats_noise", "valid_examples", "class_balance"}
MAX_HALF_WIDTH = 0.05
MAX_OMITTED_FRACTION = 0.05
# Fractions of the way from chance to the victim's accuracy, and from chance to 1.
MIN_SURROGATE_SKILL, MIN_VICTIM_SKILL = 0.5, 0.1
MIN_IMBALANCE = 0.05  # how far the largest class's share exceeds an equal share
MAX_SATURATED_ACCURACY = 0.1  # Attacks this successful need not beat noise.
MIN_LEAD_OVER_NOISE = 0.1
MAX_MINORITY = 0.25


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
    return Check(name, not failures, f"{'. '.join(dict.fromkeys(failures))}. {remedy}" if failures else success)


def _is_significant_lead(lead: int, other: int, p_value: float = 0.05) -> bool:
    return lead > other and compute_mcnemar_p_value(other, lead) <= 2 * p_value


def beats_noise(counts: Counter[str], p_value: float = 0.05) -> bool:
    return _is_significant_lead(counts["attack_only"], counts["noise_only"], p_value)


def may_have_failed(counts: Counter[str]) -> bool:
    """Whether the attacks left many images correct, and were no better than noise or better by little."""
    n, noise_only, attack_only = counts["noise_images"], counts["noise_only"], counts["attack_only"]
    if counts["robust_images"] <= MAX_SATURATED_ACCURACY * n or beats_noise(counts):
        return False
    return attack_only <= noise_only or compute_paired_interval(noise_only, attack_only, n)[1] <= MIN_LEAD_OVER_NOISE


def has_informative_gradient(counts: Counter[str]) -> bool:
    """Whether the victim's gradient, amplified, beats noise. Only then does a failed white-box attack show anything."""
    return _is_significant_lead(counts["gradient_leads"], counts["gradient_trails"])


def _describe_weak_surrogate(check: LabelCheck, required_accuracy: float) -> str | None:
    if check.mismatched_classes:
        return "has some classes in another order"
    if not check.reason and check.max_accuracy < required_accuracy:
        return f"classifies only {check.accuracy:.0%} of a sample correctly, as a mean over classes"
    return check.reason


def _check_surrogates(
    label_checks: dict[str, LabelCheck],
    sources: list[ExampleSource],
    headlines: list[Headline],
    clean_counts: dict[str, list[Counts]],
) -> Check:
    """A headline is a worst case, so one surrogate that has learned the task is enough."""
    failures: list[str] = []
    for headline in headlines:
        by_class = clean_counts[headline.victim] or [Counts(1)]
        chance, accuracy = 1 / max(2, len(by_class)), fmean(counts.rate("clean_acc") for counts in by_class)
        required = chance + MIN_SURROGATE_SKILL * (accuracy - chance)
        names = (sources[index].surrogate_name for index in headline.sources)
        faults = {name: _describe_weak_surrogate(label_checks.get(name, LabelCheck()), required) for name in names}
        if all(faults.values()):
            failures += [f"{name} {fault}" for name, fault in faults.items()]
    remedy = "Use surrogates='auto' with more surrogate_data, or surrogates trained on your classes."
    return _create_check("surrogate_accuracy", failures, "A surrogate has learned the task.", remedy)


def _describe_failed_attacks(counts: Counter[str], has_verified_attack: bool) -> str | None:
    """Attacks that do no better than noise have failed, unless the victim really is robust.

    ``has_verified_attack`` is whether one of our gradient attacks transferred examples, which the checks of the
    surrogates and of the gradients then vouch for.
    """
    if not may_have_failed(counts):
        return None
    n, noise_only, attack_only = counts["noise_images"], counts["noise_only"], counts["attack_only"]
    text = f"of {n} correct images, they alone fooled {attack_only} and noise alone {noise_only}"
    attacked, fooled = counts["robust_attacked"], counts["robust_attacked"] - counts["robust_failures"]
    if _is_significant_lead(noise_only, attack_only, 0.005):
        return text
    if fooled > (1 - MAX_MINORITY) * attacked:
        return f"{text}, while white-box PGD fooled {fooled} of {attacked} that they left"
    if counts["amplified_examples"]:  # The victim has no usable gradient, so the examples must prove themselves.
        return None if _is_significant_lead(counts["example_leads"], counts["example_trails"], 0.02) else text
    is_robust = has_informative_gradient(counts) and fooled <= MAX_MINORITY * attacked
    return None if is_robust or has_verified_attack else text


def _check_noise(controls: Controls, sources: list[ExampleSource], headlines: list[Headline]) -> Check:
    failures = []
    for (victim, norm), counts in controls.items():
        headline = next(headline for headline in headlines if (headline.victim, headline.norm) == (victim, norm))
        has_gradient_attack = any(sources[index].info.kind == "gradient" for index in headline.sources)
        if text := _describe_failed_attacks(counts, has_gradient_attack and headline.threat_model == "transfer"):
            failures.append(f"On {victim}, the attacks do not beat random noise: {text}")
    remedy = "The figure may be far too high. Use surrogates='auto' with the default attacks."
    success = "The attacks beat random noise of the same budget, or the victim withstands both."
    return _create_check("beats_noise", failures, success, remedy)


def _check_white_box(controls: Controls) -> Check:
    failures = [
        f"White-box PGD on {victim} failed on {counts['fooled_failures']} of {counts['fooled_attacked']} images that "
        "transferred examples fooled"
        for (victim, _), counts in controls.items()
        if counts["fooled_failures"] > MAX_MINORITY * counts["fooled_attacked"]
    ]
    remedy = "Its gradients are masked, so do not trust white-box figures; declare a defense with Classifier(defense=)."
    return _create_check("white_box", failures, "White-box attacks are at least as strong as transfer.", remedy)


def _check_gradients(sources: list[ExampleSource], table: PredictionTable) -> Check:
    failures = []
    for source, count in zip(sources, (table.adversarial[:, 0] == INVALID).sum(1).tolist(), strict=True):
        cause = "a zero or non-finite gradient" + (", or a target equal to the label," if source.info.targeted else "")
        if count:
            failures.append(
                f"{source.attack_name} on {source.surrogate_name} had {cause} for {count} of {len(table)} images"
            )
    remedy = "Those examples were left out. Use a differentiable surrogate, or Classifier(defense=) for BPDA."
    return _create_check("gradients", failures, "Every image had a usable gradient.", remedy)


def _check_valid_examples(headlines: list[Headline], image_count: int) -> Check:
    failures = [
        f"{headline.victim}'s headline leaves out {omitted} of {image_count} images, which have no valid example"
        for headline in headlines
        if (omitted := image_count - headline.counts.n) > MAX_OMITTED_FRACTION * image_count
    ]
    remedy = "Add a surrogate that has a gradient on them."
    return _create_check("valid_examples", failures, "Nearly every image has a valid example.", remedy)


def _check_class_balance(clean_counts: dict[str, list[Counts]]) -> Check:
    failures = []
    for victim, by_class in clean_counts.items():
        chance, accuracy = 1 / len(by_class), fmean(counts.rate("clean_acc") for counts in by_class)
        pooled_accuracy = sum(by_class, Counts()).rate("clean_acc")
        if accuracy <= chance + MIN_VICTIM_SKILL * (1 - chance) and pooled_accuracy >= accuracy + MIN_IMBALANCE:
            failures.append(
                f"{victim} owes its clean accuracy of {pooled_accuracy:.0%} to the majority class: its mean over "
                f"classes is {accuracy:.0%}"
            )
    remedy = "Read the mean over classes, and train with balanced classes."
    return _create_check("class_balance", failures, "No victim just predicts the majority class.", remedy)


def _check_sample_size(headlines: list[Headline]) -> Check:
    widths = [((h.interval[1] - h.interval[0]) / 2 if h.counts.n else 0.5, h.counts.n) for h in headlines]
    half_width, n = max(widths, default=(0.5, 0))
    message = f"With n = {n}, the 95% interval is {200 * half_width:.1f} points wide"
    remedy = "Score at least 400 images for a width under 10; see max_images."
    return _create_check("sample_size", [message] if half_width > MAX_HALF_WIDTH else [], f"{message}.", remedy)


def run_checks(
    diagnostics: EvaluationDiagnostics, sources: list[ExampleSource], table: PredictionTable, headlines: list[Headline]
) -> list[Check]:
    """A check that does not apply is absent."""
    victims, checks = list(dict.fromkeys(headline.victim for headline in headlines)), []
    clean_counts = {
        victim: list(table.select_cell(0, column).as_unattacked().count_by_class().values())
        for column, victim in enumerate(victims)
    }
    if any(check != LabelCheck() for check in diagnostics.label_checks.values()):
        checks.append(_check_surrogates(diagnostics.label_checks, sources, headlines, clean_counts))
    if controls := {key: counts for key, counts in diagnostics.controls.items() if counts["noise_images"]}:
        checks.append(_check_noise(controls, sources, headlines))
    if any(counts["fooled_attacked"] for counts in controls.values()):
        checks.append(_check_white_box(controls))
    checks.append(_check_gradients(sources, table))
    if not checks[-1].passed:
        checks.append(_check_valid_examples(headlines, len(table)))
    sizes = [counts.n for counts in clean_counts[victims[0]]]
    if diagnostics.labelled and sizes and max(sizes) / sum(sizes) >= 1 / len(sizes) + MIN_IMBALANCE:
        checks.append(_check_class_balance(clean_counts))
    properties = diagnostics.properties.items()
    return [
        *checks,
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
