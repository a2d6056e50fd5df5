"""Capturing a static graph with `torch.export`, and folding its constants."""

import sys
import warnings
from typing import Any

import onnx
import torch
from onnxscript import ir, optimizer

from clipgap.engine.export_wrapper import StaticGraph
from clipgap.errors import UserError
from clipgap.runtimes.metadata import STATIC_INPUT
from clipgap.utils.log_filters import suppress_logs

OPSET_VERSION = 20  # The first with Gelu.


def capture_static_graph(graph: StaticGraph, size: tuple[int, int]) -> onnx.ModelProto:
    """Export `graph` for inputs [batch, *`size`, 3]."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), suppress_logs():
        model = _capture(graph, size)
        _unshare_weights(model.graph)
        # By default, only small tensors are folded, which excludes the weights.
        optimizer.optimize(model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
    _fold_normalization(model.graph)
    _read_shapes_after_cast(model.graph)
    optimizer.remove_unused_nodes(model)
    for node in model.graph:
        node.metadata_props.clear()  # They hold stack traces, with the paths of source files.
    return ir.to_proto(model)


def _capture(graph: StaticGraph, size: tuple[int, int]) -> ir.Model:
    images = torch.zeros(2, *size, 3, dtype=torch.uint8)  # A batch of 1 would fix that axis.
    graph(images[:1])  # Caches class embeddings and indices, which then export as constants.
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    try:
        # Given the module instead, `torch.onnx.export` would fix the batch axis without an error.
        program = torch.onnx.export(
            torch.export.export(graph, (images,), dynamic_shapes=dynamic_shapes),
            opset_version=OPSET_VERSION,
            input_names=[STATIC_INPUT],
            output_names=list(graph.output_names),
            dynamic_shapes=dynamic_shapes,
            optimize=False,
            verbose=False,
        )
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"torch.export cannot capture {graph.cfg.MODEL.META_ARCHITECTURE} as a static graph "
            f"with a batch axis. Export it to ONNX in fp32 without --input-size. {reason}"
        ) from error
    assert program is not None
    return program.model


def _unshare_weights(graph: ir.Graph) -> None:
    """Copy the weights that several convolutions share, so that each absorbs its own BatchNorm."""
    for conv in [node for node in graph if node.op_type == "Conv"]:
        weight = conv.inputs[1]
        if weight and weight.is_initializer() and len(weight.uses()) > 1:
            _set_constant_input(graph, conv, 1, _get_constant(weight))


def _fold_normalization(graph: ir.Graph) -> None:
    """Fold `(pixels - mean) / std` into the weights and biases of the convolutions that read it.

    A convolution with padding still reads `pixels - mean`, because its padding is 0 there.
    """
    for conv in [node for node in graph if node.op_type == "Conv"]:
        path = _list_producers(conv)
        if [node.op_type for node in path] != ["Div", "Sub", "Transpose", "Cast"]:
            continue
        std, mean, weight, *bias = (
            _get_constant(value)
            for value in (path[0].inputs[1], path[1].inputs[1], *conv.inputs[1:])
        )
        if std is None or mean is None or weight is None or weight.shape[1] != 3:
            continue
        constants, source = [weight / std, *bias], path[1]
        if not any(conv.attributes.get_ints("pads", ())):
            offsets = (constants[0] * mean).sum(axis=(1, 2, 3))
            constants, source = [constants[0], sum(bias) - offsets], path[2]
        conv.resize_inputs(1 + len(constants))
        conv.replace_input_with(0, source.outputs[0])
        for index, array in enumerate(constants, 1):
            _set_constant_input(graph, conv, index, array)


def _read_shapes_after_cast(graph: ir.Graph) -> None:
    """TensorRT's Shape does not take the uint8 input, so give it the input's fp32 copy."""
    readers = graph.inputs[0].consumers()
    cast = next(node for node in readers if node.op_type == "Cast")
    for node in readers:
        if node.op_type == "Shape":
            node.replace_input_with(0, cast.outputs[0])
    graph.sort()


def _set_constant_input(graph: ir.Graph, node: ir.Node, index: int, array: Any) -> None:
    name = f"{node.name}.{index}.{len(graph.initializers)}"
    tensor = ir.tensor(array, name=name)
    graph.register_initializer(value := ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    node.replace_input_with(index, value)


def _list_producers(node: ir.Node) -> list[ir.Node]:
    """Follow first inputs back from `node`, and return the nodes up to the graph's input."""
    producers = []
    while node.inputs and node.inputs[0] and (producer := node.inputs[0].producer()):
        producers.append(node := producer)
    return producers


def _get_constant(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
