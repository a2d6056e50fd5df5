"""A model in the two forms that export writes: a dynamic graph and, optionally, a static one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from torch import Tensor, nn

from clipgap.engine.prediction import Prediction
from clipgap.runtimes.metadata import Settings


class ComparisonResult(NamedTuple):
    is_match: bool
    summary: str  # Such as "12 of 12 detections match".


class StaticGraph(nn.Module, ABC):
    """A model for a batch of images that already have the input size, which is (height, width)."""

    output_names: ClassVar[Sequence[str]]

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        super().__init__()
        self.cfg, self.model = cfg, model

    @abstractmethod
    def get_default_size(self) -> tuple[int, int] | None:
        """Return the model's test size, or None if that depends on the image."""

    def check_size(self, size: tuple[int, int]) -> None:
        """Raise `UserError` if the model cannot take the input size `size`."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map RGB [N, H, W, 3] in uint8 to the outputs in `output_names`."""
        # TensorRT can apply nothing but a cast to uint8.
        return self.predict_batch(images.float().permute(0, 3, 1, 2))

    @abstractmethod
    def predict_batch(self, images: Tensor) -> tuple[Tensor, ...]:
        """Like `forward`, for fp32 [N, 3, H, W]. N is symbolic, so no loop may depend on it."""

    @abstractmethod
    def compare_outputs(
        self, image: Tensor, actual: Sequence[np.ndarray], precision: str
    ) -> ComparisonResult:
        """Compare a file's outputs for one uint8 `image` [3, H, W] with the PyTorch model's."""


class ExportWrapper(nn.Module, ABC):
    """The dynamic graph: a model with its pre- and post-processing, for one image of any size."""

    # The axes of each output, in order. A string names a dynamic axis.
    output_axes: ClassVar[Mapping[str, Sequence[str | int]]]

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        super().__init__()
        self.cfg, self.model = cfg, model

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited static graph would omit what the subclass's `forward` adds.
        if "forward" in vars(cls) and "build_static_graph" not in vars(cls):
            cls.build_static_graph = ExportWrapper.build_static_graph  # type: ignore[method-assign]

    @abstractmethod
    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Map an RGB image [H, W, 3] in uint8 to the outputs in `output_axes`."""

    @abstractmethod
    def compare_outputs(self, expected: Prediction, *actual: np.ndarray) -> ComparisonResult:
        """Compare the exported model's outputs with the PyTorch model's prediction."""

    def build_static_graph(self) -> StaticGraph | None:
        """Return None if the model has no static graph."""
        return None

    def build_settings(self) -> Settings | None:
        """Return the values that `Predictor` and `eval` need in order to run the exported file."""
        return None
