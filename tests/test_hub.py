"""Downloads from a mock model hub on loopback."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from clipgap.errors import UserError
from clipgap.utils.hub import fetch_weights

CONTENT = b"weights"


class MockHubHandler(BaseHTTPRequestHandler):
    """Responds with each of the server's `error_statuses` in turn, and then with CONTENT."""

    def do_HEAD(self):
        self.send_response(next(self.server.error_statuses, 200))
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.error_statuses = iter(())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def retry_delays(monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


def fetch_model():
    return fetch_weights("owner/model", "model.safetensors", "MODEL.CLIP.WEIGHTS")


@pytest.mark.parametrize("status", [429, 503])
def test_a_transient_status_is_retried(status, mock_hub, retry_delays):
    mock_hub.error_statuses = iter([status] * 4)
    assert fetch_model().read_bytes() == CONTENT
    assert retry_delays


@pytest.mark.parametrize(("status", "is_retried"), [(404, False), (503, True)])
def test_a_persistent_status_raises_a_user_error(status, is_retried, mock_hub, retry_delays):
    mock_hub.error_statuses = iter([status] * 100)
    with pytest.raises(UserError, match=r"Cannot download owner/model.*MODEL\.CLIP\.WEIGHTS"):
        fetch_model()
    assert bool(retry_delays) == is_retried


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_accepts_a_timeout_of_years(name, mock_hub, monkeypatch):
    monkeypatch.setattr(constants, name, 10**9)
    assert fetch_model().read_bytes() == CONTENT


def test_a_network_error_is_not_retried(mock_hub, retry_delays, monkeypatch):
    def raise_unreachable(*args, **kwargs):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unreachable)
    with pytest.raises(UserError, match="Network is unreachable"):
        fetch_model()
    assert not retry_delays
