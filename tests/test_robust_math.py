"""The robust detector's modules against timm, open_clip, torchvision and reference formulas."""

import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.ops import roi_align

from clipgap import load_config
from clipgap.backbones.local_attention import LocalAttention
from clipgap.backbones.networks import convert_clip_resnet
from clipgap.backbones.trunks import LEVELS, SEMANTIC_FEATURES, ResNetTrunk, ViTTrunk
from clipgap.backbones.vit import convert_clip_vit, convert_dinov2
from clipgap.clip.towers import build_image_tower
from clipgap.detection.modeling.alignment import compute_alignment_losses
from clipgap.engine.model_file import build_initial_model
from clipgap.precision import autocast
from tests.helpers import TINY_CLIP, compute_relative_error


def build_small_dinov2(**options):
    """Return a small DINOv2 with LayerScale large enough for the residual branches to matter."""
    torch.manual_seed(0)
    sizes = {"embed_dim": 32, "num_heads": 2, "depth": 3, "img_size": 70, "init_values": 0.7}
    return timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True, **sizes | options)


def build_vit_trunk(modules, **options):
    return ViTTrunk(modules, **{"freeze_at": 99, "channels": 8} | options)


@torch.no_grad()
def test_dinov2_trunk_tokens_match_timm_at_non_default_image_size(device):
    network, images = build_small_dinov2().to(device), torch.randn(2, 3, 42, 98, device=device)
    trunk = build_vit_trunk(convert_dinov2(network))
    x = trunk.embed(network.patch_embed.proj(images))
    for name in trunk.stage_channels:
        x = trunk.get_submodule(name)(x)
    assert compute_relative_error(network.norm(x), network.forward_features(images)) < 1e-5


@torch.no_grad()
def test_patch_embedding_resized_to_16_pixels_matches_14_pixel_original():
    network, original_patches = build_small_dinov2(), torch.randn(2, 3, 14, 14)
    resized_patches = F.interpolate(original_patches, size=16, mode="bicubic", antialias=True)
    actual = build_vit_trunk(convert_dinov2(network)).patches(resized_patches)
    assert compute_relative_error(actual, network.patch_embed.proj(original_patches)) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("auto", 0.02)])
def test_vit_trunk_semantic_features_equal_final_patch_tokens(device, precision, tolerance):
    network = build_small_dinov2(patch_size=16, img_size=64).to(device)
    images = torch.randn(2, 3, 64, 96, device=device)
    with autocast(precision, images.device):
        feature_maps = build_vit_trunk(convert_dinov2(network)).to(device).eval()(images)
    expected = network.forward_features(images)[:, 1:].mT.unflatten(2, (4, 6))
    assert compute_relative_error(feature_maps[SEMANTIC_FEATURES], expected) < tolerance
    assert [feature_maps[name].shape[2:] for name in LEVELS] == [(8, 12), (4, 6), (2, 3)]


@torch.no_grad()
def test_clip_vit_semantic_features_are_projected_to_text_embedding_space():
    cfg = load_config("sdgod_mini", TINY_CLIP)
    cfg.MODEL.CLIP.CUSTOM.LAYERS = [2]
    tower, images = build_image_tower(cfg.MODEL.CLIP, False), torch.randn(2, 3, 64, 64)
    tower.output_tokens = True
    expected = (tower(images)[1] @ tower.proj).mT.unflatten(2, (4, 4))
    assert (
        compute_relative_error(
            build_vit_trunk(convert_clip_vit(tower)).eval()(images)[SEMANTIC_FEATURES], expected
        )
        < 1e-5
    )


@torch.no_grad()
def test_clip_resnet_semantic_features_equal_per_cell_attention_pooling():
    tower = build_image_tower(load_config("sdgod_mini", TINY_CLIP).MODEL.CLIP, False).eval()
    pool = copy.deepcopy(tower.attnpool)
    pool.positional_embedding.data = torch.zeros(2, pool.positional_embedding.shape[1])
    feature_maps = ResNetTrunk(convert_clip_resnet(tower), 0).eval()(torch.randn(2, 3, 64, 96))
    assert (
        compute_relative_error(
            feature_maps[SEMANTIC_FEATURES][:, :, 1, 2], pool(feature_maps["p5"][:, :, 1:2, 2:3])
        )
        < 1e-5
    )


