"""Atomic file writes, and tensor loading that cannot execute code."""

import hashlib
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from safetensors import SafetensorError

from clipgap.errors import UserError, format_names

if TYPE_CHECKING:
    from torch import Tensor, nn

MAX_YAML_VALUES = 500_000
# Allow NumPy scalars, which other trainers use to store their best score. NumPy 1 pickled them
# under a different module name.
_NUMPY_SCALAR: Any = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
]
_SAFE_GLOBALS += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]


def get_partial_path(path: Path) -> Path:
    return path.with_name(f".partial.{path.name}")


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` only if the block succeeds.

    `durable=False` skips `fsync`, which is faster but may lose the file on power failure.
    """
    partial_path = get_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.touch()
            default_mode = partial_path.stat().st_mode
            yield partial_path
            # safetensors creates files that only their owner can read.
            partial_path.chmod(default_mode)
            if durable:
                with partial_path.open("rb+") as file:
                    os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(text.encode(encoding, "backslashreplace"))


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_yaml(source: Any, loader: Any = yaml.SafeLoader) -> Any:
    """Parse YAML, raising `YAMLError` also if its aliases expand beyond MAX_YAML_VALUES values."""
    reader = loader(source)
    try:
        root = reader.get_single_node()
        pending_nodes, node_count = [root], 0
        while pending_nodes:
            node, node_count = pending_nodes.pop(), node_count + 1
            if node_count + len(pending_nodes) > MAX_YAML_VALUES:
                raise yaml.YAMLError(f"the document has more than {MAX_YAML_VALUES:,} values")
            if isinstance(node, yaml.CollectionNode):
                is_list = isinstance(node, yaml.SequenceNode)
                pending_nodes += node.value if is_list else (x for pair in node.value for x in pair)
        return root and reader.construct_document(root)
    except (RecursionError, ValueError) as error:  # ValueError: a date such as 2020-13-01.
        raise yaml.YAMLError(str(error)) from error


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def hash_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a safetensors file, or a torch file that contains only tensors and primitive values."""
    # Imported lazily: running an exported file needs this module, but not torch.
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise UserError(
            f"{path} is corrupt or contains non-tensor objects. Pickled objects and TorchScript "
            "archives are never loaded, because they can execute code: use a .safetensors file."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} contains a {type(content).__name__}, not a dict of tensors.")
    return content


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    """Load all of the state of `module`, or raise `UserError` listing the mismatched keys."""
    # BatchNorm's batch counters do not affect the output, and many checkpoints omit them.
    counter_suffix = "num_batches_tracked"
    state = module.state_dict()
    expected = {key: value for key, value in state.items() if not key.endswith(counter_suffix)}
    provided = {key: value for key, value in tensors.items() if not key.endswith(counter_suffix)}
    mismatches = {
        "missing": [key for key in expected if key not in provided],
        "unexpected": [key for key in provided if key not in expected],
        "wrong shape": [
            f"{key} is {list(provided[key].shape)}, not {list(value.shape)}"
            for key, value in expected.items()
            if key in provided and provided[key].shape != value.shape
        ],
    }
    if any(mismatches.values()):
        details = "; ".join(
            f"{kind}: {format_names(keys, 2)}" for kind, keys in mismatches.items() if keys
        )
        raise UserError(
            f"The weights in {source} do not match the model ({details}). "
            "Check that the config specifies the architecture they were trained with."
        )
    module.load_state_dict({**state, **provided})
