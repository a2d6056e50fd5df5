"""Rewriting a transformer's linear layers as 1×1 convolutions, ahead of int8 in OpenVINO.

Without VNNI, OpenVINO's int8 convolution is twice as fast as fp32, but its matrix product is not.
"""

from typing import Any

import numpy as np
import onnx
from onnxscript import ir, rewriter
from onnxscript.rewriter.pattern import RewriteRule


def convert_linear_layers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with a convolution for each linear layer on tokens [N, T, C]."""
    rules = [
        RewriteRule(_match_mlp, _emit_mlp, _is_applied_to_tokens),
        RewriteRule(_match_linear, _emit_linear, _is_applied_to_tokens),
    ]
    converted = ir.from_proto(model)
    for rule in rules:
        rewriter.rewrite(converted, [rule])
    return ir.to_proto(converted)


def _match_linear(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    return op.Add(op.MatMul(x, weight), bias)


def _match_mlp(op: Any, x: Any, weight: Any, bias: Any, weight_2: Any, bias_2: Any) -> Any:
    return _match_linear(op, op.Gelu(_match_linear(op, x, weight, bias)), weight_2, bias_2)


def _is_applied_to_tokens(context: Any, x: Any, **constants: Any) -> bool:
    return len(x.shape or ()) == 3 and all(
        value.const_value is not None and len(value.shape) == (2 if "weight" in name else 1)
        for name, value in constants.items()
    )


def _emit_linear(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    return _to_tokens(op, _convolve(op, _to_feature_map(op, x), weight, bias))


def _emit_mlp(op: Any, x: Any, weight: Any, bias: Any, weight_2: Any, bias_2: Any) -> Any:
    """The hidden layer stays a feature map, so that its convolution absorbs the activation."""
    hidden = op.Gelu(_convolve(op, _to_feature_map(op, x), weight, bias))
    return _to_tokens(op, _convolve(op, hidden, weight_2, bias_2))


def _convolve(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    kernel = np.ascontiguousarray(weight.const_value.numpy().T)[:, :, None, None]
    return op.Conv(x, op.Constant(value=ir.tensor(kernel)), bias)


def _to_feature_map(op: Any, tokens: Any) -> Any:
    return op.Transpose(op.Unsqueeze(tokens, op.Constant(value_ints=[1])), perm=[0, 3, 1, 2])


def _to_tokens(op: Any, x: Any) -> Any:
    return op.Squeeze(op.Transpose(x, perm=[0, 2, 3, 1]), op.Constant(value_ints=[1]))
