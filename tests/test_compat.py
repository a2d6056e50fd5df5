"""The import hook for detectron2. Import order matters, so each case runs in a new interpreter."""

import importlib.util
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from unittest.mock import Mock

import pytest

from clipgap import train
from clipgap.engine import reporting
from tests.helpers import build_tiny_config

ROOT = Path(__file__).parents[1]
REMOVE_STARTUP_HOOK = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if "_clipgap_compat" not in repr(finder)]
"""


def run_python(source):
    command = [sys.executable, "-c", source]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


def test_detectron2_works_after_importing_clipgap():
    source = """
import clipgap
assert "torch" not in sys.modules
import torch
had_script = hasattr(torch.jit, "script")
from detectron2.modeling import build_model
from detectron2.utils.collect_env import collect_env_info
assert hasattr(torch.jit, "script") == had_script
assert "detectron2" in collect_env_info()
"""
    run_python(REMOVE_STARTUP_HOOK + source)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["clipgap.hooks.attach", "proca_seg.task"])
def test_a_submodule_can_be_imported_first(module):
    run_python(f"{REMOVE_STARTUP_HOOK}import {module}")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("_clipgap_compat"), reason="needs `make env`")
def test_detectron2_can_be_imported_before_clipgap():
    run_python("import detectron2.modeling, clipgap.api")


@pytest.mark.parametrize("has_invalid_extension", [False, True])
def test_an_unavailable_extension_fails_only_on_use(has_invalid_extension, tmp_path):
    package = tmp_path / "detectron2"
    package.mkdir()
    (package / "__init__.py").touch()
    if has_invalid_extension:
        (package / f"_C{EXTENSION_SUFFIXES[0]}").write_bytes(b"invalid")
    source = f"""
sys.path.insert(0, {str(tmp_path)!r})
import clipgap
from detectron2 import _C
try:
    _C.box_iou_rotated
except AttributeError as error:
    print(error)
"""
    message = run_python(REMOVE_STARTUP_HOOK + source).stdout
    assert "detectron2._C.box_iou_rotated is unavailable" in message
    assert (str(package) in message) == has_invalid_extension


def test_a_loadable_extension_is_not_replaced(tmp_path):
    package = tmp_path / "detectron2"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / f"_C{EXTENSION_SUFFIXES[0]}").touch()  # The loader is mocked below.
    source = f"""
sys.path.insert(0, {str(tmp_path)!r})
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
import clipgap
ExtensionFileLoader.create_module = lambda self, spec: ModuleType(spec.name)
ExtensionFileLoader.exec_module = lambda self, module: setattr(module, "is_loaded", True)
from detectron2 import _C
assert _C.is_loaded
"""
    run_python(REMOVE_STARTUP_HOOK + source)


def test_training_does_not_rely_on_tensorboard_to_create_its_directory(tmp_path, monkeypatch):
    """On detectron2's main branch, the TensorBoard writer opens its files lazily."""
    monkeypatch.setattr(reporting, "TensorboardXWriter", Mock())
    train(build_tiny_config(tmp_path), until="augmentations")
    assert "total_loss" in (tmp_path / "augmentations/metrics.json").read_text()