def test_get_positions_crops_canvas_at_center_in_eval_and_randomly_in_training():
    trunk = build_vit_trunk(convert_dinov2(build_small_dinov2()), canvas=(6, 9))
    full_positions = trunk.eval().get_positions((6, 9))[1:].view(6, 9, -1)
    windows = {
        (y, x): full_positions[y : y + 4, x : x + 7].flatten(0, 1)
        for y in range(3)
        for x in range(3)
    }

    def find_window_offset():
        actual = trunk.get_positions((4, 7))[1:]
        return next(offset for offset, window in windows.items() if window.equal(actual))

    assert find_window_offset() == (1, 1)
    trunk.train()
    assert {find_window_offset() for _ in range(200)} == set(windows)


GRID_SIZES = st.tuples(st.integers(1, 13), st.integers(1, 13))


@given(grid=GRID_SIZES, window=GRID_SIZES)
def test_local_attention_equals_attention_masked_to_window_around_each_patch(grid, window):
    attention = LocalAttention(grid, window, torch.device("cpu"))
    token_count = 1 + grid[0] * grid[1]
    zeros = torch.zeros(1, token_count, 1, token_count)
    mask = attention(zeros, zeros, torch.eye(token_count)[None, :, None])[0, :, 0] > 0
    assert mask[0].all() and mask[:, 0].all() and mask.diagonal().all()
    for patch_index, patch_mask in enumerate(mask[1:, 1:].unflatten(1, grid)):
        cells = patch_mask.nonzero()
        assert len(cells) == min(grid[0], window[0]) * min(grid[1], window[1])
        for axis, index in enumerate(divmod(patch_index, grid[1])):
            low, high, margin = cells[:, axis].min(), cells[:, axis].max(), window[axis] // 6
            assert high - low + 1 == min(grid[axis], window[axis])
            assert low <= max(index - margin, 0) and high >= min(index + margin, grid[axis] - 1)

    qkv = torch.randn(3, 2, token_count, 2, 4, dtype=torch.float64, requires_grad=True)
    expected = F.scaled_dot_product_attention(*qkv.transpose(2, 3), mask).transpose(1, 2)
    actual, grad_output = attention(*qkv), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, qkv, grad_output) for x in (actual, expected))
    )


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_lora_starts_as_identity_trains_only_adapters_and_merges_in_eval(device, precision):
    baseline, adapted = (
        build_vit_trunk(convert_dinov2(build_small_dinov2()), freeze_at=2, lora_rank=rank).to(
            device
        )
        for rank in (0, 4)
    )
    images = torch.randn(2, 3, 64, 96, device=device)

    def compute_semantic_features(trunk):
        with autocast(precision, images.device):
            return trunk(images)[SEMANTIC_FEATURES]

    assert (
        compute_relative_error(
            compute_semantic_features(adapted), compute_semantic_features(baseline)
        )
        < 1e-2
    )
    (
        compute_semantic_features(adapted) * torch.randn_like(compute_semantic_features(baseline))
    ).sum().backward()
    trained_names = [name for name, x in adapted.named_parameters() if x.grad is not None]
    assert {name.split(".")[0] for name in trained_names} == {"block2", "block3"}
    assert {name.split(".")[2] for name in trained_names} == {"up", "down"}
    assert not any(x.requires_grad for x in adapted.get_pretrained_parameters())

    adapted.eval()
    with torch.no_grad():
        compute_semantic_features(adapted)  # Fill the cache, which new weights must invalidate.
        for name in trained_names:
            adapted.get_parameter(name).normal_(std=0.2)
        merged = compute_semantic_features(adapted)
        assert compute_relative_error(merged, compute_semantic_features(baseline)) > 0.1
        assert compute_relative_error(merged, compute_semantic_features(adapted.train())) < (
            1e-5 if precision == "fp32" else 0.03
        )


