"""An import hook that lets detectron2 and fvcore load on current Python and PyTorch.

`import clipgap` installs it. `make env` also copies this file into the environment and installs it
at interpreter start-up, for programs that import detectron2 first. It must therefore import only
the standard library at module level.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# These apply `torch.jit.script` at import time, and PyTorch has removed it.
_SCRIPTED_MODULES = ("detectron2.modeling.box_regression", "fvcore.nn.focal_loss")
# Several detectron2 modules import this extension, but clipgap calls none of its operators.
_EXTENSION = "detectron2._C"


class _ScriptedModuleLoader(SourceFileLoader):
    """Defines a missing `torch.jit.script` as the identity while the module executes."""

    def exec_module(self, module: ModuleType) -> None:
        import torch

        attributes = vars(torch.jit)
        if hasattr(torch.jit, "script"):
            return super().exec_module(module)
        attributes["script"] = lambda function: function
        try:
            super().exec_module(module)
        finally:
            del attributes["script"]


class _OptionalExtensionLoader(ExtensionFileLoader):
    """Loads the extension at `path`, or a stub if it is absent or fails to load."""

    _is_stub = False

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        reason = "it is not built for this Python version"
        if self.path:
            try:
                return super().create_module(spec)
            except ImportError as error:  # Typically a build for another PyTorch version.
                reason = str(error)
        self._is_stub = True
        return _create_extension_stub(reason)

    def exec_module(self, module: ModuleType) -> None:
        if not self._is_stub:
            super().exec_module(module)


def _create_extension_stub(reason: str) -> ModuleType:
    def raise_unavailable(name: str) -> None:
        raise AttributeError(f"{_EXTENSION}.{name} is unavailable without the extension: {reason}")

    stub = ModuleType(_EXTENSION)
    vars(stub).update(
        __getattr__=raise_unavailable,
        # detectron2's `default_setup` calls these three to log the environment.
        get_compiler_version=lambda: "not available",
        get_cuda_version=lambda: "not available",
        has_cuda=lambda: False,
    )
    return stub


class _CompatibilityFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _EXTENSION and name not in _SCRIPTED_MODULES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if name == _EXTENSION:
            spec = spec or ModuleSpec(name, None)
            spec.loader = _OptionalExtensionLoader(name, spec.origin or "")
        elif spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ScriptedModuleLoader(name, spec.loader.path)
        return spec


def install_import_hook() -> None:
    """Idempotent. Imports neither PyTorch nor detectron2."""
    if _CompatibilityFinder not in sys.meta_path:
        sys.meta_path.insert(0, _CompatibilityFinder)
