"""Plug-ins. Registration is global, so each command runs in a process of its own."""

import json
import os
import subprocess
import sys
from itertools import batched, chain
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from clipgap import load_config, load_model, register_config, register_task
from clipgap.api.plugins import load_plugins
from clipgap.engine.solver import build_optimizer
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.hooks.attach import BackboneHook
from tests.classification_data import build_tiny_overrides
from tests.helpers import get_error_message

ROOT = Path(__file__).parents[1]
PYPROJECT = """
[project]
name = "gain-plugin"
version = "1.0"
entry-points."clipgap.plugins".gain = "gain_plugin.registration:register"
[tool.setuptools]
packages = ["gain_plugin"]
"""
MODELING = """
import torch
from detectron2.modeling import META_ARCH_REGISTRY

from clipgap.classification.modeling.classifiers import LinearClassifier
from clipgap.hooks.attach import BACKBONE_HOOK_REGISTRY, BackboneHook


@BACKBONE_HOOK_REGISTRY.register()
class LearnedGain(BackboneHook):
    def __init__(self, cfg):
        super().__init__(places=["res3"])
        self.gain = torch.nn.Parameter(torch.tensor(cfg.GAIN.INITIAL))

    def forward(self, x):
        return x * self.gain


@META_ARCH_REGISTRY.register()
class SoftClassifier(LinearClassifier):
    def compute_logits(self, features):
        return super().compute_logits(features) / 2
"""
CONFIG_KEYS = """
from detectron2.config import CfgNode

import clipgap


def add_keys(cfg):
    cfg.GAIN = CfgNode()
    cfg.GAIN.INITIAL = 1.0
    cfg.GAIN.LABEL = "default"


def validate(cfg):
    if cfg.GAIN.INITIAL <= 0:
        raise clipgap.errors.UserError("GAIN.INITIAL must be above 0.")


def register_keys():
    clipgap.register_config(add_keys, validate, {"GAIN.LABEL": clipgap.KeyRole.OUTPUT})
"""
REGISTRATION = f"""{CONFIG_KEYS}
from dataclasses import replace

from clipgap.classification.evaluator import ClassificationEvaluator
from gain_plugin import modeling


class LabeledEvaluator(ClassificationEvaluator):
    metric = "gain accuracy"

    def describe_protocol(self, cfg):
        return f"Label {{cfg.GAIN.LABEL}}."


def register():
    register_keys()
    task = replace(clipgap.get_task("classification"), evaluator=LabeledEvaluator())
    clipgap.register_task("gain_task", task, extends="classification")
"""
PLUGIN_FILE = f"{MODELING}{CONFIG_KEYS}\nregister_keys()\n"
# Runs each command in one process, and prints its exit status.
RUN_COMMANDS = """
import json, sys
from clipgap.cli import main
for args in json.loads(sys.argv[1]):
    try:
        main(args)
        print("status 0")
    except SystemExit as error:
        print("status", error.code)
"""
USE_HOOK = ["MODEL.ENCODER.HOOKS", "[LearnedGain]"]


def build_train_args(output_directory, *overrides):
    overrides = build_tiny_overrides(
        *("DATASETS.TRAIN", "[shapes/dark]", "DATASETS.TEST", "[shapes/light]"),
        *("CLASSIFIER.LEAVE_ONE_OUT", False, "MODEL.ENCODER.HOOKS", "[]", *overrides),
    )
    pairs = (pair for pair in batched(overrides, 2, strict=True) if "PROMPTSTYLER" not in pair[0])
    return ["train", "--config-file", "mixstyle/pacs", "--output", output_directory, *chain(*pairs)]


def run_python(directory, *args, site_directory=None):
    search_path = os.pathsep.join(map(str, filter(None, (ROOT, site_directory))))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def run_commands(directory, *commands, site_directory=None):
    """Return the exit status of each command, and all error messages."""
    args = json.dumps([list(map(str, command)) for command in commands])
    result = run_python(directory, "-c", RUN_COMMANDS, args, site_directory=site_directory)
    statuses = [int(x.split()[1]) for x in result.stdout.splitlines() if x.startswith("status ")]
    return statuses, [line for line in result.stderr.splitlines() if line.startswith("error: ")]


def read_metadata(path, field):
    with safe_open(path, framework="pt") as file:
        return json.loads(file.metadata()[field])


