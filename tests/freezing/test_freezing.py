import copy
import pickle
import threading

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.support import MEAN, STD, Lambda, create_images, create_network, randomize_statistics
from usmm_lightning import Classifier
from usmm_lightning.freezing.compat import is_onednn_supported
from usmm_lightning.freezing.convolution import FrozenConv
from usmm_lightning.freezing.linear import FrozenLinear
from usmm_lightning.freezing.winograd import WinogradConvolution
from usmm_lightning.models.resize import resize, resize_by_matrices


def compute_logits_and_gradient(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    weights = torch.linspace(-1, 1, output[0].numel(), device=x.device).view(output.shape[1:])
    return output, torch.autograd.grad((output * weights).sum(), x)[0]


def assert_same_function(fast, plain, x, tolerance=1e-4):
    for actual, expected in zip(
        compute_logits_and_gradient(fast, x), compute_logits_and_gradient(plain, x), strict=True
    ):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def freeze_and_compare(network, x, tolerance=1e-4):
    """Returns the layers that the frozen copy really runs."""
    plain = Classifier(randomize_statistics(network).eval().to(x.device), MEAN, STD)
    fast = plain.frozen(torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 flips ReLUs in both networks.
        assert_same_function(fast, plain, x, tolerance)
    (build,) = fast.module._variants_by_input.values()
    return list(build.network.modules())


def count_batch_norms(layers):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in layers)


@pytest.mark.parametrize(
    ("make", "norms_left"),
    [
        (lambda: timm.create_model("resnet10t", channels=(16, 64, 64, 64)), 0),
        (lambda: timm.create_model("mobilenetv2_050"), 0),
        (lambda: timm.create_model("tf_efficientnet_lite0"), 0),
        (lambda: timm.create_model("convnext_atto"), 0),
        (lambda: timm.create_model("test_vit", img_size=64), 0),
        (lambda: torchvision.models.shufflenet_v2_x0_5(), 0),
        (lambda: torchvision.models.DenseNet(8, (1, 1), 8), 4),
    ],
)
def test_real_architectures_are_folded_and_equal(make, norms_left, device):
    layers = freeze_and_compare(make(), create_images(3, (3, 64, 64))[0].to(device), tolerance=2e-2)
    assert count_batch_norms(layers) == norms_left
    assert device.type != "cpu" or any(isinstance(layer, FrozenConv) for layer in layers)


class CustomForward(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(192, 4)
        self.conv, self.norm, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.head(self.body(self, x).flatten(1))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.norm(h := m.conv(x)) + 1e-4 * h,
        lambda m, x: m.norm(m.conv(x).relu_()),
        lambda m, x: m.norm(m.conv(x)) + m.other(m.conv(x)),
        lambda m, x: m.norm(m.conv(x)) + m.norm(x),
        lambda m, x: m.norm(m.conv(x)) + 1e-4 * m.conv.weight.sum(),
        lambda m, x: m.conv(x) if x.max() > 2.638 else m.norm(m.conv(x)),
        lambda m, x: m.conv(x).view(len(x), -1),
    ],
    ids=["reused", "in place", "shared conv", "shared norm", "weight read", "branches", "view"],
)
def test_what_cannot_be_folded_is_left_alone(body):
    assert count_batch_norms(freeze_and_compare(CustomForward(body), create_images()[0])) == 2


def test_hooked_and_reparametrised_layers_still_work():
    hooked, normed = create_network(), create_network()
    hooked[0].register_forward_hook(lambda _, __, output: output + 1)
    nn.utils.parametrizations.weight_norm(normed[0])
    for network in (hooked, normed):
        assert count_batch_norms(freeze_and_compare(network, create_images()[0])) == 1


def test_a_model_that_cannot_be_cast_runs_in_its_own_precision():
    plain = Classifier(CustomForward(lambda m, x: m.conv(x.float())).eval())
    assert_same_function(plain.frozen(torch.bfloat16), plain, create_images()[0])


def test_a_model_that_cannot_be_copied_is_used_as_it_is():
    plain = Classifier(create_network())
    plain.module.lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be copied"):
        assert plain.frozen() is plain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_and_returns_float32(dtype, device):
    plain, x = Classifier(create_network().to(device), MEAN, STD), create_images()[0].to(device)
    fast = plain.frozen(dtype)
    assert_same_function(fast, plain, x, tolerance=0.15)
    assert (fast.module.get_variant(x).dtype, fast(x).dtype) == (dtype, torch.float32)


def test_attention_in_bfloat16_is_close(device):
    plain, x = (
        Classifier(timm.create_model("test_vit", img_size=32).eval().to(device)),
        create_images(2, (3, 32, 32))[0],
    )
    fast = plain.frozen(torch.bfloat16)
    assert_same_function(fast, plain, x.to(device), tolerance=0.1)
    assert fast.module.get_variant(x.to(device)).dtype == torch.bfloat16


def test_the_copy_is_private_and_pickles():
    network, x = create_network(dropout=0.5).train(), create_images()[0]
    fast = Classifier(network).frozen()
    expected = Classifier(create_network()).frozen()(x)
    assert network.training
    assert all(weight.requires_grad for weight in network.parameters())
    network[0].weight.data.zero_()
    assert torch.equal(fast.train()(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), expected)


