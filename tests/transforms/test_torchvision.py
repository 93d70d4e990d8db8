"""Our transforms in torchvision v2 pipelines, and v2 transforms in attacks."""

import random

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.support import EPS, create_generator, create_images, create_network
from tests.transforms.test_composition import record_model_inputs
from usmm_lightning import FGSM, MIFGSM, Attack
from usmm_lightning import transforms as T
from usmm_lightning.transforms.sampling import _sample_by_gather, sample

HALVE = T.UniformScale(1, (0.5, 0.5))
IMAGE = torch.arange(0, 192, dtype=torch.uint8).view(3, 8, 8) // 2 * 2


@pytest.mark.parametrize("pipeline", [HALVE, v2.Compose([HALVE, v2.Identity()]), v2.RandomApply([HALVE], 1.0)])
@pytest.mark.parametrize("image", [IMAGE, tv_tensors.Image(IMAGE), IMAGE / 256, v2.functional.to_pil_image(IMAGE)])
def test_a_single_image_keeps_its_type_and_its_label(pipeline, image):
    sample = pipeline({"image": image, "label": 3, "path": "a.png"})
    assert (sample["label"], sample["path"]) == (3, "a.png")
    result, label = pipeline(image, 3)
    assert label == 3
    for actual in (result, pipeline(image), sample["image"]):
        assert type(actual) is type(image)
        pixels, original = (v2.functional.to_image(value) for value in (actual, image))
        assert pixels.dtype == original.dtype
        assert torch.equal(pixels, original / 2)


def test_a_batch_keeps_its_labels_in_a_pipeline_and_not_in_a_direct_call():
    x, y = create_images(2)
    result, labels = v2.Compose([v2.RandomHorizontalFlip(1), T.MixMask(), v2.RandomHorizontalFlip(1)])(x, y)
    assert labels is y
    torch.testing.assert_close(result, T.MixMask()(x, y))


@pytest.mark.parametrize(
    "transform",
    [
        T.ShiftRotate(),
        T.BlockShuffle(),
        T.BlockOperations(),
        T.OperatorChain(),
        T.ResizePad(1.5, 1),
        T.UniformNoise(),
        T.AddPartner().with_partners(*create_images()),
        T.Compose(T.UniformScale(), T.MixMask()).with_partners(*create_images()),
        T.AdversarialTransform(FGSM(), create_network()),
    ],
)
def test_each_transform_changes_a_uint8_image(transform):
    torch.manual_seed(1)
    result, label = v2.Compose([transform])(IMAGE, 2)
    assert (result.shape, result.dtype, label) == (IMAGE.shape, torch.uint8, 2)
    assert not torch.equal(result, IMAGE)


@pytest.mark.parametrize("label", [np.int64(0), np.uint8(0), np.array([0]), np.array([1.0, 0.0]), 0.0, [0]])
def test_a_pipeline_mixes_by_labels_of_any_numeric_type(label):
    x, y = create_images(2)
    result, returned_label = v2.Compose([T.MixMask().with_partners(x, y)])(x[0], label)
    torch.testing.assert_close(result, ((0.5 + x[1]) * x[0]).clamp(0, 1))
    assert np.array_equal(returned_label, label)


def test_spatial_annotations_are_rejected():
    with pytest.raises(TypeError, match="Mask"):
        T.ShiftRotate()(IMAGE, tv_tensors.Mask(IMAGE[0]))


def test_an_attack_differentiates_through_a_v2_transform():
    model, batch = create_network().double(), create_images(dtype=torch.float64)
    attack = MIFGSM(transform=v2.RandomHorizontalFlip(1))
    assert torch.equal(attack(model, *batch), MIFGSM()(lambda x: model(x.flip(3)), *batch))


def test_v2_parameters_are_drawn_per_row_from_the_attack_generator():
    transform = T.Compose(HALVE, v2.Compose([v2.RandomResizedCrop(6), v2.ColorJitter(0.3, 0.3, 0.3)]))
    (x, y), state = create_images(2), torch.get_rng_state()
    attack = Attack(transform=transform, copies=4, steps=2, step_size=0)
    rows = []
    attack(lambda z: rows.append(z.detach()) or z.flatten(1)[:, :4], x, y, generator=create_generator())
    assert len(torch.cat(rows).unique(dim=0)) == 16
    assert torch.equal(torch.get_rng_state(), state)
    rotation = Attack(transform=v2.RandomRotation(30), copies=4, steps=2)
    first = record_model_inputs(rotation, x, y)
    torch.rand(1)
    assert torch.equal(record_model_inputs(rotation, x, y), first)


@pytest.mark.parametrize(
    "transform",
    [
        v1.RandomChoice([v1.RandomHorizontalFlip(1), v1.RandomVerticalFlip(1)]),
        v1.Lambda(lambda x: x * np.random.rand()),
    ],
)
def test_python_and_numpy_draws_follow_the_attack_generator(transform):
    attack, results = Attack(transform=transform, copies=8, steps=1), []
    for seed in (1, 2):
        random.seed(seed)
        np.random.seed(seed)
        results.append(record_model_inputs(attack, *create_images(1)))
        assert (random.random(), np.random.rand()) == (random.Random(seed).random(), np.random.RandomState(seed).rand())
    assert torch.equal(*results)
    assert len(results[0][0, 0].unique(dim=0)) > 1


@pytest.mark.parametrize("transform", [v2.RandomPosterize(3, 1), v2.RandomEqualize(1), v2.RandAugment(), v2.AugMix()])
def test_v2_transforms_without_a_true_gradient_still_attack(transform):
    x, y = create_images()
    assert ((MIFGSM(transform=transform)(create_network(), x, y) - x).abs().amax((1, 2, 3)) > EPS / 2).all()


@pytest.mark.parametrize("reflect", [False, True])
def test_deterministic_sampling_equals_grid_sample(reflect):
    x = create_images(2, (3, 7, 9), dtype=torch.float64)[0].requires_grad_()
    source_y, source_x = torch.rand(2, 2, 6, 5, generator=create_generator(), dtype=x.dtype) * 29 - 10
    results = [function(x, source_y, source_x, reflect) for function in (sample, _sample_by_gather)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))
