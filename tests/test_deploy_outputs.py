"""`predict`, `export` and `import-weights` replace only clipgap's files, one run at a time."""

import json
import shutil

import pytest
from PIL import Image

from clipgap.utils.output_directory import lock_directory, lock_file
from tests.helpers import get_error_message
from tests.test_predict import build_predict_command, run_predict
from tests.video_data import draw_frame, write_video

OUTPUT_FILES = (
    *("predictions.json", "pictures/photo.jpg", "pictures/drive.mp4"),
    *("label_maps/photo.png", "label_maps/drive.frames/000001.png"),
)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_video(directory / "drive.mkv", range(2))
    Image.fromarray(draw_frame(0)).save(directory / "photo.png")
    return directory


@pytest.fixture(scope="module")
def previous_output(segmenter_path, input_directory, tmp_path_factory):
    run_predict(segmenter_path, directory := tmp_path_factory.mktemp("output"), input_directory)
    return directory


@pytest.fixture
def output_directory(previous_output, tmp_path):
    return shutil.copytree(previous_output, tmp_path / "out")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_unsigned_file(path):
    if path.suffix == ".json":
        path.write_text(json.dumps({"classes": ["cat"], "images": ["a.jpg"]}))
    elif path.suffix == ".mp4":
        write_video(path)
    else:
        Image.fromarray(draw_frame(1)).save(path)


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_predict_does_not_overwrite_a_user_file(
    segmenter_path, input_directory, output_directory, capsys, name
):
    write_unsigned_file(output_directory / name)
    original_files = read_files(output_directory)
    command = build_predict_command(segmenter_path, output_directory, input_directory)
    assert f"{name} would be overwritten" in get_error_message(capsys, command)
    assert read_files(output_directory) == original_files


def test_predict_overwrites_outputs_that_the_last_run_did_not_list(
    segmenter_path, input_directory, output_directory
):
    write_unsigned_file(user_path := output_directory / "pictures/holiday.jpg")
    original_content = user_path.read_bytes()
    assert not run_predict(segmenter_path, output_directory, input_directory / "photo.png")[
        "videos"
    ]
    assert run_predict(segmenter_path, output_directory, input_directory)["videos"]
    assert user_path.read_bytes() == original_content


def test_predict_overwrites_unsigned_outputs_of_an_earlier_release(
    segmenter_path, input_directory, output_directory
):
    for name in OUTPUT_FILES[1:]:
        write_unsigned_file(output_directory / name)
    listing = output_directory / "predictions.json"
    listing.write_text(listing.read_text().replace('"generator": "Written by clipgap", ', ""))
    assert "generator" in run_predict(segmenter_path, output_directory, input_directory)


def test_predict_exits_before_writing_when_output_directory_is_locked(
    segmenter_path, input_directory, output_directory, capsys
):
    command = build_predict_command(segmenter_path, output_directory, input_directory)
    with lock_directory(output_directory):
        original_files = read_files(output_directory)
        assert "Another run has locked" in get_error_message(capsys, command)
        assert read_files(output_directory) == original_files


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors", "model.pth"])
def test_single_file_commands_keep_user_files_and_respect_locks(
    detector_path, tmp_path, capsys, name
):
    command = ["import-weights", detector_path, "--overwrite"]
    if name.endswith(".onnx"):
        command = ["export", "--weights", detector_path]
    command += ["--output", path := tmp_path / name]
    with lock_file(path):
        assert f"Another run has locked {path}" in get_error_message(capsys, command)
    path.write_text("the user's model")
    assert f"{name} would be overwritten" in get_error_message(capsys, command)
    assert read_files(tmp_path) == {path: b"the user's model"}
