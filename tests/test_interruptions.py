"""A run resumed after a kill, a signal or a full disk matches an uninterrupted run."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from clipgap import train
from clipgap.cli import main
from clipgap.engine.checkpoint import read_checkpoint
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from proca_seg.passes import PrototypeStage
from tests.helpers import (
    assert_same_tensors,
    build_tiny_command,
    build_tiny_config,
    get_error_message,
    interrupt_training,
)
from tests.runs import CONFIG_BUILDERS, build_config_args
from tests.segmentation_data import build_proca_command

ROOT = Path(__file__).parents[1]


def list_result_files(directory):
    return [
        path.relative_to(directory)
        for path in directory.rglob("*.safetensors")
        if "features" not in path.parts
    ]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("proca", "mixstyle")))
        for name in CONFIG_BUILDERS
    ],
)
def test_resume_after_kill_at_any_save_matches_uninterrupted_run(name, tmp_path, monkeypatch):
    """Simulate SIGKILL with a snapshot of the output directory at each file write."""
    uninterrupted, replace, snapshots = tmp_path / "uninterrupted", Path.replace, []

    def take_snapshot():
        snapshots.append(
            shutil.copytree(
                uninterrupted, tmp_path / str(len(snapshots)), copy_function=shutil.copy
            )
        )

    def replace_with_snapshots(partial_path, path):
        is_snapshot_point = path.suffix in (".pth", ".safetensors") and "logits" not in path.parts
        if is_snapshot_point:
            take_snapshot()
            truncated_path = snapshots[-1] / partial_path.relative_to(uninterrupted)
            os.truncate(truncated_path, truncated_path.stat().st_size // 2)
        replace(partial_path, path)
        # Also between a stage's result and the removal of its checkpoint.
        if is_snapshot_point and path.suffix == ".safetensors":
            take_snapshot()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_with_snapshots)
        train(CONFIG_BUILDERS[name](uninterrupted))
    assert len(snapshots) >= 4
    for directory in snapshots:
        train(CONFIG_BUILDERS[name](directory), resume=True)
        for result in list_result_files(uninterrupted):
            assert_same_tensors(uninterrupted / result, directory / result)
        assert not list(directory.rglob("checkpoint.pth"))
        shutil.rmtree(directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_checkpoints_current_training_step(
    signal_number, detector_path, tmp_path, monkeypatch, capsys
):
    run_step, handler = Trainer.run_step, signal.getsignal(signal_number)

    def signal_and_run_step(trainer):
        if (trainer.max_iter, trainer.iter) == (6, 2):
            signal.raise_signal(signal_number)
        run_step(trainer)

    args = build_tiny_command("train", tmp_path, "SOLVER.CHECKPOINT_PERIOD", 99)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(Trainer, "run_step", signal_and_run_step)
        main(args)
    assert exit_info.value.code == 128 + signal_number and "--resume" in capsys.readouterr().err
    assert read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]["iteration"] == 2
    assert signal.getsignal(signal_number) is handler
    main([*args, "--resume"])
    assert_same_tensors(detector_path, tmp_path / "model.safetensors")


def test_signal_checkpoints_dataset_pass_at_current_image(segmenter_path, tmp_path, monkeypatch):
    shutil.copy(segmenter_path.with_name("source.safetensors"), tmp_path)
    run_pass = PrototypeStage.run_pass

    def run_pass_with_signal(stage, *arguments):
        def signal_and_process_image(totals, index, inputs):
            if index == 1:
                signal.raise_signal(signal.SIGTERM)
            arguments[-1](totals, index, inputs)

        return run_pass(stage, *arguments[:-1], signal_and_process_image)

    args = build_proca_command("train", tmp_path, "--until", "prototypes")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(PrototypeStage, "run_pass", run_pass_with_signal)
        main(args)
    (state,) = read_checkpoint(tmp_path / "prototypes/checkpoint.pth")["sweeps"].values()
    assert state["done"] == 2
    main([*args, "--resume"])
    assert_same_tensors(
        *(directory / "prototypes.safetensors" for directory in (segmenter_path.parent, tmp_path))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_to_process_group_with_loader_workers_writes_checkpoint(name, tmp_path):
    args = build_config_args(
        "robust", tmp_path, "DATALOADER.NUM_WORKERS", 2, "SOLVER.CHECKPOINT_PERIOD", 99
    )
    command = [sys.executable, "-m", "tests.runs", name, "train", *args]
    result = subprocess.run(
        command, cwd=ROOT, start_new_session=True, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 128 + signal.Signals[name] and "Traceback" not in result.stderr
    assert read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]["iteration"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
def test_sigterm_to_launcher_checkpoints_multiprocess_run(send_signal, tmp_path):
    args = build_config_args(
        "robust",
        tmp_path,
        "SOLVER.MAX_ITER",
        9999,
        "SOLVER.CHECKPOINT_PERIOD",
        9999,
        "DATALOADER.NUM_WORKERS",
        1,
    )
    command = [sys.executable, "-m", "clipgap", "train", "--num-gpus", "2", *args]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while not (tmp_path / "detector/metrics.json").exists():
            assert process.poll() is None
            time.sleep(0.1)
        send_signal(process.pid, signal.SIGTERM)
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 143 and "Traceback" not in stderr
    assert read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]["iteration"] < 9998


def test_out_of_memory_error_names_batch_size_key(tmp_path, capsys, monkeypatch):
    def raise_out_of_memory(trainer):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "run_step", raise_out_of_memory)
    assert "IMS_PER_BATCH" in get_error_message(capsys, build_tiny_command("train", tmp_path))


def test_write_beyond_file_size_limit_preserves_previous_checkpoint(
    detector_path, tmp_path, capsys
):
    interrupt_training(build_tiny_config(tmp_path), after=4 + 3)
    checkpoint_bytes, original_limits = (
        (tmp_path / "detector/checkpoint.pth").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint_bytes) // 2, original_limits[1]))
    try:
        message = get_error_message(capsys, build_tiny_command("train", tmp_path, "--resume"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert "checkpoint.pth" in message and "full" in message
    assert (tmp_path / "detector/checkpoint.pth").read_bytes() == checkpoint_bytes
    assert_same_tensors(detector_path, train(build_tiny_config(tmp_path), resume=True))


def test_train_prints_one_error_when_disk_is_full_for_metrics_and_log(tmp_path, capsys):
    interrupt_training(build_tiny_config(tmp_path), after=4 + 3)
    for name in ("detector/metrics.json", "log.txt"):
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to("/dev/full")
    assert "No space left" in get_error_message(
        capsys, build_tiny_command("train", tmp_path, "--resume")
    )
    assert read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]["iteration"] >= 1


@pytest.mark.parametrize("suffix", [".jpg", ".bmp"])
def test_resume_raises_when_image_content_changes_at_same_file_size(
    suffix, weather_directory, tmp_path
):
    path = weather_directory / "daytime_clear/JPEGImages/train_0000.jpg"
    image = Image.open(path).copy()
    path.unlink()
    image.save(path := path.with_suffix(suffix))
    interrupt_training(build_tiny_config(tmp_path / "run"), after=3)
    content = bytearray(path.read_bytes())
    content[-99 if suffix == ".jpg" else 999] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="pixels of images was"):
        train(build_tiny_config(tmp_path / "run"), resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIG_BUILDERS)
def test_torchrun_ranks_have_equal_weights_and_match_single_process_evaluation(
    name, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    torchrun += ["127.0.0.1", "--nproc-per-node", "2", "-m", "tests.runs", str(tmp_path)]
    args = build_config_args(name, tmp_path / "two")
    subprocess.run([*torchrun, "train", *args], cwd=ROOT, check=True)
    subprocess.run([*torchrun, "eval", *args], cwd=ROOT, check=True)
    rank_0_weights, rank_1_weights = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
    assert rank_0_weights and (name != "proca" or "prototypes.feature.totals" in rank_0_weights[1])
    torch.testing.assert_close(rank_0_weights, rank_1_weights, rtol=0, atol=0)

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        single_process_args = build_config_args(name, tmp_path / "one")
        main(["eval", "--weights", str(tmp_path / "two/model.safetensors"), *single_process_args])
    finally:
        torch.set_num_threads(thread_count)
    expected, actual = (
        json.loads((tmp_path / directory / "results.json").read_text())
        for directory in ("one", "two")
    )
    assert expected == actual
