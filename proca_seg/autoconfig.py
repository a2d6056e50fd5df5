"""Automatic ProCA configuration for custom datasets with label maps."""

import logging
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from detectron2.config import CfgNode

from clipgap.backbones.trunks import PATCH_SIZE
from clipgap.backbones.vit import uses_vit
from clipgap.data.class_names import ClassMatcher, ClassNames
from clipgap.data.formats.class_tables import LabelMapIndex
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.data.formats.label_values import format_ids, is_gray_ramp, is_white_ambiguous
from clipgap.engine.autoconfig import AutoConfig, AutoConfigOptions, LabelStatistics
from clipgap.errors import UserError
from proca_seg.data.label_formats import (
    build_custom_label_format,
    get_declared_names,
    list_consecutive_ids,
    scan_dataset,
    to_label_map_index,
)
from proca_seg.fine_tuning import add_new_classes
from proca_seg.statistics import (
    compute_label_statistics,
    describe_ambiguous_white,
    log_interpretation,
    validate_label_maps,
)

logger = logging.getLogger(f"clipgap.{__name__}")
# Multiplies sqrt(image count): 1,750 iterations for the 305 that camvid_mini was tuned on.
ITER_SCALE = 100
MAX_UPSCALE_FACTOR = 1.5  # A stride or patch of 16 px is coarse for small images.
VIT_TEST_SIZE = 320  # Within the training scales, and faster than DeepLabv2 at its own size.