def assert_layer_is_kept(frozen, layer, dtype, shapes):
    fast = copy.deepcopy(layer).requires_grad_(False).to(dtype)
    if not is_onednn_supported(fast.weight):
        pytest.skip(f"oneDNN has no {dtype} on this processor")
    fast, tolerance = frozen(fast), 1e-4 if dtype == torch.float32 else 3e-2
    for shape in shapes:
        assert_same_function(lambda x: fast(x.to(dtype)).mul_(1).float(), layer, torch.randn(shape), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
def test_frozen_linear_equals_linear(bias, dtype):
    assert_layer_is_kept(FrozenLinear, nn.Linear(70, 33, bias), dtype, [(1, 70), (3, 500, 70), (2, 3, 4, 70)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kernel", "padding", "groups"), [(1, 0, 1), (1, 0, 8), (3, 1, 8), (5, 0, 8)])
def test_strided_shortcuts_and_depthwise_layers(kernel, padding, groups, dtype):
    conv = nn.Conv2d(8, 8, kernel, 2, padding, groups=groups)
    assert_layer_is_kept(FrozenConv, conv, dtype, [(2, 8, 13, 18), (5, 8, 16, 11)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(40))
def test_frozen_conv_equals_conv2d(seed, dtype):
    torch.manual_seed(seed)
    kernel, stride, padding, dilation = (
        tuple(torch.randint(*r, (2,)).tolist()) for r in ((1, 6), (1, 4), (0, 4), (1, 3))
    )
    groups = (1, 1, 2, 4)[seed % 4]
    conv = nn.Conv2d(
        groups * 3, 8, kernel, stride if seed % 3 else 1, padding, dilation if seed % 5 == 0 else 1, groups
    )
    assert_layer_is_kept(FrozenConv, conv, dtype, [(2, groups * 3, 13, 18), (5, groups * 3, 16, 11)])


def test_wide_layers_stay_right_across_shapes_that_repack_their_weights():
    conv = nn.Conv2d(256, 256, 3, padding=1).requires_grad_(False)
    fast = FrozenConv(conv)
    for count in (1, 8, 3, 1):
        x = torch.randn(count, 256, 14, 14)
        torch.testing.assert_close(fast(x), conv(x), atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(3, 7, 7), (2, 8, 13), (1, 1, 2), (5, 100, 90)])
def test_winograd_equals_conv2d(shape):
    conv, x = nn.Conv2d(5, 7, 3, padding=1).requires_grad_(False), torch.randn(shape[0], 5, *shape[1:])
    torch.testing.assert_close(WinogradConvolution(conv.weight, conv.bias)(x), conv(x), atol=5e-5, rtol=0)


def test_winograd_equals_conv2d_across_blocks_of_output_channels_under_autocast():
    conv, x = nn.Conv2d(512, 300, 3, padding=1).requires_grad_(False), torch.randn(2, 512, 5, 6)
    with torch.autocast("cpu"):
        winograd = WinogradConvolution(conv.weight, conv.bias)
    assert len(winograd._blocks) == 3
    torch.testing.assert_close(winograd(x), conv(x), atol=1e-4, rtol=0)


def test_backward_pre_hook_runs():
    network = create_network()
    network[0].register_full_backward_pre_hook(lambda _, gradients: (gradients[0].relu(),))
    assert count_batch_norms(freeze_and_compare(network, create_images()[0])) == 1


def test_precision_that_distorts_only_the_gradient_is_rejected():
    # In bfloat16 the offset swallows the input, and the derivative's sign with it; the output hardly depends on it.
    network = CustomForward(lambda m, x: 1 + 0.01 * (40 * ((x + 300) - 300)).sin()).eval()
    assert Classifier(network).frozen(torch.bfloat16).module.get_variant(create_images()[0]).dtype == torch.float32


def test_freezing_casts_to_float64_only_after_moving_to_the_cpu():
    """Apple's MPS has no float64."""

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.cpu:
                moved.append(result)
            elif getattr(result, "dtype", None) == torch.float64 and args[0].dtype != torch.float64:
                casts.append(any(args[0] is tensor for tensor in moved))
            return result

    moved, casts, fast = [], [], Classifier(create_network()).frozen()
    with Recorder():
        fast(create_images()[0])
    assert casts
    assert all(casts)


@pytest.mark.parametrize("size", [(5, 6), (13, 20), (5, 20)])
def test_deterministic_resize_equals_interpolate(size):
    x = create_images(2, (3, 8, 11))[0]
    torch.testing.assert_close(resize_by_matrices(x, size, antialias=min(size) < 8), resize(x, size))


def test_half_precision_is_kept_where_gradients_agree():
    fast = Classifier(timm.create_model("test_resnet", zero_init_last=False).eval()).frozen(torch.bfloat16)
    assert fast.module.get_variant(torch.rand(1, 3, 64, 64)).dtype == torch.bfloat16


def test_a_rejected_copy_is_logged_with_its_reason(caplog):
    with caplog.at_level("INFO", "usmm_lightning.freezing"):
        freeze_and_compare(CustomForward(lambda m, x: m.conv(x).view(len(x), -1)), create_images()[0])
    assert "channels_last" in caplog.messages[0]
    assert "view size" in caplog.messages[0]


def test_a_view_that_only_one_image_allows_is_found_by_the_probe():
    network = CustomForward(lambda m, x: m.conv(x).view(3 * len(x), 1, 8, 8).view(len(x), -1))
    fast = Classifier(network.eval()).frozen(torch.float32)
    assert fast.module.get_variant(create_images(1)[0]).layout == torch.contiguous_format
    assert_same_function(fast, Classifier(network), create_images()[0])


def test_a_branch_that_the_probe_misses_falls_back_to_the_plain_network():
    network = CustomForward(lambda m, x: m.conv(x).view(len(x), -1) if len(x) > 4 else m.conv(x)).eval()
    assert_same_function(Classifier(network).frozen(torch.float32), Classifier(network), create_images()[0])


def test_a_masked_class_does_not_prevent_folding():
    network = nn.Sequential(create_network(), Lambda(lambda z: z + z.new_tensor([0, 0, 0, -torch.inf])))
    assert count_batch_norms(Classifier(network).frozen().get_search_module(create_images()[0]).modules()) == 0
