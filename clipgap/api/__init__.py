"""The Python workflows behind the command line. Importing this registers the built-in tasks."""

import warnings

from detectron2.utils.file_io import PathManager
from PIL.Image import DecompressionBombWarning

import clipgap.adaptation.config
import clipgap.classification.task
import clipgap.detection.task
import clipgap.reid.task  # noqa: F401
import proca_seg.task  # noqa: F401

PathManager.set_logging(False)  # iopath's telemetry prints a traceback on first use.
# Deprecations inside detectron2, which users cannot act on.
warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage is deprecated")
# Pillow raises an error at twice the pixel count of this warning.
warnings.filterwarnings("ignore", category=DecompressionBombWarning)
