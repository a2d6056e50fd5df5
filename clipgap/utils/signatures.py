"""Recognition of the files that clipgap wrote.

Only the content is used, so a file is still recognized after it is copied or moved.
"""

import mmap
import re
from pathlib import Path

from clipgap.utils.files import hash_json

# Marks the formats that have no distinctive content, as a comment in the file.
SIGNATURE = "Written by clipgap"
_SIGNED = SIGNATURE.encode()
_TABLE_HEADER = (
    rb"[^\n]*(domain\W+(images|run)\W[^\n]*95\\?% low\W+95\\?% high"
    rb"|row\W+baseline\W+seeds\W[^\n]*change in )"
)
# By file name pattern, a regular expression that occurs in the files that clipgap writes.
_CONTENT_PATTERNS = {
    "*": rb'\A.{8}\{"__metadata__":\{[^\n]*?"format":"clipgap ',  # safetensors
    "checkpoint.pth": rb"\APK.{,300}clipgap checkpoint",
    "*.onnx": rb"RGB \[(height, width, 3\] in uint8, at any size|batch, \d+, \d+, 3\] in uint8)",
    "*.xml": rb"\A.{,80}<net .*<rt_info>.*<clipgap>",  # An OpenVINO graph, and its weights.
    "*.bin": _SIGNED + rb"\Z",
    "*.jpg": _SIGNED,
    "*.png": _SIGNED,
    "*.mp4": _SIGNED,
    # Matplotlib's PNG header at the sizes of the plots: 1430×770 and 880×660.
    "pca.png": rb"\A.{12}IHDR\0\0\x05\x96\0\0\x03\x02.{,40}Matplotlib",
    "tsne.png": rb"\A.{12}IHDR\0\0\x03\x70\0\0\x02\x94.{,40}Matplotlib",
    "log.txt": rb"\A# " + _SIGNED,
    # detectron2's own trainer writes the same formats, but also logs data_time.
    "metrics.json": rb'\A(?!.*data_time)\{[^\n]*"iteration": .*"total_loss": ',
    "events.out.tfevents.*": rb"\A(?!.*data_time).*total_loss",
    "results.json": rb'\A\{\n  "metric": [^\n]*\n  "domains": \{.*\n  "unseen_mean": ',
    "resamples.json": rb'\A\{"model": "\w*", "domains": \{',
    "report.json": rb'\A\{\n  "crops": \d+,\n  "prompts": \{',
    "predictions.json": rb'\A\{"(generator|classes)": [^\n]*\],[^\n]* "images": \[(\n|\Z)',
    ".training_report": rb"\A[0-9a-f]{16}\Z",
    # A segmenter's intermediate files. A killed run can leave a partial one.
    "cache/*[0-9].npy": rb"\A\x93NUMPY",
    "logits/*.safetensors": rb'\A.{8}\{"logits":',
    f"maps-{'[0-9a-f]' * 16}/*/**/*.png": rb"\A.PNG",
    ".partial.*": rb"",
    "*.csv": rb"\A" + _TABLE_HEADER,
    "*.md": rb"\A" + _TABLE_HEADER,
    "*.tex": rb"\A\\begin\{tabular\}\{l+r+\}\n\\hline\n" + _TABLE_HEADER,
    "*.html": rb"\A.{,250}'none'; img-src data:; style-src 'unsafe-inline'.*>95% low</th>",
}
# The same for the files that earlier releases wrote without SIGNATURE.
_UNSIGNED_PATTERNS = {
    "config.yaml": rb"\A[A-Z][^#]*\nCUDNN_BENCHMARK: .*\nRUN:\n.*\n  TASK: .*\nVIS_PERIOD: 0\n\Z",
    "log.txt": rb"\A[\d :,-]{23} [A-Z]+.*?"
    rb"(: \d+/\d+ in \d+:\d\d:\d\d| \S+: \d+ images| is expected to take about )",
    # The JPEG header of a grid that is 1920 pixels wide, with 1 to 4 rows of 338 pixels.
    "contact_sheet.jpg": rb"\A.{158}\xff\xc0...(\x01\x52|\x02\xa4|\x03\xf6|\x05\x48)\x07\x80",
}


def sign_yaml(text: str) -> str:
    """Prepend a comment with the digest of `text`, so that an edited file is the user's."""
    return f"# {SIGNATURE}, digest {hash_json(text)}\n{text}"


def is_signed_yaml(path: Path) -> bool:
    text = path.read_text("utf-8", "replace")
    return text == sign_yaml(text.partition("\n")[2])


def is_clipgap_file(path: Path) -> bool:
    """Return True if `path` is a file that clipgap wrote, or has no content to lose."""
    if not path.is_file():
        return path.is_char_device()  # Such as a link to /dev/null.
    if not path.stat().st_size:  # A run was killed before its first write.
        return True
    if path.suffix == ".yaml" and is_signed_yaml(path):
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(
            re.search(pattern, content, re.DOTALL)
            for name, pattern in (*_CONTENT_PATTERNS.items(), *_UNSIGNED_PATTERNS.items())
            if path.full_match(f"**/{name}", case_sensitive=False)
        )
