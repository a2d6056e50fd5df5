"""The stages of a run with a teacher: frames, teacher, labels and student."""

from detectron2.config import CfgNode

from clipgap.adaptation.config import has_teacher
from clipgap.adaptation.frame_stage import FrameStage
from clipgap.adaptation.label_stage import LabelStage
from clipgap.adaptation.teacher import build_teacher
from clipgap.config.loading import merge_values
from clipgap.config.origin import get_origin
from clipgap.data.identity import identify_images
from clipgap.engine import model_file
from clipgap.engine.autoconfig import FINE_TUNING_LR_FACTOR
from clipgap.engine.history import DataHistory
from clipgap.engine.model_stage import ModelStage
from clipgap.engine.stages import Stage
from clipgap.engine.task import get_task
from clipgap.errors import UserError


def build_run_stages(cfg: CfgNode) -> list[Stage]:
    """Return the task's stages, preceded by those of its teacher if ADAPTATION has one."""
    if not has_teacher(cfg):
        return get_task(cfg).build_stages(cfg)
    frames = FrameStage(cfg) if cfg.ADAPTATION.UNLABELED else None
    teacher = build_teacher(cfg)
    is_warm_start = not cfg.MODEL.WEIGHTS and teacher.shares_network(cfg)
    if not is_warm_start and "ADAPTATION.ITER_FACTOR" in get_origin(cfg).stated_keys:
        raise UserError(
            "ADAPTATION.ITER_FACTOR has no effect: it applies to a new student with its teacher's "
            "network. Set SOLVER.MAX_ITER instead."
        )
    student_cfg = _build_student_config(cfg, is_warm_start)
    *other_stages, model_stage = _build_student_stages(student_cfg)
    assert isinstance(model_stage, ModelStage)
    labels = LabelStage(cfg, teacher, frames, model_stage)
    student = StudentStage(student_cfg, model_stage, labels, is_warm_start)
    # In self-training, both have the same preliminary stages.
    model_stages = {stage.name: stage for stage in (*other_stages, *teacher.stages)}.values()
    if cfg.ADAPTATION.CONTROL:
        return [*model_stages, student]
    return [*filter(None, [frames]), *model_stages, labels, student]


def _build_student_config(cfg: CfgNode, is_warm_start: bool) -> CfgNode:
    student_cfg, labeler = cfg.clone(), get_task(cfg).pseudo_labeler
    assert labeler is not None
    labeler.update_student_config(student_cfg)
    # A source-domain score cannot tell which weights are best adapted, so keep the final ones.
    if cfg.ADAPTATION.UNLABELED and cfg.DATA.VALIDATION:
        student_cfg.TEST.EVAL_PERIOD = 0
    if is_warm_start:
        factor, solver = cfg.ADAPTATION.ITER_FACTOR, student_cfg.SOLVER
        max_iter = max(1, round(factor * solver.MAX_ITER))
        schedule = {
            "SOLVER.MAX_ITER": max_iter,
            "SOLVER.BASE_LR": FINE_TUNING_LR_FACTOR * solver.BASE_LR,
            "SOLVER.WARMUP_ITERS": min(solver.WARMUP_ITERS, max_iter // 5),
            "SOLVER.STEPS": sorted({round(factor * step) for step in solver.STEPS}),
        }
        merge_values(student_cfg, schedule, "the student's schedule")
    return student_cfg


def _build_student_stages(cfg: CfgNode) -> list[Stage]:
    stages = get_task(cfg).build_stages(cfg)
    if [stage for stage in stages if isinstance(stage, ModelStage)] != stages[-1:]:
        raise UserError(
            "A student must train on labeled images in its last stage, and in no other. This "
            f"config's stages are {', '.join(stage.name for stage in stages)}."
        )
    stages[-1].rename(StudentStage.name, model_file.FILE_NAME)
    return stages


class StudentStage(Stage):
    """Run the task's model stage, with half of each batch drawn from the pseudo-labeled images."""

    name = "student"
    result_name = model_file.FILE_NAME
    result_kind = model_file.KIND

    def __init__(
        self, cfg: CfgNode, model_stage: ModelStage, labels: LabelStage, is_warm_start: bool
    ) -> None:
        super().__init__(cfg, model_stage.fingerprint | labels.fingerprint)
        if is_warm_start:  # This entry marks a model whose learning rate is already reduced.
            self.fingerprint["MODEL.WEIGHTS"] = "the teacher's"
        self.model_stage, self.labels, self.is_warm_start = model_stage, labels, is_warm_start
        self.output_patterns = model_stage.output_patterns

    def prepare(self) -> None:
        self.model_stage.prepare()
        del self.model_stage.training  # It lacks the pseudo-labels, which do not exist yet.

    def run(self) -> None:
        cfg, teacher, frames = self.cfg.clone(), self.labels.teacher, self.labels.frames
        if self.is_warm_start:
            cfg.MODEL.WEIGHTS = str(teacher.path)
        stage = _build_student_stages(cfg)[-1]
        assert isinstance(stage, ModelStage)
        stage.fingerprint = self.fingerprint
        if not cfg.ADAPTATION.CONTROL:
            stage.pseudo_labeled = self.labels.load()
            stage.history |= model_file.read_history(teacher.path)
            if frames:
                images = identify_images(sample.path for sample in frames.load())
                stage.history |= DataHistory(
                    unlabeled_domains=frames.list_domains(), unlabeled_images=images
                )
        stage.prepare()
        stage.run()
