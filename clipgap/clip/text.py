"""The frozen text encoder shared by all methods.

N: prompts. B: sets of learned tokens. M: tokens per set. W: token width. E: embedding width.
"""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from open_clip.transformer import TextTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.clip.blocks import Block
from clipgap.clip.prompts import Prompts, PromptTree, tokenize
from clipgap.clip.towers import build_text_tower
from clipgap.precision import disable_autocast

LOGIT_SCALE = 100.0  # The final logit scale (inverse temperature) of OpenAI's CLIP models.
TOKEN_EMBEDDING_STD = 0.02  # The std with which CLIP's token embeddings were initialized.


class TextEncoder(nn.Module):
    """open_clip's text tower, sharing its parameters, with support for learned tokens."""

    def __init__(self, source: TextTransformer) -> None:
        super().__init__()
        self.words, self.positions = source.token_embedding.weight, source.positional_embedding
        self.blocks = nn.ModuleList(map(Block.from_open_clip, source.transformer.resblocks))
        self.ln_final, self.projection = source.ln_final, source.text_projection
        self.token_width, self.embedding_width = self.projection.shape
        self.requires_grad_(False)

    def forward(self, prompts: Prompts, learned_tokens: Tensor | None = None) -> Tensor:
        """Return unit-norm fp32 embeddings [B, N, E].

        `learned_tokens` is [B, M, W]. If it is None, B is 1.
        """
        end_states = torch.cat(
            [self._compute_end_states(tree, learned_tokens) for tree in prompts.children()], dim=1
        )
        with disable_autocast(end_states):
            return F.normalize(self.ln_final(end_states) @ self.projection, dim=-1)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return unit-norm embeddings [N, E], always computed in fp32."""
        with disable_autocast(self.words):
            return self(Prompts([tokenize(text) for text in texts]).to(self.words.device))[0]

    def _compute_end_states(self, tree: nn.Module, learned_tokens: Tensor | None) -> Tensor:
        assert isinstance(tree, PromptTree)
        x = self.words[tree.tokens.clamp(min=0)][None]
        if learned_tokens is not None:
            learned_embeddings = learned_tokens.index_select(1, (-1 - tree.tokens).clamp(min=0))
            x = torch.where(tree.tokens[:, None] < 0, learned_embeddings, x)
        x = x + self.positions[tree.positions]
        *early_blocks, last_block = self.blocks
        for block in early_blocks:
            x = block(x, tree.sees)
        return last_block(x, tree.sees, tree.ends)


def build_text_encoder(clip_cfg: CfgNode, pretrained: bool = True) -> TextEncoder:
    return TextEncoder(build_text_tower(clip_cfg, pretrained))


def embed_prompts(clip_cfg: CfgNode, prompts: Sequence[str]) -> Tensor:
    """Return unit-norm text embeddings [N, E], in fp32 on CPU."""
    return build_text_encoder(clip_cfg).embed(prompts)