class SegmentationAutoConfig(AutoConfig):
    base_config = "proca/camvid_vit"
    model_configs: ClassVar = {"small": base_config, "deeplab": "proca/camvid_mini"}
    earlier_base_configs: ClassVar = {"DeepLabV2": model_configs["deeplab"]}

    def update_config(self, cfg: CfgNode, options: AutoConfigOptions) -> None:
        reason = "a segmenter uses no prompts. Pass images of the new conditions with --unlabelled"
        options.require_unset(reason, "prompts", "template", "conditions")
        proca_cfg, datasets = cfg.PROCA, list(map(to_label_map_index, options.datasets))
        if not (proca_cfg.ADAPT.ENABLED or proca_cfg.SELF_TRAIN.ENABLED):
            options.require_unset("PROCA.ADAPT and PROCA.SELF_TRAIN are disabled", "unlabelled")
        proca_cfg.TARGET = list(options.unlabelled)
        if options.void is not None:
            cfg.DATA.VOID_ID = options.void
        short_sides = [side for dataset in datasets for side in validate_label_maps(dataset)]
        if errors := [error for dataset in datasets for error in dataset.issues.errors]:
            raise UserError(errors[0])
        if not short_sides:
            raise UserError(f"No label map can be read: {datasets[0].issues.skipped[0]}.")
        tables = [_get_class_names(cfg, options, dataset) for dataset in datasets]
        if cfg.MODEL.WEIGHTS:
            unknown_ids = {i for dataset in datasets for i in _list_unknown_ids(cfg, dataset)}
            add_new_classes(cfg, options, tables, unknown_ids)
        elif any(tables):  # The first table also names the ids of datasets that have none.
            cfg.DATA.LABEL_NAMES = list(map(list, next(filter(None, tables)).items()))
            labels = [name for table in tables for name in table.values()]
            cfg.DATA.CLASSES = options.choose_classes(cfg, labels)
        else:
            _name_label_ids(cfg, options, datasets)
        indices = [_check_label_format(cfg, dataset).get(cfg.DATA.VOID_ID) for dataset in datasets]
        if IGNORE_INDEX not in indices:
            options.require_unset("the datasets define what that id means", "void")

        _set_image_sizes(cfg, options, float(np.median(short_sides)))
        if options.auto_scale:
            max_iter = proca_cfg.SOURCE.MAX_ITER = options.compute_max_iter(cfg, ITER_SCALE)
            proca_cfg.ADAPT.MAX_ITER = proca_cfg.SELF_TRAIN.MAX_ITER = max_iter // 4
            cfg.SOLVER.MAX_ITER, cfg.SOLVER.BASE_LR = max_iter, options.compute_base_lr(cfg)
            cfg.SOLVER.WARMUP_ITERS = min(cfg.SOLVER.WARMUP_ITERS, max_iter // 8)
            cfg.SEGMENTER.TEST_SCALES, cfg.SEGMENTER.TEST_MIRROR = [1.0], False

    def update_test_config(
        self, cfg: CfgNode, dataset: DatasetIndex, records: Sequence[ImageRecord]
    ) -> None:
        """Change no key, but raise before training if the values of `dataset` are ambiguous."""
        _check_label_format(cfg, to_label_map_index(dataset))

    def compute_statistics(self, dataset: DatasetIndex) -> LabelStatistics:
        return compute_label_statistics(to_label_map_index(dataset))


def _set_image_sizes(cfg: CfgNode, options: AutoConfigOptions, short_side: float) -> None:
    """Set the training, inference and tile sizes, given the images' median `short_side`."""
    proca_cfg, size = cfg.PROCA, options.image_size
    should_resize = options.auto_scale and not cfg.MODEL.WEIGHTS
    if should_resize and not size:
        size = max(64, min(proca_cfg.SOURCE_SIZE[0], round(MAX_UPSCALE_FACTOR * short_side)))
    if size:
        proca_cfg.SOURCE_SIZE = proca_cfg.TARGET_SIZE = [size]
        proca_cfg.SELF_TRAIN.TARGET_SIZE = cfg.SEGMENTER.TEST_SIZE = []
    if not (should_resize and uses_vit(cfg)):
        return
    canvas_size = [PATCH_SIZE * side for side in reversed(cfg.MODEL.VIT.CANVAS)]  # Width, height.
    if not options.image_size and VIT_TEST_SIZE < size <= min(canvas_size, default=0):
        cfg.SEGMENTER.TEST_SIZE = [VIT_TEST_SIZE]
    if size > MAX_UPSCALE_FACTOR * min(canvas_size, default=size):
        cfg.SEGMENTER.TILE_SIZE = canvas_size


def _get_class_names(
    cfg: CfgNode, options: AutoConfigOptions, dataset: LabelMapIndex
) -> dict[int, str]:
    """Return the classes to train on that `dataset` names, by id."""
    names = get_declared_names(dataset, cfg.DATA.VOID_ID)
    if dataset.is_standard:  # A subset of a benchmark need not contain all of its classes.
        return {i: names[i] for i in scan_dataset(dataset).ids if i in names}
    # The default ignore index is a class where a dataset names it, unless --void is given.
    is_default = options.void is None and cfg.DATA.VOID_ID == IGNORE_INDEX
    return {i: name for i, name in names.items() if is_default or i != cfg.DATA.VOID_ID}


def _name_label_ids(
    cfg: CfgNode, options: AutoConfigOptions, datasets: list[LabelMapIndex]
) -> None:
    """Name the label ids from --classes in id order, or else by number."""
    label_ids = _collect_class_ids(cfg.DATA.VOID_ID, options, datasets)
    labels = list(options.classes) or list(map(str, label_ids))
    if len(labels) != len(label_ids):
        consecutive_ids = list_consecutive_ids(len(labels), cfg.DATA.VOID_ID)
        if not set(label_ids) <= set(consecutive_ids):
            raise UserError(
                f"--classes has {len(labels)} names, but the label maps have the ids "
                f"{format_ids(label_ids)}. Name each id, or pass --void for one of them."
            )
        label_ids = consecutive_ids
    if not options.classes and not cfg.DATA.NAMES:
        logger.info("The classes are named by their ids. Pass --classes to name them, in id order.")
    options.classes = ()
    cfg.DATA.LABEL_NAMES = list(map(list, zip(label_ids, labels, strict=True)))
    cfg.DATA.CLASSES = options.choose_classes(cfg, labels)


def _collect_class_ids(
    ignore_id: int, options: AutoConfigOptions, datasets: list[LabelMapIndex]
) -> list[int]:
    """Return the union of the datasets' ids. Ramps of gray levels only stand for those ids."""
    class_ids: set[int] = set()
    ramps = []
    for dataset in datasets:
        values = scan_dataset(dataset)
        ids = [i for i in values.get_class_ids(ignore_id) if i != options.void]
        if options.void is None and ignore_id == IGNORE_INDEX and is_white_ambiguous(values.ids):
            if len(options.classes) != len(values.ids):
                raise UserError(describe_ambiguous_white(dataset, values.ids))
            ids = values.ids
        if is_gray_ramp(ids) and ids[-1] == IGNORE_INDEX:
            ramps.append(ids)
        else:
            class_ids.update(ids)
    return sorted(class_ids) if len(class_ids) > 1 else max([[*class_ids], *ramps], key=len)


def _list_unknown_ids(cfg: CfgNode, dataset: LabelMapIndex) -> set[int]:
    """Return the ids of `dataset` that are neither named nor ignored."""
    label_format = build_custom_label_format(cfg, dataset, ClassMatcher(cfg.DATA.CLASSES))
    return set(scan_dataset(dataset).ids) - label_format.classes.keys()


def _check_label_format(cfg: CfgNode, dataset: LabelMapIndex) -> dict[int, int]:
    """Log how the pixel values of `dataset` are read, and return the class index of each."""
    matcher = ClassMatcher(cfg.DATA.CLASSES, ClassNames(cfg))
    indices = build_custom_label_format(cfg, dataset, matcher).classes
    if not dataset.is_standard:
        values = scan_dataset(dataset)
        ignored_ids = [i for i in values.ids if indices.get(i) == IGNORE_INDEX]
        log_interpretation(dataset, values, ignored_ids)
    return indices
