"""Running an exported file over a split, in place of the model that it was exported from."""

from collections.abc import Iterator
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from clipgap.config.keys import is_key_in
from clipgap.config.loading import merge_values
from clipgap.config.origin import get_origin
from clipgap.config.roles import KeyRole
from clipgap.config.schema import get_role_keys
from clipgap.data.images import UnreadableImageError
from clipgap.data.structures import Sample, Split
from clipgap.engine import model_file
from clipgap.engine.evaluator import SampleOutput
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.runtimes.exported_model import ExportedModel, InferenceFunction
from clipgap.runtimes.files import check_model_file_runtime, is_exported_file
from clipgap.runtimes.metadata import DetectionSettings

# They select the labels to score against, or the threshold of the report's error analysis.
_SCORING_KEYS = ("MODEL.WEIGHTS", "CLASSIFIER.TEST_CLASSES", "EVAL.")


def open_exported_model(cfg: CfgNode, runtime: str) -> ExportedModel | None:
    """Load MODEL.WEIGHTS in `runtime` if it is an exported file. Return None for a model file."""
    if is_exported_file(path := Path(cfg.MODEL.WEIGHTS)):
        _check_config(cfg)
        return ExportedModel(path, runtime)
    check_model_file_runtime(path, runtime)
    return None


def _check_config(cfg: CfgNode) -> None:
    """Raise `UserError` if `cfg` differs from the exported MODEL.WEIGHTS in a key of the graph."""
    path, roles = Path(cfg.MODEL.WEIGHTS), set(KeyRole) - {KeyRole.INFERENCE}
    free_keys = (*_SCORING_KEYS, *get_role_keys(cfg, *roles))
    for key, value in model_file.get_differing_values(model_file.read_config(path), cfg).items():
        if not is_key_in(key, free_keys):
            raise UserError(
                f"{key} is fixed at {value!r} in the exported file {path}. To change it, export "
                "the model again, or evaluate its model file."
            )
    stated_keys = get_origin(cfg).stated_keys
    if "MODEL.DEVICE" in stated_keys and cfg.MODEL.DEVICE != "cpu":
        raise UserError(f"MODEL.DEVICE has no effect: the exported file {path} runs on CPU.")
    if "RUN.PRECISION" in stated_keys and cfg.RUN.PRECISION not in ("auto", "fp32"):
        raise UserError(f"RUN.PRECISION has no effect: {path} has the precision of its export.")


def apply_export_settings(cfg: CfgNode, model: ExportedModel) -> CfgNode:
    """Return a copy of `cfg` with the settings that `model` runs with, for the report."""
    cfg, settings = cfg.clone(), model.metadata.settings
    if isinstance(settings, DetectionSettings):
        threshold_key = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE).score_threshold_key
        values = {
            "INPUT.MIN_SIZE_TEST": settings.min_size,
            "INPUT.MAX_SIZE_TEST": settings.max_size,
            "TEST.DETECTIONS_PER_IMAGE": settings.max_detections,
            "TILING.SCALE": 0,
            threshold_key: settings.score_threshold,
        }
        merge_values(cfg, values, model.path)
    return cfg


def describe_exported_model(model: ExportedModel) -> str:
    description = f"Computed in {model.metadata.precision} on cpu, in {model.runtime}"
    if shape := model.metadata.input_size:
        description += f", with each image fitted into an input of {shape[1]}×{shape[0]} px"
    return description + "."


def run_exported_model(cfg: CfgNode, model: ExportedModel, split: Split) -> Iterator[SampleOutput]:
    """The counterpart of `Evaluator.run_inference`."""
    to_columns = get_task(cfg).evaluator.build_output_converter(cfg, split)

    def predict_sample(infer: InferenceFunction, sample: Sample) -> SampleOutput:
        try:
            source = model.pipeline.preprocess(sample.read(), sample.path)
        except UnreadableImageError as error:
            return None, [str(error)]
        return to_columns(infer(source)), []

    return model.map(predict_sample, split.samples, batch_size=2 * model.stream_count)
