import pytest
import torch
from torch import nn

from clipgap import load_config
from clipgap.engine.solver import build_optimizer, build_scheduler


def test_build_optimizer_sets_learning_rate_and_weight_decay_per_parameter():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Linear(1, 1))
    cfg = load_config(
        "sdgod_day_clear", ["OPTIMIZER.PRETRAINED_LR_FACTOR", 0.5, "SOLVER.WEIGHT_DECAY_NORM", 0]
    )
    groups = build_optimizer(cfg, model, model[:2].parameters()).param_groups
    settings = {
        parameter: (group["lr"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    assert [settings[layer.weight] for layer in model] == [(5e-4, 1e-4), (5e-4, 0), (1e-3, 1e-4)]


def test_schedule_reaches_base_lr_when_max_iter_is_below_warmup_iters():
    cfg = load_config("sdgod_mini", ["SOLVER.MAX_ITER", 20])
    optimizer = build_optimizer(cfg, nn.Linear(1, 1), [])
    schedule = build_scheduler(cfg, optimizer)
    for _ in range(2):
        optimizer.step()
        schedule.step()
    assert schedule.get_last_lr() == pytest.approx([cfg.SOLVER.BASE_LR], rel=0.05)


def test_sgd_update_is_correct_after_gradient_overflow_in_first_step(device):
    model = nn.Linear(64, 1, bias=False).to(device)
    optimizer = build_optimizer(load_config("sdgod_day_clear"), model, [])
    scaler, initial_weight = torch.GradScaler(device), model.weight.detach().clone()
    for gradient in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(gradient * model.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.weight, initial_weight - 1e-3 * (1 + 1e-4 * initial_weight))
