"""The stage that learns the styles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

from clipgap.engine import serialization
from clipgap.engine.fingerprint import MODEL_STAGE_KEYS, compute_config_fingerprint
from clipgap.engine.solver import reset_momentum
from clipgap.engine.stages import TrainingStage
from clipgap.engine.trainer import Training
from clipgap.styles.learner import StyleLearner
from clipgap.styles.plot import plot_styles

MOMENTUM = 0.9


@dataclass
class StyleIndexBatches:
    """A batch source that yields each step's style index, identical in all processes."""

    steps_per_style: int

    @property
    def batch_size(self) -> int:
        return comm.get_world_size()

    def iterate_steps(self, start: int, stop: int) -> Iterator[tuple[int, list[str]]]:
        return ((step // self.steps_per_style, []) for step in range(start, stop))


class FinishStyleHook(HookBase):
    def __init__(self, steps_per_style: int) -> None:
        self.steps_per_style = steps_per_style

    def after_step(self) -> None:
        if self.trainer.is_due(self.steps_per_style):
            self.trainer.model.finish_style(self.trainer.iter // self.steps_per_style)
            reset_momentum(self.trainer.training.optimizer)  # Each style starts without momentum.


class StyleStage(TrainingStage):
    name = "styles"
    result_name = "styles.safetensors"
    result_kind = "styles"
    output_patterns = ("tsne.png",)

    def __init__(
        self, cfg: CfgNode, classes: Sequence[str], other_stage_keys: tuple[str, ...] = ()
    ) -> None:
        """`classes` are used in the prompts. `other_stage_keys` extends MODEL_STAGE_KEYS."""
        fingerprint = compute_config_fingerprint(
            cfg, exclude=MODEL_STAGE_KEYS + other_stage_keys, include=("MODEL.CLIP.",)
        )
        super().__init__(cfg, fingerprint | {"class names": list(classes)})
        self.classes = list(classes)

    def build(self) -> Training:
        style_cfg = self.cfg.PROMPTSTYLER
        model = StyleLearner(self.cfg, self.classes).to(self.cfg.MODEL.DEVICE)
        optimizer = torch.optim.SGD([model.word], style_cfg.BASE_LR, MOMENTUM, fused=True)
        reset_momentum(optimizer)
        has_loss = style_cfg.DIVERSITY_WEIGHT or style_cfg.CONTENT_WEIGHT
        # Without a loss, a step does not change the style.
        steps_per_style = style_cfg.STEPS if has_loss else 1
        hooks = [FinishStyleHook(steps_per_style)]
        batches = StyleIndexBatches(steps_per_style)
        return Training(model, batches, optimizer, style_cfg.STYLES * steps_per_style, hooks=hooks)

    def save(self, model: nn.Module) -> None:
        assert isinstance(model, StyleLearner)
        tensors = {"styles": model.styles, "features": model.compute_features()}
        serialization.save_tensors(
            self.result, self.result_kind, tensors, self.fingerprint, classes=self.classes
        )

    def load(self) -> Tensor:
        """Return the unit-norm features [styles, classes, E], on the configured device."""
        features = serialization.load_tensors(self.result, self.result_kind)["features"]
        return features.to(self.cfg.MODEL.DEVICE)

    def report(self) -> None:
        plot_styles(self.load().cpu(), self.classes, self.directory / "tsne.png")
