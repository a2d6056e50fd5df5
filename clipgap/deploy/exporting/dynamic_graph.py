"""Tracing the dynamic graph, which takes one image of any size, to ONNX."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch.onnx import symbolic_helper

from clipgap.engine.export_wrapper import ExportWrapper
from clipgap.runtimes.metadata import DYNAMIC_INPUT

OPSET_VERSION = 18


def trace_dynamic_graph(wrapper: ExportWrapper, image: np.ndarray) -> onnx.ModelProto:
    """Export by tracing, because `torch.export` cannot capture detectron2's proposal code."""
    example_input = torch.from_numpy(image)
    shapes = {DYNAMIC_INPUT: ("height", "width", 3), **wrapper.output_axes}
    dynamic_axes = {
        name: {index: axis for index, axis in enumerate(shape) if type(axis) is str}
        for name, shape in shapes.items()
    }
    buffer: Any = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        # The tracer warns about sizes recorded as constants. Verification would detect those.
        warnings.simplefilter("ignore")
        wrapper(example_input)  # Caches the derived weights, so that they are traced as constants.
        for name, symbolic in _SYMBOLIC_FUNCTIONS.items():
            torch.onnx.register_custom_op_symbolic(f"aten::{name}", symbolic, OPSET_VERSION)
        torch.onnx.export(
            wrapper,
            (example_input,),
            buffer,
            dynamo=False,
            training=torch.onnx.TrainingMode.PRESERVE,  # Setting a mode would clear that cache.
            opset_version=OPSET_VERSION,
            input_names=[DYNAMIC_INPUT],
            output_names=list(wrapper.output_axes),
            dynamic_axes=dynamic_axes,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for output in model.graph.output:
        dims = output.type.tensor_type.shape.dim
        del dims[:]
        for axis in shapes[output.name]:
            dims.add(**{"dim_param" if type(axis) is str else "dim_value": axis})
    return model


def _emit_matrix_transpose(graph: Any, x: Any) -> Any:
    *batch_axes, row_axis, column_axis = range(x.type().dim())
    return graph.op("Transpose", x, perm_i=[*batch_axes, column_axis, row_axis])


def _emit_unflatten(graph: Any, x: Any, axis: Any, sizes: Any) -> Any:
    """Emit `unflatten` with dynamic sizes. PyTorch's symbolic hard-codes the example's sizes."""
    axis_index, shape = symbolic_helper._get_const(axis, "i", "dim"), graph.op("Shape", x)
    leading_sizes, trailing_sizes = (
        graph.op("Slice", shape, *(graph.op("Constant", value_t=torch.tensor([n])) for n in bounds))
        for bounds in ((0, axis_index), (axis_index + 1, 99))
    )
    new_shape = graph.op("Concat", leading_sizes, sizes, trailing_sizes, axis_i=0)
    return graph.op("Reshape", x, new_shape)


@symbolic_helper.parse_args("v", "v", "v", "is", "is", "is")
def _emit_col2im(
    graph: Any, x: Any, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    """Emit `col2im` with a dynamic `size`. PyTorch's symbolic requires a constant one."""
    return graph.op(
        "Col2Im", x, size, kernel, dilations_i=dilation, pads_i=padding * 2, strides_i=stride
    )


# For the operators that the exporter does not support, or supports only with static sizes.
_SYMBOLIC_FUNCTIONS: dict[str, Any] = {
    "mT": _emit_matrix_transpose,
    "unflatten": _emit_unflatten,
    "col2im": _emit_col2im,
}
