"""Loading exported files: metadata, runtime selection, telemetry and bad files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipgap import Predictor
from clipgap.errors import UserError
from clipgap.runtimes.files import read_metadata
from clipgap.runtimes.metadata import ExportMetadata
from clipgap.runtimes.sessions import open_session
from tests.exported_data import DETECTION_SETTINGS, build_graph, draw_white_box, write_graph

IMAGE = draw_white_box(96, 54, (10, 20, 50, 40))
JSON_VALUES = st.sampled_from(
    [None, True, -1, 0, 0.5, "", "x", [], [0], [1, 2, 3], ["a"], {"a": 1}]
)


@pytest.mark.parametrize("name", ["a.onnx", "A.ONNX", "a.xml"])
def test_metadata_round_trips(name, tmp_path):
    values = {"classes": ['a "<&\n\t b', "汽车", "\udcff"], "model": {"config": '{"a":  1}'}}
    expected = ExportMetadata(
        task="detection", input_size=(64, 96), settings=DETECTION_SETTINGS, **values
    )
    assert read_metadata(write_graph(tmp_path / name, **values)) == expected


@given(st.data())
def test_corrupt_metadata_is_parsed_or_raises_user_error(data):
    entries = {entry.key: entry.value for entry in build_graph().metadata_props}
    export = json.loads(entries["export"])
    node = data.draw(st.sampled_from([export, export["settings"]]))
    node[data.draw(st.sampled_from(sorted(node)))] = data.draw(JSON_VALUES)
    try:
        metadata = ExportMetadata.from_entries(entries | {"export": json.dumps(export)}, Path("x"))
    except UserError as error:
        assert str(error).startswith("x has ")
    else:
        assert metadata.graph == export["graph"]


def test_runtime_is_the_fastest_installed_one(tmp_path, monkeypatch):
    onnx_path, ir_path = write_graph(tmp_path / "a.onnx"), write_graph(tmp_path / "a.xml")
    assert Predictor(onnx_path).runtime == Predictor(ir_path).runtime == "openvino"
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert Predictor(onnx_path).runtime == "onnxruntime"
    with pytest.raises(UserError, match="needs openvino, which is not installed"):
        Predictor(ir_path)


def test_openvino_computes_in_fp32_on_any_cpu(tmp_path, monkeypatch):
    import openvino

    compile_model, hints = openvino.Core.compile_model, []

    def record_and_compile(core, model, device, properties):
        hints.append(properties["INFERENCE_PRECISION_HINT"])
        return compile_model(core, model, device, properties)

    monkeypatch.setattr(openvino.Core, "compile_model", record_and_compile)
    open_session(write_graph(tmp_path / "a.xml"))
    assert hints == ["f32"]


def test_detector_of_an_earlier_release_runs_only_in_onnxruntime(tmp_path):
    model = build_graph(graph="dynamic")
    del model.metadata_props[3:]
    onnx.save(model, tmp_path / "a.onnx")
    predictor = Predictor(tmp_path / "a.onnx")
    assert predictor.runtime == "onnxruntime" and predictor(IMAGE).names == ["red", "green"]
    predictor.threshold = 0
    assert predictor(IMAGE).boxes.tolist() == [[10, 20, 50, 40]] * 3
    with pytest.raises(UserError, match="earlier release"):
        Predictor(tmp_path / "a.onnx", runtime="openvino")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx", None, "There is no exported file"),
        ("a.onnx", b"", "was not written by `clipgap export`"),
        ("a.onnx", b"not a model", "is not an ONNX file"),
        ("a.xml", b"<net><", "is not an OpenVINO file"),
        ("a.xml", b"<annotation/>", "root element is <annotation>"),
        ("a.xml", b"<net/>", r"needs its weights in .*a\.bin"),
    ],
)
def test_foreign_file_raises(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error_info:
        Predictor(tmp_path / name)
    assert str(tmp_path / name) in str(error_info.value)


def test_truncated_weights_raise(tmp_path):
    path = write_graph(tmp_path / "a.xml")
    path.with_suffix(".bin").write_bytes(bytes(5))
    with pytest.raises(UserError, match=r"openvino cannot load .*a\.xml"):
        Predictor(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"settings": None}, "cannot interpret"),
        ({"classes": ["only"]}, "more classes than the 1"),
        ({"input_size": (32, 32)}, "cannot (load|run)"),
    ],
)
def test_metadata_that_contradicts_the_graph_raises(metadata, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Predictor(write_graph(tmp_path / "a.onnx", **metadata), runtime="onnxruntime")(IMAGE).names  # noqa: B018


@pytest.mark.parametrize("location", ["initializer", "attribute", "subgraph", "function"])
def test_external_data_is_rejected(location, tmp_path):
    (tmp_path / "outside").write_bytes(np.float32(1).tobytes())
    tensor = onnx.TensorProto(name="x", data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../outside")
    model, node = build_graph(), onnx.helper.make_node("Constant", [], ["y"], value=tensor)
    if location == "initializer":
        model.graph.initializer.append(tensor)
    elif location == "subgraph":
        model.graph.node[0].attribute.add(name="body").g.node.append(node)
    else:
        (model.graph if location == "attribute" else model.functions.add()).node.append(node)
    (path := tmp_path / "models/a.onnx").parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match="external data"):
        Predictor(path)


def test_custom_operator_raises(tmp_path):
    model = build_graph()
    model.opset_import.add(domain="example", version=1)
    model.graph.node[0].domain = "example"
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(UserError, match=r"cannot load .*a\.onnx"):
        Predictor(tmp_path / "a.onnx")


TELEMETRY_SCRIPT = """
from unittest import mock
import clipgap

with mock.patch("openvino_telemetry.main.TelemetrySender") as sender_class:
    import nncf, openvino
    from nncf.telemetry import telemetry

    telemetry.send_event("category", "action", "label", force_send=True)
assert sender_class.called and not sender_class.return_value.send.called
"""


@pytest.mark.slow
def test_openvino_and_nncf_send_no_event(tmp_path):
    environment = {"HOME": tmp_path, "PYTHONPATH": Path(__file__).parents[1], "PATH": os.defpath}
    subprocess.run([sys.executable, "-c", TELEMETRY_SCRIPT], env=environment, check=True)
    assert not (tmp_path / "intel").exists()
