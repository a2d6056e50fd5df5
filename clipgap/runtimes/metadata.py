"""The metadata of an exported file: ONNX `metadata_props`, or `rt_info` in an OpenVINO IR."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from clipgap.errors import UserError

if TYPE_CHECKING:
    import onnx
    import openvino

FORMAT_VERSION = 1
RT_INFO_SECTION = "clipgap"
DYNAMIC_INPUT, STATIC_INPUT = "image", "images"


@dataclass(frozen=True, kw_only=True)
class DetectionSettings:
    min_size: int  # INPUT.MIN_SIZE_TEST. 0 disables resizing.
    max_size: int  # INPUT.MAX_SIZE_TEST.
    score_threshold: float
    nms_threshold: float
    max_detections: int  # Negative for no limit.
    suggested_threshold: float  # EVAL.THRESHOLD.
    pad_value: int


@dataclass(frozen=True, kw_only=True)
class ClassificationSettings:
    resampling: int  # A value of `PIL.Image.Resampling`.
    full_image: bool  # Stretch the full image to the input size, instead of its center crop.


@dataclass(frozen=True, kw_only=True)
class SegmentationSettings:
    inference_size: list[int]  # [width, height] or [short side], as SEGMENTER.TEST_SIZE.


type Settings = DetectionSettings | ClassificationSettings | SegmentationSettings
_SETTINGS_BY_KEYS: dict[frozenset[str], Any] = {
    frozenset(x.name for x in fields(settings_class)): settings_class
    for settings_class in (DetectionSettings, ClassificationSettings, SegmentationSettings)
}


@dataclass(frozen=True, kw_only=True)
class ExportMetadata:
    """The defaults describe a file that has only the `task`, `classes` and `input` entries."""

    task: str
    classes: list[str]
    input_size: tuple[int, int] | None = None  # (height, width) of a static graph.
    precision: str = "fp32"
    model: dict[str, str] = field(default_factory=dict, repr=False)  # The model file's metadata.
    settings: Settings | None = None

    @property
    def graph(self) -> Literal["dynamic", "static"]:
        return "static" if self.input_size else "dynamic"

    @property
    def input_name(self) -> str:
        return STATIC_INPUT if self.input_size else DYNAMIC_INPUT

    def to_entries(self) -> dict[str, str]:
        description = "RGB [height, width, 3] in uint8, at any size"
        if self.input_size:
            description = "RGB [batch, {}, {}, 3] in uint8".format(*self.input_size)
        export = {
            "format_version": FORMAT_VERSION,
            "graph": self.graph,
            "input_size": self.input_size,
            "precision": self.precision,
            "model": self.model,
            "settings": self.settings and asdict(self.settings),
        }
        return {
            "task": self.task,
            "classes": json.dumps(self.classes),
            "input": description,
            "export": json.dumps(export),
        }

    @classmethod
    def from_entries(cls, entries: Mapping[str, str], path: Path) -> Self:
        """Parse the entries of the file `path`. Raise `UserError` if they are absent or invalid."""
        if not {"task", "classes"} <= entries.keys():
            raise UserError(
                f"{path} was not written by `clipgap export`: it has no `task` and `classes` "
                "metadata, so its inputs and outputs are unknown."
            )
        try:
            classes = _check_list("classes", json.loads(entries["classes"]), str)
            if "export" not in entries:
                return cls(task=entries["task"], classes=classes)
            export = json.loads(entries["export"])
            if export["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"{path} has export format version {export['format_version']}, and this "
                    f"clipgap reads version {FORMAT_VERSION}. Upgrade clipgap."
                )
            input_size = None
            if export["graph"] != "dynamic":
                height, width = _check_list("input_size", export["input_size"], int)
                if export["graph"] != "static" or min(height, width) < 1:
                    raise ValueError(f"the graph is {export['graph']!r} at {height}×{width}")
                input_size = height, width
            return cls(
                task=entries["task"],
                classes=classes,
                input_size=input_size,
                precision=str(export["precision"]),
                model=dict(export["model"]),
                settings=_parse_settings(export["settings"]),
            )
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{path} has corrupt metadata: {error!r}.") from error

    def write_to_onnx(self, model: onnx.ModelProto) -> None:
        del model.metadata_props[:]
        for key, value in self.to_entries().items():
            model.metadata_props.add(key=key, value=value)

    def write_to_openvino(self, model: openvino.Model) -> None:
        for key, value in self.to_entries().items():
            model.set_rt_info(value, [RT_INFO_SECTION, key])


def _check_list(name: str, values: Any, item_type: type) -> list[Any]:
    if type(values) is not list or not values or any(type(x) is not item_type for x in values):
        raise ValueError(f"{name} must be a non-empty list of {item_type.__name__}")
    return values


def _parse_settings(values: dict[str, Any] | None) -> Settings | None:
    if values is None:
        return None
    if (settings_class := _SETTINGS_BY_KEYS.get(frozenset(values))) is None:
        raise ValueError(f"no task has the settings {sorted(values)}")
    for setting in fields(settings_class):
        value = values[setting.name]
        if setting.type == list[int]:
            _check_list(setting.name, value, int)
        elif not isinstance(value, int | float if setting.type is float else int):
            raise ValueError(f"{setting.name} is {value!r}")
    return settings_class(**values)
