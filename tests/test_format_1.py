"""Compatibility with files of format version 1. See format_1/README.md; never regenerate them.

These tests use only released interfaces, so that a refactoring does not have to change them.
"""

import hashlib
import json
import lzma
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clipgap import Predictor, evaluate, load_config, load_model, train
from clipgap.cli import main
from clipgap.errors import UserError
from clipgap.hooks.attach import BACKBONE_HOOK_REGISTRY, BackboneHook

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
TRAIN_ARGUMENTS = json.loads((FIXTURE_DIRECTORY / "arguments.json").read_text())
EXPECTED_PREDICTIONS = load_file(FIXTURE_DIRECTORY / "expected_predictions.safetensors")
CPU_FP32 = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32"]
MODEL_FILE = "model.safetensors"
CHECKPOINT_ITERATION_COUNT = 2  # Of 4, in every training checkpoint.

PREDICTION_TOLERANCE = 1e-4
# Training results need not be bit-identical under another PyTorch version or CPU.
LOSS_TOLERANCE = 1e-3  # Relative.
WEIGHT_TOLERANCE = 1e-5  # Mean absolute error of each tensor.

# The result file of each stage, in execution order.
STAGE_RESULTS = {
    "detector_default": {"detector": MODEL_FILE},
    "detector_ema": {"detector": MODEL_FILE},
    "segmenter_default": {
        "source": "source.safetensors",
        "prototypes": "prototypes.safetensors",
        "adapt": "adapted.safetensors",
        "pseudo_labels": "pseudo_labels.safetensors",
        "self_train": MODEL_FILE,
    },
    "segmenter_folders": {
        "source": "source.safetensors",
        "pseudo_labels": "pseudo_labels.safetensors",
        "self_train": MODEL_FILE,
    },
    "classifier_default": {"classifier": MODEL_FILE},
    "classifier_leave_one_out": {
        "without_dark": "without_dark.safetensors",
        "without_light": "without_light.safetensors",
        "gather": MODEL_FILE,
    },
}


def copy_decompressed(source, destination):
    """Copy the directory `source` to `destination`, and decompress each `.xz` file."""
    for path in filter(Path.is_file, source.rglob("*")):
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".xz":
            with lzma.open(path) as reader, target.with_suffix("").open("wb") as writer:
                shutil.copyfileobj(reader, writer, 2**20)
        else:
            shutil.copyfile(path, target)


@pytest.fixture(scope="module")
def fixture_root(tmp_path_factory):
    """A decompressed copy of the inputs and the finished runs. Tests must not modify it."""
    root = tmp_path_factory.mktemp("format_1")
    for name in ("configs", "data", "weights", "runs"):
        copy_decompressed(FIXTURE_DIRECTORY / name, root / name)
    config_path = root / "configs/segmenter_folders.yaml"  # Apply the upgrade step in CHANGELOG.md.
    config_path.write_text(config_path.read_text().replace("FOLDERS:", "SETS:"))
    yield root
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def _set_path_roots(fixture_root, monkeypatch):
    """Stored paths are relative to the working directory, the dataset root or `~`."""
    monkeypatch.chdir(fixture_root)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(fixture_root / "data"))
    monkeypatch.setenv("HOME", str(fixture_root))


@pytest.fixture(autouse=True)
def _truncate_blends(monkeypatch):
    """Color jitter as in Pillow 12, which trained the fixtures: later versions round instead."""

    def blend(first, second, alpha):
        start, end = (np.asarray(image, np.float32) for image in (first, second))
        pixels = start + np.float32(alpha) * (end - start)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    monkeypatch.setattr(Image, "blend", blend)


@pytest.fixture
def output_directory(tmp_path):
    """A path that does not exist yet. It is deleted afterward, as a run takes up to 400 MB."""
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)


def copy_finished_run(run_name, output_directory, before_stage=None):
    """With `before_stage`, omit the results of that stage and of all later stages."""
    stages = list(STAGE_RESULTS[run_name].items())
    stage_count = list(STAGE_RESULTS[run_name]).index(before_stage) if before_stage else len(stages)
    omitted_names = [name for stage in stages[stage_count:] for name in stage]
    shutil.copytree(
        Path("runs", run_name), output_directory, ignore=shutil.ignore_patterns(*omitted_names)
    )


def copy_interrupted_run(run_name, stage, output_directory):
    copy_finished_run(run_name, output_directory, before_stage=stage)
    copy_decompressed(
        FIXTURE_DIRECTORY / "interrupted" / run_name / stage, output_directory / stage
    )


