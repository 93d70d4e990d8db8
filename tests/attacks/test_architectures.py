"""Backward modifiers on transformers that differ from timm's plain ViT."""

from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from tests.attacks.surrogates import build_seeded
from tests.attacks.test_presets import scale_gradient
from tests.support import create_generator, create_images
from usmm_lightning import CFM, FGSM, SGM, TGR, Classifier
from usmm_lightning.attacks import AttentionGradient, SkipGradient

EVA = "eva02_tiny_patch14_224", {"depth": 2, "embed_dim": 24, "num_heads": 2, "patch_size": 8}
SWIN = "swinv2_tiny_window8_256", {"depths": (1, 1), "embed_dim": 8, "num_heads": (1, 2), "window_size": 4}


def build_timm_model(name, options):
    model = build_seeded(timm.create_model, name, num_classes=4, **{"img_size": 32} | options).double()
    for index, weight in enumerate(model.parameters()):  # Some branches start with a weight of zero.
        weight.data += 0.2 * torch.randn(weight.shape, generator=create_generator(index))
    return model


def compute_direction(model, preset=FGSM, size=32, **options):
    """A short L2 step is proportional to the gradient."""
    x, y = create_images(2, (3, size, size), dtype=torch.float64)
    x = x / 2 + 0.25
    return 100 * (preset(norm="l2", eps=0.01, steps=1, **options)(model, x, y, generator=create_generator()) - x)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_sgm_decays_neither_rotary_embeddings_nor_activations(is_frozen):
    model = build_timm_model(*EVA)
    model.blocks[0].mlp.register_forward_hook(lambda _, __, output: output + 0.1 * output**3)
    reference = deepcopy(model)
    for block in reference.blocks:
        for branch in (block.attn, block.mlp):
            branch.register_forward_hook(lambda _, __, output: scale_gradient(output, 0.2))
    actual = compute_direction(Classifier(model).frozen() if is_frozen else model, SGM)
    torch.testing.assert_close(actual, compute_direction(reference))


def test_sgm_finds_the_branches_of_frozen_float32_layers():
    model, batch = build_timm_model(*EVA).float(), create_images(2, (3, 32, 32))
    attack = FGSM(norm="l2", eps=1, backward=SkipGradient())
    torch.testing.assert_close(attack(Classifier(model).frozen(torch.float32), *batch), attack(model, *batch))


@pytest.mark.parametrize(
    ("name", "options"), [("beit_base_patch16_224", {"depth": 1, "embed_dim": 24, "patch_size": 8}), EVA, SWIN]
)
def test_tgr_edits_a_functional_qkv_like_one_that_is_called(name, options):
    model = build_timm_model(name, options)
    reference = deepcopy(model)
    for layer in reference.modules():
        if hasattr(layer, "qkv_bias_separate"):
            layer.qkv_bias_separate = True
    for surrogate in (model, Classifier(model).frozen()):
        torch.testing.assert_close(compute_direction(surrogate, TGR), compute_direction(reference, TGR))
    assert not torch.allclose(compute_direction(model, TGR, qkv_factor=0.1), compute_direction(model, TGR))


@pytest.mark.parametrize(
    ("name", "options", "layer", "token_dims"),
    [
        ("visformer_tiny", {"img_size": 64, "depth": (1, 1, 1), "embed_dim": 24}, "stage2.0.mlp.conv3", (2, 3)),
        ("visformer_tiny", {"img_size": 64, "depth": (1, 1, 1), "embed_dim": 24}, "stage2.0.attn.qkv", (2, 3)),
        (EVA[0], EVA[1] | {"qkv_fused": False}, "blocks.0.attn.v_proj", 1),
    ],
)
def test_tgr_zeroes_two_tokens_of_each_channel(name, options, layer, token_dims):
    model, gradients = build_timm_model(name, options), []

    def record_gradient(_layer, _inputs, output):
        output.register_hook(gradients.append)

    model.get_submodule(layer).register_forward_hook(record_gradient)
    compute_direction(model, TGR, options.get("img_size", 32))
    zero_counts = (gradients[-1] == 0).sum(token_dims)
    assert zero_counts.min() == zero_counts.median() == 2


def test_attention_with_a_learned_query_is_modified_in_a_frozen_model():
    model = build_timm_model("vit_base_patch16_siglip_224", {"patch_size": 8, "depth": 0, "embed_dim": 24})
    expected = compute_direction(model, backward=AttentionGradient())
    torch.testing.assert_close(compute_direction(Classifier(model).frozen(), backward=AttentionGradient()), expected)
    assert not torch.allclose(compute_direction(model), expected)


class EncoderNetwork(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.batch_first = nn.Conv2d(3, 8, 8, 8), batch_first
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        tokens = self.embedding(x).flatten(2).mT
        return self.head(
            self.encoder(tokens).mean(1) if self.batch_first else self.encoder(tokens.movedim(0, 1)).mean(0)
        )


def test_cfm_on_a_sequence_first_transformer_equals_that_on_a_batch_first_one():
    models = (build_seeded(EncoderNetwork, batch_first).double() for batch_first in (False, True))
    torch.testing.assert_close(*(compute_direction(model, CFM, probability=1) for model in models))


def test_cfm_skips_layers_that_do_not_depend_on_the_image():
    model = build_timm_model(*SWIN)
    assert not torch.allclose(*(compute_direction(model, CFM, probability=value) for value in (0, 1)))
