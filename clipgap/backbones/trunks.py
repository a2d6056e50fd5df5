"""Bottom-up networks for the feature pyramid: a ResNet or ViT with strides 8, 16 and 32.

A trunk maps normalized RGB [N, 3, H, W] to LEVELS, whose channel counts are in `widths`, and to
SEMANTIC_FEATURES, the most class-discriminative feature map. With CLIP weights, that map is in
CLIP's text embedding space, as in MaskCLIP (Zhou et al., ECCV 2022). All outputs are channels last.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from detectron2.layers import ShapeSpec
from timm.layers import LayerNorm2d, resample_patch_embed
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.layers import get_out_channels
from clipgap.backbones.local_attention import LocalAttention
from clipgap.backbones.lora import add_lora
from clipgap.backbones.networks import ResNetModules
from clipgap.backbones.resnet import FullResNet
from clipgap.backbones.vit import ViTModules, ViTStages
from clipgap.clip.blocks import CastOnceLinear
from clipgap.precision import DerivedWeights, disable_bf16, get_compute_dtype
from clipgap.tracing import at_least

LEVELS = {"p3": 8, "p4": 16, "p5": 32}  # Feature name -> stride.
SEMANTIC_FEATURES = "meaning"
PATCH_SIZE = 16  # In pixels. Patch embeddings of other sizes are resampled to this size.
NUM_OUTPUT_BLOCKS = 4  # Number of evenly spaced ViT blocks whose outputs feed the pyramid.


def to_feature_dict(*feature_maps: Tensor) -> dict[str, Tensor]:
    return dict(zip((*LEVELS, SEMANTIC_FEATURES), feature_maps, strict=True))


class ResNetTrunk(FullResNet):
    def __init__(self, resnet: ResNetModules, freeze_at: int) -> None:
        super().__init__(resnet, freeze_at)
        self.widths = [get_out_channels(stage) for stage in (self.res3, self.res4, self.res5)]
        self.to_text = _build_text_projection(resnet)
        width = self.widths[-1] if self.to_text is None else len(self.to_text.bias)
        self.semantic_shape = ShapeSpec(channels=width, stride=32)

    def load_pretrained(self, resnet: ResNetModules) -> None:
        super().load_pretrained(resnet)
        if self.to_text is not None and (source := _build_text_projection(resnet)):
            self.to_text.load_state_dict(source.state_dict())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = list(self.iterate_feature_maps(images))
        if self.to_text is None:
            return to_feature_dict(*feature_maps, feature_maps[-1])
        return to_feature_dict(
            *feature_maps, self.to_text(feature_maps[-1].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        )


@torch.no_grad()
def _build_text_projection(resnet: ResNetModules) -> CastOnceLinear | None:
    """Return CLIP's attention pooling of one position: `v_proj` and `c_proj` fused."""
    if (pool := resnet.attention_pool) is None:
        return None
    weight, bias = pool.c_proj.weight @ pool.v_proj.weight, pool.c_proj(pool.v_proj.bias)
    return CastOnceLinear(nn.Parameter(weight), nn.Parameter(bias)).requires_grad_(False)


