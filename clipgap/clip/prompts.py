"""Tokenized prompts, packed into prefix trees so that common prefixes are encoded once."""

from collections.abc import Sequence
from functools import cache

import open_clip
import torch
from torch import Tensor, nn

from clipgap.errors import UserError

CLASS_PLACEHOLDER = "{}"
IMAGENET_TEMPLATES = "imagenet"
MAX_NODES = 512  # Per tree. Above this, masked attention costs more than prefix sharing saves.

# Token ids, without the start and end tokens. Learned token k has the id -1 - k.
Tokens = list[int]


@cache
def _get_tokenizer() -> open_clip.SimpleTokenizer:
    return open_clip.SimpleTokenizer()


def tokenize(text: str) -> Tokens:
    return _get_tokenizer().encode(text)


def create_learned_tokens(count: int) -> Tokens:
    return [-1 - index for index in range(count)]


def expand_templates(templates: Sequence[str]) -> list[str]:
    """Replace each IMAGENET_TEMPLATES entry with CLIP's 80 ImageNet templates."""
    imagenet_templates = [
        template(CLASS_PLACEHOLDER) for template in open_clip.OPENAI_IMAGENET_TEMPLATES
    ]
    return [
        text
        for entry in templates
        for text in (imagenet_templates if entry == IMAGENET_TEMPLATES else [entry])
    ]


def check_prompt_length(prompt: Tokens) -> None:
    max_length = _get_tokenizer().context_length - 2  # Excludes the start and end tokens.
    if len(prompt) > max_length:
        text = _get_tokenizer().decode([token for token in prompt if token >= 0]).strip()
        raise UserError(
            f"The prompt {text!r} has {len(prompt)} tokens, "
            f"but CLIP's limit is {max_length}. Shorten it."
        )


class PromptTree(nn.Module):
    """A prefix tree of prompts, stored as one sequence of T nodes, one per distinct prefix.

    CLIP's attention is causal, so a token's state depends only on the preceding tokens. A node that
    attends only to its ancestors therefore has the same state as in each prompt that contains it.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sees: Tensor  # [T, T]: the attention mask.
    ends: Tensor  # [prompts]: the index of each prompt's last node.

    def __init__(self, nodes: dict[tuple[int, int], int], ends: list[int]) -> None:
        """`nodes` maps (parent, token) to consecutive node indices. The root's parent is -1."""
        super().__init__()
        mask = torch.eye(len(nodes), dtype=torch.bool).numpy()
        for (parent, _), node in nodes.items():
            if parent >= 0:
                mask[node] |= mask[parent]
        tokens = [token for _, token in nodes]
        tensors = {"tokens": tokens, "positions": mask.sum(axis=1) - 1, "sees": mask, "ends": ends}
        for name, values in tensors.items():
            self.register_buffer(name, torch.as_tensor(values), persistent=False)


class Prompts(nn.ModuleList):
    """An ordered list of any number of prompts, packed into `PromptTree`s."""

    def __init__(self, prompts: Sequence[Tokens]) -> None:
        super().__init__()
        nodes: dict[tuple[int, int], int] = {}
        ends: list[int] = []
        for prompt in prompts:
            check_prompt_length(prompt)
            if len(nodes) + len(prompt) + 2 > MAX_NODES:
                self.append(PromptTree(nodes, ends))
                nodes, ends = {}, []
            node = -1
            for token in (_get_tokenizer().sot_token_id, *prompt, _get_tokenizer().eot_token_id):
                node = nodes.setdefault((node, token), len(nodes))
            ends.append(node)
        self.append(PromptTree(nodes, ends))