def load_run_config(output_directory, *overrides):
    """Load the config.yaml that version 1 wrote."""
    overrides = ["OUTPUT_DIR", output_directory, *overrides]
    return load_config(output_directory / "config.yaml", overrides)


def get_file_states(directory, patterns=("*.safetensors", "*/metrics.json", "*/maps-*/*/*")):
    """Return the inode and modification time of each file; by default, of the stage outputs."""
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def read_metrics(stage_directory):
    return list(map(json.loads, (stage_directory / "metrics.json").read_text().splitlines()))


def compute_predictions(model_path, fields):
    image = Image.open("data/image.png")
    threshold = 0 if "boxes" in fields else None
    prediction = Predictor(model_path, threshold=threshold, overrides=CPU_FP32)(image)
    outputs = {field: np.asarray(getattr(prediction, field)) for field in fields - {"sem_seg"}}
    if "sem_seg" in fields:
        inputs = [{"image": torch.from_numpy(np.array(image)).permute(2, 0, 1)}]
        with torch.no_grad():
            probabilities = load_model(model_path, CPU_FP32)(inputs)[0]["sem_seg"]
        outputs["sem_seg"] = probabilities[:, ::8, ::8].numpy()
    return outputs


def assert_weights_close(actual_path, expected_path):
    """Both files go through `load_model`, so the comparison allows renamed state-dict keys."""
    actual, expected = (
        load_model(path, CPU_FP32).state_dict() for path in (actual_path, expected_path)
    )
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        if tensor.is_floating_point():
            # Relative above 1, for running statistics.
            errors = (actual[key] - tensor).abs() / tensor.abs().clamp(min=1)
            # The ResNet-18 fixtures are mostly zeros, which must not dilute the mean.
            assert errors.sum() / tensor.count_nonzero().clamp(min=1) <= WEIGHT_TOLERANCE, key


def assert_stage_matches(run_name, stage, output_directory):
    """Compare the losses and the weights of a training stage with those of the finished run."""
    expected_directory = Path("runs", run_name)
    if (expected_directory / stage / "metrics.json").exists():
        actual = read_metrics(output_directory / stage)
        expected = read_metrics(expected_directory / stage)
        assert [row["iteration"] for row in actual] == [0, 1, 2, 3]
        for actual_row, expected_row in zip(actual, expected, strict=True):
            assert actual_row["lr"] == pytest.approx(expected_row["lr"])
            assert actual_row["total_loss"] == pytest.approx(
                expected_row["total_loss"], rel=LOSS_TOLERANCE
            )
    result_name = STAGE_RESULTS[run_name][stage]
    assert_weights_close(output_directory / result_name, expected_directory / result_name)


def assert_scores_match(run_name, output_directory):
    actual, expected = (
        json.loads((directory / "results.json").read_text())["domains"]
        for directory in (output_directory, Path("runs", run_name))
    )
    assert list(actual) == list(expected)
    for name, row in expected.items():
        assert actual[name]["score"] == pytest.approx(row["score"], abs=0.1)
        assert (actual[name]["images"], actual[name]["unseen"]) == (row["images"], row["unseen"])
        assert list(actual[name]["classes"]) == list(row["classes"])
        for class_name, class_row in row["classes"].items():
            for unit in class_row.keys() & {"boxes", "pixels", "images"}:
                assert actual[name]["classes"][class_name][unit] == class_row[unit]


@pytest.mark.parametrize(
    "model_name", sorted({key.rpartition("/")[0] for key in EXPECTED_PREDICTIONS})
)
def test_model_file_predictions_are_unchanged(model_name):
    expected = {
        key.rpartition("/")[2]: tensor.numpy()
        for key, tensor in EXPECTED_PREDICTIONS.items()
        if key.startswith(f"{model_name}/")
    }
    actual = compute_predictions(Path("runs", model_name), expected.keys())
    for field, values in expected.items():
        assert values.size > 0 and actual[field].shape == values.shape
        if field == "labels":  # Rounding can change the argmax at a class boundary.
            assert np.mean(actual[field] != values) <= 0.002
        else:
            np.testing.assert_allclose(
                actual[field], values, rtol=PREDICTION_TOLERANCE, atol=PREDICTION_TOLERANCE
            )
        if field == "scores":  # Most are too near 0 or 1 for the absolute tolerance to matter.
            np.testing.assert_allclose(actual[field], values, rtol=0.01)


@pytest.mark.parametrize("run_name", STAGE_RESULTS)
def test_model_file_config_locates_test_sets(run_name, output_directory):
    overrides = [*CPU_FP32, "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", output_directory]
    evaluate(load_config(overrides=overrides, weights=Path("runs", run_name, MODEL_FILE)))
    assert_scores_match(run_name, output_directory)


