"""The settings of a training run are accepted again by `eval`, a rerun and fine-tuning."""

import shutil

import pytest

from clipgap import config_for_data, export, load_config, train
from clipgap.config.schema import check_stated_keys
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import FILE_NAME, build_trained_model, read_fingerprint, save_model
from clipgap.errors import UserError
from tests.detection_data import generate_scenes, write_voc
from tests.test_fine_tuning import NO_LEARNING, save_detector

CLIP_FILE = "/private/clip.safetensors"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    boxes = [("person", [9, 9, 40, 50]), ("tram", [50, 9, 90, 50])]
    write_voc(root, {k: (image, boxes) for k, (image, _) in generate_scenes(4).items()})
    return {"day": root}


@pytest.fixture(scope="module")
def moved_model(tmp_path_factory):
    """Return a model that was trained from CLIP_FILE, and is not beside its config.yaml."""
    path = save_detector(tmp_path_factory.mktemp("moved"))
    cfg = load_config(overrides=["MODEL.DEVICE", "cpu"], weights=path)
    cfg.MODEL.CLIP.WEIGHTS = CLIP_FILE
    save_model(path.with_name(FILE_NAME), cfg, build_trained_model(cfg), {}, DataHistory())
    return path.with_name(FILE_NAME)


@pytest.fixture(scope="module")
def tuned_model(dataset, moved_model, tmp_path_factory):
    overrides = [*NO_LEARNING, "OUTPUT_DIR", tmp_path_factory.mktemp("tuned")]
    overrides += ["MODEL.CLIP.WEIGHTS", CLIP_FILE]
    options = {"weights": moved_model, "classes": ["person"], "image_size": 64}
    return train(config_for_data(dataset, overrides=overrides, **options))


def test_eval_accepts_the_overrides_of_training(moved_model, tuned_model, tmp_path):
    weights = shutil.copy(tuned_model, tmp_path)
    overrides = ["MODEL.WEIGHTS", moved_model, "MODEL.CLIP.WEIGHTS", CLIP_FILE]
    cfg = load_config(overrides=[*overrides, "CUDNN_BENCHMARK", True], weights=weights)
    check_stated_keys(cfg, "eval")
    assert weights == cfg.MODEL.WEIGHTS
    with pytest.raises(UserError, match=r"another MODEL\.WEIGHTS"):
        load_config(overrides=["MODEL.WEIGHTS", tuned_model], weights=moved_model)


def test_fine_tuning_run_is_reused_from_its_config(tuned_model):
    expected = tuned_model.stat().st_mtime_ns
    assert train(load_config(tuned_model.with_name("config.yaml"))).stat().st_mtime_ns == expected


def test_fingerprint_has_no_path_of_a_missing_weights_file(tuned_model):
    assert "private" not in str(read_fingerprint(tuned_model))


def test_config_file_supplies_the_redacted_clip_path(moved_model, tmp_path):
    path = tmp_path / "user.yaml"
    path.write_text(f"_BASE_: demo\nMODEL: {{CLIP: {{WEIGHTS: {CLIP_FILE}}}}}\n")
    assert load_config(path, ["MODEL.WEIGHTS", moved_model]).MODEL.CLIP.WEIGHTS == CLIP_FILE


def test_other_clip_weights_are_accepted_only_if_loaded(dataset, moved_model, tmp_path):
    def fine_tune(*extra_overrides, **options):
        overrides = [*NO_LEARNING, "OUTPUT_DIR", tmp_path, *extra_overrides]
        return train(config_for_data(dataset, weights=moved_model, overrides=overrides, **options))

    with pytest.raises(UserError, match=r"MODEL\.CLIP\.WEIGHTS has no effect"):
        fine_tune("MODEL.CLIP.WEIGHTS", "random", classes=["person"])
    with pytest.raises(UserError, match="location of the model's CLIP weights is unknown"):
        fine_tune()
    assert fine_tune("MODEL.CLIP.WEIGHTS", "random").exists()


@pytest.mark.parametrize("overrides", [["MODEL.DEVICE", "cuda"], ["RUN.PRECISION", "bf16"]])
def test_export_raises_for_another_device_or_precision(moved_model, overrides, tmp_path):
    with pytest.raises(UserError, match=f"{overrides[0]} .* has no effect"):
        export(moved_model, tmp_path / "model.onnx", overrides=overrides)
