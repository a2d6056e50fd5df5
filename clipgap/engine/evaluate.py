"""Scoring a model file on each test domain."""

import logging
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from clipgap.config.roles import KeyRole
from clipgap.config.schema import get_role_keys
from clipgap.data.catalog import cache_scans, resolve_dataset
from clipgap.data.structures import compute_checksum
from clipgap.data.transforms.weather import STRESS_WEATHERS
from clipgap.engine.evaluator import SplitResult
from clipgap.engine.exported import (
    apply_export_settings,
    describe_exported_model,
    open_exported_model,
)
from clipgap.engine.fingerprint import compute_config_fingerprint
from clipgap.engine.inference import SplitPredictions, predict_split, score_predictions
from clipgap.engine.leakage import ScreenedSplit, screen_split
from clipgap.engine.model_file import build_trained_model, read_history
from clipgap.engine.task import get_task
from clipgap.errors import UserError, format_names
from clipgap.evaluation.report import write_results
from clipgap.evaluation.table import DomainResult, Results
from clipgap.precision import choose_precision
from clipgap.runtimes.files import list_model_files
from clipgap.utils.console import log_warnings
from clipgap.utils.files import hash_file, hash_json

logger = logging.getLogger(__name__)
MAX_STEM_LENGTH = 60


def warn_missing_test_sets(cfg: CfgNode) -> None:
    """Warn before training about each test set that cannot be evaluated afterwards."""
    provider = get_task(cfg).datasets
    for name in cfg.DATASETS.TEST:
        try:
            provider.check_dataset(cfg, resolve_dataset(cfg, name, provider))
        except UserError as error:
            logger.warning(f"{name} cannot be evaluated after training. {error}")


def evaluate_domains(cfg: CfgNode, limit: int | None = None, runtime: str = "auto") -> Results:
    """Score MODEL.WEIGHTS on the first `limit` images of each of DATASETS.TEST, into OUTPUT_DIR."""
    task, output_directory = get_task(cfg), Path(cfg.OUTPUT_DIR)
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty. Pass --data NAME=PATH to name a test set.")
    history = read_history(Path(cfg.MODEL.WEIGHTS))
    exported_model = open_exported_model(cfg, runtime)
    with cache_scans():
        splits = task.datasets.load_test_splits(cfg, limit)
    included = get_role_keys(cfg, KeyRole.INFERENCE, KeyRole.TRAINING_DATA)
    settings = compute_config_fingerprint(cfg, include=included)
    if exported_model:
        cfg = apply_export_settings(cfg, exported_model)
        file_digests = [hash_file(path) for path in list_model_files(exported_model.path)]
        settings |= {"runtime": exported_model.runtime, "exported files": file_digests}
        computation = describe_exported_model(exported_model)
    else:
        precision = choose_precision(cfg.RUN.PRECISION, torch.device(cfg.MODEL.DEVICE))
        settings |= {"MODEL.DEVICE": cfg.MODEL.DEVICE, "RUN.PRECISION": precision}
        computation = f"Computed in {precision} on {cfg.MODEL.DEVICE}."
    get_model = cache(lambda: exported_model or build_trained_model(cfg))

    test_sets = [screen_split(cfg, split, history) for split in splits]
    stress_splits = [x for x in test_sets if cfg.EVAL.STRESS and not (x.unseen or x.adapted)]
    if cfg.EVAL.STRESS and not stress_splits:
        raise UserError(
            "EVAL.STRESS simulates weather on a test set of a source domain "
            f"({', '.join(sorted(history.domains)) or 'this model has none'}), but DATASETS.TEST "
            "has none."
        )

    def evaluate_split(test_set: ScreenedSplit, weather: str = "") -> SplitResult:
        split = test_set.split
        fingerprint = settings | {"images": split.hash_file_stats()}
        if weather:
            fingerprint["weather"] = weather
            split = replace(split, samples=[replace(s, weather=weather) for s in split.samples])
        stem = re.sub(r"[^\w.-]", "_", split.name)[-MAX_STEM_LENGTH:]
        path = output_directory / "predictions" / f"{stem}-{hash_json(fingerprint)}.safetensors"
        run_path = Path(cfg.MODEL.WEIGHTS).parent / path.relative_to(output_directory)
        cached_path = path if path.exists() else run_path
        if all(comm.all_gather(cached_path.exists())):
            logger.info(f"Re-scoring the predictions in {cached_path}.")
            predictions = SplitPredictions.load(cached_path)
        else:
            predictions = predict_split(cfg, get_model(), split)
            if comm.is_main_process():
                predictions.save(path, fingerprint)
        log_warnings([f"Skipping {message}." for message in predictions.skipped])
        is_only_split = sum(other.domain == split.domain for other in splits) == 1
        name = split.domain if is_only_split and not split.is_custom else split.name
        samples = predictions.select_samples(split)
        row = DomainResult(
            name=f"{name} + {weather}" if weather else name,
            unseen=test_set.unseen,
            adapted=test_set.adapted,
            images=len(predictions.image_ids),
            skipped=split.skipped + predictions.skipped,
            score=score_predictions(cfg, split, predictions),
            pairing_key=hash_json([split.name, [compute_checksum(s.path) for s in samples]]),
            excluded=test_set.excluded,
            training_images=len(test_set.training_ids.intersection(predictions.image_ids)),
        )
        return SplitResult(row, samples, predictions.columns)

    split_results = list(map(evaluate_split, test_sets))
    domains = [result.row for result in split_results]
    simulated = [evaluate_split(split, w).row for split in stress_splits for w in STRESS_WEATHERS]

    evaluator = task.evaluator
    protocol = f"{evaluator.describe_protocol(cfg)} {computation}"
    protocol += f" Splits: {', '.join(split.name for split in splits)}"
    protocol += f"; only the first {limit} images of each." if limit else "."
    if cfg.EVAL.RESAMPLES:
        protocol += f" Intervals: {cfg.EVAL.RESAMPLES} bootstrap resamples of the images."
    if image_count := len(history.unlabeled_images):
        protocol += (
            f" The model also trained on {image_count} unlabeled images, from "
            f"{format_names(sorted(history.unlabeled_domains))}. The unseen mean covers the sets "
            "without labels or images in training, even if the model adapted to their conditions."
        )
    if simulated:
        protocol += " Synthetic corruptions do not predict the score in real weather."
    summaries = evaluator.compute_summaries(domains)
    results = Results(evaluator.metric, evaluator.unit, protocol, domains, summaries, simulated)
    if comm.is_main_process():
        results.report = evaluator.build_report(cfg, split_results)
        write_results(output_directory, results, settings["MODEL.WEIGHTS"])
    return results
