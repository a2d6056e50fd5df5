"""Static graphs in each format and precision, compared with `Predictor` on the model file."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from detectron2.modeling import build_model

from clipgap import Predictor, evaluate, export, load_config, train
from clipgap.cli import main
from clipgap.deploy.exporting import static_graph
from clipgap.deploy.exporting.pointwise import convert_linear_layers
from clipgap.detection.export_wrapper import DetectorExportWrapper
from clipgap.detection.modeling.dense.detector import DenseDetector
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import save_model
from clipgap.errors import UserError
from clipgap.runtimes.files import read_metadata
from clipgap.runtimes.sessions import open_session
from tests.classification_data import build_linear_config
from tests.dense_data import build_dense_config
from tests.helpers import get_error_message
from tests.tensorrt_operators import assert_tensorrt_compatible
from tests.test_export import (
    OTHER_CONFIG_BUILDERS,
    assert_same_detections,
    assert_same_label_map,
    assert_same_probabilities,
    generate_noise_image,
)

HEIGHT, WIDTH = 96, 160
FP32 = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32"]


@torch.no_grad()
def write_random_detector(directory, size):
    """Write a one-stage detector whose scores and boxes vary with the image."""
    overrides = f"INPUT.MAX_SIZE_TEST {WIDTH}  TEST.DETECTIONS_PER_IMAGE 20"
    cfg = build_dense_config(directory, overrides, size)
    torch.manual_seed(0)
    model = build_model(cfg)
    model.head.regressor.weight.normal_(std=0.1)
    if model.refiner:
        model.refiner.regressor.weight.normal_(std=0.1)
    model.head.classifier.projection.weight.normal_()
    for _ in range(5):  # Gives BatchNorm running statistics other than 0 and 1.
        model.train().predict_candidates(torch.rand(2, 3, HEIGHT, WIDTH) * 255)
    save_model(
        path := directory / "model.safetensors", cfg, model, {}, DataHistory({"daytime_clear"})
    )
    return path


@pytest.fixture(scope="module")
def nano_path(tmp_path_factory):
    return write_random_detector(tmp_path_factory.mktemp("nano"), "nano")


@pytest.fixture(scope="module")
def captured_graphs():
    return {}


@pytest.fixture(autouse=True)
def _capture_each_model_once(captured_graphs, monkeypatch):
    """`torch.export` takes seconds, and does not depend on the format or the precision."""
    capture = static_graph.capture_static_graph

    def capture_once(graph, size):
        if (key := (graph.cfg.MODEL.WEIGHTS, size)) not in captured_graphs:
            captured_graphs[key] = capture(graph, size)
        return copy.deepcopy(captured_graphs[key])

    monkeypatch.setattr(static_graph, "capture_static_graph", capture_once)


def count_convolutions(model):
    return sum(node.op_type == "Conv" for node in model.graph.node)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_same_as_model_file(weights, path, runtime):
    image = generate_noise_image(2 * WIDTH, 2 * HEIGHT - 20)
    expected = Predictor(weights, threshold=0, overrides=FP32)(image)
    actual = Predictor(path, threshold=0, runtime=runtime)(image)
    assert_same_detections(expected, actual.boxes, actual.scores, actual.classes)


@pytest.mark.parametrize(
    ("name", "runtime"), [("a.onnx", "onnxruntime"), ("a.onnx", "openvino"), ("a.xml", "openvino")]
)
def test_static_detector_matches_its_model_file(nano_path, tmp_path, name, runtime):
    path = export(nano_path, tmp_path / name, input_size=(HEIGHT, WIDTH))
    assert_same_as_model_file(nano_path, path, runtime)
    batch = np.random.default_rng(0).integers(256, size=(3, HEIGHT, WIDTH, 3), dtype=np.uint8)
    session = open_session(path, runtime)
    scores = [session.run(image[None])["scores"][0] for image in batch]
    np.testing.assert_allclose(session.run(batch)["scores"], scores, atol=1e-5)


def test_static_graph_has_folded_constants_and_no_local_path(nano_path, tmp_path):
    path = export(nano_path, tmp_path / "model.onnx", input_size=(HEIGHT, WIDTH))
    assert_tensorrt_compatible(path)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert not operators & {"BatchNormalization", "Div", "Gemm", "MatMul"}
    assert str(Path(__file__).parents[1]).encode() not in path.read_bytes()


@pytest.mark.parametrize("name", ["model.onnx", "model.xml"])
def test_fp16_halves_the_weights_and_keeps_fp32_outputs(nano_path, tmp_path, name):
    path = export(nano_path, tmp_path / name, precision="fp16")
    metadata = read_metadata(path)
    assert (metadata.precision, metadata.input_size) == ("fp16", (HEIGHT, WIDTH))
    assert max(x.stat().st_size for x in tmp_path.iterdir()) < 0.55 * nano_path.stat().st_size
    boxes = open_session(path).run(generate_noise_image(WIDTH, HEIGHT)[None])["boxes"]
    assert (boxes != boxes.astype(np.float16)).mean() > 0.9
    if name.endswith(".onnx"):
        assert_tensorrt_compatible(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.xml", "model.onnx"])
def test_int8_reports_the_accuracy_that_eval_measures(tmp_path, capsys, name):
    weights = train(build_linear_config(tmp_path / "run"))
    path = tmp_path / name
    main(["export", "--weights", str(weights), "--output", str(path), "--precision", "int8"])
    output = " ".join("".join(capsys.readouterr()).split())
    reported = re.findall(r"([\d.]+) in PyTorch, ([\d.]+) in int8", output)
    cfgs = (
        load_config(weights=x, overrides=["OUTPUT_DIR", tmp_path / x.suffix])
        for x in (weights, path)
    )
    fp32_scores, int8_scores = (
        [f"{x.score.value:.1f}" for x in evaluate(cfg).domains] for cfg in cfgs
    )
    assert reported and set(reported) <= set(zip(fp32_scores, int8_scores, strict=True))
    if name.endswith(".xml"):
        assert path.with_suffix(".bin").stat().st_size < 0.35 * weights.stat().st_size
    else:
        assert_tensorrt_compatible(path)
        kernels = [x for x in onnx.load(path).graph.initializer if len(x.dims) == 4]
        assert {x.data_type for x in kernels} == {onnx.TensorProto.INT8}


def test_int8_needs_training_images_or_data(nano_path, weather_directory, tmp_path, capsys):
    moved = shutil.move(weather_directory / "daytime_clear", tmp_path / "moved")
    output_directory = tmp_path / "out"
    args = ["export", "--weights", nano_path, "--output", output_directory / "model.xml"]
    args += ["--precision", "int8"]
    message = get_error_message(capsys, args)
    assert "training images" in message and "--data" in message
    assert not list(output_directory.iterdir())
    main([*map(str, args), "--data", f"day={moved}"])
    assert "mAP@0.5 on day" in "".join(capsys.readouterr())
    assert read_metadata(output_directory / "model.xml").precision == "int8"


def test_failed_verification_keeps_both_previous_files(nano_path, tmp_path, monkeypatch):
    export(nano_path, path := tmp_path / "model.xml")
    previous_files = read_files(tmp_path)
    assert previous_files.keys() == {"model.xml", "model.bin"}
    predict_candidates = DenseDetector.predict_candidates

    def predict_shifted_boxes(model, images):
        boxes, *other_outputs = predict_candidates(model, images)
        return boxes + 2, *other_outputs

    # The graph is already captured, so this changes only what it is compared with.
    monkeypatch.setattr(DenseDetector, "predict_candidates", predict_shifted_boxes)
    with pytest.raises(UserError, match="openvino in fp32 differs from PyTorch"):
        export(nano_path, path, threshold=0.5)
    assert read_files(tmp_path) == previous_files


def test_interrupted_replacement_leaves_no_mismatched_files(nano_path, tmp_path, monkeypatch):
    export(nano_path, path := tmp_path / "model.xml")
    replace = Path.replace

    def replace_or_interrupt(source, target):
        if target == path:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        export(nano_path, path, precision="fp16")
    assert read_files(tmp_path).keys() == {"model.bin"}
    assert read_metadata(export(nano_path, path)).precision == "fp32"


@pytest.mark.parametrize("name", ["model.xml", "model.bin"])
def test_export_keeps_a_user_file_with_either_name(nano_path, tmp_path, name):
    (tmp_path / name).write_text('<?xml version="1.0"?>\n<net name="the user\'s"></net>')
    user_files = read_files(tmp_path)
    with pytest.raises(UserError, match=f"{name} would be overwritten"):
        export(nano_path, tmp_path / "model.xml")
    assert read_files(tmp_path) == user_files


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.onnx", {"format": "openvino"}, r"must end in \.xml"),
        ("a.onnx", {"format": "tensorrt"}, "must be onnx or openvino"),
        ("a.onnx", {"precision": "bf16"}, "fp32, fp16, int8"),
        ("a.onnx", {"input_size": 640}, "a height and a width"),
        ("a.onnx", {"input_size": (64, 0)}, "a height and a width"),
        ("a.onnx", {"input_size": (360, 640)}, "multiples of 32, such as 384 640"),
        ("a.xml", {"data": {"day": "frames"}}, "--data has no effect"),
        ("a.xml", {"precision": "fp16", "overrides": ["INPUT.MIN_SIZE_TEST", 0]}, "--input-size"),
    ],
)
def test_export_raises_for_invalid_options(nano_path, tmp_path, name, options, message):
    with pytest.raises(UserError, match=message):
        export(nano_path, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [["--precision", "int8"], ["--input-size", 64, 64]])
def test_two_stage_detector_has_no_static_graph(detector_path, tmp_path, capsys, options):
    args = ["export", "--weights", detector_path, "--output", tmp_path / "model.xml", *options]
    assert "static graph, which ClipRCNN" in get_error_message(capsys, args)


def test_wrapper_that_overrides_forward_inherits_no_static_graph(nano_path):
    class DoubledBoxes(DetectorExportWrapper):
        def forward(self, image):
            boxes, *other_outputs = super().forward(image)
            return 2 * boxes, *other_outputs

    predictor = Predictor(nano_path, overrides=FP32)
    assert DetectorExportWrapper(predictor.cfg, predictor.model).build_static_graph()
    assert DoubledBoxes(predictor.cfg, predictor.model).build_static_graph() is None


@pytest.mark.slow
def test_model_that_fixes_the_batch_size_is_refused_by_name(nano_path, tmp_path, monkeypatch):
    monkeypatch.setattr(DenseDetector, "predict_candidates", lambda _, x: (x * len(x),) * 3)
    with pytest.raises(UserError, match="cannot capture DenseDetector"):
        export(nano_path, tmp_path / "model.onnx", input_size=(32, 32))


@pytest.mark.slow
def test_static_vit_detector_matches_its_model_file(tmp_path):
    weights = write_random_detector(tmp_path, "small")
    path = export(weights, tmp_path / "model.onnx", input_size=(HEIGHT, WIDTH))
    assert_tensorrt_compatible(path)
    for runtime in ("onnxruntime", "openvino"):
        assert_same_as_model_file(weights, path, runtime)
    for name in ("int8.onnx", "int8.xml"):
        export(weights, tmp_path / name, precision="int8")
    assert_tensorrt_compatible(tmp_path / "int8.onnx")
    # In fp32, the convolutions that replace the linear layers for OpenVINO change nothing.
    onnx.save(converted := convert_linear_layers(onnx.load(path)), tmp_path / "converted.onnx")
    # Both blocks and the refiner have 4 linear layers each.
    assert count_convolutions(converted) == count_convolutions(onnx.load(path)) + 3 * 4
    assert_same_as_model_file(weights, tmp_path / "converted.onnx", "openvino")


@pytest.mark.slow
def test_static_segmenter_matches_its_model_file(segmenter_path, tmp_path):
    path = export(segmenter_path, tmp_path / "model.onnx", input_size=(48, 67))
    assert_tensorrt_compatible(path)
    image = generate_noise_image(67, 48)
    expected = Predictor(segmenter_path, overrides=FP32)(image)
    for runtime in ("onnxruntime", "openvino"):
        outputs = open_session(path, runtime).run(image[None])
        assert_same_label_map(expected, outputs["labels"][0], outputs["scores"][0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["applenet", "leave_one_out", "zero_shot"])
def test_static_classifier_matches_its_model_file(tmp_path, name):
    weights = train(OTHER_CONFIG_BUILDERS[name](tmp_path))
    path = export(weights, tmp_path / "model.xml")
    image = generate_noise_image(67, 50)
    expected = Predictor(weights, overrides=FP32)(image)
    assert_same_probabilities(expected, Predictor(path)(image).probabilities)
    size = read_metadata(path).input_size
    assert_tensorrt_compatible(export(weights, tmp_path / "model.onnx", input_size=size))
