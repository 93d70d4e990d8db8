"""What a victim may return, and what a probe finds out."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from tests.support import Lambda, Module, create_images, create_self_labelled_images, create_separating_network
from usmm_lightning import FGSM, Classifier, Ensemble
from usmm_lightning.models.chunks import predict_classes, retry_on_oom
from usmm_lightning.models.properties import ModelProperties, is_differentiable, probe_model
from usmm_lightning.utils.labels import NO_CLASS

INDEX_FORMS = {
    "tensor": lambda logits: logits.argmax(1),
    "column": lambda logits: logits.argmax(1, keepdim=True).int(),
    "array": lambda logits: logits.argmax(1).numpy().astype(np.uint16),
    "float array": lambda logits: logits.argmax(1).numpy().astype(float),
    "list": lambda logits: logits.argmax(1).tolist(),
    "list of tensors": lambda logits: list(logits.argmax(1)),
    "list of NumPy scalars": lambda logits: list(logits.argmax(1).numpy()),
}
SCORE_FORMS = {
    "detached": lambda logits: logits.detach(),
    "array": lambda logits: logits.detach().double().softmax(1).numpy(),
    "list": lambda logits: logits.tolist(),
    "list of rows": lambda logits: list(logits.detach()),
    "list of batches of one": lambda logits: np.split(logits.detach().numpy(), len(logits)),
    "one-hot": lambda logits: F.one_hot(logits.argmax(1), 4),
    "outputs of a session": lambda logits: [logits.detach().numpy()],
    "logits and features": lambda logits: [logits.detach(), -logits.detach()],
}


@pytest.mark.parametrize(
    ("convert", "class_count"),
    [pytest.param(form, None, id=f"indices: {name}") for name, form in INDEX_FORMS.items()]
    + [pytest.param(form, 4, id=f"scores: {name}") for name, form in SCORE_FORMS.items()],
)
def test_function_predicts_as_its_module_and_cannot_be_attacked(convert, class_count):
    (x, y), network = create_self_labelled_images(16), create_separating_network()
    model = Classifier(lambda z: convert(network(z)))
    assert not is_differentiable(model, x)
    properties = probe_model(model, x)
    assert (properties.class_count, properties.is_randomized, properties.depends_on_batch) == (class_count, 0, 0)
    for chunk_size in (1, 2, None):
        assert torch.equal(predict_classes(model, x, chunk_size), y)
    with pytest.raises((TypeError, ValueError, RuntimeError), match="no gradient"):
        FGSM()(model, x, y)


def test_nan_scores_negative_indices_and_unmapped_indices_are_no_class():
    x = create_images(3)[0]
    scores = [[0.0, 1.0], [float("nan"), 0.0], [2.0, 1.0]]
    assert predict_classes(Classifier(lambda _: scores), x).tolist() == [1, NO_CLASS, 0]
    assert predict_classes(Classifier(lambda _: [2, -7, 0]), x).tolist() == [2, NO_CLASS, 0]
    assert predict_classes(Classifier(lambda _: [2, 5, 7], classes=[7, 2]), x).tolist() == [1, NO_CLASS, 0]


def test_single_logit_of_a_function_is_not_an_index():
    outputs = iter([[0.5, -0.5], [3.0, -2.0]])
    assert predict_classes(Classifier(lambda _: next(outputs)), create_images(4)[0], 2).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("output", "error", "message"),
    [
        ([0, 1], ValueError, r"3 class indices, got shape \(2,\)"),
        (np.zeros((4, 2)), ValueError, r"got shape \(4, 2\)"),
        (["ant", "bee", "ant"], TypeError, "class indices, got .'ant'"),
        (None, TypeError, "got None"),
    ],
)
def test_unusable_output_is_described(output, error, message):
    with pytest.raises(error, match=message):
        predict_classes(Classifier(lambda _: output), create_images(3)[0])


def test_zero_gradient_is_differentiable_even_in_inference_mode():
    model = Classifier(nn.Sequential(Lambda(torch.round), create_separating_network()))
    with torch.inference_mode():
        assert is_differentiable(model, create_images()[0])


def test_probe_describes_a_softmax_model():
    model = Classifier(nn.Sequential(create_separating_network(), nn.Softmax(1)))
    assert probe_model(model, create_images()[0]) == ModelProperties(4, True, False, False)


def replace_head(network, name):
    setattr(network, name, nn.Identity())
    return network


def create_embedding():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16), Lambda(F.normalize))


@pytest.mark.parametrize(
    "create",
    [
        create_embedding,
        lambda: create_embedding().forward,
        lambda: Ensemble(create_embedding(), create_embedding()),
        lambda: timm.create_model("test_resnet", num_classes=0),
        lambda: Module(timm.create_model("test_vit", num_classes=0, img_size=32)),
        lambda: replace_head(torchvision.models.shufflenet_v2_x0_5(), "fc"),
    ],
)
def test_embeddings_are_refused(create):
    with pytest.raises(ValueError, match="embedding features"):
        probe_model(Classifier.wrap(create()).eval(), create_images(2, (3, 32, 32))[0])


class IdentityHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = timm.create_model("test_resnet", num_classes=16), nn.Identity()

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.mark.parametrize(
    "create",
    [
        lambda: nn.Sequential(create_embedding(), Lambda(lambda z: z @ F.normalize(torch.eye(16) + 0.1).T)),
        lambda: nn.Sequential(create_embedding(), Lambda(lambda z: (1e6 * z).softmax(1))),
        lambda: nn.Sequential(timm.create_model("test_resnet", num_classes=0), nn.Linear(96, 16)),
        lambda: Classifier(create_embedding(), classes=range(16)),
        IdentityHead,
    ],
    ids=["cosines", "saturated softmax", "head on a backbone", "declared", "identity after a head"],
)
def test_scores_are_not_taken_for_embeddings(create):
    assert probe_model(Classifier.wrap(create()).eval(), create_images(2, (3, 32, 32))[0]).class_count == 16


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")]
)
def test_chunk_halves_when_memory_runs_out(error):
    def compute(chunk_size):
        if chunk_size > 5:
            raise error
        return -chunk_size

    assert retry_on_oom(compute, 16) == (-4, 4)


def test_other_errors_are_not_retried():
    def compute(chunk_size):
        raise RuntimeError(f"failed with {chunk_size}")

    with pytest.raises(RuntimeError, match="failed with 16"):
        retry_on_oom(compute, 16)
