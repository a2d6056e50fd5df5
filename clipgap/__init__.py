"""Vision models that are robust to domain shift, built on detectron2."""

import importlib
import os
from typing import Any

from clipgap.utils.compat import install_import_hook

_EXPORT_MODULES = {
    **dict.fromkeys(("evaluate", "load_config", "load_model", "train"), "api.workflows"),
    **dict.fromkeys(("config_for_data", "config_for_scoring"), "api.autoconfig"),
    **dict.fromkeys(("get_task", "register_config", "register_task"), "api.plugins"),
    "KeyRole": "config.roles",
    "export": "deploy.export",
    "MixStyle": "hooks.mixstyle",
    "Predictor": "deploy.predictor",
}
__all__ = sorted(_EXPORT_MODULES)

# Make PyTorch allocate large CPU tensors on huge pages, which avoids a page fault per 4 KB.
# PyTorch reads this variable at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# By default, importing onnxruntime, OpenVINO or NNCF writes an identifier to the home directory
# and uploads usage events. Each reads its variable at import time. NNCF uses OpenVINO's.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
install_import_hook()


def __getattr__(name: str) -> Any:
    # Lazy, so that the CLI starts without importing torch.
    if name in _EXPORT_MODULES:
        return getattr(importlib.import_module(f"clipgap.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module 'clipgap' has no attribute {name!r}")
