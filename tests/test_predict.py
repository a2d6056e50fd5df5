"""The `predict` command and `Predictor`, on images and videos."""

import json
import shutil
import weakref
from itertools import islice

import cv2
import numpy as np
import pytest
from PIL import Image

from clipgap import Predictor
from clipgap.cli import main
from clipgap.data.video import Video
from clipgap.errors import UserError
from clipgap.utils.palette import get_mask_palette
from tests.helpers import get_error_message


def build_predict_command(model_path, output_directory, *args):
    return [
        str(arg)
        for arg in ("predict", "--weights", model_path, *args, "--output", output_directory)
    ]


def run_predict(model_path, output_directory, *args):
    main(build_predict_command(model_path, output_directory, *args))
    return json.loads((output_directory / "predictions.json").read_text())


def test_predict_overlay_and_label_map_match_evaluation(segmenter_path, camvid_directory, tmp_path):
    report = run_predict(segmenter_path, tmp_path / "out", camvid_directory / "dusk_test/images")
    for record in report["images"]:
        labels = np.array(Image.open(tmp_path / "out" / record["label_map"]))
        assert list(record["pixels"].values()) == np.bincount(labels.ravel(), minlength=11).tolist()
        expected_overlay = (
            np.array(Image.open(record["file"])) / 2
            + get_mask_palette(report["classes"])[labels] / 2
        )
        assert (
            np.abs(
                np.array(Image.open(tmp_path / "out" / record["picture"])) - expected_overlay
            ).mean()
            < 12
        )

    shutil.copytree(
        tmp_path / "out/label_maps", camvid_directory / "dusk_test/labels", dirs_exist_ok=True
    )
    main(["eval", "--weights", str(segmenter_path), "--output", str(tmp_path)])
    assert json.loads((tmp_path / "results.json").read_text())["unseen_mean"] == 100


def test_predict_draws_detected_boxes(detector_path, weather_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("clipgap.detection.prediction.MIN_DRAWN_SCORE", 0)
    path = weather_directory / "daytime_clear/JPEGImages/train_0000.jpg"
    report = run_predict(
        detector_path,
        tmp_path / "out",
        path,
        "TEST.DETECTIONS_PER_IMAGE",
        3,
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
        0,
    )
    (record,) = report["images"]
    assert len(record["detections"]) == 3 and record["detections"][0]["class"] in report["classes"]
    visualization, image = (
        np.array(Image.open(p), int) for p in (tmp_path / "out" / record["picture"], path)
    )
    assert np.abs(visualization - image).max() > 60


def test_predict_handles_duplicate_stems_corrupt_files_and_previous_output(
    segmenter_path, camvid_directory
):
    image_directory = camvid_directory / "dusk_test/images"
    for name in ("0.PNG", "0-2.png"):
        Image.open(image_directory / "0.jpg").save(image_directory / name)
    (image_directory / "1.jpg").write_text("not an image")
    for _ in range(2):
        report = run_predict(segmenter_path, image_directory / "out", image_directory)
        assert len(report["images"]) == len(list((image_directory / "out/pictures").iterdir())) == 5
        assert report["skipped"] == [f"{image_directory / '1.jpg'}: not an image"]


@pytest.mark.parametrize(
    ("input_path", "output_directory", "message"),
    [
        ("absent.jpg", "out", "No such file or directory"),
        ("empty", "out", "contains no image"),
        ("user/pictures", "user", "predict` did not write"),
        ("previous/pictures", "previous", "would be overwritten"),
    ],
)
def test_predict_fails_without_modifying_files_when_paths_are_invalid(
    segmenter_path, camvid_directory, tmp_path, capsys, input_path, output_directory, message
):
    (tmp_path / "empty").mkdir()
    for name in ("user", "previous"):
        shutil.copytree(camvid_directory / "dusk_test/images", tmp_path / name / "pictures")
    (tmp_path / "previous/predictions.json").write_text("{}")
    original_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert message in get_error_message(
        capsys,
        build_predict_command(segmenter_path, tmp_path / output_directory, tmp_path / input_path),
    )
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == original_mtimes


def test_predictor_returns_same_detections_for_every_input_type(
    detector_path, weather_directory, tmp_path
):
    predictor = Predictor(detector_path, threshold=0)
    image = Image.open(weather_directory / "daytime_clear/JPEGImages/train_0000.jpg")
    rgb, exif = np.array(image), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    rotated = Image.open(tmp_path / "rotated.png")
    rgba, rgb16 = np.array(image.convert("RGBA")), rgb.astype(np.uint16) * 257
    expected = predictor(rgb).facts()
    assert len(expected["detections"]) > 3
    actual = predictor([image.filename, image, tmp_path / "rotated.png", rotated, rgba, rgb16])
    actual += predictor(np.stack([rgb, rgb]))
    actual.append(Predictor(detector_path, threshold=0, colour_order="bgr")(rgb[..., ::-1]))
    assert [prediction.facts() for prediction in actual] == [expected] * 9
    assert rotated.size == rgb.shape[:2]  # The input image is not modified.
    assert predictor(rgb[..., ::-1]).facts() != expected
    assert predictor(rgb[..., 0]).facts() == predictor(rgb[..., [0, 0, 0]]).facts()
    for invalid_input in (
        rgb / 255,
        rgb.transpose(2, 0, 1),
        tmp_path / "absent.jpg",
        None,
        b"bytes",
    ):
        with pytest.raises(UserError):
            predictor(invalid_input)


def test_predictor_batch_matches_single_image_inference(detector_path, device):
    predictor = Predictor(
        detector_path, overrides=["MODEL.DEVICE", device, "RUN.PRECISION", "fp32"]
    )
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(99, w, 3), dtype=np.uint8) for w in (150, 150, 120, 150)]
    predictor.batch_size = 4
    for batched_prediction, image in zip(predictor(images), images, strict=True):
        np.testing.assert_allclose(
            batched_prediction.scores[:5], predictor(image).scores[:5], atol=1e-4
        )


