"""Automatic classifier configuration for custom datasets with one directory per class."""

from collections import Counter

from detectron2.config import CfgNode
from PIL import Image

from clipgap.classification.config import is_method, trains_on_images
from clipgap.classification.modeling.prompted import PromptedClip
from clipgap.classification.prediction import draw_caption
from clipgap.data.class_names import ClassNames
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.data.images import read_rgb
from clipgap.engine.autoconfig import AutoConfig, AutoConfigOptions, LabelStatistics

ITER_SCALE = 15  # Multiplies sqrt(image count).
MAX_TOTAL_VIEWS = 2000  # Over all images. Each image still gets at least one view.


class ClassificationAutoConfig(AutoConfig):
    base_config = "applenet/class_folders"
    self_trains = True

    def update_config(self, cfg: CfgNode, options: AutoConfigOptions) -> None:
        options.require_unset("it applies only to segmentation", "void")
        reason = "a classifier uses only the class names. Change them with --rename"
        options.require_unset(reason, "prompts", "template", "conditions")
        classifier_cfg = cfg.CLASSIFIER
        classifier_cfg.LEAVE_ONE_OUT, classifier_cfg.HELD_OUT = False, []
        if not cfg.MODEL.WEIGHTS:
            classifier_cfg.FULL_IMAGE = True
        labels = []
        for dataset in options.datasets:
            used_names = {record.category for record in dataset.records}
            labels += [name for name in dataset.classes.values() if name in used_names]
        cfg.DATA.CLASSES = options.choose_classes(cfg, labels)
        classifier_cfg.IMAGE_SIZE = options.image_size or classifier_cfg.IMAGE_SIZE
        if options.auto_scale:
            cfg.SOLVER.MAX_ITER = options.compute_max_iter(cfg, ITER_SCALE)
            cfg.SOLVER.BASE_LR = options.compute_base_lr(cfg)
            cfg.SOLVER.WARMUP_ITERS = cfg.SOLVER.MAX_ITER // 20
            classifier_cfg.EPOCHS = classifier_cfg.WARMUP_EPOCHS = cfg.DATA.SHOTS = 0
            if is_method(cfg, PromptedClip) and classifier_cfg.VIEWS:
                image_count = sum(len(dataset.records) for dataset in options.datasets)
                max_views = MAX_TOTAL_VIEWS // image_count
                classifier_cfg.VIEWS = max(1, min(classifier_cfg.VIEWS, max_views))

    def can_validate(self, cfg: CfgNode) -> bool:
        uses_all_images = not (cfg.DATA.SHOTS or cfg.CLASSIFIER.LEAVE_ONE_OUT)
        return trains_on_images(cfg) and uses_all_images and not cfg.CLASSIFIER.EPOCHS

    def compute_statistics(self, dataset: DatasetIndex) -> LabelStatistics:
        class_names = ClassNames()
        unique_names = class_names.deduplicate(list(dataset.classes.values()))
        names_by_key = {class_names.get_key(name): name for name in unique_names}
        counts = Counter(dict.fromkeys(names_by_key.values(), 0))
        counts.update(
            names_by_key[class_names.get_key(record.category)] for record in dataset.records
        )
        dataset.issues.warnings += [
            f"{dataset.directory}: the class {name} has no image."
            for name, count in counts.items()
            if not count
        ]

        def draw_labels(record: ImageRecord) -> Image.Image:
            return draw_caption(Image.fromarray(read_rgb(record.image)), record.category, 480)

        return LabelStatistics(counts, counts, draw_labels)