@pytest.mark.parametrize("run_name", STAGE_RESULTS)
def test_finished_run_is_reused(run_name, output_directory):
    copy_finished_run(run_name, output_directory)
    expected_states = get_file_states(output_directory)

    assert train(load_run_config(output_directory)) == output_directory / MODEL_FILE
    assert get_file_states(output_directory) == expected_states

    args = shlex.split(TRAIN_ARGUMENTS[run_name])
    if run_name == "classifier_default":  # The upgrade step in CHANGELOG.md.
        args += ["CLASSIFIER.FULL_IMAGE", "False"]
    main(["train", "--output", str(output_directory), *args])
    assert get_file_states(output_directory) == expected_states
    assert_scores_match(run_name, output_directory)


def test_data_folders_accepts_absolute_paths(fixture_root, output_directory):
    copy_finished_run("segmenter_folders", output_directory)
    expected_states = get_file_states(output_directory)
    config_path = output_directory / "config.yaml"
    config_text, replacement_count = re.subn(
        r"(images|labels): (streets/)", rf"\1: {fixture_root}/data/\2", config_path.read_text()
    )
    assert replacement_count == 5
    config_path.write_text(config_text)
    train(load_run_config(output_directory))
    assert get_file_states(output_directory) == expected_states


@pytest.mark.parametrize(
    ("run_name", "stage"),
    [
        ("segmenter_default", "adapt"),  # Reads the source model and the prototypes.
        ("segmenter_default", "self_train"),  # Reads the adapted model and the thresholds.
        ("segmenter_folders", "self_train"),  # Has no teacher, so it reads maps-DIGEST/.
        ("classifier_leave_one_out", "gather"),
    ],
)
def test_stage_reruns_from_stored_results(run_name, stage, output_directory):
    copy_finished_run(run_name, output_directory, before_stage=stage)
    expected_states = get_file_states(output_directory)
    train(load_run_config(output_directory), until=stage)
    assert expected_states.items() <= get_file_states(output_directory).items()
    assert_stage_matches(run_name, stage, output_directory)


@pytest.mark.parametrize(
    ("run_name", "stage"),
    [
        ("detector_ema", "detector"),  # EMA and best weights.
        ("segmenter_default", "adapt"),  # Prototypes.
        ("segmenter_default", "self_train"),  # Teacher.
        ("segmenter_folders", "source"),
        ("segmenter_folders", "self_train"),  # The best weights are those in the checkpoint.
        ("classifier_default", "classifier"),
        ("classifier_leave_one_out", "without_light"),
    ],
)
def test_training_resumes_from_checkpoint(run_name, stage, output_directory):
    copy_interrupted_run(run_name, stage, output_directory)
    expected_states = get_file_states(output_directory, ["*.safetensors"])
    # A restart gives the same weights, but it does not keep this marker in metrics.json.
    rows = [row | {"marker": True} for row in read_metrics(output_directory / stage)]
    assert len(rows) == CHECKPOINT_ITERATION_COUNT
    metrics_text = "".join(f"{json.dumps(row)}\n" for row in rows)
    (output_directory / stage / "metrics.json").write_text(metrics_text)

    train(load_run_config(output_directory), resume=True, until=stage)
    assert read_metrics(output_directory / stage)[:CHECKPOINT_ITERATION_COUNT] == rows
    assert expected_states.items() <= get_file_states(output_directory).items()
    assert not (output_directory / stage / "checkpoint.pth").exists()
    assert_stage_matches(run_name, stage, output_directory)


@pytest.mark.parametrize(
    ("stage", "pass_title", "total_name"),
    [
        ("prototypes", "Averaging the source's classes", "output"),
        ("pseudo_labels", "Writing pseudo-labels", "pixels"),
    ],
)
def test_dataset_pass_resumes_from_checkpoint(stage, pass_title, total_name, output_directory):
    copy_interrupted_run("segmenter_default", stage, output_directory)
    # A restart gives the same totals, but without this offset.
    checkpoint_path, offset = output_directory / stage / "checkpoint.pth", 1000
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    checkpoint["sweeps"][pass_title]["totals"][total_name] += offset
    torch.save(checkpoint, checkpoint_path)

    result_path = train(load_run_config(output_directory), resume=True, until=stage)
    expected_directory = Path("runs/segmenter_default")
    actual, expected = load_file(result_path), load_file(expected_directory / result_path.name)
    actual[total_name] -= offset
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    for expected_path in expected_directory.glob(f"{stage}/maps-*/*/*.png"):
        actual_path = output_directory / expected_path.relative_to(expected_directory)
        np.testing.assert_array_equal(Image.open(actual_path), Image.open(expected_path))


