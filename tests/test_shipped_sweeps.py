"""Every row of every shipped sweep is valid, differs from the others, and trains for a step."""

from itertools import batched

import pytest

from clipgap import train
from clipgap.api.workflows import load_config
from clipgap.sweep.definition import list_shipped_sweeps, read_sweep
from clipgap.sweep.runs import select_used_values
from tests import classification_data, segmentation_data
from tests.helpers import TINY_DEMO, load_config_with_defaults, record_step_losses
from tests.reid_data import TINY_REID
from tests.test_robust_training import BASE_OVERRIDES

DETECTION = [*TINY_DEMO, *["MODEL.TIMM.WEIGHTS", "random", "SEMANTIC_AUG.MAX_ITER", "1"]]
DETECTION += ["DATASETS.TEST", "[]", "SOLVER.WARMUP_ITERS", 0]
CLASSIFICATION = classification_data.build_tiny_overrides("DATASETS.TEST", "[shapes/dark]")
# By the first word of a sweep's name. A row's own values take precedence.
TINY_OVERRIDES = {
    "robust": DETECTION + BASE_OVERRIDES.split(),
    "clip": DETECTION,
    "proca": segmentation_data.TINY_PROCA + segmentation_data.TINY_LATER_STAGES,
    "promptstyler": [*CLASSIFICATION, "PROMPTSTYLER.STEPS", 1],
    "mixstyle": [*CLASSIFICATION, "DATASETS.TRAIN", "[shapes]", "CLASSIFIER.HELD_OUT", "[dark]"],
    "applenet": [*CLASSIFICATION, "DATASETS.TRAIN", "[shapes/grey]", "DATA.SHOTS", 2],
    "mixstyle_reid": TINY_REID,
}
TINY_OVERRIDES["applenet"] += ["MODEL.CLIP.CUSTOM.LAYERS", "[12]"]


@pytest.mark.parametrize("name", list_shipped_sweeps())
def test_rows_are_valid_and_distinct(name, tmp_path):
    variants, dumps = read_sweep(name).list_variants(), set()
    for variant in variants:
        pairs = select_used_values(variant, tmp_path).items()
        dumps.add(load_config(variant.config, [x for pair in pairs for x in pair]).dump())
    assert len(dumps) == len(variants) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", list_shipped_sweeps())
def test_rows_train_for_a_step(name, tmp_path, monkeypatch):
    tokens = TINY_OVERRIDES.get(name) or TINY_OVERRIDES[name.partition("_")[0]]
    losses = record_step_losses(monkeypatch)
    for variant in read_sweep(name).list_variants():
        values = dict(batched(tokens, 2, strict=True)) | variant.values
        values |= {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path / variant.directory_name}
        values |= {"DATA.SHOTS": min(values["DATA.SHOTS"], 3)} if "DATA.SHOTS" in values else {}
        losses.clear()
        cfg = load_config_with_defaults(
            variant.config, [x for pair in values.items() for x in pair]
        )
        train(cfg).unlink()
        assert len(losses) == (cfg.MODEL.META_ARCHITECTURE != "ZeroShotClip")
        assert all(0 < loss < 1e3 for loss in losses), variant.name
