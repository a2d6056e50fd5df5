"""End-to-end tests of the CLI, in one process and in several."""

import atexit
import json
import socket
import subprocess
import sys
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from detectron2.utils import comm
from safetensors.torch import load_file

from benchmarks.stepping import build_step_function
from clipgap import train
from clipgap.cli import main
from clipgap.config.loading import SHIPPED_CONFIG_DIRECTORY
from clipgap.detection.stages import build_detection_stages
from clipgap.engine.launch import Cluster, launch
from tests.helpers import (
    OVERFIT_OVERRIDES,
    TINY_DEMO,
    assert_same_tensors,
    build_tiny_command,
    build_tiny_config,
    compute_relative_error,
    evaluate_on_training_set,
    get_error_message,
)

ROOT = Path(__file__).parents[1]
CLIPGAP = [sys.executable, "-m", "clipgap"]


def run_command(*args, expected_returncode=0):
    result = subprocess.run([str(arg) for arg in args], capture_output=True, text=True)
    assert result.returncode == expected_returncode, result.stderr
    return result


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


def test_demo_optimizes_augmentations_trains_and_evaluates(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", "unused")
    user_file = tmp_path / "synthetic_scenes/diverseWeather/night_sunny/Annotations/train_0000.xml"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("<annotation/>")
    main(["demo", "--output", str(tmp_path), *TINY_DEMO])
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("gap closed", "unseen mean", "scenes are synthetic"))
    assert [domain["images"] for domain in read_results(tmp_path)["domains"].values()] == [40] * 5
    assert user_file.read_text() == "<annotation/>"


def test_optimize_augment_rejects_config_without_augmentation_stage(tmp_path, capsys):
    args = build_tiny_command("optimize-augment", tmp_path, defaults=["MODEL.ENCODER.HOOKS", "[]"])
    assert "no augmentations stage" in get_error_message(capsys, args)


def test_cli_parses_overrides_before_and_after_options(tmp_path, capsys):
    args = ["train", "SEED", "1", "--config-file", "demo", "SEEDS", "2", "--output", tmp_path]
    assert "Unknown config key SEEDS" in get_error_message(capsys, args)


@pytest.mark.slow
def test_tool_scripts_run_published_config_on_real_images(use_real_datasets, tmp_path):
    overrides = """MODEL.CLIP.NAME RN50-quickgelu  SOLVER.IMS_PER_BATCH 1  SOLVER.MAX_ITER 3
        SEMANTIC_AUG.IMS_PER_BATCH 1  SEMANTIC_AUG.MAX_ITER 3"""
    args = [
        "--config-file",
        SHIPPED_CONFIG_DIRECTORY / "sdgod_day_clear.yaml",
        *overrides.split(),
        "OUTPUT_DIR",
        tmp_path,
    ]
    run_command(sys.executable, ROOT / "tools/optimize_augment.py", *args)
    assert "Reusing" in run_command(sys.executable, ROOT / "tools/train_net.py", *args).stderr
    run_command(sys.executable, ROOT / "tools/eval_domains.py", "--limit", 5, *args)
    assert [domain["images"] for domain in read_results(tmp_path)["domains"].values()] == [5] * 5


@pytest.mark.slow
def test_demo_with_pretrained_weights_reaches_minimum_score(tmp_path):
    run_command(*CLIPGAP, "demo", "--output", tmp_path)
    assert read_results(tmp_path)["domains"]["daytime_clear"]["score"] >= 50


@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(tmp_path):
    uninterrupted_command, killed_command = (
        [*CLIPGAP, *build_tiny_command("train", tmp_path / name, "SOLVER.MAX_ITER", 60)]
        for name in ("uninterrupted", "killed")
    )
    run_command(*uninterrupted_command)
    with subprocess.Popen(killed_command) as process:
        while not (tmp_path / "killed/detector/checkpoint.pth").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert "Resuming the detector" in run_command(*killed_command, "--resume").stderr
    assert_same_tensors(
        tmp_path / "uninterrupted/model.safetensors", tmp_path / "killed/model.safetensors"
    )


