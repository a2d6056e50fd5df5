"""Reference implementations of prompt learning and MixStyle.

They use open_clip's layers, all 77 tokens and fp32, and share no computation between prompts.
"""

import open_clip
import torch
from torch import nn
from torch.nn import functional as F

PLACEHOLDER = "X"  # Encodes to a single token.


def encode_text(tower, tokens, learned_vectors=None, first=1):
    """Return the L2-normalized text embeddings [N, E] of `tokens` [N, 77].

    `learned_vectors` [M, W] replaces M token embeddings, starting at index `first`.
    """
    x = tower.token_embedding(tokens)
    if learned_vectors is not None:
        expanded = learned_vectors.expand(len(x), -1, -1)
        x = torch.cat([x[:, :first], expanded, x[:, first + len(learned_vectors) :]], dim=1)
    x = tower.ln_final(tower.transformer(x + tower.positional_embedding, attn_mask=tower.attn_mask))
    return F.normalize(x[torch.arange(len(x)), tokens.argmax(dim=1)] @ tower.text_projection, dim=1)


def tokenize_styles(class_names):
    """Tokenize the style-only prompt, followed by the style-content prompt of each class."""
    return open_clip.tokenize([f"a {PLACEHOLDER} style of a {name}" for name in ("", *class_names)])


def compute_style_losses(tower, tokens, style_vector, previous_styles, class_embeddings):
    style = encode_text(tower, tokens[:1], style_vector[None], first=2)[0]
    style_content = encode_text(tower, tokens[1:], style_vector[None], first=2)
    diversity = sum((style @ other).abs() for other in previous_styles) / max(
        1, len(previous_styles)
    )
    similarities = (style_content @ class_embeddings.T).exp()
    return diversity, -(similarities.diagonal() / similarities.sum(dim=1)).log().mean()


def compute_arcface_loss(features, weight, labels, scale, margin):
    angles = (features @ F.normalize(weight, dim=1).T).acos()
    return F.cross_entropy(scale * (angles + margin * F.one_hot(labels, len(weight))).cos(), labels)


def mix_styles(x, permutation, mix_weights):
    mean = x.mean(dim=(2, 3), keepdim=True).detach()
    std = (x.var(dim=(2, 3), keepdim=True) + 1e-6).sqrt().detach()
    weight = mix_weights[:, None, None, None]
    mixed_mean = weight * mean + (1 - weight) * mean[permutation]
    mixed_std = weight * std + (1 - weight) * std[permutation]
    return mixed_std * (x - mean) / std + mixed_mean


def tokenize_contexts(class_names, context_length):
    return open_clip.tokenize(
        [f"{' '.join([PLACEHOLDER] * context_length)} {name}." for name in class_names]
    )


def compute_conditional_logits(tower, tokens, embeddings, contexts):
    """Return logits [num_images, num_classes], with one text encoder pass per image."""
    pairs = zip(embeddings, contexts, strict=True)
    return torch.stack(
        [100 * encode_text(tower, tokens, context) @ embedding for embedding, context in pairs]
    )


class APPLeNet(nn.Module):
    """APPLeNet on open_clip's towers, with a copy of the trainable parameters of `model`."""

    def __init__(self, image_tower, text_tower, class_names, model):
        super().__init__()
        self.vision = image_tower.requires_grad_(False)
        self.text = text_tower.requires_grad_(False)
        self.register_buffer("tokens", tokenize_contexts(class_names, len(model.context)))
        self.context = nn.Parameter(model.context.detach().clone())
        self.gates = nn.ModuleList(_copy_bottleneck(block.gate) for block in model.injection)
        self.projectors = nn.ModuleList(
            _copy_bottleneck(projector) for projector in model.projectors
        )

    def forward(self, images, labels):
        outputs = []
        blocks = self.vision.transformer.resblocks
        hooks = [block.register_forward_hook(lambda *x: outputs.append(x[2])) for block in blocks]
        embeddings = F.normalize(self.vision(images), dim=1)
        for hook in hooks:
            hook.remove()
        content = [F.layer_norm(x.mean(dim=1), x.shape[2:]) for x in outputs]
        x = torch.cat([*content, embeddings.mean(dim=0).expand_as(embeddings)], dim=1)
        for gate in self.gates:
            x = x * gate(x).sigmoid() + x
        contexts = self.context + torch.stack(
            [projector(x) for projector in self.projectors], dim=1
        )
        logits = compute_conditional_logits(self.text, self.tokens, embeddings, contexts)
        cosines = F.cosine_similarity(contexts[:, :, None], contexts[:, None], dim=3)
        penalty = (cosines - torch.eye(len(self.context), device=x.device)).abs().mean()
        return F.cross_entropy(logits, labels) + 0.1 * penalty


def _copy_bottleneck(bottleneck):
    first, _, last = bottleneck
    layers = [nn.Linear(x.in_features, x.out_features, x.bias is not None) for x in (first, last)]
    copy = nn.Sequential(layers[0], nn.ReLU(), layers[1])
    copy.load_state_dict(bottleneck.state_dict())
    return copy
