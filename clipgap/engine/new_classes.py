"""Adding classes to a trained model. They follow its own classes, whose indices do not change."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from torch import Tensor

from clipgap.data.class_names import ClassNames, normalize_class_name

# A new class starts with the mean of the other logits minus this, so it is never predicted.
LOGIT_MARGIN = 5.0


def append_new_classes(cfg: CfgNode, classes: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `classes`, followed by the `names` that match none of them."""
    known = {*map(normalize_class_name, classes), *map(ClassNames(cfg).get_key, classes)}
    return [*classes, *(name for name in names if normalize_class_name(name) not in known)]


def extend_layer(
    weights: dict[str, Tensor], layer: str, count: int, *, index: int | None = None, dim: int = 0
) -> None:
    """Insert `count` outputs into the weight and bias of `layer`, at `index` or else at the end.

    `dim` is the output dimension. Each new output is the mean of the others, minus LOGIT_MARGIN.
    """
    for name, offset in (("weight", 0), ("bias", LOGIT_MARGIN)):
        tensor = weights[f"{layer}.{name}"]
        before, after = tensor.tensor_split([tensor.shape[dim] if index is None else index], dim)
        mean = tensor.mean(dim, keepdim=True)
        # The remaining dimensions of a bias are branches, whose outputs are summed.
        new_outputs = [mean - offset / mean.numel()] * count
        weights[f"{layer}.{name}"] = torch.cat([before, *new_outputs, after], dim)