@pytest.mark.slow
def test_two_process_results_are_identical_for_every_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    overrides = (
        "MODEL.ENCODER.BATCH_NORM batch  DATA.VALIDATION daytime_clear_test  TEST.EVAL_PERIOD 3"
    )

    def build_train_command(name):
        return build_tiny_command("train", tmp_path / name, *overrides.split())

    run_command(*CLIPGAP, *build_train_command("spawned"), "--num-gpus", 2)
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    machine_command = [*CLIPGAP, *build_train_command("machines"), "--num-machines", "2"]
    machine_command += ["--dist-url", f"tcp://127.0.0.1:{port}"]
    with subprocess.Popen([*machine_command, "--machine-rank", "1"]) as second_machine:
        run_command(*machine_command)
    assert second_machine.returncode == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
    run_command(*torchrun, "-m", "clipgap", *build_train_command("torchrun"))

    model = tmp_path / "spawned/model.safetensors"
    for name in ("machines", "torchrun"):
        assert_same_tensors(model, tmp_path / name / "model.safetensors")

    for process_count in (1, 2):
        options = ["--output", tmp_path / f"eval{process_count}", "--num-gpus", process_count]
        run_command(*CLIPGAP, "eval", "--weights", model, *options, "MODEL.DEVICE", "cpu")
    for path in (tmp_path / "eval1/predictions").iterdir():
        assert_same_tensors(path, tmp_path / "eval2/predictions" / path.name)
    assert read_results(tmp_path / "eval1") == read_results(tmp_path / "eval2")


def save_augmentation_gradient(cfg):
    stage = build_detection_stages(cfg)[0]
    stage.prepare()
    # Initialize away from zero, where the content loss is not differentiable and rounding errors
    # determine its gradient.
    augmentations = torch.nn.init.normal_(stage.training.model.augmentations, std=0.01)
    path = Path(cfg.OUTPUT_DIR, f"{comm.get_rank()}_of_{comm.get_world_size()}")
    stage.training.optimizer.register_step_pre_hook(lambda *_: torch.save(augmentations.grad, path))
    build_step_function(stage.training, cfg)()


@pytest.mark.slow
def test_two_process_gradient_matches_single_process_gradient(tmp_path):
    cfg = build_tiny_config(tmp_path, "SEMANTIC_AUG.CROPS_PER_PROMPT", 0, "RUN.PRECISION", "fp32")
    for process_count in (1, 2):
        launch(partial(save_augmentation_gradient, cfg), Cluster(process_count), "cpu")
    expected, rank_0_gradient, rank_1_gradient = (
        torch.load(tmp_path / name) for name in ("0_of_1", "0_of_2", "1_of_2")
    )
    assert rank_0_gradient.equal(rank_1_gradient)
    assert compute_relative_error(rank_0_gradient, expected) < 0.01


def train_and_record_process_group_state(cfg):
    group = weakref.ref(torch.distributed.group.WORLD)
    path = Path(cfg.OUTPUT_DIR, f"group_{comm.get_rank()}")
    atexit.register(lambda: path.write_text("freed" if group() is None else "alive"))
    train(cfg)


@pytest.mark.slow
def test_launch_frees_process_group_before_interpreter_exit(tmp_path):
    launch(
        partial(train_and_record_process_group_state, build_tiny_config(tmp_path)),
        Cluster(2),
        "cpu",
    )
    assert [path.read_text() for path in tmp_path.glob("group_*")] == ["freed"] * 2


@pytest.mark.slow
def test_multiprocess_train_prints_config_error_once(tmp_path):
    args = build_tiny_command("train", tmp_path, "SOLVER.IMS_PER_BATCH", 3, "--num-gpus", 2)
    stderr = run_command(*CLIPGAP, *args, expected_returncode=2).stderr
    assert stderr.count("IMS_PER_BATCH=3 must be divisible") == 1 and "Traceback" not in stderr


@pytest.mark.cuda
def test_train_over_nccl_synchronizes_ranks_and_fits_training_set(tmp_path, monkeypatch):
    """Use one process per GPU, up to two."""
    monkeypatch.chdir(ROOT)
    process_count = min(2, torch.cuda.device_count())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", process_count]
    overrides = f"""{OVERFIT_OVERRIDES}  SOLVER.IMS_PER_BATCH {2 * process_count}
        MODEL.DEVICE cuda  DATALOADER.NUM_WORKERS 2"""
    args = build_tiny_command("train", tmp_path, *overrides.split())
    run_command(*torchrun, "-m", "tests.runs", tmp_path, *args)

    model = tmp_path / "model.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(model).values())
    rank_weights = [
        torch.load(tmp_path / f"rank{rank}", map_location="cpu") for rank in range(process_count)
    ]
    torch.testing.assert_close(rank_weights[0], rank_weights[-1], rtol=0, atol=0)
    assert evaluate_on_training_set(model) > 50