def test_installed_plugin_trains_evaluates_and_exports(tmp_path, dataset_root):
    source, site = tmp_path / "source", tmp_path / "site"
    (source / "gain_plugin").mkdir(parents=True)
    (source / "pyproject.toml").write_text(PYPROJECT)
    for name, text in {"__init__": "", "modeling": MODELING, "registration": REGISTRATION}.items():
        (source / f"gain_plugin/{name}.py").write_text(text)
    pip_args = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run_python(tmp_path, "-m", "pip", *pip_args, source)

    model, image_path = tmp_path / "run/model.safetensors", dataset_root / "shapes/light/bar/0.png"
    overrides = [*USE_HOOK, "RUN.TASK", "gain_task", "MODEL.META_ARCHITECTURE", "SoftClassifier"]
    train_args = build_train_args("run", *overrides, "GAIN.INITIAL", 0.5)
    statuses, errors = run_commands(
        tmp_path,
        train_args,
        ["eval", "--weights", model, "GAIN.LABEL", "night"],
        ["export", "--weights", model, "--output", "model.onnx"],
        ["predict", "--weights", model, image_path, "--output", "out", "RUN.PRECISION", "fp32"],
        [*train_args, "GAIN.LABEL", "other"],  # It has a role, so the model is reused.
        [*train_args, "GAIN.INITIAL", 0.7],
        [*train_args, "GAIN.INITIAL", -1],
        build_train_args("unrelated"),
        site_directory=site,
    )
    assert statuses == [0, 0, 0, 0, 0, 2, 2, 0], errors
    assert "GAIN.INITIAL was 0.5 and is now 0.7" in errors[0]
    assert "GAIN.INITIAL must be above 0" in errors[1]
    assert 0 < abs(load_file(model)["backbone.LearnedGain.gain"].item() - 0.5) < 0.1
    results_path = tmp_path / "run/results.json"
    results = json.loads(results_path.read_text())
    assert results["metric"] == "gain accuracy" and results["protocol"].startswith("Label night.")
    assert results["domains"]["light"]["images"] == 16

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(None, {"image": np.array(Image.open(image_path))})
    (prediction,) = json.loads((tmp_path / "out/predictions.json").read_text())["images"]
    expected = [prediction["likeliest"][name] for name in read_metadata(model, "classes")]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)

    # This process does not have the plug-in. Only a model that uses it needs it.
    assert load_model(tmp_path / "unrelated/model.safetensors").head.out_features == 4
    with pytest.raises(UserError, match=r"plug-in 'gain_plugin'.*GAIN.INITIAL, LearnedGain, Soft"):
        load_model(model)


def test_editing_a_plugin_file_invalidates_the_model(tmp_path, monkeypatch, capsys):
    plugin, model = tmp_path / "gain_file.py", tmp_path / "run/model.safetensors"
    plugin.write_text(PLUGIN_FILE)
    train_args = [*build_train_args("run", *USE_HOOK), "--plugin"]
    statuses, _ = run_commands(tmp_path, [*train_args, plugin], [*train_args, "gain_file"])
    assert statuses == [0, 0]
    original = load_file(model)

    plugin.write_text(PLUGIN_FILE.replace("x * self.gain", "x + self.gain"))
    commands = [*train_args, "gain_file"], [*train_args, "gain_file", "--overwrite"]
    statuses, errors = run_commands(tmp_path, *commands)
    assert statuses == [2, 0] and "source of LearnedGain was" in errors[0]
    assert not load_file(model)["head.weight"].equal(original["head.weight"])

    # The module is importable, but a model file never triggers an import.
    monkeypatch.syspath_prepend(tmp_path)
    message = get_error_message(capsys, ["eval", "--weights", model])
    assert "needs the plug-in 'gain_file'" in message and "--plugin" in message
    assert "gain_file" not in sys.modules


@pytest.mark.slow
def test_plugin_file_is_loaded_in_every_process(tmp_path):
    (tmp_path / "gain_file.py").write_text(PLUGIN_FILE)
    args = [*build_train_args("run", *USE_HOOK), "--plugin", "gain_file.py", "--num-gpus", 2]
    run_python(tmp_path, "-m", "clipgap", *args)
    plugins = read_metadata(tmp_path / "run/model.safetensors", "plugins")
    assert plugins == {"gain_file": ["LearnedGain"]}


@pytest.mark.parametrize(
    ("file_name", "text", "plugin", "message"),
    [
        ("present.py", "", "absent.py", "there is no file"),
        ("present.py", "", "absent_module", "No module named 'absent_module'"),
        ("broken.py", "\n1 / 0", "broken.py", r"broken.py, line 2\): ZeroDivisionError"),
        ("json.py", "", "json.py", "'json' is taken by"),
    ],
)
def test_load_plugins_names_the_cause_of_a_failure(
    tmp_path, monkeypatch, file_name, text, plugin, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / file_name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_plugins([plugin])


def test_registration_cannot_redefine_a_default_or_a_task():
    def add_keys(cfg):
        cfg.SOLVER.BASE_LR = 0.5

    with pytest.raises(UserError, match=r"changes the default of SOLVER\.BASE_LR"):
        register_config(add_keys)
    with pytest.raises(UserError, match="'detection' is already registered"):
        register_task("detection", get_task("classification"))


def test_hook_parameters_train_at_the_full_learning_rate():
    cfg = load_config("sdgod_mini")
    backbone, hook = torch.nn.ModuleDict({"res3": torch.nn.Linear(2, 2)}), BackboneHook(["res3"])
    hook.gain = torch.nn.Parameter(torch.ones(1))
    hook.attach(backbone)
    groups = build_optimizer(cfg, backbone, backbone.parameters()).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert rates[hook.gain] == cfg.SOLVER.BASE_LR
    assert rates[backbone["res3"].weight] == pytest.approx(0.05 * cfg.SOLVER.BASE_LR)
