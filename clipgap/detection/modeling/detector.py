"""The base class of detection meta-architectures, as training, `Predictor` and export use them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from detectron2.config import CfgNode
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor, nn


class Detector(nn.Module, ABC):
    """A model whose `forward` keeps detectron2's contract, and also accepts tiled images."""

    score_threshold_key: ClassVar[str]  # The config key that `--threshold` sets.

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Return the losses in training, and otherwise the "instances" in each original image."""
        if self.training:
            return self.compute_losses(batched_inputs)
        untiled_inputs = [x for x in batched_inputs if "tiles" not in x]
        untiled_results = iter(self.detect_objects(untiled_inputs) if untiled_inputs else ())
        outputs = []
        for x in batched_inputs:
            if "tiles" in x:
                result = x["tiles"].detect_objects(self._detect_in_tile)
            else:
                result = next(untiled_results)
            height, width = result.image_size
            size = x.get("height", height), x.get("width", width)
            outputs.append({"instances": detector_postprocess(result, *size)})
        return outputs

    def _detect_in_tile(self, tile: Tensor) -> Instances:
        return self.detect_objects([{"image": tile}])[0]

    @abstractmethod
    def compute_losses(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Return the named losses of a batch of "image" [3, H, W] and "instances".

        In a student's batch, a box can have IGNORED_CLASS.
        """

    @abstractmethod
    def detect_objects(
        self, inputs: list[dict[str, Any]], score_threshold: Tensor | None = None
    ) -> list[Instances]:
        """Return the detections in each "image"'s pixels.

        The scalar `score_threshold`, if given, replaces the value of `score_threshold_key`.
        """

    @abstractmethod
    def load_pretrained(self, cfg: CfgNode) -> None:
        """Load the weights that training starts from."""

    @abstractmethod
    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that OPTIMIZER.PRETRAINED_LR_FACTOR applies to."""