def write_video(path, frame_count, size=(160, 96)):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, size)
    for frame_index in range(frame_count):
        frame = np.full((*size[::-1], 3), (200, 90, 30), np.uint8)
        writer.write(cv2.circle(frame, (10 * frame_index, 40), 20, (0, 0, 255), -1))
    writer.release()


def test_predict_writes_annotated_video_and_per_frame_detections(detector_path, tmp_path):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/drive é.AVI", 5)
    (tmp_path / "in/broken.mp4").write_text("not a video")
    report = run_predict(detector_path, tmp_path / "out", tmp_path / "in", "--threshold", 0)
    (video,) = report["videos"]
    assert [frame["frame"] for frame in video["frames"]] == list(range(5))
    assert "broken.mp4: not a video" in report["skipped"][0]
    first_frame = cv2.VideoCapture(video["file"]).read()[1]
    expected = Predictor(detector_path, threshold=0, colour_order="bgr")(first_frame).facts()[
        "detections"
    ]
    assert video["frames"][0]["detections"][0]["box"] == pytest.approx(expected[0]["box"], abs=0.5)
    annotated_video = Video(tmp_path / "out" / video["video"])
    assert (
        annotated_video.width,
        annotated_video.height,
        annotated_video.fps,
        len(list(annotated_video)),
    ) == (160, 96, 12, 5)


def test_predict_video_bounds_memory_and_saves_output_on_interrupt(
    detector_path, tmp_path, monkeypatch
):
    write_video(tmp_path / "drive.avi", 40)
    prepare, run, image_refs, max_live_frames = Predictor.prepare, Predictor.run, [], 0

    def prepare_and_track(predictor, frame):
        nonlocal max_live_frames
        image, inputs = prepare(predictor, frame)
        image_refs.append(weakref.ref(image))
        max_live_frames = max(max_live_frames, sum(ref() is not None for ref in image_refs))
        return image, inputs

    def run_and_interrupt(predictor, prepared):
        yield from islice(run(predictor, prepared), 30)
        raise KeyboardInterrupt

    monkeypatch.setattr(Predictor, "prepare", prepare_and_track)
    monkeypatch.setattr(Predictor, "run", run_and_interrupt)
    with pytest.raises(SystemExit):
        main(
            build_predict_command(
                detector_path, tmp_path / "out", tmp_path / "drive.avi", "MODEL.DEVICE", "cpu"
            )
        )
    (video,) = json.loads((tmp_path / "out/predictions.json").read_text())["videos"]
    assert max_live_frames <= 8 and 25 < len(video["frames"]) <= 30
    assert len(list(Video(tmp_path / "out" / video["video"]))) >= len(video["frames"])
