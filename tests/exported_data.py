"""Small hand-written graphs with the interface of exported files, whose results are obvious."""

import numpy as np
import onnx
import onnx.parser
from safetensors import safe_open

from clipgap.runtimes.metadata import (
    ClassificationSettings,
    DetectionSettings,
    ExportMetadata,
    SegmentationSettings,
)

HEIGHT, WIDTH = 64, 96
COLOR_CLASSES = ["red", "green", "blue"]
DETECTION_SETTINGS = DetectionSettings(
    min_size=54,
    max_size=96,
    score_threshold=0.2,
    nms_threshold=0.5,
    max_detections=10,
    suggested_threshold=0.7,
    pad_value=114,
)
SETTINGS = {
    "detection": DETECTION_SETTINGS,
    "classification": ClassificationSettings(resampling=2, full_image=False),
    "segmentation": SegmentationSettings(inference_size=[54]),
}
# The bounding box [1, 4] of the pixels of `batch` [1, H, W, 3] that have a value over 127.
_FIND_BOX = """
    values = Cast<to=1>(batch)
    limit = Constant<value_float=127.0>()
    is_bright = Greater(values, limit)
    mask = Cast<to=1>(is_bright)
    axes_y = Constant<value_ints=[1, 3]>()
    axes_x = Constant<value_ints=[2, 3]>()
    columns = ReduceMax<keepdims=0>(mask, axes_y)
    rows = ReduceMax<keepdims=0>(mask, axes_x)
    x0 = ArgMax<axis=1>(columns)
    y0 = ArgMax<axis=1>(rows)
    x1 = ArgMax<axis=1, select_last_index=1>(columns)
    y1 = ArgMax<axis=1, select_last_index=1>(rows)
    corners = Concat<axis=1>(x0, y0, x1, y1)
    real_corners = Cast<to=1>(corners)
    ends = Constant<value_floats=[0.0, 0.0, 1.0, 1.0]>()
    box = Add(real_corners, ends)
"""
_STATIC_INPUT = f"uint8[N, {HEIGHT}, {WIDTH}, 3] images"
# Each detector reports that box several times, with other scores and classes.
GRAPHS = {
    ("detection", "static"): f"""
        g ({_STATIC_INPUT}) => (float[N, 4, 4] boxes, float[N, 4] scores, int64[N, 4] classes) {{
        batch = Identity(images) {_FIND_BOX}
        shape = Constant<value_ints=[1, 4, 4]>()
        boxes = Expand(box, shape)
        scores = Constant<value=float[1, 4] {{0.9, 0.8, 0.6, 0.1}}>()
        classes = Constant<value=int64[1, 4] {{0, 0, 1, 2}}>() }}""",
    ("detection", "dynamic"): f"""
        g (uint8[H, W, 3] image) => (float[D, 4] boxes, float[D] scores, int64[D] classes)
        <float threshold = {{0.2}}> {{
        first_axis = Constant<value_ints=[0]>()
        batch = Unsqueeze(image, first_axis) {_FIND_BOX}
        shape = Constant<value_ints=[3, 4]>()
        all_boxes = Expand(box, shape)
        max_scores = Constant<value_floats=[0.9, 0.6, 0.1]>()
        has_object = ReduceMax<keepdims=0>(mask)
        all_scores = Mul(max_scores, has_object)
        all_classes = Constant<value_ints=[0, 1, 2]>()
        is_kept = Greater(all_scores, threshold)
        boxes = Compress<axis=0>(all_boxes, is_kept)
        scores = Compress<axis=0>(all_scores, is_kept)
        classes = Compress<axis=0>(all_classes, is_kept) }}""",
    ("classification", "static"): f"""
        g ({_STATIC_INPUT}) => (float[N, 3] probabilities) {{
        values = Cast<to=1>(images)
        axes = Constant<value_ints=[1, 2]>()
        means = ReduceMean<keepdims=0>(values, axes)
        probabilities = LpNormalization<p=1>(means) }}""",
    ("segmentation", "static"): f"""
        g ({_STATIC_INPUT}) => (uint8[N, {HEIGHT}, {WIDTH}] labels) {{
        values = Cast<to=1>(images)
        indices = ArgMax<axis=3, keepdims=0>(values)
        labels = Cast<to=2>(indices) }}""",
}


def build_graph(task="detection", graph="static", model_path=None, **metadata):
    """Return an ONNX model. With `model_path`, it poses as an export of that model file."""
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(header + GRAPHS[task, graph])
    defaults = {"task": task, "classes": COLOR_CLASSES, "settings": SETTINGS[task]}
    if graph == "static":
        defaults["input_size"] = HEIGHT, WIDTH
    if model_path:
        with safe_open(model_path, "np") as file:
            defaults["model"] = file.metadata()
    ExportMetadata(**defaults | metadata).write_to_onnx(model)
    return model


def write_graph(path, *args, **options):
    """Write `build_graph` as an .onnx file, or as an OpenVINO IR if `path` ends in .xml."""
    model = build_graph(*args, **options)
    if path.suffix.lower() == ".onnx":
        onnx.save(model, path, format="protobuf")
        return path
    import openvino

    ir_model = openvino.Core().read_model(model.SerializeToString())
    entries = {entry.key: entry.value for entry in model.metadata_props}
    ExportMetadata.from_entries(entries, path).write_to_openvino(ir_model)
    openvino.save_model(ir_model, path, compress_to_fp16=False)
    return path


def draw_white_box(width, height, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return pixels
