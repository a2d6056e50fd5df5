"""Which plug-ins a config depends on, and digests of their source code."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.modeling.proposal_generator import RPN_HEAD_REGISTRY

from clipgap.config.schema import get_key_sections
from clipgap.hooks.attach import BACKBONE_HOOK_REGISTRY
from clipgap.utils.files import hash_file, hash_json

BUILT_IN_PACKAGES = ("clipgap", "proca_seg", "detectron2", "builtins", "functools")
# The keys whose values name registered components.
REGISTRIES = {
    "MODEL.META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
    "MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "MODEL.ENCODER.HOOKS": BACKBONE_HOOK_REGISTRY,
    "MODEL.ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "MODEL.SEM_SEG_HEAD.NAME": modeling.SEM_SEG_HEADS_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "MODEL.RPN.HEAD_NAME": RPN_HEAD_REGISTRY,
}
# For each task, the classes and functions that implement it.
TASK_COMPONENTS: dict[str, list[Any]] = {}
_PLUGIN_DIGESTS: dict[str, str] = {}


def record_plugin(module_name: str) -> None:
    """Hash the source of an imported plug-in: every Python file in its top-level package."""
    name = module_name.partition(".")[0]
    module = sys.modules[name]
    directories = map(Path, getattr(module, "__path__", ()))
    files = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    digests = [hash_file(path) for path in files or [Path(inspect.getfile(module))]]
    _PLUGIN_DIGESTS.setdefault(name, hash_json(digests))  # Later edits are not what is running.


def get_plugin_name(component: Any) -> str | None:
    """Return the top-level module that defines a class or function, unless it is built in."""
    name = component.__module__.partition(".")[0]
    return None if name in BUILT_IN_PACKAGES else name


def find_plugin_components(cfg: CfgNode, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each name in the dotted `settings` that a plug-in defines, with its implementation."""
    sections = get_key_sections(cfg)
    for key, value in settings.items():
        components = [(key, sections[key].add_keys)] if key in sections else []
        if key == "RUN.TASK":
            components += [(value, component) for component in TASK_COMPONENTS[value]]
        elif key in REGISTRIES:
            names = value if isinstance(value, list) else [value]
            components += [(n, REGISTRIES[key].get(n)) for n in names if n in REGISTRIES[key]]
        yield from ((name, item) for name, item in components if get_plugin_name(item))


def is_registered(name: str) -> bool:
    """Return True if `name` is that of a task or of a component in any registry."""
    return name in TASK_COMPONENTS or any(name in registry for registry in REGISTRIES.values())


@cache
def hash_source(component: Any) -> str:
    """Return the digest of the plug-in, or else of the module, that defines `component`."""
    if digest := _PLUGIN_DIGESTS.get(get_plugin_name(component) or ""):
        return digest
    # The rest of a script is unrelated: adding `resume=True` must not invalidate its checkpoint.
    is_script = component.__module__ in ("__main__", "__mp_main__")
    try:
        source = inspect.getsource(component if is_script else sys.modules[component.__module__])
    except OSError, TypeError, KeyError:  # Defined interactively.
        source = component.__qualname__
    return hash_json(source)
