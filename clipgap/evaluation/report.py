"""Evaluation output files, including the self-contained report.html."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from clipgap.evaluation.error_analysis import DomainAnalysis
from clipgap.evaluation.table import Results
from clipgap.evaluation.table_writers import format_cell, list_table_files
from clipgap.utils.files import write_json, write_text
from clipgap.utils.output_directory import check_outputs
from clipgap.utils.palette import generate_colors

RESULTS_FILE, RESAMPLES_FILE, REPORT_FILE = "results.json", "resamples.json", "report.html"
TRAINING_MARKER_FILE = ".training_report"
MAX_PLOTTED_CLASSES = 25  # Per precision-recall plot or confusion matrix.


def check_output_conflicts(output_directory: Path) -> None:
    """Raise `UserError` if an evaluation would overwrite a file that clipgap did not write."""
    names = (RESULTS_FILE, RESAMPLES_FILE, REPORT_FILE, TRAINING_MARKER_FILE)
    tables = list_table_files(output_directory / "results")
    check_outputs([*(output_directory / name for name in names), *tables])


def write_results(output_directory: Path, results: Results, model_digest: str) -> None:
    """Write the JSON files, tables and HTML report. `model_digest` is the model file's digest."""
    resamples = {
        domain.name: {
            "images": domain.pairing_key,
            "scores": np.nan_to_num(domain.score.resampled, nan=-1).tolist(),
        }
        for domain in results.domains
    }
    write_json(
        output_directory / RESAMPLES_FILE,
        {"model": model_digest, "domains": resamples},
        indent=None,
    )
    write_json(output_directory / RESULTS_FILE, results.to_json() | {"model": model_digest})
    results.to_table().write(output_directory / "results")
    context = {"results": results, "model_digest": model_digest}
    write_html(
        output_directory / REPORT_FILE, "report.html", empty_analysis=DomainAnalysis([]), **context
    )


def write_html(path: Path, template_name: str, **context: Any) -> None:
    """Render the Jinja template `template_name` with `context` and write it to `path`."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_cell": format_cell,
        "to_data_uri": _to_data_uri,
        "to_polylines": _to_polylines,
        "to_confusion_rows": _to_confusion_rows,
    }
    write_text(path, environment.get_template(template_name).render(context))


def _to_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _to_polylines(
    curves: dict[str, np.ndarray], label_counts: dict[str, int]
) -> list[tuple[str, str, str]]:
    """Return (name, color, SVG points in a 100×100 square) for the most frequent classes."""
    palette = (0.75 * generate_colors(len(label_counts))).astype(int)
    colors = dict(zip(label_counts, palette, strict=True))
    polylines = []
    for name in sorted(curves, key=lambda name: -label_counts[name])[:MAX_PLOTTED_CLASSES]:
        points = zip(np.linspace(0, 100, len(curves[name])), 100 - 100 * curves[name], strict=True)
        color = "#{:02x}{:02x}{:02x}".format(*colors[name])
        polylines.append((name, color, " ".join(f"{x:.0f},{y:.1f}" for x, y in points)))
    return polylines


def _to_confusion_rows(
    confusion: np.ndarray, label_counts: dict[str, int]
) -> list[tuple[str, list[float]]]:
    """Return (name, row-normalized percentages) for the classes with the most errors."""
    error_counts = confusion.sum(axis=0) + confusion.sum(axis=1) - 2 * confusion.diagonal()
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_PLOTTED_CLASSES])
    percentages = 100 * confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    class_names = list(label_counts)
    return [(class_names[index], percentages[index, indices].tolist()) for index in indices]
