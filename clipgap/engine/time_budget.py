"""Deriving the number of steps from RUN.TIME_BUDGET, by timing a few steps of a discarded model."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from clipgap.config.keys import flatten
from clipgap.config.loading import merge_values
from clipgap.config.origin import get_origin
from clipgap.engine.inference import predict_split
from clipgap.engine.model_stage import ModelStage
from clipgap.engine.stages import Stage
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError

logger = logging.getLogger(__name__)
SCHEDULE_KEYS = ("SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS", "SOLVER.STEPS", "TEST.EVAL_PERIOD")
UNTIMED_STEPS = 3  # These include starting the data loader and allocating memory.
TIMED_SECONDS = 5.0
TIMED_IMAGE_COUNT = 8
MAX_VALIDATION_FRACTION = 0.2  # Of the budget. Validation is less frequent if it would exceed this.


def apply_time_budget(
    cfg: CfgNode, stages: Sequence[Stage], previous_cfg: CfgNode | None
) -> CfgNode:
    """Return a copy of `cfg` with SCHEDULE_KEYS set so that training takes RUN.TIME_BUDGET.

    If `previous_cfg`, the run in OUTPUT_DIR, has the same budget, its schedule is kept.
    """
    if previous_cfg is not None and previous_cfg.RUN.TIME_BUDGET == cfg.RUN.TIME_BUDGET:
        schedule = {key: value for key, value in flatten(previous_cfg) if key in SCHEDULE_KEYS}
    else:
        start_time = time.monotonic()
        step_seconds, validation_seconds = _measure_costs(_prepare_only_stage(cfg, stages))
        seconds = 60 * cfg.RUN.TIME_BUDGET - (time.monotonic() - start_time)
        # All processes must agree on the schedule.
        costs = comm.all_gather((seconds, step_seconds, validation_seconds))[0]
        schedule = compute_schedule(cfg, *costs)
        logger.info(
            f"A step takes {costs[1]:.3g} s, so {cfg.RUN.TIME_BUDGET:g} min allow "
            f"SOLVER.MAX_ITER {schedule['SOLVER.MAX_ITER']}."
        )
    cfg = cfg.clone()
    merge_values(cfg, schedule, "the time budget")
    return cfg


def compute_schedule(
    cfg: CfgNode, seconds: float, step_seconds: float, validation_seconds: float
) -> dict[str, int | tuple[int, ...]]:
    """Return the values of SCHEDULE_KEYS that take `seconds`, given one validation's cost."""
    solver, period = cfg.SOLVER, cfg.TEST.EVAL_PERIOD
    has_fixed_period = period and "TEST.EVAL_PERIOD" in get_origin(cfg).stated_keys
    validation_count = math.ceil(solver.MAX_ITER / period) if period else 1
    if has_fixed_period:
        step_seconds, validation_count = step_seconds + validation_seconds / period, 1
    elif validation_seconds:
        affordable_count = int(MAX_VALIDATION_FRACTION * seconds / validation_seconds)
        validation_count = max(1, min(validation_count, affordable_count))
    steps = int((seconds - validation_count * validation_seconds) / step_seconds)
    if steps < 1:
        raise UserError(
            f"A time budget of {cfg.RUN.TIME_BUDGET:g} min leaves no time to train: a step takes "
            f"{step_seconds:.3g} s, and a validation {validation_seconds:.3g} s."
        )
    if period and not has_fixed_period:
        period = math.ceil(steps / validation_count)
    milestones = {step * steps // solver.MAX_ITER for step in solver.STEPS}
    has_milestones = solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR"
    return {
        "SOLVER.MAX_ITER": steps,
        "SOLVER.WARMUP_ITERS": min(solver.WARMUP_ITERS, steps // 5),
        "SOLVER.STEPS": tuple(sorted(milestones)) if has_milestones else solver.STEPS,
        "TEST.EVAL_PERIOD": period,
    }


def _prepare_only_stage(cfg: CfgNode, stages: Sequence[Stage]) -> ModelStage:
    stage, *others = stages
    if isinstance(stage, ModelStage) and not others:
        stage.prepare()
        if stage.training.steps == cfg.SOLVER.MAX_ITER:
            return stage
    raise UserError(
        "A time budget needs a run with a single stage of SOLVER.MAX_ITER steps. This run's "
        f"stages are {', '.join(stage.name for stage in stages)}: set their lengths instead."
    )


def _measure_costs(stage: ModelStage) -> tuple[float, float]:
    """Return the seconds per training step and per validation. No file is written."""
    cfg = stage.cfg
    trainer = Trainer(stage.training, cfg.RUN.PRECISION, cfg.SEED, cfg.RUN.CUDA_GRAPHS)
    trainer.max_iter = stage.training.steps
    with EventStorage() as trainer.storage:
        trainer.before_train()
        step_seconds = _time_steps(trainer, min(UNTIMED_STEPS, trainer.max_iter))
        if trainer.iter < trainer.max_iter:
            step_seconds = _time_steps(trainer, trainer.max_iter, TIMED_SECONDS)
        trainer.after_train()
    if (validation := stage.validation) is None:
        return step_seconds, 0.0
    samples = [sample for split in validation.splits for sample in split.samples]
    timed_split = replace(validation.splits[0], samples=samples[:TIMED_IMAGE_COUNT])
    for _ in range(2):  # The first pass selects kernels and packs weights.
        start_time = time.monotonic()
        predict_split(validation.cfg, trainer.model.eval(), timed_split)
    return step_seconds, (time.monotonic() - start_time) * len(samples) / len(timed_split.samples)


def _time_steps(trainer: Trainer, stop_iter: int, timeout: float = math.inf) -> float:
    """Train until step `stop_iter` or for `timeout` seconds. Return the seconds per step."""
    start_time, start_iter = time.monotonic(), trainer.iter
    while trainer.iter < stop_iter:
        trainer.run_step()
        trainer.iter += 1
        if any(comm.all_gather(time.monotonic() - start_time > timeout)):
            break
    trainer.collect_losses()  # Waits for the device.
    return (time.monotonic() - start_time) / (trainer.iter - start_iter)
