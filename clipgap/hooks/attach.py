"""The backbone hook base class, and construction of a backbone with the configured hooks."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import Backbone, build_backbone
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from clipgap.config.rules import Rule
from clipgap.errors import UserError

BACKBONE_HOOK_REGISTRY = Registry("BACKBONE_HOOK")


class BackboneHook(nn.Module):
    """Replace the output of each submodule named in `places` with `forward(output)`."""

    def __init__(self, places: Sequence[str]) -> None:
        super().__init__()
        self.places = list(places)

    def attach(self, network: nn.Module) -> None:
        """Register the hook on `network`. It follows each hooked submodule's training mode."""
        name = type(self).__name__
        submodules = dict(network.named_modules())
        for module_name in self.places:
            if module_name not in submodules:
                child_names = ", ".join(dict(network.named_children()))
                raise UserError(
                    f"{name} attaches to {module_name!r}, but the network has no such submodule. "
                    f"Its top-level submodules are: {child_names}."
                )
        for module_name in self.places:
            submodules[module_name].register_forward_hook(self._replace_output)
        if not isinstance(network, nn.Sequential):  # Sequential would run the hook as a layer.
            network.add_module(name, self)

    def _replace_output(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        self.training = module.training
        return self(output)


def get_position_axes(x: Tensor) -> tuple[int, ...]:
    """Return the spatial axes of feature maps [N, C, H, W], or the token axis of [N, T, C]."""
    if not isinstance(x, Tensor) or x.ndim < 3:
        raise UserError(
            "A hooked submodule must return a single tensor: "
            "feature maps [N, C, H, W] or tokens [N, T, C]."
        )
    return (1,) if x.ndim == 3 else tuple(range(2, x.ndim))


def build_hooks_rule(exclude: Sequence[str] = ()) -> Rule:
    """Build the MODEL.ENCODER.HOOKS rule for a task that supports all hooks except `exclude`."""
    supported_hooks = {name for name, _ in BACKBONE_HOOK_REGISTRY} - set(exclude)
    return (
        lambda names: len(supported_hooks.intersection(map(str, names))) == len(names),
        f"a list, without duplicates, of names from {', '.join(sorted(supported_hooks))}",
    )


def build_hooked_backbone(cfg: CfgNode) -> Backbone:
    backbone = build_backbone(cfg)
    network = getattr(backbone, "bottom_up", backbone)  # The pyramid's trunk, if any.
    for name in cfg.MODEL.ENCODER.HOOKS:
        BACKBONE_HOOK_REGISTRY.get(name)(cfg).attach(network)
    return backbone
