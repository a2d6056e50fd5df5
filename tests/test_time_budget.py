"""RUN.TIME_BUDGET, on a simulated clock."""

import json
from types import SimpleNamespace

import pytest

from clipgap import load_config, train
from clipgap.engine import time_budget
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from tests.dense_data import build_dense_config
from tests.helpers import (
    assert_same_tensors,
    build_tiny_config,
    get_error_message,
    interrupt_training,
)

BUDGET = "RUN.TIME_BUDGET 0.5  SOLVER.MAX_ITER 1000"


@pytest.fixture
def clock(monkeypatch):
    """Return a clock that only training steps advance, each by its `step_seconds`."""
    clock, run_step = SimpleNamespace(seconds=0, step_seconds=2), Trainer.run_step

    def run_step_and_advance(trainer):
        run_step(trainer)
        clock.seconds += clock.step_seconds

    monkeypatch.setattr(Trainer, "run_step", run_step_and_advance)
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_run_takes_the_budget_and_equals_a_run_of_that_step_count(clock, tmp_path):
    path = train(build_dense_config(tmp_path / "a", BUDGET))
    assert clock.seconds == 30
    solver = load_config(weights=path).SOLVER
    assert solver.MAX_ITER == 9  # Timing took 6 of the 15 steps.
    overrides = f"SOLVER.MAX_ITER 9  SOLVER.WARMUP_ITERS {solver.WARMUP_ITERS}"
    assert_same_tensors(train(build_dense_config(tmp_path / "b", overrides)), path)


def test_resume_and_rerun_keep_the_step_count_on_a_slower_machine(clock, tmp_path):
    cfg = build_dense_config(tmp_path, BUDGET)
    interrupt_training(cfg, after=6 + 3)
    clock.step_seconds = 3
    path = train(cfg, resume=True)
    metrics = (tmp_path / "detector/metrics.json").read_text().splitlines()
    assert json.loads(metrics[-1])["iteration"] == 8
    seconds = clock.seconds
    assert train(cfg) == path and clock.seconds == seconds


@pytest.mark.parametrize(
    ("overrides", "validation_seconds", "expected_steps", "expected_period"),
    [
        ([], 0, 2000, 400),
        ([], 10, 1900, 380),
        ([], 90, 1640, 820),  # Only two validations fit in a fifth of the budget.
        ([], 500, 1000, 1000),
        (["TEST.EVAL_PERIOD", 100], 50, 950, 100),
    ],
)
def test_schedule_accounts_for_validation(
    overrides, validation_seconds, expected_steps, expected_period
):
    cfg = load_config("sdgod_day_clear", overrides)
    cfg.TEST.EVAL_PERIOD = cfg.TEST.EVAL_PERIOD or cfg.SOLVER.MAX_ITER // 5
    schedule = time_budget.compute_schedule(cfg, 1000, 0.5, validation_seconds)
    assert schedule["SOLVER.MAX_ITER"] == expected_steps
    assert schedule["TEST.EVAL_PERIOD"] == expected_period
    assert schedule["SOLVER.STEPS"] == (39 * expected_steps // 100,)


def test_train_raises_for_a_budget_that_cannot_be_met(clock, tmp_path):
    with pytest.raises(UserError, match="leaves no time to train"):
        train(build_dense_config(tmp_path, "RUN.TIME_BUDGET 0.01"))
    with pytest.raises(UserError, match="stages are augmentations, detector"):
        train(build_tiny_config(tmp_path, "RUN.TIME_BUDGET", 1))


@pytest.mark.parametrize(
    ("args", "expected"),
    [("5 SOLVER.MAX_ITER 9", "has no effect with a time budget"), ("0", "a number above 0")],
)
def test_train_command_names_invalid_budget(args, expected, capsys):
    command = ["train", "--config-file", "detector_nano", "--time-budget", *args.split()]
    assert expected in get_error_message(capsys, command)