def test_completed_prediction_pass_is_not_repeated(output_directory):
    copy_interrupted_run("segmenter_default", "pseudo_labels", output_directory)
    # Image 2 has stored logits but no map yet. A repeated pass would overwrite these logits.
    logits_path = output_directory / "pseudo_labels/logits/2.safetensors"
    logits = torch.zeros(load_file(logits_path)["logits"].shape)
    logits[:, 2] = 100
    save_file({"logits": logits}, logits_path)

    train(load_run_config(output_directory), resume=True, until="pseudo_labels")
    (map_path,) = output_directory.glob("pseudo_labels/maps-*/0/2.png.png")
    assert (np.asarray(Image.open(map_path)) == 2).all()


def test_ema_state_is_restored(output_directory):
    """The stored EMA affects the result by less than WEIGHT_TOLERANCE, so it gets an offset."""
    copy_interrupted_run("detector_ema", "detector", output_directory)
    checkpoint_path, offset = output_directory / "detector/checkpoint.pth", 0.1
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    for average in checkpoint["trainer"]["hooks"]["AverageWeights"]["averages"]:
        average += offset
    torch.save(checkpoint, checkpoint_path)

    actual_path = train(load_run_config(output_directory), resume=True)
    actual, expected = (
        load_model(path, CPU_FP32).state_dict()
        for path in (actual_path, Path("runs/detector_ema", MODEL_FILE))
    )
    shifts = [(actual[key] - tensor).float().mean().item() for key, tensor in expected.items()]
    # During warm-up the decay is iteration / (iteration + 10). Iterations 2 and 3 remain.
    assert max(shifts) == pytest.approx(offset * (2 / 12) * (3 / 13), rel=0.01)


def test_feature_cache_is_reused(fixture_root, output_directory):
    """A cache key covers the image's absolute path and mtime, so the keys are recomputed here."""
    copy_finished_run("classifier_default", output_directory, before_stage="classifier")
    key_inputs = json.loads((FIXTURE_DIRECTORY / "feature_cache_keys.json").read_text())

    def compute_key(stored_key):
        relative_path, image_id, view_index = key_inputs[stored_key]
        path = fixture_root / relative_path
        fields = [str(path), image_id, path.stat().st_size, path.stat().st_mtime_ns, view_index]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]

    for path in output_directory.glob("features/*/*.safetensors"):
        with safe_open(path, framework="pt") as file:
            metadata, features = file.metadata(), file.get_tensor("features").clone()
        metadata["keys"] = json.dumps(list(map(compute_key, json.loads(metadata["keys"]))))
        save_file({"features": features}, path, metadata)
    expected_states = get_file_states(output_directory, ["features/*/*"])

    main(
        [
            "train",
            "--output",
            str(output_directory),
            "--config-file",
            str(output_directory / "config.yaml"),
        ]
    )
    assert get_file_states(output_directory, ["features/*/*"]) == expected_states
    assert_stage_matches("classifier_default", "classifier", output_directory)


@pytest.mark.parametrize(
    ("run_name", "key", "value", "result_name"),
    [
        ("detector_default", "SOLVER.BASE_LR", 0.5, MODEL_FILE),
        ("detector_ema", "MODEL.AVERAGE_DECAY", 0.0, MODEL_FILE),  # Reset to the default.
        ("detector_ema", "DIVERSIFY.STRENGTH", 0.5, MODEL_FILE),  # Absent from the stored file.
        ("segmenter_default", "SEED", 1, "source.safetensors"),
        ("segmenter_default", "PROCA.ADAPT.TEMPERATURE", 2.0, "adapted.safetensors"),
        ("segmenter_default", "PROCA.PSEUDO_LABELS.CAP", 0.5, "pseudo_labels.safetensors"),
        ("segmenter_default", "PROCA.SELF_TRAIN.TEACHER_DECAY", 0.5, MODEL_FILE),
        ("segmenter_folders", "DATASETS.TRAIN", ["separate"], "source.safetensors"),
        ("segmenter_folders", "PROCA.TARGET", ["dusk"], "pseudo_labels.safetensors"),
        ("classifier_default", "CONTEXT.LENGTH", 6, MODEL_FILE),
        ("classifier_leave_one_out", "MIXSTYLE.ALPHA", 0.3, "without_dark.safetensors"),
    ],
)
def test_changed_setting_invalidates_result(run_name, key, value, result_name, output_directory):
    copy_finished_run(run_name, output_directory)
    expected_states = get_file_states(output_directory)
    with pytest.raises(UserError, match=rf"(?s){re.escape(result_name)}.*--overwrite"):
        train(load_run_config(output_directory, key, value))
    assert get_file_states(output_directory) == expected_states