class ViTTrunk(ViTStages):
    """ViTDet's simple feature pyramid (Li et al., ECCV 2022) on the tokens of several blocks."""

    def __init__(
        self,
        vit: ViTModules,
        *,
        freeze_at: int,
        channels: int,
        window: Sequence[int] = (),
        canvas: Sequence[int] = (),
        lora_rank: int = 0,
        detail: int = 0,
        dropout: float = 0.0,
    ) -> None:
        """`window` (see `LocalAttention`) and `canvas` (a typical full image) are in patches.

        If `lora_rank` is nonzero, the blocks from `freeze_at` onward are trained only through LoRA.
        If `detail` is nonzero, a small CNN of that width runs on the pixels, and its output is
        added to the finest feature map. `dropout` applies to the blocks' outputs.
        """
        super().__init__(replace(vit, patches=_resample_patch_embedding(vit.patches)), freeze_at)
        self.window, self.canvas, self._position_cache = window, canvas, DerivedWeights()
        self.dropout = nn.Dropout(dropout)
        self.ln_post, self.projection = vit.ln_post.requires_grad_(False), vit.projection
        if self.projection is not None:
            self.projection.requires_grad_(False)
        self._pretrained_names = list(self.state_dict())
        if lora_rank:
            for block in vit.blocks[max(freeze_at - 1, 0) :]:
                add_lora(block, lora_rank)

        depth, width = len(vit.blocks), len(self.class_token)
        self.output_blocks = {
            -(-depth * i // NUM_OUTPUT_BLOCKS) for i in range(1, NUM_OUTPUT_BLOCKS + 1)
        }
        self.widths = [channels, len(self.output_blocks) * width, width]
        self.split = nn.Linear(self.widths[1], 4 * channels)  # One patch -> 2×2 positions.
        self.detail = _build_detail_network(detail, channels) if detail else None
        text_width = width if self.projection is None else self.projection.shape[1]
        self.semantic_shape = ShapeSpec(channels=text_width, stride=PATCH_SIZE)

    def load_pretrained(self, vit: ViTModules) -> None:
        source = ViTTrunk(vit, freeze_at=0, channels=1).state_dict()
        self.load_state_dict(
            self.state_dict() | {name: source[name] for name in self._pretrained_names}
        )

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return [self.get_parameter(name) for name in self._pretrained_names]

    def get_positions(self, grid: Sequence[int]) -> Tensor:
        """Return position embeddings [T, W], cropped from a full image's to keep their scale."""
        full_grid = list(map(at_least, grid, self.canvas or (1, 1), strict=True))
        resample, source = partial(super().get_positions, full_grid), self.positions
        is_constant = not (source.requires_grad or torch.jit.is_tracing())
        is_cacheable = is_constant and full_grid == list(self.canvas)
        (positions,) = self._position_cache.get(
            lambda: (resample(),), [source], source.dtype, is_trainable=not is_cacheable
        )
        patch_positions = positions[1:].unflatten(0, full_grid)
        for axis, side in enumerate(grid):
            margin = full_grid[axis] - side
            if self.training:  # Sampled on the device, so that a CUDA graph replays the draw.
                start = torch.randint(margin + 1, (), device=source.device)
                indices = start + torch.arange(side, device=source.device)
                patch_positions = patch_positions.index_select(axis, indices)
            else:
                patch_positions = patch_positions.narrow(axis, margin // 2, side)
        return torch.cat([positions[:1], patch_positions.flatten(0, 1)])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = images.contiguous(memory_format=torch.channels_last)
        with disable_bf16(images):  # bf16 quantizes the pixels of a dark image too coarsely.
            patches = self.patches(images)
        middle = self.dropout(self._run_blocks(self.embed(patches), patches.shape[2:]))
        last = middle[..., -self.widths[2] :]
        subpatches = self.split(middle).unflatten(3, (2, 2, -1))
        fine = subpatches.transpose(2, 3).flatten(3, 4).flatten(1, 2)  # [N, 2h, 2w, channels]
        semantic_features = last.contiguous() if self.projection is None else last @ self.projection
        fine, middle, last, semantic_features = (
            x.permute(0, 3, 1, 2) for x in (fine, middle, last, semantic_features)
        )
        if self.detail is not None:
            fine = fine + self.detail(images)
        return to_feature_dict(F.gelu(fine), middle, F.avg_pool2d(last, 2), semantic_features)

    def _run_blocks(self, x: Tensor, grid: Sequence[int]) -> Tensor:
        """Run the blocks on `x` and concatenate the selected blocks' patch tokens: [N, h, w, C]."""
        attention_fn, outputs = LocalAttention(grid, self.window, x.device), []
        for block_number, name in enumerate(self.stage_channels, 1):
            x = self.get_submodule(name)(x, attention_fn=attention_fn)
            if block_number in self.output_blocks:
                outputs.append(self.ln_post(x[:, 1:]).to(get_compute_dtype(x)))
        return torch.cat(outputs, dim=2).unflatten(1, grid)


def _resample_patch_embedding(patch_embedding: nn.Conv2d) -> nn.Conv2d:
    """Return `patch_embedding` resampled from its own patch size to PATCH_SIZE."""
    resized = nn.Conv2d(
        3,
        patch_embedding.out_channels,
        PATCH_SIZE,
        PATCH_SIZE,
        bias=patch_embedding.bias is not None,
    )
    weight = resample_patch_embed(patch_embedding.weight.detach(), [PATCH_SIZE, PATCH_SIZE])
    resized.load_state_dict(patch_embedding.state_dict() | {"weight": weight})
    return resized


def _build_detail_network(width: int, channels: int) -> nn.Module:
    """Build a CNN from pixels to stride 8, since many objects are smaller than a patch."""
    return nn.Sequential(
        *(nn.Conv2d(3, width, 6, stride=4, padding=1), LayerNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, 2 * width, 4, stride=2, padding=1), LayerNorm2d(2 * width), nn.ReLU()),
        nn.Conv2d(2 * width, channels, 3, padding=1),
    )
