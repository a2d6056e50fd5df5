"""The optimizer and the learning rate scheduler."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.solver import LRMultiplier, WarmupParamScheduler, build_lr_scheduler
from fvcore.common.param_scheduler import PolynomialDecayParamScheduler
from torch import nn

from clipgap.data.loader import Batches
from clipgap.engine.muon import Muon
from clipgap.engine.trainer import Training
from clipgap.hooks.attach import BackboneHook

logger = logging.getLogger(__name__)
NORM_LAYER_TYPES = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)
POLY_POWER = 0.9


def build_training(
    cfg: CfgNode,
    model: nn.Module,
    batches: Batches,
    pretrained: Iterable[nn.Parameter] = (),
    hooks: Sequence[HookBase] = (),
) -> Training:
    """Return a `Training` with the optimizer and scheduler configured by SOLVER and OPTIMIZER."""
    pretrained = list(pretrained)
    optimizer = build_optimizer(cfg, model, pretrained)
    scheduler, max_grad_norm = build_scheduler(cfg, optimizer), cfg.OPTIMIZER.MAX_GRAD_NORM
    return Training(
        model, batches, optimizer, cfg.SOLVER.MAX_ITER, scheduler, max_grad_norm, hooks, pretrained
    )


def group_parameters(
    cfg: CfgNode, model: nn.Module, pretrained: set[nn.Parameter]
) -> dict[tuple[float, float], list[nn.Parameter]]:
    """Return the trainable parameters by learning rate and weight decay, in module order."""
    solver, groups = cfg.SOLVER, defaultdict(list)
    for module in model.modules():
        is_norm = isinstance(module, NORM_LAYER_TYPES)
        weight_decay = solver.WEIGHT_DECAY_NORM if is_norm else solver.WEIGHT_DECAY
        for parameter in module.parameters(recurse=False):
            lr_factor = cfg.OPTIMIZER.PRETRAINED_LR_FACTOR if parameter in pretrained else 1.0
            if parameter.requires_grad:
                groups[solver.BASE_LR * lr_factor, weight_decay].append(parameter)
    return groups


def build_optimizer(
    cfg: CfgNode, model: nn.Module, pretrained: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Build the optimizer, scaling the LR of `pretrained` by OPTIMIZER.PRETRAINED_LR_FACTOR.

    Backbone hooks are submodules of the backbone, but their parameters are never pre-trained.
    """
    solver = cfg.SOLVER
    hooks = (module for module in model.modules() if isinstance(module, BackboneHook))
    hook_parameters = {parameter for hook in hooks for parameter in hook.parameters()}
    grouped_parameters = group_parameters(cfg, model, set(pretrained) - hook_parameters)
    groups = [
        {"params": parameters, "lr": lr, "weight_decay": weight_decay}
        for (lr, weight_decay), parameters in grouped_parameters.items()
    ]
    if cfg.OPTIMIZER.NAME != "sgd":
        optimizer_class = Muon if cfg.OPTIMIZER.NAME == "muon" else torch.optim.AdamW
        return optimizer_class(groups, betas=(solver.MOMENTUM, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
    reset_momentum(sgd)
    return sgd


def reset_momentum(sgd: torch.optim.Optimizer) -> None:
    """Zero the momentum. Fused SGD leaves it uninitialized if fp16 overflows in the first step."""
    for group in sgd.param_groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def build_scheduler(
    cfg: CfgNode, optimizer: torch.optim.Optimizer
) -> torch.optim.lr_scheduler.LRScheduler:
    if cfg.SOLVER.WARMUP_ITERS >= cfg.SOLVER.MAX_ITER:
        # detectron2 would warm up to the final learning rate, which is 0 for a cosine schedule.
        cfg = cfg.clone()
        cfg.SOLVER["WARMUP_ITERS"] = cfg.SOLVER.MAX_ITER // 10
        logger.warning(
            f"SOLVER.WARMUP_ITERS is at least SOLVER.MAX_ITER ({cfg.SOLVER.MAX_ITER}), "
            f"so it is reduced to {cfg.SOLVER.WARMUP_ITERS}."
        )
    solver = cfg.SOLVER
    if solver.LR_SCHEDULER_NAME != "WarmupPolyLR":
        return build_lr_scheduler(cfg, optimizer)
    multiplier = WarmupParamScheduler(
        PolynomialDecayParamScheduler(1.0, POLY_POWER),
        solver.WARMUP_FACTOR,
        solver.WARMUP_ITERS / solver.MAX_ITER,
        solver.WARMUP_METHOD,
    )
    return LRMultiplier(optimizer, multiplier, solver.MAX_ITER)
