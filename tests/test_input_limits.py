"""Inputs that could execute code or exhaust memory, and weights that are unavailable offline."""

import socket
import struct
import zlib

import huggingface_hub
import pytest
from PIL import Image

from clipgap import Predictor
from clipgap.data.formats.voc import read_annotation
from clipgap.data.formats.yolo_config import read_config
from clipgap.data.images import MAX_PIXELS, UnreadableImageError, read_rgb, read_sizes
from clipgap.errors import UserError
from tests.helpers import get_error_message

ENTITIES = {
    "recursive expansion": '<!ENTITY a "aaaa"><!ENTITY e "&a;&a;&a;">',
    "external file": '<!ENTITY e SYSTEM "secret.txt">',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("entity_type", ENTITIES)
def test_read_annotation_rejects_xml_entities_but_accepts_comments(entity_type, encoding, tmp_path):
    path = tmp_path / "labels.xml"
    path.write_text(
        f"<!DOCTYPE annotation [{ENTITIES[entity_type]}]><annotation>&e;</annotation>", encoding
    )
    with pytest.raises(UserError, match=r"labels\.xml.*declares entities"):
        read_annotation(path)
    path.write_text(
        "<annotation><!-- <!ENTITY --><folder>a &amp; b</folder></annotation>", encoding
    )
    assert read_annotation(path).names == []


def test_read_config_does_not_execute_python_tags(tmp_path):
    python_tag = f"!!python/object/apply:os.mkdir [{tmp_path / 'ran'}]"
    (tmp_path / "data.yaml").write_text(f"names: [car]\ndownload: {python_tag}")
    assert read_config(tmp_path / "data.yaml").values["names"] == ["car"]
    assert not (tmp_path / "ran").exists()


def test_predictor_rejects_image_over_max_pixels_from_header(detector_path, tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "oversized.png")
    content, max_side = bytearray(path.read_bytes()), int(MAX_PIXELS**0.5)
    for excess, is_within_limit in ((0, True), (1, False)):
        content[16:24] = struct.pack(">II", max_side + excess, max_side + excess)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)
        if is_within_limit:
            assert read_sizes(path)[0] == (max_side, max_side)
    with pytest.raises(UserError, match=rf"oversized\.png.*limit of {MAX_PIXELS} pixels"):
        Predictor(detector_path)(path)


def test_read_rgb_rejects_postscript_with_image_suffix(tmp_path):
    Image.new("L", (9, 9)).save(tmp_path / "photo.jpg", "EPS")
    with pytest.raises(UnreadableImageError, match="not an image"):
        read_rgb(tmp_path / "photo.jpg")


@pytest.mark.parametrize(
    ("overrides", "repository", "key"),
    [
        ("--config-file demo MODEL.CLIP.NAME RN50", "timm/resnet50_clip.openai", "CLIP"),
        ("--config-file robust_mini", "timm/vit_small_patch14_dinov2.lvd142m", "TIMM"),
    ],
)
def test_train_reports_weights_url_when_offline(
    overrides, repository, key, tmp_path, capsys, monkeypatch
):
    def raise_unreachable(*args, **kwargs):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    message = get_error_message(capsys, ["train", "--output", tmp_path, *overrides.split()])
    assert (
        f"https://huggingface.co/{repository} to" in message
        and f"MODEL.{key}.WEIGHTS DIRECTORY/" in message
    )
