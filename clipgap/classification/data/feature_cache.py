"""On-disk cache of a frozen encoder's features, so that each image view is encoded once."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from clipgap.classification.modeling.classifiers import FrozenClip
from clipgap.data.loader import load_samples
from clipgap.data.mappers import Mapper
from clipgap.data.structures import Sample
from clipgap.engine import serialization
from clipgap.errors import UserError
from clipgap.precision import autocast, choose_precision
from clipgap.utils.files import hash_json

KIND = "features"
SHARD_SIZE = 1024  # Images per file.
BATCH_SIZES = {"cpu": 8, "cuda": 128}  # Sized to fit the CPU cache or to saturate a GPU.


@dataclass
class _SeededMapper:
    """Seed `mapper` from the image ID and the view index, independently of the run's seed."""

    mapper: Mapper
    view_index: int

    def __call__(self, sample: Sample) -> dict[str, Any]:
        np.random.seed([self.view_index, zlib.crc32(sample.image_id.encode(errors="replace"))])
        return self.mapper(sample)


class FeatureCache:
    """One directory per encoder, precision and mapper, shareable between runs and processes."""

    def __init__(self, cfg: CfgNode, model: FrozenClip, mapper: Mapper) -> None:
        self.cfg, self.model, self.mapper = cfg, model, mapper
        weights_hash = hashlib.sha256()
        for tensor in model.backbone.state_dict().values():
            weights_hash.update(tensor.cpu().contiguous().numpy().reshape(-1))
        self.fingerprint = {
            "weights": weights_hash.hexdigest(),
            "precision": [choose_precision(cfg.RUN.PRECISION, model.device), model.device.type],
            "taps": model.feature_stages,
            "mapper": repr(mapper),
        }
        root = Path(cfg.CLASSIFIER.FEATURE_CACHE or Path(cfg.OUTPUT_DIR, "features")).expanduser()
        self.directory = root / hash_json(self.fingerprint)
        self._locations: dict[str, tuple[Path, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Index the shards on disk, including those that other processes have written."""
        for path in sorted(self.directory.glob("[!.]*.safetensors")):
            with suppress(UserError):  # The images of a corrupt shard are re-encoded.
                keys = serialization.read_field(path, KIND, "keys")
                self._locations |= {key: (path, row) for row, key in enumerate(keys)}

    def load_features(self, samples: Sequence[Sample], view: int = 0) -> Iterator[Tensor | str]:
        """Yield each sample's features [F] on the CPU, or an error message if it is unreadable."""
        for start in range(0, len(samples), SHARD_SIZE):
            shard_samples = samples[start : start + SHARD_SIZE]
            keys = [_compute_cache_key(sample, view) for sample in shard_samples]
            cached = self._read(keys)
            missing = [s for key, s in zip(keys, shard_samples, strict=True) if key not in cached]
            encoded, new_features = self._encode(missing, view), {}
            for key in keys:
                result = cached[key] if key in cached else next(encoded)
                if key not in cached and isinstance(result, Tensor):
                    new_features[key] = result
                if key is keys[-1]:  # Write before the last yield: the caller may stop there.
                    self._write(new_features)
                yield result

    def _read(self, keys: Sequence[str]) -> dict[str, Tensor]:
        rows_by_file: dict[Path, dict[str, int]] = defaultdict(dict)
        for key in filter(self._locations.__contains__, keys):
            path, row = self._locations[key]
            rows_by_file[path][key] = row
        features: dict[str, Tensor] = {}
        for path, rows in rows_by_file.items():
            table = serialization.load_tensors(path, KIND)["features"]
            features |= zip(rows, table[list(rows.values())], strict=True)
        return features

    def _write(self, features: dict[str, Tensor]) -> None:
        if features:
            keys = list(features)
            path = self.directory / f"{hash_json(keys)}.safetensors"
            table = torch.stack(list(features.values()))
            serialization.save_tensors(path, KIND, {"features": table}, self.fingerprint, keys=keys)
            self._locations |= {key: (path, row) for row, key in enumerate(keys)}

    def _encode(self, samples: Sequence[Sample], view: int) -> Iterator[Tensor | str]:
        device = self.model.device
        loaded = load_samples(
            samples, _SeededMapper(self.mapper, view), self.cfg.DATALOADER.NUM_WORKERS
        )
        while batch := list(islice(loaded, BATCH_SIZES[device.type])):
            inputs = [item.inputs for item in batch if item.inputs is not None]
            with torch.no_grad(), autocast(self.cfg.RUN.PRECISION, device):
                rows: Iterator[Tensor] = iter(self.model.encode(inputs).cpu() if inputs else [])
            yield from (item.skipped[0] if item.inputs is None else next(rows) for item in batch)


def _compute_cache_key(sample: Sample, view: int) -> str:
    file_stat = sample.path.stat()
    view_key = f"{sample.weather} {view}" if sample.weather else view
    return hash_json(
        [str(sample.path), sample.image_id, file_stat.st_size, file_stat.st_mtime_ns, view_key]
    )
