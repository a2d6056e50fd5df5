"""Training from a model file: it keeps its network, and can gain classes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clipgap import Predictor, config_for_data, load_config, load_model, train
from clipgap.config.keys import flatten
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import build_initial_model, save_model
from clipgap.errors import UserError
from tests.classification_data import VIT, build_linear_config, build_tiny_overrides, write_classes
from tests.detection_data import generate_scenes, write_voc
from tests.helpers import build_tiny_config, get_error_message, load_config_with_defaults
from tests.segmentation_data import build_proca_config, generate_scene, save_image

CPU = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32", "DATALOADER.NUM_WORKERS", 0]
# The learning rate is too low to change a weight measurably.
NO_LEARNING = [*CPU, "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 1e-12, "SOLVER.IMS_PER_BATCH", 2]
NO_LEARNING += ["MODEL.ENCODER.BATCH_NORM", "frozen"]
SCENES = generate_scenes(4)
IMAGE = next(iter(SCENES.values()))[0]


def save_initial_model(directory, cfg):
    torch.manual_seed(0)
    save_model(
        directory / "initial.safetensors",
        cfg,
        build_initial_model(cfg),
        {},
        DataHistory(),
        shots={},
    )
    return directory / "initial.safetensors"


def save_detector(directory, *overrides, classes=("person", "bicycle")):
    overrides = ["MODEL.ENCODER.HOOKS", [], "DATA.CLASSES", list(classes), *overrides]
    return save_initial_model(directory, build_tiny_config(directory, *overrides))


def save_segmenter(directory, classes=("sky", "road")):
    overrides = ["DATA.CLASSES", list(classes), "DATA.VOID_ID", 9]
    return save_initial_model(directory, build_proca_config(directory, *overrides))


def save_classifier(directory, *overrides):
    overrides = ["DATA.CLASSES", ["square", "disc"], *overrides]
    return save_initial_model(directory, build_linear_config(directory, *overrides))


def write_masks(root, ids, class_names=""):
    for index in range(3):
        image, labels = generate_scene(ids, index)
        save_image(image, root / f"images/{index}.png")
        save_image(labels, root / f"masks/{index}.png")
    if class_names:
        (root / "classes.txt").write_text(class_names.replace(" ", "\n"))
    return {"d": root}


@pytest.fixture(scope="module")
def box_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    objects = [(name, [9 + 30 * i, 9, 34 + 30 * i, 50]) for i, name in enumerate(["bus", "Person"])]
    objects.append(("tram", [20, 55, 70, 80]))
    write_voc(root, {name: (image, objects) for name, (image, _) in SCENES.items()})
    return {"d": root}


def fine_tune(model, data, **options):
    overrides = [*NO_LEARNING, "OUTPUT_DIR", model.parent / "run"]
    return train(config_for_data(data, weights=model, overrides=overrides, **options))


def assert_same_network(cfg, model, inputs):
    """Compare outputs, which depend on every key that defines the network."""
    with torch.no_grad():
        actual, expected = (
            network([inputs])[0] for network in (build_initial_model(cfg).eval(), load_model(model))
        )
    if "instances" in expected:
        actual, expected = (x["instances"].pred_boxes.tensor for x in (actual, expected))
        assert len(expected)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("config_file", "with_data"),
    [("robust_mini", True), ("sdgod_mini", True), ("ablation/1_imagenet", False)],
)
def test_detector_keeps_its_network_with_any_config(tmp_path, box_data, config_file, with_data):
    classes = load_config(config_file).DATA.CLASSES
    overrides = ["MODEL.ANCHOR_GENERATOR.OFFSET", 0.25, "MODEL.RPN.BBOX_REG_WEIGHTS", [2.0] * 4]
    model = save_detector(tmp_path, *overrides, classes=classes[::-1])
    if with_data:
        cfg = config_for_data(box_data, weights=model, config_file=config_file, classes=["bus"])
    else:
        cfg = load_config(config_file, ["MODEL.WEIGHTS", model])
    assert_same_network(cfg, model, {"image": torch.tensor(np.array(IMAGE)).permute(2, 0, 1)})
    assert classes[::-1] == cfg.DATA.CLASSES
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MIN_SIZE_TRAIN) == (96, (96, 112))
    assert dict(flatten(cfg.SOLVER)) == dict(flatten(load_config(config_file).SOLVER))


@pytest.mark.slow
def test_segmenter_keeps_its_network_and_label_ids(tmp_path):
    model, data = save_segmenter(tmp_path), write_masks(tmp_path / "data", [0, 1, 9])
    cfg = config_for_data(data, weights=model, config_file="proca/gta5_to_cityscapes")
    assert_same_network(cfg, model, {"image": torch.rand(3, 48, 64) * 255})
    assert (cfg.PROCA.SOURCE_SIZE, cfg.DATA.VOID_ID, cfg.PROCA.SOURCE.STOP_AT) == ([48], 9, 0.64)


@pytest.mark.parametrize("config_file", ["applenet/ucmerced", "mixstyle/pacs_mini"])
def test_classifier_keeps_its_network_and_input(tmp_path, config_file):
    model = save_classifier(tmp_path, "CLASSIFIER.FULL_IMAGE", True)
    cfg = load_config(config_file, ["MODEL.WEIGHTS", model, "DATA.CLASSES", ["square", "disc"]])
    assert_same_network(cfg, model, {"image": torch.rand(3, 64, 64) * 255})
    assert cfg.CLASSIFIER.FULL_IMAGE and cfg.CLASSIFIER.IMAGE_SIZE == 64


@pytest.mark.parametrize(
    ("save", "config_file", "key", "value", "expected_message"),
    [
        (save_detector, "demo", "MODEL.ANCHOR_GENERATOR.OFFSET", 0.4, "the network in"),
        (save_detector, "demo", "MODEL.CLASSIFIER.PROMPTS", "[a,b]", "the prompts of"),
        (save_segmenter, "proca/camvid_mini", "SEGMENTER.OUTPUT_STRIDE", 8, "the network in"),
        (save_segmenter, "proca/camvid_mini", "SEED", 1, "order defines the label ids"),
        (save_classifier, "mixstyle/pacs", "MODEL.META_ARCHITECTURE", "CoOp", "the network in"),
        (save_classifier, "demo", "SEED", 1, "RUN.TASK=classification"),
    ],
)
def test_train_rejects_changes_to_the_model(
    tmp_path, capsys, save, config_file, key, value, expected_message
):
    args = ["--weights", save(tmp_path), "--config-file", config_file, "--output", tmp_path / "run"]
    assert expected_message in get_error_message(capsys, ["train", *args, key, value])


@pytest.mark.parametrize("classifier_type", ["text_projection", "linear"])
def test_detector_gains_classes_and_keeps_its_detections(tmp_path, box_data, classifier_type):
    overrides = ["MODEL.CLASSIFIER.TYPE", classifier_type, "MODEL.CLIP.CUSTOM.EMBED_DIM", 1024]
    model = save_detector(tmp_path, *overrides, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", False)
    expected, actual = (
        Predictor(path, threshold=0.1, overrides=CPU)(IMAGE)
        for path in (model, fine_tune(model, box_data))
    )
    assert actual.class_names == ["person", "bicycle", "bus", "tram"]
    assert len(expected.boxes) and actual.names == expected.names
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)


def test_config_dump_of_a_fine_tuning_run_loads_unchanged(tmp_path, box_data):
    cfg = config_for_data(box_data, weights=save_detector(tmp_path), prompts={"bus": "a coach"})
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert dict(flatten(load_config(tmp_path / "config.yaml"))) == dict(flatten(cfg))


def test_detector_takes_classes_and_prompts_for_new_classes_only(tmp_path, box_data):
    model = save_detector(tmp_path, "MODEL.CLASSIFIER.PROMPTS", ["a walker", "a bike"])
    cfg = config_for_data(
        box_data, weights=model, classes=["tram", "person"], prompts={"Tram": "a streetcar"}
    )
    assert cfg.DATA.CLASSES == ["person", "bicycle", "tram"]
    assert cfg.MODEL.CLASSIFIER.PROMPTS == ["a walker", "a bike", "a streetcar"]
    with pytest.raises(UserError, match="no effect on the class person"):
        config_for_data(box_data, weights=model, prompts={"person": "a human"})
    with pytest.raises(UserError, match="unknown classes: cat"):
        config_for_data(box_data, weights=model, classes=["cat"])
    cfg = load_config("demo", ["MODEL.WEIGHTS", model])
    assert cfg.DATA.CLASSES[:2] == ["person", "bicycle"] and len(cfg.DATA.CLASSES) == 5
    assert cfg.MODEL.CLASSIFIER.PROMPTS[1:3] == ["a bike", f"a photo of a {cfg.DATA.CLASSES[2]}"]


@pytest.mark.slow
def test_segmenter_gains_a_class_and_keeps_its_label_map(tmp_path):
    model, data = save_segmenter(tmp_path), write_masks(tmp_path / "d", [0, 1, 2], "car road sky")
    expected, actual = (
        Predictor(
            path, overrides=[*CPU, "SEGMENTER.TEST_SCALES", [1], "SEGMENTER.TEST_MIRROR", False]
        )(IMAGE)
        for path in (model, fine_tune(model, data))
    )
    assert actual.class_names == ["sky", "road", "car"]
    assert np.mean(actual.labels == expected.labels) > 0.999


@pytest.mark.slow
def test_segmenter_requires_a_name_for_a_new_id(tmp_path):
    data = write_masks(tmp_path / "data", [0, 1, 5, 9])
    model = save_segmenter(tmp_path)
    with pytest.raises(UserError, match=r"the ids 5, .* no class for"):
        config_for_data(data, weights=model)
    for classes in (["car"], ["sky", "road", "car"]):
        cfg = config_for_data(data, weights=model, classes=classes)
        assert cfg.DATA.LABEL_NAMES == [[0, "sky"], [1, "road"], [5, "car"]]
    assert [*"015"] == config_for_data(data, weights=save_segmenter(tmp_path, "01")).DATA.CLASSES


def test_linear_classifier_gains_classes_and_keeps_its_probabilities(tmp_path):
    write_classes(tmp_path / "data", 2, ["bar", "Disc"])
    model = save_classifier(tmp_path)
    expected, actual = (
        Predictor(path, overrides=CPU)(IMAGE)
        for path in (model, fine_tune(model, {"d": tmp_path / "data"}))
    )
    assert actual.class_names == ["square", "disc", "bar"]
    np.testing.assert_allclose(actual.probabilities, [*expected.probabilities, 0], atol=0.005)


def test_prompted_classifier_gains_classes_and_keeps_its_context(tmp_path):
    write_classes(tmp_path / "data", 2, ["bar", "disc"])
    overrides = build_tiny_overrides(*VIT, "DATA.CLASSES", ["square", "disc"])
    model = save_initial_model(
        tmp_path, load_config_with_defaults("applenet/class_folders", overrides)
    )
    tuned_model = fine_tune(model, {"d": tmp_path / "data"})
    torch.testing.assert_close(load_file(tuned_model), load_file(model))
    assert Predictor(tuned_model).class_names == ["square", "disc", "bar"]


def test_zero_shot_model_cannot_be_fine_tuned(tmp_path):
    overrides = build_tiny_overrides(*VIT, "DATA.CLASSES", ["square", "disc"])
    model = save_initial_model(
        tmp_path, load_config_with_defaults("promptstyler/pacs_zero_shot", overrides)
    )
    with pytest.raises(UserError, match="ZeroShotClip model, which cannot be fine-tuned"):
        load_config("applenet/class_folders", ["MODEL.WEIGHTS", model])


def test_model_trained_without_flips_is_fine_tuned_without_them(tmp_path, box_data):
    model = save_detector(tmp_path, "INPUT.RANDOM_FLIP", "none")
    assert config_for_data(box_data, weights=model, config_file="demo").INPUT.RANDOM_FLIP == "none"
