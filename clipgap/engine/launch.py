"""Distributed launch: spawn one process per device, or join torchrun's process group."""

import gc
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from clipgap.errors import EXIT_STATUS, UserError, exit_on_user_error
from clipgap.utils.signals import (
    SIGNALS,
    Interrupted,
    exit_on_interrupt,
    handle_signals,
    raise_interrupt,
)


@dataclass(frozen=True)
class Cluster:
    processes_per_machine: int = 1  # One per GPU, or any number on CPU.
    machine_count: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"  # The address of machine 0, as tcp://HOST:PORT.


def launch(main_func: Callable[[], object], cluster: Cluster, device: str) -> None:
    """Call `main_func`, which must be picklable, in every process."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world_size, local_rank = (
            int(os.environ[k]) for k in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        )
        _run_in_process_group(main_func, device, "env://", rank, world_size, local_rank)
    elif cluster.processes_per_machine * cluster.machine_count == 1:
        main_func()
    else:
        _spawn_workers(main_func, cluster, device)


def _spawn_workers(main_func: Callable[[], object], cluster: Cluster, device: str) -> None:
    if device == "cuda" and cluster.processes_per_machine > torch.cuda.device_count():
        gpu_count = torch.cuda.device_count()
        raise UserError(
            f"--num-gpus is {cluster.processes_per_machine}, but PyTorch detects {gpu_count} GPUs."
        )
    if not 0 <= cluster.machine_rank < cluster.machine_count:
        raise UserError(
            f"--machine-rank is {cluster.machine_rank}, "
            f"but must be from 0 to {cluster.machine_count - 1}."
        )
    if cluster.machine_count > 1 and cluster.dist_url == "auto":
        raise UserError(
            f"--num-machines {cluster.machine_count} requires --dist-url tcp://HOST:PORT, "
            "the address of machine 0."
        )
    with tempfile.TemporaryDirectory() as directory:
        dist_url = (
            f"file://{Path(directory, 'store')}" if cluster.dist_url == "auto" else cluster.dist_url
        )
        workers: Any = mp.spawn(
            _run_worker,
            (main_func, cluster, device, dist_url),
            cluster.processes_per_machine,
            join=False,
        )

        def forward_signal(signal_number: int) -> None:
            for process in workers.processes:
                if process.is_alive():
                    os.kill(process.pid, signal_number)

        try:
            with handle_signals(forward_signal):  # The workers save a checkpoint, then exit.
                while not workers.join():
                    pass
        except mp.ProcessExitedException as error:
            if error.exit_code == EXIT_STATUS:
                sys.exit(EXIT_STATUS)  # The worker has already printed the error.
            if (signal_number := abs(error.exit_code) % 128) in SIGNALS:
                raise_interrupt(signal_number)
            raise


def _run_worker(
    local_rank: int, main_func: Callable[[], object], cluster: Cluster, device: str, dist_url: str
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // cluster.processes_per_machine))
    rank = cluster.machine_rank * cluster.processes_per_machine + local_rank
    # Most user errors occur in every process. Delay the others, so that only local rank 0 prints.
    with exit_on_interrupt(), exit_on_user_error(delay=5 if local_rank else 0):
        _run_in_process_group(
            main_func,
            device,
            dist_url,
            rank,
            cluster.machine_count * cluster.processes_per_machine,
            local_rank,
        )


def _run_in_process_group(
    main_func: Callable[[], object],
    device: str,
    dist_url: str,
    rank: int,
    world_size: int,
    local_rank: int,
) -> None:
    if device == "cuda":
        torch.cuda.set_device(local_rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=dist_url, rank=rank, world_size=world_size)
    interrupt = None
    try:
        main_func()
        comm.synchronize()
    except Interrupted as error:
        interrupt = error.with_traceback(None)  # The traceback's frames reference the DDP model.
    # A process group's threads stop only when its last reference is released, and abort the
    # process if Python exits while they run. detectron2 caches one reference, and the DDP model
    # holds another in a reference cycle.
    comm._get_global_gloo_group.cache_clear()
    gc.collect()
    dist.destroy_process_group()
    if interrupt:
        raise interrupt
