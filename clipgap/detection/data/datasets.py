"""Detection datasets. A benchmark's name is its key, "_", and the name of an image list."""

from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from clipgap.data.catalog import (
    DatasetProvider,
    DatasetSpec,
    locate_benchmark,
    open_custom_dataset,
    validate_split,
)
from clipgap.data.class_names import ClassMatcher, ClassNames
from clipgap.data.formats.discovery import raise_first_error
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.data.formats.label_sets import require_distinct_classes
from clipgap.data.formats.voc import read_voc
from clipgap.data.structures import Sample, Split
from clipgap.detection.data.custom import build_box_samples, read_annotations
from clipgap.detection.data.registered import read_registered_dataset
from clipgap.utils.console import log_warnings
from clipgap.utils.garbage import defer_full_collections
from clipgap.utils.log_filters import suppress_logs


@dataclass(frozen=True)
class VocBenchmark:
    domain: str
    directories: tuple[str, ...]  # Candidates under the dataset root, the default first.

    def locate_root(self) -> Path:
        candidates = [path for name in self.directories for path in (name, f"{name}/VOC2007")]
        return locate_benchmark(candidates, "Annotations")


def _define_weather_benchmark(domain: str, archive: str, subdirectory: str) -> VocBenchmark:
    directories = (domain, f"{archive}/{subdirectory}", archive)
    return VocBenchmark(domain, tuple(f"diverseWeather/{name}" for name in directories))


BENCHMARKS = {
    "daytime_clear": _define_weather_benchmark("daytime_clear", "Daytime_Sunny", "daytime_clear"),
    "night_sunny": _define_weather_benchmark("night_sunny", "Night-Sunny", "Night-Sunny"),
    "dusk_rainy": _define_weather_benchmark("dusk_rainy", "Dusk-rainy", "dusk_rainy"),
    "night_rainy": _define_weather_benchmark("night_rainy", "Night_rainy", "night_rainy"),
    "daytime_foggy": _define_weather_benchmark("daytime_foggy", "Daytime-Foggy", "daytime_foggy"),
    "voc_2007": VocBenchmark("voc", ("VOC2007", "VOCdevkit/VOC2007")),
    "voc_2012": VocBenchmark("voc", ("VOC2012", "VOCdevkit/VOC2012")),
    "comic": VocBenchmark("comic", ("comic",)),
    "watercolor": VocBenchmark("watercolor", ("watercolor",)),
}


class DetectionDatasets(DatasetProvider):
    label_type = "detection"
    benchmark_help = (
        f"Or use one of {', '.join(BENCHMARKS)}, then _ and a list, as in daytime_clear_train; or "
        "a name registered in detectron2's DatasetCatalog."
    )

    def find_dataset(self, cfg: CfgNode, name: str) -> DatasetSpec | None:
        key, _, list_name = name.rpartition("_")
        if benchmark := BENCHMARKS.get(key):
            return DatasetSpec(name, benchmark.domain, list_name, benchmark=benchmark)
        if name in DatasetCatalog:
            return DatasetSpec(name, MetadataCatalog.get(name).get("domain", name), benchmark=name)
        return None

    @defer_full_collections()
    def load_splits(self, cfg: CfgNode, spec: DatasetSpec, limit: int | None) -> list[Split]:
        matcher = ClassMatcher(cfg.DATA.CLASSES, ClassNames(cfg))
        samples: list[Sample]
        warnings = []
        if isinstance(spec.benchmark, VocBenchmark):
            samples, skipped = read_voc(spec.benchmark.locate_root(), spec.split, matcher, limit)
        elif spec.benchmark:
            samples, skipped = read_registered_dataset(spec.name, matcher, limit)
        else:
            index, records = self._read_labels(cfg, spec, limit)
            samples = [*build_box_samples(index, records, matcher)]
            skipped, warnings = index.issues.skipped, index.issues.warnings
        split = Split(spec.name, spec.domain, samples, skipped, is_custom=not spec.benchmark)
        validate_split(split, limit)
        log_warnings(warnings)
        matcher.warn_unmatched(spec.name)
        return [split]

    def check_dataset(self, cfg: CfgNode, spec: DatasetSpec) -> None:
        """Check all labels of a custom dataset, or the first image of a benchmark."""
        with suppress_logs():  # Evaluation logs them, with complete counts.
            if spec.benchmark:
                self.load_splits(cfg, spec, 1)
            else:
                self._read_labels(cfg, spec)

    def _read_labels(
        self, cfg: CfgNode, spec: DatasetSpec, limit: int | None = None
    ) -> tuple[DatasetIndex, list[ImageRecord]]:
        """Return the index of a custom dataset and its first `limit` records, annotated."""
        index, records = open_custom_dataset(spec, self.label_type)
        read_annotations(index, records[:limit])
        raise_first_error(index)
        require_distinct_classes(index, ClassNames(cfg))
        return index, records[:limit]
