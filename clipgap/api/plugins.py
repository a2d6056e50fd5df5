"""Importing plug-ins: modules that register tasks, hooks, heads, readers and config keys."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

from clipgap.config.schema import register_config
from clipgap.engine.provenance import record_plugin
from clipgap.engine.task import get_task, register_task
from clipgap.errors import UserError

__all__ = ["get_task", "load_installed_plugins", "load_plugins", "register_config", "register_task"]
ENTRY_POINT_GROUP = "clipgap.plugins"
_has_loaded_entry_points = False


def load_installed_plugins() -> None:
    """Import each entry point once. One of the form `module:function` is also called."""
    global _has_loaded_entry_points
    if _has_loaded_entry_points:
        return
    _has_loaded_entry_points = True  # Set first, as a plug-in may load a config while it imports.
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        with _report_failure(f"{entry_point.name} ({entry_point.value})"):
            if callable(target := entry_point.load()):
                target()
            record_plugin(entry_point.module)


def load_plugins(plugins: Iterable[str] = ()) -> None:
    """Import the installed plug-ins, then each of `plugins`: a file, package or module name."""
    load_installed_plugins()
    for plugin in plugins:
        path = Path(plugin).expanduser().absolute()
        is_path = path.suffix == ".py" or "/" in plugin
        name, directory = (path.stem, path.parent) if is_path else (plugin, Path.cwd())
        if is_path and not path.exists():
            raise UserError(f"--plugin is {plugin}, but there is no file {path}.")
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
        with _report_failure(plugin):
            if is_path:
                _require_unique_name(name, path)
            importlib.import_module(name)
            record_plugin(name)


def _require_unique_name(name: str, path: Path) -> None:
    spec = importlib.util.find_spec(name)
    if spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(path.resolve()):
        raise UserError(f"The name {name!r} is taken by {spec.origin}. Rename {path}.")


@contextmanager
def _report_failure(plugin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Plug-in code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        location = next((f for f in reversed(frames) if f.name == "<module>"), None)
        line = f" ({location.filename}, line {location.lineno})" if location else ""
        message = f"Cannot load the plug-in {plugin}{line}: {type(error).__name__}: {error}"
        raise UserError(message) from error
