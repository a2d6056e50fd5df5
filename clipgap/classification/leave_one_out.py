"""Leave-one-domain-out training: one stage per fold, and a stage that gathers their models."""

import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils import comm

from clipgap.classification.modeling.classifiers import LeaveOneOut
from clipgap.classification.stages import ClassifierStage
from clipgap.data.structures import Split
from clipgap.engine import model_file, serialization
from clipgap.engine.fingerprint import LABELED_IMAGES, PIXELS_PREFIX
from clipgap.engine.history import DataHistory
from clipgap.engine.stages import Stage
from clipgap.errors import UserError
from clipgap.utils.files import load_weights
from clipgap.utils.strings import normalize_name


def build_leave_one_out_stages(cfg: CfgNode, splits: Sequence[Split]) -> list[Stage]:
    domains = {normalize_name(split.domain): split.domain for split in splits}
    requested = dict.fromkeys(map(normalize_name, cfg.CLASSIFIER.HELD_OUT)) or domains
    if len(domains) < 2 or requested.keys() - domains.keys():
        raise UserError(
            "CLASSIFIER.LEAVE_ONE_OUT requires two or more domains in DATASETS.TRAIN, including "
            f"all of CLASSIFIER.HELD_OUT ({cfg.CLASSIFIER.HELD_OUT!r}). DATASETS.TRAIN has: "
            f"{', '.join(domains.values()) or 'none'}."
        )
    folds = [LeaveOneOutStage(cfg, splits, domains[key]) for key in requested]
    return [*folds, GatherStage(cfg, folds)]


class LeaveOneOutStage(ClassifierStage):
    """Train on every domain except `held_out`, and save a regular model file."""

    def __init__(self, cfg: CfgNode, splits: Sequence[Split], held_out: str) -> None:
        self.held_out = held_out
        self.name = "without_" + re.sub(r"\s", "_", held_out)
        self.result_name = f"{self.name}.safetensors"
        cfg = cfg.clone()
        cfg.CLASSIFIER.update(LEAVE_ONE_OUT=False, HELD_OUT=[])
        held_out_key = normalize_name(held_out)
        sources = [split for split in splits if normalize_name(split.domain) != held_out_key]
        super().__init__(cfg, sources)


class GatherStage(Stage):
    """Combine the models of all folds into one model file."""

    name = "gather"
    result_name = model_file.FILE_NAME
    result_kind = model_file.KIND

    def __init__(self, cfg: CfgNode, folds: Sequence[LeaveOneOutStage]) -> None:
        cfg = cfg.clone()
        cfg.MODEL.META_ARCHITECTURE = LeaveOneOut.__name__
        cfg.CLASSIFIER.HELD_OUT = [fold.held_out for fold in folds]
        image_fingerprints = {
            f"{prefix}images {fold.name}": fold.fingerprint[prefix + LABELED_IMAGES]
            for fold in folds
            for prefix in ("", PIXELS_PREFIX)
        }
        super().__init__(cfg, folds[0].fingerprint | image_fingerprints)
        self.folds = folds

    def prepare(self) -> None:
        """Do nothing: there is nothing to validate before the folds are trained."""

    def run(self) -> None:
        if not comm.is_main_process():
            return
        model = build_model(self.cfg)
        for member, fold in zip(model.members, self.folds, strict=True):
            weights = serialization.load_tensors(fold.result, fold.result_kind)
            load_weights(member, weights, fold.result)
        # A held-out domain is predicted by its fold's member, and any other domain by all members.
        # A domain is a source domain only if a member that predicts it was trained on it.
        sources_by_fold = {
            fold.held_out: model_file.read_source_domains(fold.result) for fold in self.folds
        }
        domains = {
            domain
            for sources in sources_by_fold.values()
            for domain in sources
            if domain in sources_by_fold.get(domain, sources)
        }
        # Likewise, an image counts as a training image only if every member was trained on it.
        images_by_fold = (model_file.read_history(fold.result).images for fold in self.folds)
        images = reduce(lambda a, b: a[np.isin(a["digest"], b["digest"])], images_by_fold)
        model_file.save_model(
            self.result, self.cfg, model, self.fingerprint, DataHistory(domains, images), shots={}
        )
