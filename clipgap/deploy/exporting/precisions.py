"""Converting a static graph to fp16 or int8.

A graph's head stays in fp32: its last convolutions or matrix products, and everything after them.
Rounding there would move boxes and tie scores, and the head takes little of the time.
"""

import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clipgap.runtimes.metadata import STATIC_INPUT
from clipgap.utils.log_filters import suppress_logs

if TYPE_CHECKING:
    import openvino

# The types of the operators that do most of the arithmetic, in ONNX and in OpenVINO.
HEAVY_OPERATORS = {"Conv", "Gemm", "MatMul", "Convolution", "GroupConvolution"}
FLOAT, FLOAT16, MAX_FP16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, 65504
SMOOTH_QUANT_ALPHA = 0.6  # The fraction of an outlier's scale that moves into the weights.

type Node = tuple[str, str, list[str]]  # Its name, its type and the names of its producers.


def convert_to_fp16(model: onnx.ModelProto) -> None:
    """Compute in fp16, except in the head. The inputs and outputs keep their types.

    onnxruntime's converter would also round to fp16 between each two operators of the head.
    """
    graph, head = model.graph, set(_find_head(_list_onnx_nodes(model)))
    constants = {x.name: x for x in graph.initializer if x.data_type == FLOAT}
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    float_names = {x.name for x in values if x.type.tensor_type.elem_type == FLOAT}
    nodes, copies, fp16_names = [], {}, set()
    for node in graph.node:
        is_head = node.name in head
        for index, name in enumerate(node.input):
            if is_head and name in fp16_names:
                node.input[index] = cast_name = f"{node.name}.{index}.fp32"
                nodes.append(helper.make_node("Cast", [name], [cast_name], cast_name, to=FLOAT))
            elif not is_head and name in constants and node.op_type != "Resize":  # Its scales.
                node.input[index] = copy_name = f"{name}.fp16"
                array = numpy_helper.to_array(constants[name]).clip(-MAX_FP16, MAX_FP16)
                copies[name] = numpy_helper.from_array(array.astype(np.float16), copy_name)
        if not is_head:
            fp16_names.update(float_names.intersection(node.output))
            if node.op_type == "Cast" and node.output[0] in float_names:
                next(x for x in node.attribute if x.name == "to").i = FLOAT16
        nodes.append(node)
    used_names = {name for node in nodes for name in node.input}
    initializers = [x for x in (*graph.initializer, *copies.values()) if x.name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))


def quantize(model: onnx.ModelProto | openvino.Model, batches: Sequence[np.ndarray]) -> Any:
    """Return `model` in int8, except its head. `batches` are calibration inputs [1, H, W, 3]."""
    with suppress_logs():  # It imports a part of PyTorch that warns if there is no CUDA.
        import nncf

    is_onnx = isinstance(model, onnx.ModelProto)
    nodes = _list_onnx_nodes(model) if is_onnx else _list_openvino_nodes(model)
    float_nodes = _find_head(nodes)
    kinds = {kind for name, kind, _ in nodes if name not in float_nodes}
    is_transformer = "Softmax" in kinds and not kinds.isdisjoint({"LayerNormalization", "MVN"})
    float_nodes += _find_attention_products(nodes)
    float_nodes += _find_batched_weight_products(model) if is_onnx else []
    alphas = nncf.AdvancedSmoothQuantParameters(
        matmul=SMOOTH_QUANT_ALPHA, convolution=-1 if is_onnx else SMOOTH_QUANT_ALPHA
    )
    presets = nncf.QuantizationPreset
    nncf.set_log_level(logging.ERROR)
    with redirect_stdout(StringIO()):  # NNCF's progress bars.
        quantized: Any = nncf.quantize(
            model,
            nncf.Dataset([{STATIC_INPUT: batch} for batch in batches]),
            # TensorRT needs symmetric activations, which only PERFORMANCE has.
            preset=presets.PERFORMANCE if is_onnx else presets.MIXED,
            subset_size=len(batches),
            # This applies SmoothQuant, and keeps the residual stream and LayerNorm in fp32.
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            ignored_scope=nncf.Scope(names=float_nodes, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights overflow.
                overflow_fix=nncf.OverflowFix.ENABLE,
                smooth_quant_alphas=alphas,
            ),
        )
    if is_onnx:
        _convert_activations_to_int8(quantized.graph)
    return quantized


def _find_attention_products(nodes: Sequence[Node]) -> list[str]:
    """Return the products before and after each Softmax, which are no faster in int8."""
    producers = {name: inputs for name, kind, inputs in nodes if kind == "Softmax"}
    scores = {name for inputs in producers.values() for name in inputs}
    return [
        name
        for name, kind, inputs in nodes
        if kind == "MatMul" and (name in scores or producers.keys() & inputs)
    ]


def _find_batched_weight_products(model: Any) -> list[str]:
    """Return the products with a stack of weight matrices, which onnxruntime cannot run in int8."""
    stacks = {x.name for x in model.graph.initializer if len(x.dims) > 2}
    return [x.name for x in model.graph.node if x.op_type == "MatMul" and stacks & {*x.input}]


def _convert_activations_to_int8(graph: onnx.GraphProto) -> None:
    """Give each activation the form that TensorRT needs: signed, with one scale for the tensor.

    NNCF makes a non-negative one uint8, and a depthwise convolution's input per-channel.
    """
    constants = {x.name: x for x in graph.initializer}
    quantizers = [x for x in graph.node if x.op_type == "QuantizeLinear"]
    for scale_name, zero_name in {tuple(x.input[1:]) for x in quantizers}:
        scale, zero_point = constants[scale_name], constants[zero_name]
        factor = np.float32(255 / 127 if zero_point.data_type == onnx.TensorProto.UINT8 else 1)
        max_scale = np.array(factor * numpy_helper.to_array(scale).max())
        scale.CopyFrom(numpy_helper.from_array(max_scale, scale_name))
        zero_point.CopyFrom(numpy_helper.from_array(np.array(0, np.int8), zero_name))
    del graph.value_info[:]  # It has the previous types.


def _find_head(nodes: Sequence[Node]) -> list[str]:
    """Return the `nodes`, which are sorted topologically, that feed none of HEAVY_OPERATORS.

    Operators after a TopK do not count: they refine the selected boxes, in pixel coordinates.
    """
    body: set[str] = set()
    selected: set[str] = set()
    for name, kind, producers in nodes:
        if kind == "TopK" or not selected.isdisjoint(producers):
            selected.add(name)
    for name, kind, producers in reversed(nodes):
        if name in body or (kind in HEAVY_OPERATORS and name not in selected):
            body.update(producers)
    return [name for name, *_ in nodes if name not in body]


def _list_onnx_nodes(model: Any) -> list[Node]:
    producers = {output: node.name for node in model.graph.node for output in node.output}
    return [
        (node.name, node.op_type, [producers[name] for name in node.input if name in producers])
        for node in model.graph.node
    ]


def _list_openvino_nodes(model: Any) -> list[Node]:
    return [
        (
            node.friendly_name,
            node.get_type_name(),
            [x.node.friendly_name for x in node.input_values()],
        )
        for node in model.get_ordered_ops()
    ]
