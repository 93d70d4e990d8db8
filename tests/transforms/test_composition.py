import pytest
import torch
from scipy import stats
from torch import nn

from tests.support import EPS, create_generator, create_images, create_network
from usmm_lightning import OPS, USM, USMM, Attack, Classifier
from usmm_lightning import transforms as T
from usmm_lightning.transforms.partners import PartnerPool


def record_model_inputs(attack, x, y):
    recorded = []
    attack(lambda z: recorded.append(z.detach()) or z.flatten(1)[:, :4], x, y, generator=create_generator())
    return torch.stack(recorded).view(attack.steps, len(x), -1, *x.shape[1:])


def test_partners_are_drawn_evenly_from_the_other_classes():
    labels = torch.tensor([2, 0, 0, 5, 2, 2, 0])
    pool = PartnerPool(create_images(7)[0], labels)
    for image in range(7):
        uniform = torch.cat([torch.rand(2000), torch.tensor([0, 1 - 2**-24])])
        counts = torch.bincount(pool.select_indices(torch.full((2002,), image), uniform), minlength=7)
        assert not counts[labels == labels[image]].any()
        assert stats.chisquare(counts[labels != labels[image]]).pvalue > 1e-3


def test_as_augmentation_each_image_gets_its_own_copy():
    x, y = torch.ones(200, 1, 2, 2), torch.arange(200) % 2
    scaled = T.UniformScale()(x, y)
    torch.testing.assert_close(scaled.unique(), torch.linspace(0.1, 0.75, 5))
    assert not torch.equal(scaled, T.UniformScale()(x, y))


def test_mix_mask_alone():
    x, y = create_images(2)
    torch.testing.assert_close(T.MixMask(mix_range=0.3)(x, y), ((0.7 + 0.6 * x.flip(0)) * x).clamp(0, 1))
    with pytest.raises(ValueError, match="labels"):
        T.MixMask()(x)


@pytest.mark.parametrize("counts", [(5, 3), (4, 2), (2, 2, 3), (6, 4)])
def test_compose_makes_every_combination_once(counts):
    parts = [T.UniformScale(count, (0.5 + 0.07 * index, 1)) for index, count in enumerate(counts)]
    recorded = record_model_inputs(
        Attack(steps=1, transform=T.Compose(*parts)), torch.ones(1, 1, 2, 2), torch.tensor([0])
    )
    expected = torch.cartesian_prod(*(torch.linspace(part.low, 1, part.copies) for part in parts)).prod(1)
    torch.testing.assert_close(recorded[0, 0, :, 0, 0, 0].sort().values, expected.sort().values)


@pytest.mark.parametrize("attack", [USM(copies=1, steps=5, step_size=0), USMM(copies=1, steps=5, step_size=0)])
def test_fewer_copies_visit_every_scale_across_steps_and_images(attack):
    recorded = record_model_inputs(attack, torch.full((5, 1, 2, 2), 0.5), torch.arange(5) % 2)[:, :, 0, 0, 0, 0] * 2
    for axis in (0, 1):
        torch.testing.assert_close(
            recorded.sort(axis).values.movedim(axis, 1), torch.linspace(0.1, 0.75, 5).expand(5, 5)
        )


def test_ops_has_the_plain_image_and_shares_each_noise_among_chains(monkeypatch):
    monkeypatch.setattr(T.OperatorChain, "transform", lambda self, x, draws: x)
    x = torch.full((1, 3, 16, 16), 0.5)
    noise = (record_model_inputs(OPS(steps=40, noises=3, chains=4, step_size=0), x, torch.tensor([0])) - 0.5)[
        :, 0
    ].flatten(2)
    assert not noise[:, 0].any()
    assert all(step[1:].unique(dim=0, return_counts=True)[1].tolist() == [4, 4, 4] for step in noise)
    assert (noise[:, 1:].abs().amax(2) / EPS * 2).round().unique().tolist() == [1, 2, 3, 4, 5, 6]


def test_compose_refuses_other_modules():
    with pytest.raises(TypeError, match="subclass"):
        T.Compose(nn.Identity())


def test_adversarial_transform_is_the_attack_and_holds_no_weights():
    transform, (x, y) = T.AdversarialTransform(USMM(steps=2), create_network()), create_images()
    expected = USMM(steps=2)(Classifier(create_network()).frozen(), x, y, generator=create_generator())
    assert torch.equal(transform.train().double()(x, y, generator=create_generator()), expected)
    assert not torch.equal(transform(x, y), transform(x, y))
    assert not transform.state_dict()
