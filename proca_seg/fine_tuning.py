"""What a segmenter keeps when it is fine-tuned, and the label ids of its new classes."""

from collections.abc import Mapping, Sequence

from detectron2.config import CfgNode

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.engine.autoconfig import AutoConfigOptions
from clipgap.engine.fine_tuning import FineTuning
from clipgap.engine.new_classes import append_new_classes
from clipgap.errors import UserError, format_names


class SegmenterFineTuning(FineTuning):
    network_keys = (
        *FineTuning.network_keys,
        *("MODEL.SEM_SEG_HEAD.NAME", "SEGMENTER.OUTPUT_STRIDE", "MODEL.PYRAMID.", "MODEL.VIT."),
    )
    inherited_keys = (
        *FineTuning.inherited_keys,
        *("PROCA.SOURCE_SIZE", "PROCA.TARGET_SIZE", "PROCA.SELF_TRAIN.TARGET_SIZE"),
    )
    label_keys = (*FineTuning.label_keys, "DATA.LABEL_NAMES", "DATA.VOID_ID")

    def inherit_classes(self, cfg: CfgNode, model_cfg: CfgNode) -> None:
        """Raise if that would change the class that an id in DATA.SETS refers to."""
        classes = cfg.DATA.CLASSES
        super().inherit_classes(cfg, model_cfg)
        pairs = zip(cfg.DATA.CLASSES, classes, strict=False)
        is_reordered = any(len(append_new_classes(cfg, [old], [new])) > 1 for old, new in pairs)
        if is_reordered and any(
            "images" in entry or not cfg.DATA.LABEL_NAMES for entry in cfg.DATA.SETS
        ):
            raise UserError(
                f"DATA.CLASSES is {classes}, but must start with the classes of "
                f"{cfg.MODEL.WEIGHTS}, {model_cfg.DATA.CLASSES}: their order defines the label ids."
            )


def add_new_classes(
    cfg: CfgNode,
    options: AutoConfigOptions,
    tables: Sequence[Mapping[int, str]],
    unknown_ids: set[int],
) -> None:
    """Append the classes that the model lacks to DATA.CLASSES and DATA.LABEL_NAMES.

    Each of `unknown_ids` is named by a dataset's class table, else by --classes. It is named by
    its number only if the model's classes are: otherwise the dataset probably has different ids.
    """
    classes, ignore_id = cfg.DATA.CLASSES, cfg.DATA.VOID_ID
    sequential_ids = (label_id for label_id in range(len(classes) + 1) if label_id != ignore_id)
    names = dict(cfg.DATA.LABEL_NAMES or zip(sequential_ids, classes, strict=False))
    declared = [item for table in tables for item in table.items()]
    new_names = {i: name for i, name in declared if i not in names}
    new_ids = sorted(unknown_ids - {*names, *new_names, IGNORE_INDEX})
    labels = [name for _, name in declared]
    known_names = [*classes, *labels]
    requested = append_new_classes(cfg, known_names, options.classes)[len(known_names) :]
    if not options.classes and all(name.isdecimal() for name in classes):
        requested = list(map(str, new_ids))
    if new_ids and len(requested) != len(new_ids):
        raise UserError(
            f"The label maps have the ids {format_names(list(map(str, new_ids)), 30)}, which "
            f"{cfg.MODEL.WEIGHTS} has no class for. Pass one new name for each to --classes, or "
            "pass --void for an id that should be ignored."
        )
    id_names = dict(zip(new_ids, requested, strict=False))
    cfg.DATA.CLASSES = options.choose_classes(cfg, [*labels, *id_names.values()])
    if classes != cfg.DATA.CLASSES:
        cfg.DATA.LABEL_NAMES = list(map(list, (names | new_names | id_names).items()))
