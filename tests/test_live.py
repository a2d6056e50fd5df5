"""Cameras and network streams, with a mock camera and a local server."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import cv2
import numpy as np
import pytest

from clipgap import Predictor
from clipgap.errors import UserError
from clipgap.utils.threads import iterate_latest
from tests.video_data import RED, draw_frame, read_index, write_video

TIMEOUT = 30


@pytest.fixture
def server_address(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class MockCamera:
    """Captures a frame only when `permits` is released."""

    def __init__(self):
        self.permits, self.indices, self.is_released = threading.Semaphore(0), count(), False

    def isOpened(self):
        return True

    def grab(self):
        return self.permits.acquire(timeout=TIMEOUT)

    def retrieve(self):
        return True, draw_frame(next(self.indices))[..., ::-1]

    def release(self):
        self.is_released = True


def test_camera_frames_are_predicted_without_waiting_for_a_batch(detector_path, monkeypatch):
    camera, predictor = MockCamera(), Predictor(detector_path)
    monkeypatch.setattr(cv2, "VideoCapture", {3: camera}.get)
    predictor.batch_size = 8
    predictions = predictor.stream(3)
    for index in range(3):
        camera.permits.release()
        pixels = np.array(next(predictions).image)
        assert read_index(pixels) == index and tuple(pixels[-1, 0]) == RED
    camera.permits.release(10**6)
    predictions.close()
    assert camera.is_released


def test_iterate_latest_drops_stale_items_and_raises_errors():
    was_read, has_ended = threading.Event(), threading.Event()

    def generate_items():
        yield 0
        was_read.wait(TIMEOUT)
        yield from (1, 2, 3)
        has_ended.set()
        raise OSError("unplugged")

    items = iterate_latest(generate_items())
    assert next(items) == 0
    was_read.set()
    assert has_ended.wait(TIMEOUT) and next(items) == 3
    with pytest.raises(OSError, match="unplugged"):
        next(items)


def test_url_of_a_recording_loses_no_frame(detector_path, server_address, tmp_path):
    write_video(tmp_path / "a.mkv")
    predictions = list(Predictor(detector_path, stride=3).stream(f"http://{server_address}/a.mkv"))
    assert [read_index(np.array(x.image)) for x in predictions] == [0, 3, 6, 9]
    assert [x.timestamp for x in predictions] == pytest.approx([0, 0.12, 0.24, 0.36])


def test_stream_without_a_duration_ends_with_its_newest_frame(
    detector_path, server_address, tmp_path
):
    write_video(tmp_path / "a.h264", range(30))
    predictions = Predictor(detector_path).stream(f"http://{server_address}/a.h264")
    indices = [read_index(np.array(x.image)) for x in predictions]
    assert indices == sorted(set(indices)) and indices[-1] == 29


def test_errors_omit_credentials(detector_path, server_address):
    predictor, url = Predictor(detector_path), f"http://user:secret@{server_address}/a?key=secret"
    for function, expected in (
        (lambda x: next(predictor.stream(x)), "404"),
        (predictor, "Iterate"),
    ):
        with pytest.raises(UserError, match=expected) as error:
            function(url)
        assert server_address in str(error.value) and "secret" not in str(error.value)
