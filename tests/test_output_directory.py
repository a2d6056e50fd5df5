"""Recognition of clipgap's own files, and the lock of an output directory."""

import io
import json
import lzma
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save

from clipgap.errors import UserError
from clipgap.utils.console import log_to_directory
from clipgap.utils.output_directory import check_outputs, lock_directory, save_image
from clipgap.utils.signatures import SIGNATURE, sign_yaml

FORMAT_1 = Path(__file__).parent / "format_1"


def encode_image(image_format):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, image_format)
    return buffer.getvalue()


USER_FILES = {
    "config.yaml": b"SOLVER:\n  BASE_LR: 0.1\n",
    "log.txt": b"2026-03-01 10:00:00,000 INFO Opened the camera\n",
    "metrics.json": b'{"data_time": 0.1, "iteration": 19, "total_loss": 2.0}\n',
    "results.json": json.dumps({"metric": "F1", "domains": {}}, indent=2).encode(),
    "results.csv": b"domain,score\r\nnight,3\r\n",
    "results.md": b"# Results\n",
    "results.tex": b"\\begin{tabular}{lr}\n\\hline\na & b\n",
    "report.html": b"<!doctype html><title>Report</title>",
    "predictions.json": b'{"classes": ["car"], "images": []}',
    "model.safetensors": save({"weight": torch.ones(1)}, {"format": "pt"}),
    "model.onnx": b"\x08\x08",
    "checkpoint.pth": b"PK\x03\x04",
    "pca.png": encode_image("PNG"),
    "contact_sheet.jpg": encode_image("JPEG"),
}


@pytest.mark.parametrize("name", USER_FILES)
def test_check_outputs_names_a_user_file(tmp_path, name):
    (tmp_path / name).write_bytes(USER_FILES[name])
    with pytest.raises(UserError, match=re.escape(f"{tmp_path / name} would be overwritten")):
        check_outputs([tmp_path / "absent.json", tmp_path / name])


def test_check_outputs_names_a_directory_and_a_dangling_link(tmp_path):
    (tmp_path / "results.json").mkdir()
    (tmp_path / "report.html").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"report\.html, .*results\.json would"):
        check_outputs(sorted(tmp_path.iterdir()))


def test_files_of_format_1_are_recognized(tmp_path):
    names = ("config.yaml", "results.json", "resamples.json", "metrics.json", "*.safetensors")
    paths = [path for name in names for path in (FORMAT_1 / "runs").rglob(name)]
    for source in ("runs/detector_ema/model.safetensors", "interrupted/detector_ema/*/*.pth"):
        [archive] = FORMAT_1.glob(f"{source}.xz")
        paths.append(tmp_path / archive.stem)
        paths[-1].write_bytes(lzma.decompress(archive.read_bytes()))
    assert len(paths) > 40
    check_outputs(paths)


def test_edited_config_is_a_user_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(sign_yaml("SEED: 1\n"))
    check_outputs([path])
    path.write_text(path.read_text().replace("SEED: 1", "SEED: 2"))
    with pytest.raises(UserError, match=r"config\.yaml"):
        check_outputs([path])


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_saved_image_is_recognized_after_a_move(tmp_path, name):
    save_image(Image.new("RGB", (8, 8)), tmp_path / "first" / name)
    check_outputs([(tmp_path / "first").rename(tmp_path / "second") / name])


def test_unsigned_drawing_is_recognized_only_if_an_earlier_release_listed_it(tmp_path):
    listed, unlisted = tmp_path / "pictures/é/a.jpg", tmp_path / "pictures/b.jpg"
    listed.parent.mkdir(parents=True)
    for path in (listed, unlisted):
        path.write_bytes(encode_image("JPEG"))
    fields = '"classes": ["car"], "images": [\n{"picture": "pictures/é/a.jpg"}\n]}\n'
    (tmp_path / "predictions.json").write_text("{" + fields, "utf-8")
    check_outputs([listed, tmp_path / "predictions.json"])
    with pytest.raises(UserError, match=r"b\.jpg"):
        check_outputs([unlisted])
    (tmp_path / "predictions.json").write_text(f'{{"generator": "{SIGNATURE}", {fields}', "utf-8")
    check_outputs([tmp_path / "predictions.json"])
    with pytest.raises(UserError, match=r"a\.jpg"):
        check_outputs([listed])


def test_log_is_appended_to_only_if_clipgap_wrote_it(tmp_path):
    for _ in range(2):
        with log_to_directory(tmp_path):
            pass
    (tmp_path / "log.txt").write_bytes(USER_FILES["log.txt"])
    with pytest.raises(UserError, match=r"log\.txt"), log_to_directory(tmp_path):
        pass
    assert (tmp_path / "log.txt").read_bytes() == USER_FILES["log.txt"]


def test_lock_excludes_a_second_run_until_it_is_released(tmp_path):
    directory = tmp_path / "new/output"
    with (
        lock_directory(directory),
        pytest.raises(UserError, match="Another run"),
        lock_directory(directory),
    ):
        pass
    with lock_directory(directory):
        pass