def test_changed_setting_invalidates_checkpoint(output_directory):
    copy_interrupted_run("detector_ema", "detector", output_directory)
    with pytest.raises(UserError, match=r"(?s)checkpoint\.pth.*SOLVER\.BASE_LR"):
        train(load_run_config(output_directory, "SOLVER.BASE_LR", 0.5), resume=True)


class TestClipTheGapAndPromptStyler:
    """The fixtures at the top level of format_1, which have their own dataset root."""

    @pytest.fixture(autouse=True)
    def _set_dataset_root(self, _set_path_roots, monkeypatch):
        monkeypatch.setenv("DETECTRON2_DATASETS", str(FIXTURE_DIRECTORY))

    def test_model_file_predictions_are_unchanged(self):
        expected = json.loads((FIXTURE_DIRECTORY / "outputs.json").read_text())
        image = Image.open(FIXTURE_DIRECTORY / "comic/JPEGImages/0.png").crop((0, 0, 64, 64))
        detections, classification = (
            Predictor(FIXTURE_DIRECTORY / name / MODEL_FILE, overrides=CPU_FP32)(image)
            for name in ("detector", "classifier")
        )
        np.testing.assert_allclose(detections.boxes, expected["boxes"], rtol=0.01, atol=1e-3)
        np.testing.assert_allclose(detections.scores, expected["scores"], rtol=0.01)
        np.testing.assert_allclose(
            classification.probabilities, expected["probabilities"], rtol=0.01
        )

    @pytest.mark.parametrize("run_name", ["detector", "classifier"])
    def test_finished_run_is_reused(self, run_name, output_directory):
        shutil.copytree(FIXTURE_DIRECTORY / run_name, output_directory)
        expected_states = get_file_states(output_directory)
        train(load_config(FIXTURE_DIRECTORY / f"{run_name}.yaml", ["OUTPUT_DIR", output_directory]))
        assert get_file_states(output_directory) == expected_states

    def test_training_resumes_from_checkpoint(self, output_directory):
        shutil.copytree(FIXTURE_DIRECTORY / "unfinished", output_directory)
        overrides = ["OUTPUT_DIR", output_directory, "RUN.LOG_PERIOD", 1]
        model_path = train(load_config(FIXTURE_DIRECTORY / "detector.yaml", overrides), resume=True)
        assert [row["iteration"] for row in read_metrics(output_directory / "detector")] == [2, 3]
        assert_weights_close(model_path, FIXTURE_DIRECTORY / "resumed" / MODEL_FILE)

    def test_hook_parameters_resume_at_the_full_learning_rate(self, output_directory, monkeypatch):
        """Version 1 had them in the pre-trained parameter group, at 0.05 times the rate."""

        class LearnedOffset(BackboneHook):
            def __init__(self, cfg):
                super().__init__(places=["res4"])
                self.offset = torch.nn.Parameter(torch.zeros(()))

            def forward(self, x):
                return x + self.offset

        monkeypatch.setitem(BACKBONE_HOOK_REGISTRY._obj_map, "LearnedOffset", LearnedOffset)
        shutil.copytree(FIXTURE_DIRECTORY / "hook", output_directory / "detector")
        overrides = [
            "MODEL.ENCODER.HOOKS",
            "[LearnedOffset]",
            "MODEL.ENCODER.BATCH_NORM",
            "frozen",  # Batch statistics would cancel the offset, and its gradient.
            "OPTIMIZER.NAME",
            "sgd",
            "OPTIMIZER.PRETRAINED_LR_FACTOR",
            "0.05",
            "SOLVER.LR_SCHEDULER_NAME",
            "WarmupCosineLR",
        ]
        overrides += ["OUTPUT_DIR", output_directory]
        cfg = load_config(FIXTURE_DIRECTORY / "detector.yaml", overrides)
        after = load_file(train(cfg, resume=True))

        before = torch.load(FIXTURE_DIRECTORY / "hook/checkpoint.pth")["trainer"]["model"]
        expected = json.loads((FIXTURE_DIRECTORY / "hook/update_norms.json").read_text())
        expected["backbone.LearnedOffset.offset"] /= 0.05
        actual = {key: (after[key] - before[key]).double().norm().item() for key in expected}
        assert actual == pytest.approx(expected, rel=0.01, abs=1e-6)
