"""Pre-trained weights from the Hugging Face Hub, through its local cache."""

import logging
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from clipgap.errors import UserError

logger = logging.getLogger(__name__)
MAX_TIMEOUT = 2**31 // 1000 - 1  # In seconds. A longer one overflows epoll in httpcore2 2.19.


def fetch_weights(repository: str, filename: str, config_key: str) -> Path:
    """Return the path of `filename`, downloading it only if it is not cached.

    `config_key` is the key that accepts a local copy, for the error message.
    """
    if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    # A huge value is the only way to disable these timeouts. The download reads them from here.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT))
    try:
        # Fail fast when offline: the download itself retries for almost a minute.
        with suppress(HfHubHTTPError):  # The download retries transient statuses, such as 429.
            url = hub.hf_hub_url(repository, filename)
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        logger.info(f"Downloading {filename} from {repository} to the cache.")
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # The HTTP client and its exception types vary between releases.
        raise UserError(
            f"Cannot download {repository} ({' '.join(str(error).split())[:200]}). Download "
            f"{filename} from https://huggingface.co/{repository} to any directory, and append "
            f"this override to the command: {config_key} DIRECTORY/{filename}."
        ) from error
