import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from torchvision.ops import roi_align

from benchmarks.model_pairs import build_random_tower
from benchmarks.reference_detection import run_early_layers
from clipgap import load_config
from clipgap.backbones.convolution import MatmulGradientConv
from clipgap.backbones.layers import ConvNorm
from clipgap.backbones.networks import build_resnet, convert_clip_resnet
from clipgap.backbones.resnet import ResNetEncoder
from clipgap.detection.modeling.region_encoder import RegionEncoder
from clipgap.precision import autocast, choose_precision
from tests.helpers import TINY_CLIP, compute_relative_error


@pytest.mark.parametrize("training", [False, True])
def test_clip_encoder_matches_open_clip(training):
    tower = build_random_tower(load_config("demo", TINY_CLIP)).double().train(training)
    encoder = ResNetEncoder(modules=convert_clip_resnet(copy.deepcopy(tower)), freeze_at=0).train(
        training
    )
    images = torch.randn(2, 3, 75, 101, dtype=torch.float64)
    actual, expected = encoder(images)["res4"], run_early_layers(tower, images)
    torch.testing.assert_close(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    gradients = (
        [x.grad for x in network.parameters() if x.grad is not None] for network in (encoder, tower)
    )
    torch.testing.assert_close(*gradients)
    actual, expected = encoder.res4[0].conv3.norm, tower.layer3[0].bn3
    torch.testing.assert_close(actual.running_var, expected.running_var)


def test_imagenet_encoder_and_head_match_timm(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("resnet26", zero_init_last=False).eval()
    save_file(network.state_dict(), tmp_path / "net.safetensors")
    overrides = ["MODEL.TIMM.NAME", "resnet26", "MODEL.TIMM.WEIGHTS", tmp_path / "net.safetensors"]
    modules = build_resnet(load_config("ablation/1_imagenet", overrides), pretrained=True)
    images, boxes = torch.randn(1, 3, 90, 120), [torch.tensor([[5.0, 8, 100, 70], [0, 0, 9, 9]])]
    features = network.forward_intermediates(images, [3], intermediates_only=True)[0]
    actual = ResNetEncoder(modules=modules, freeze_at=2).eval()(images)["res4"]
    assert compute_relative_error(actual, features) < 1e-5
    (regions,) = RegionEncoder(modules.last_stage, 14, 16).eval()(features, boxes)
    expected = network.layer4(roi_align(features, boxes, 14, 1 / 16, 0, aligned=True))
    assert compute_relative_error(regions, expected) < 1e-5


@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (3, 1), (3, 2), (3, 4)])
def test_matmul_gradients_match_conv2d(kernel_size, dilation):
    shapes = [(3, 4, 3, 6), (5, 4, kernel_size, kernel_size), (5,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual = MatmulGradientConv.apply(*inputs, dilation)
    expected = F.conv2d(*inputs, padding=kernel_size // 2 * dilation, dilation=dilation)
    grad_output = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, inputs, grad_output) for x in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_conv_norm_refreshes_folded_weights_after_load_and_optimizer_step():
    layer = ConvNorm(torch.nn.Conv2d(2, 3, 1, bias=False), torch.nn.BatchNorm2d(3))
    x, optimizer = torch.randn(4, 2, 3, 3), torch.optim.AdamW(layer.parameters(), 0.5, fused=True)

    @torch.no_grad()
    def assert_matches_unfolded():
        torch.testing.assert_close(layer(x), layer.norm(layer.conv(x)))

    layer.eval()
    assert_matches_unfolded()
    layer.load_state_dict({key: value + 1 for key, value in layer.state_dict().items()})
    assert_matches_unfolded()
    for training in (True, False):
        layer.train(training)(x).square().sum().backward()
        optimizer.step()
        layer.eval()
        assert_matches_unfolded()


def test_stem_and_first_stage_stay_fp32_under_bf16_autocast():
    encoder = ResNetEncoder(modules=build_resnet(load_config("demo", TINY_CLIP)), freeze_at=3)
    dtypes = []
    for stage in encoder.children():
        stage.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    with autocast("bf16", torch.device("cpu")):
        encoder(torch.randn(1, 3, 32, 32))
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16, torch.bfloat16]


@pytest.mark.parametrize(("has_native_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_choose_precision_depends_on_hardware_support(monkeypatch, has_native_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_native_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert choose_precision("auto", torch.device("cpu")) == expected
    assert choose_precision("auto", torch.device("cuda")) == "fp16"
    assert choose_precision("fp32", torch.device("cuda")) == "fp32"
