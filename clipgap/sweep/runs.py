"""The runs of a sweep: their configs, and the stages that they share."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.adaptation.stages import build_run_stages
from clipgap.api.workflows import build_test_config, load_config, read_config, train, write_report
from clipgap.config.keys import flatten
from clipgap.config.loading import merge_values
from clipgap.config.schema import find_unused_keys
from clipgap.data.catalog import cache_scans
from clipgap.engine import serialization
from clipgap.engine.fingerprint import Fingerprint, find_changes
from clipgap.engine.stages import Stage
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.sweep.definition import Values, Variant
from clipgap.utils.files import hash_json, write_atomically
from clipgap.utils.output_directory import check_outputs, lock_directory

CACHE_DIRECTORY = "shared.cache"  # No variant has this directory name.


@dataclass(frozen=True)
class StageFiles:
    """The files of a stage, without the datasets that a `Stage` holds."""

    result: Path
    result_kind: str
    directory: Path
    output_patterns: tuple[str, ...]
    fingerprint: Fingerprint

    def is_finished(self) -> bool:
        with suppress(UserError):
            stored = serialization.read_fingerprint(self.result, self.result_kind)
            return not find_changes(stored, self.fingerprint)
        return False

    def copy_from(self, source: StageFiles) -> None:
        """Copy the result last, so that it exists only with its auxiliary files."""
        matches = chain.from_iterable(map(source.directory.glob, self.output_patterns))
        paths = {
            self.directory / path.relative_to(source.directory): path
            for path in filter(Path.is_file, matches)
        } | {self.result: source.result}
        check_outputs(paths)
        for path, source_path in paths.items():
            with write_atomically(path) as partial_path:
                source_path.copy(partial_path)


@dataclass
class Run:
    variant: Variant
    cfg: CfgNode
    # Each stage, with the list of all runs' stages that have its fingerprint.
    stages: list[tuple[StageFiles, list[StageFiles]]] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.variant.name}, seed {self.cfg.SEED}"

    @property
    def directory(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR)

    def list_dependencies(self) -> set[Path]:
        """Return the directories of the earlier runs that have one of this run's stages."""
        return {equal_stages[0].result.parent for _, equal_stages in self.stages} - {self.directory}

    def execute(self, overwrite: bool) -> None:
        """Copy the stages that another run has finished, train the others, and evaluate."""
        with lock_directory(self.directory):
            for stage, equal_stages in self.stages:
                is_replaceable = not stage.result.exists() or (
                    overwrite and not stage.is_finished()
                )
                sources = filter(StageFiles.is_finished, equal_stages)
                if is_replaceable and (source := next(sources, None)):
                    stage.copy_from(source)
        weights = train(self.cfg, resume=True, overwrite=overwrite)
        write_report(build_test_config(weights, self.cfg), None, is_training_report=True)


def plan_runs(variants: Sequence[Variant], seeds: Sequence[int], directory: Path) -> list[Run]:
    """Return the runs, seed by seed. This validates every config and training set."""
    used_values = [select_used_values(variant, directory) for variant in variants]
    for key in set(chain.from_iterable(x.values for x in variants)).difference(*used_values):
        raise UserError(f"{key} has no effect on any row of the sweep. Remove it.")
    runs, stages_by_digest = [], defaultdict(list)
    with cache_scans():
        for seed in seeds:
            for variant, values in zip(variants, used_values, strict=True):
                run_directory = directory / variant.directory_name / f"seed_{seed}"
                values = values | {"SEED": seed, "OUTPUT_DIR": run_directory}
                try:
                    run = Run(variant, load_config(variant.config, [*chain(*values.items())]))
                    if not run.cfg.DATASETS.TEST:
                        raise UserError("DATASETS.TEST is empty, so there is nothing to score.")
                    stages = build_run_stages(run.cfg)
                except UserError as error:
                    raise UserError(f"Row {variant.name}: {error}") from error
                for stage in stages:
                    digest = hash_json([stage.name, sorted(stage.fingerprint.items())])
                    stages_by_digest[digest].append(files := _describe_files(stage))
                    run.stages.append((files, stages_by_digest[digest]))
                runs.append(run)
    return runs


def select_used_values(variant: Variant, directory: Path) -> Values:
    """Omit the inherited values that have no effect, and share the task's caches."""
    cfg = read_config(variant.config)
    merge_values(cfg, variant.values, f"the row {variant.name}")
    unused_keys = find_unused_keys(cfg).keys() - variant.stated_keys
    cache_keys = (
        key for key, value in flatten(cfg) if key in get_task(cfg).cache_keys and not value
    )
    values = variant.values | dict.fromkeys(cache_keys, directory / CACHE_DIRECTORY)
    return {key: value for key, value in values.items() if key not in unused_keys}


def _describe_files(stage: Stage) -> StageFiles:
    return StageFiles(
        stage.result, stage.result_kind, stage.directory, stage.output_patterns, stage.fingerprint
    )
