"""The ONNX graphs that TensorRT 10.15 accepts, by docs/operators.md in onnx-tensorrt."""

import onnx
from onnx import TensorProto, numpy_helper

# The supported operators that a network could plausibly use.
SUPPORTED_OPERATORS = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv
    DequantizeLinear Div Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool Greater GridSample HardSigmoid HardSwish Identity IsNaN LayerNormalization
    Less MatMul Max MaxPool Min Mul Neg Not Pad Pow QuantizeLinear Range ReduceL2 ReduceMax
    ReduceMean ReduceSum Relu Reshape Resize Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tile
    TopK Transpose Unsqueeze Where
"""
OPSET_VERSIONS, TOPK_LIMIT = range(9, 25), 3840
RESIZE_ATTRIBUTES = {
    "mode": (b"nearest", b"linear"),
    "coordinate_transformation_mode": (
        *(b"half_pixel", b"pytorch_half_pixel", b"asymmetric", b"align_corners"),
    ),
    "keep_aspect_ratio_policy": (b"stretch",),
    "antialias": (0,),
}


def assert_tensorrt_compatible(path):
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    assert not model.functions and {node.domain for node in graph.node} == {""}
    assert all(x.version in OPSET_VERSIONS for x in model.opset_import if not x.domain)
    assert {node.op_type for node in graph.node} <= set(SUPPORTED_OPERATORS.split())

    constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    types = {x.name: x.data_type for x in graph.initializer}
    types |= {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    boundary_names = {x.name for x in (*graph.input, *graph.output)}
    internal_types = {kind for name, kind in types.items() if name not in boundary_names}
    assert not internal_types & {TensorProto.UINT8, TensorProto.DOUBLE}
    for node in graph.node:
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        assert node.op_type == "Cast" or graph.input[0].name not in node.input
        match node.op_type:
            case "TopK":
                assert constants[node.input[1]] < TOPK_LIMIT and attributes.get("sorted", 1)
            case "QuantizeLinear" | "DequantizeLinear":
                assert not any(constants[name].any() for name in node.input[2:])
            case "Resize":
                for name, values in RESIZE_ATTRIBUTES.items():
                    assert attributes.get(name, values[0]) in values
            case "MaxPool" | "LayerNormalization":
                assert len(list(filter(None, node.output))) == 1
            case "ReduceL2" | "ReduceMax" | "ReduceMean" | "ReduceSum" | "Squeeze" | "Unsqueeze":
                assert all(name in constants for name in node.input[1:])

    # Only the batch axis is dynamic.
    for value in (*graph.input, *graph.output):
        batch_axis, *other_axes = value.type.tensor_type.shape.dim
        assert batch_axis.dim_param and all(axis.dim_value for axis in other_axes)
