"""The import order of the packages, which docs/development.md describes."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package may import only from later lines. Packages on one line never import each other.
LAYERS = {
    "clipgap": [
        ["__main__"],
        ["cli"],
        ["analysis", "deploy", "sweep"],
        ["api", "demo"],
        ["reid"],
        ["classification", "detection", "proca_seg"],
        ["adaptation", "styles"],
        ["engine"],
        ["evaluation", "runtimes"],
        ["data", "hooks"],
        ["backbones"],
        ["clip"],
        ["config"],
        ["utils"],
        ["errors", "precision", "tracing"],
    ],
    "clipgap.data": [
        ["catalog"],
        ["attributes", "holdout"],
        ["grouping"],
        ["samplers"],
        ["loader"],
        ["formats", "mappers"],
        ["live", "sampled_video", "structures"],
        ["identity", "resizing", "transforms", "video"],
        ["demuxer"],
        ["class_names", "images", "paths", "scan_cache"],
    ],
}


def build_import_graph(root):
    """Map each module to the project modules that it imports, also inside functions."""
    paths = (*root.glob("clipgap/**/*.py"), *root.glob("proca_seg/**/*.py"))
    modules = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {sub if sub in modules else node.module for sub in submodules}
    return {name: imported & modules.keys() for name, imported in graph.items()}


@pytest.mark.parametrize("package", LAYERS)
def test_packages_import_only_lower_layers(package):
    depths = {child: depth for depth, line in enumerate(LAYERS[package]) for child in line}

    def get_child(module):
        qualified = f"clipgap.{module}" if module.startswith("proca_seg") else module
        if qualified.startswith(f"{package}."):
            return qualified.removeprefix(f"{package}.").partition(".")[0]
        return None

    edges = [(a, b) for a, imported in build_import_graph(ROOT).items() for b in imported]
    for importer, imported in edges:
        source, target = get_child(importer), get_child(imported)
        if source and target and source != target:
            assert depths[target] > depths[source], f"{importer} imports {imported}"


def test_modules_have_no_import_cycle():
    graph = build_import_graph(ROOT)
    assert "clipgap.engine.stages" in graph["clipgap.engine.task"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_import_graph_includes_deferred_imports_inside_a_package(tmp_path):
    package = tmp_path / "clipgap/engine"
    package.mkdir(parents=True)
    (package / "first.py").write_text("from clipgap.engine import second")
    (package / "second.py").write_text("if TYPE_CHECKING:\n    from clipgap.engine.first import A")
    with pytest.raises(CycleError):
        TopologicalSorter(build_import_graph(tmp_path)).prepare()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "clipgap", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in result.stdout
    assert "clipgap.cli" in result.stderr and "torch" not in result.stderr
