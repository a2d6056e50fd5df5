"""The package as installed by pip, run outside the source tree."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from clipgap.config.loading import SHIPPED_CONFIG_DIRECTORY
from tests.helpers import TINY_DEMO
from tests.test_commands import ROOT, run_command

PIP = [sys.executable, "-m", "pip", "--no-cache-dir"]
PIP_BUILD_FLAGS = ["--no-deps", "--no-build-isolation"]
# Runs the CLI with the editable install's import finders removed and network access disabled.
OFFLINE_CLI_SCRIPT = """
import socket, sys
socket.socket.connect = socket.getaddrinfo = None
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.meta_path = [finder for finder in sys.meta_path if "_clipgap_compat" not in repr(finder)]
sys.path.insert(0, sys.argv.pop(1))
from clipgap import cli
cli.main()
files = [m.__file__ for name, m in sys.modules.items() if name.startswith(("clipgap", "proca_seg"))]
assert all(file.startswith(sys.path[0]) for file in files)
"""


@pytest.mark.slow
@pytest.mark.parametrize("package_source", ["wheel", "git"])
def test_installed_package_runs_demo_and_predict_offline(package_source, tmp_path, monkeypatch):
    source_directory, site_directory = tmp_path / "source", tmp_path / "site"
    ignore_artifacts = shutil.ignore_patterns(".*", "output", "datasets", "build", "*.egg-info")
    shutil.copytree(ROOT, source_directory, ignore=ignore_artifacts)
    if package_source == "wheel":
        run_command(*PIP, "wheel", *PIP_BUILD_FLAGS, "-w", tmp_path, source_directory)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = [
            "git",
            "-C",
            source_directory,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
        ]
        for args in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run_command(*git, *args)
        package = f"git+{source_directory.as_uri()}"
    run_command(*PIP, "install", *PIP_BUILD_FLAGS, "--target", site_directory, package)
    shutil.rmtree(source_directory)

    def list_configs(directory):
        return {path.relative_to(directory) for path in directory.rglob("*.yaml")}

    assert list_configs(site_directory / "clipgap/configs") == list_configs(
        SHIPPED_CONFIG_DIRECTORY
    )
    monkeypatch.chdir(tmp_path)
    clipgap_command, demo_directory = (
        [sys.executable, "-c", OFFLINE_CLI_SCRIPT, site_directory],
        Path("output/demo"),
    )
    run_command(*clipgap_command, "demo", *TINY_DEMO)
    assert "<svg" in (demo_directory / "report.html").read_text()
    image = next(demo_directory.glob("synthetic_scenes/**/*.jpg"))
    run_command(
        *clipgap_command,
        "predict",
        "--weights",
        demo_directory / "model.safetensors",
        image,
        "--output",
        "predictions",
    )
    assert len(json.loads(Path("predictions/predictions.json").read_text())["images"]) == 1