def test_build_initial_model_loads_pretrained_vit_weights(tmp_path):
    network = timm.create_model("vit_small_patch14_dinov2")
    torch.save(network.state_dict(), tmp_path / "vit.pth")
    overrides = ["MODEL.TIMM.WEIGHTS", tmp_path / "vit.pth", "MODEL.DEVICE", "cpu"]
    trunk = build_initial_model(
        load_config("robust_mini", [*TINY_CLIP, *overrides])
    ).backbone.bottom_up
    assert trunk.block9.widen.weight.equal(network.blocks[8].mlp.fc1.weight)
    assert trunk.patches.weight.equal(build_vit_trunk(convert_dinov2(network)).patches.weight)
    assert trunk.positions.equal(network.pos_embed[0])


@torch.no_grad()
def test_light_head_predictions_match_torchvision_roi_align_reference(device):
    overrides = [
        "MODEL.ENCODER.SOURCE",
        "clip",
        "MODEL.CLIP.CUSTOM.LAYERS",
        [2],
        "MODEL.DEVICE",
        device,
    ]
    model = build_initial_model(load_config("robust_mini", [*TINY_CLIP, *overrides])).eval()
    features, heads = model.backbone(torch.randn(2, 3, 96, 128, device=device)), model.roi_heads
    boxes = [torch.tensor(x, device=device) for x in ([[3.5, 9, 17, 30]], [[0.0, 5, 128, 90]] * 2)]
    enlarged_boxes = [
        torch.cat([1.25 * b[:, :2] - b[:, 2:] / 4, 1.25 * b[:, 2:] - b[:, :2] / 4], 1)
        for b in boxes
    ]
    grid_features = roi_align(features["p3"], enlarged_boxes, heads.resolution, 1 / 8, aligned=True)
    semantic_features = roi_align(
        features[SEMANTIC_FEATURES], boxes, 1, 1 / 16, aligned=True
    ).flatten(1)
    semantic_features = (
        semantic_features / semantic_features.square().mean(dim=1, keepdim=True).sqrt()
    )
    hidden = heads.mlp(
        heads.read_grid(grid_features.movedim(1, 3).flatten(1))
        + heads.read_meaning(semantic_features)
    )
    text_embeddings = heads.box_predictor.cls_score.embeddings
    cosines = F.cosine_similarity(
        (heads.projection(hidden) + semantic_features)[:, None], text_embeddings, dim=2
    )
    logits, deltas = heads.predict(features, boxes)
    assert compute_relative_error(logits, F.pad(100 * cosines, (0, 1))) < 1e-4
    assert compute_relative_error(deltas, heads.box_predictor.bbox_pred(hidden)) < 1e-4
    assert [len(x) for x in heads.predict(features, [box[:0] for box in boxes])] == [0, 0]


@pytest.mark.parametrize("regressor_count", [1, 3])
def test_alignment_losses_match_divalign_formulas(device, regressor_count):
    logits = torch.randn(10, 4, device=device, requires_grad=True)
    deltas = (0.2 * torch.randn(10, 4 * regressor_count, device=device)).requires_grad_()
    classes = [0, 3, 2, 3, 1]
    clean, corrupted = logits.softmax(dim=1).split(5)
    divergence, distance = (corrupted * (corrupted / clean).log()).sum() / 5, 0
    for roi_index, label in enumerate(classes):
        if label < 3:
            difference = (
                (deltas[roi_index] - deltas[roi_index + 5])
                .view(-1, 4)[label % regressor_count]
                .abs()
            )
            distance += (
                torch.where(difference < 1 / 9, 4.5 * difference**2, difference - 1 / 18).sum() / 5
            )
    actual = list(
        compute_alignment_losses(logits, deltas, torch.tensor(classes, device=device)).values()
    )
    torch.testing.assert_close(actual, [divergence, distance])
    gradients = (torch.autograd.grad(x, [logits, deltas]) for x in (actual, [divergence, distance]))
    torch.testing.assert_close(*gradients)
