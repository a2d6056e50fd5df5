"""Executing the runs of a sweep in turn, or in one process per device."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from clipgap.errors import UserError, exit_on_user_error
from clipgap.sweep.runs import Run
from clipgap.utils.console import log_to_directory
from clipgap.utils.signals import exit_on_interrupt

logger = logging.getLogger(__name__)


def execute_serially(runs: Sequence[Run], overwrite: bool) -> list[Run]:
    """Return the runs that succeeded. A failure does not stop the others."""
    finished = []
    for index, run in enumerate(runs):
        _log_start(runs, index)
        try:
            run.execute(overwrite)
            finished.append(run)
        except UserError as error:
            print(f"error: {run.title}: {error}", file=sys.stderr)
    return finished


def execute_in_parallel(
    runs: Sequence[Run], overwrite: bool, process_count: int, initialize: Callable[[], object]
) -> list[Run]:
    """Like `execute_serially`. A run waits for the earlier runs whose stages it reuses."""
    pending, succeeded = dict(enumerate(runs)), set()
    active: dict[int, tuple[int, BaseProcess]] = {}  # By device index: a run's index and process.
    context = multiprocessing.get_context("spawn")
    try:
        while pending or active:
            unfinished = {runs[i].directory for i in (*pending, *(i for i, _ in active.values()))}
            ready = (i for i, run in pending.items() if not run.list_dependencies() & unfinished)
            idle_devices = [index for index in range(process_count) if index not in active]
            for device_index, index in list(zip(idle_devices, ready, strict=False)):
                _log_start(runs, index)
                args = pending.pop(index), overwrite, device_index, process_count, initialize
                worker = context.Process(target=_run_worker, args=args)
                worker.start()
                active[device_index] = index, worker
            exited = wait([process.sentinel for _, process in active.values()])
            for device_index, (index, process) in list(active.items()):
                if process.sentinel in exited:
                    process.join()
                    del active[device_index]
                    succeeded |= set() if process.exitcode else {index}
    finally:
        for _, process in active.values():
            process.terminate()  # It saves a checkpoint first.
        for _, process in active.values():
            process.join()
    return [runs[index] for index in sorted(succeeded)]


def _run_worker(
    run: Run,
    overwrite: bool,
    device_index: int,
    process_count: int,
    initialize: Callable[[], object],
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // process_count))
    if run.cfg.MODEL.DEVICE == "cuda":
        torch.cuda.set_device(device_index)
    with (
        exit_on_interrupt(),
        exit_on_user_error(prefix=f"{run.title}: "),
        Path(os.devnull).open("w") as null_file,
        redirect_stdout(null_file),  # The run's log.txt has its progress.
        redirect_stderr(null_file),
    ):
        initialize()
        run.execute(overwrite)


def _log_start(runs: Sequence[Run], index: int) -> None:
    with log_to_directory(None):
        run = runs[index]
        logger.info(f"Run {index + 1} of {len(runs)}: {run.title}, in {run.directory}")
