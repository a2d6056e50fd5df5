import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.modified_resnet import AttentionPool2d
from safetensors.torch import save_file

from clipgap import load_config
from clipgap.backbones.networks import build_resnet
from clipgap.clip.attention_pool import AttentionPool
from clipgap.clip.blocks import CastOnceLinear
from clipgap.clip.text import embed_prompts
from clipgap.clip.towers import build_image_tower
from clipgap.errors import UserError
from tests.helpers import TINY_CLIP, compute_relative_error, load_open_clip_model


def test_attention_pool_matches_open_clip():
    source, x = AttentionPool2d(3, 128, 2, 16), torch.randn(5, 128, 3, 3)
    assert compute_relative_error(AttentionPool(source)(x), source(x)) < 1e-5


def test_attention_pool_averages_positional_embeddings_for_smaller_grid():
    large_pool, small_pool = AttentionPool2d(4, 64, 1, 16), AttentionPool2d(2, 64, 1, 16)
    positions = large_pool.positional_embedding
    quadrant_means = positions[1:].view(2, 2, 2, 2, 64).mean(dim=(1, 3)).flatten(0, 1)
    small_pool.load_state_dict(
        large_pool.state_dict()
        | {"positional_embedding": torch.cat([positions[:1], quadrant_means])}
    )
    x = torch.randn(3, 64, 2, 2)
    assert compute_relative_error(AttentionPool(large_pool)(x), small_pool(x)) < 1e-5


@pytest.mark.parametrize("name", [name for name in open_clip.list_models() if name[:2] == "RN"])
def test_resnet_parameter_shapes_match_open_clip(name):
    with torch.device("meta"):
        tower = build_image_tower(load_config("demo", ["MODEL.CLIP.NAME", name]).MODEL.CLIP, False)
        reference = open_clip.CLIP(**open_clip.get_model_config(name)).visual
    assert tower.attnpool.num_heads == reference.attnpool.num_heads
    assert [x.shape for x in tower.parameters()] == [x.shape for x in reference.parameters()]


def test_embed_prompts_raises_when_prompt_exceeds_token_limit():
    with pytest.raises(UserError, match="has 80 tokens, but CLIP's limit is 75"):
        embed_prompts(load_config("demo", TINY_CLIP).MODEL.CLIP, ["a car " * 40])


def test_build_resnet_raises_on_weights_of_another_architecture(tmp_path):
    save_file({"visual.conv1.weight": torch.zeros(3)}, tmp_path / "other.safetensors")
    cfg = load_config("demo", [*TINY_CLIP, "MODEL.CLIP.WEIGHTS", tmp_path / "other.safetensors"])
    with pytest.raises(
        UserError, match=r"other\.safetensors do not match the model.*missing.*wrong shape"
    ):
        build_resnet(cfg, pretrained=True)


def test_build_resnet_raises_without_executing_pickled_code(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"visual": FileCreatingPayload()}, tmp_path / "code.pth")
    cfg = load_config("demo", [*TINY_CLIP, "MODEL.CLIP.WEIGHTS", tmp_path / "code.pth"])
    with pytest.raises(UserError, match=r"code\.pth"):
        build_resnet(cfg, pretrained=True)
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_resnet_embeddings_match_open_clip():
    reference = load_open_clip_model("RN50-quickgelu")
    cfg = load_config("demo", ["MODEL.CLIP.NAME", "RN50"])  # In open_clip, RN50 uses GELU.
    prompts = ["a photo of a bus", "an image taken on a fog night"]
    expected = reference.encode_text(open_clip.tokenize(prompts), normalize=True)
    assert compute_relative_error(embed_prompts(cfg.MODEL.CLIP, prompts), expected) < 1e-5

    modules = build_resnet(cfg, pretrained=True)
    encoder = torch.nn.Sequential(
        modules.stem, *modules.stages, modules.last_stage, modules.attention_pool
    )
    images = torch.randn(2, 3, 224, 224)
    assert compute_relative_error(encoder.eval()(images), reference.encode_image(images)) < 1e-4


@given(
    row_counts=st.lists(st.integers(1, 70), min_size=2, max_size=3),
    in_features=st.integers(1, 70),
    out_features=st.integers(1, 70),
)
def test_frozen_linear_matches_torch_output_and_input_gradient(
    row_counts, in_features, out_features
):
    torch.manual_seed(0)
    reference = torch.nn.Linear(in_features, out_features).requires_grad_(False)
    layer = CastOnceLinear(reference.weight, reference.bias)
    for row_count in row_counts:  # The packed weights are cached for one shape at a time.
        x = torch.randn(row_count, 2, in_features).transpose(0, 1).requires_grad_()
        actual, expected = layer(x), reference(x)
        torch.testing.assert_close(actual, expected)
        weights = torch.randn_like(expected)
        gradients = (torch.autograd.grad(y, x, weights)[0] for y in (actual, expected))
        torch.testing.assert_close(*gradients)
