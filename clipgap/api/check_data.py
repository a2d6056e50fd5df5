"""Validation of a custom dataset: reads every file, and reports statistics and issues."""

import shlex
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from clipgap.api.dataset_entries import describe_dataset, parse_location
from clipgap.api.plugins import load_installed_plugins
from clipgap.data.attributes import count_attributes, filter_records
from clipgap.data.class_names import ClassNames
from clipgap.data.formats.discovery import detect_format
from clipgap.data.formats.file_index import ALL_SPLITS, DatasetIndex, ImageRecord
from clipgap.data.formats.label_sets import require_distinct_classes
from clipgap.data.holdout import select_records
from clipgap.data.images import Size, UnreadableImageError, verify_image
from clipgap.engine.autoconfig import LabelStatistics
from clipgap.engine.task import get_task
from clipgap.errors import UserError, format_names
from clipgap.utils.console import Progress, create_table, print_table
from clipgap.utils.drawing import draw_label
from clipgap.utils.files import hash_file
from clipgap.utils.output_directory import check_outputs, save_image

CONTACT_SHEET_FILE = "contact_sheet.jpg"
COLUMN_COUNT, ROW_COUNT = 4, 4
CELL_SIZE, CAPTION_HEIGHT = (480, 320), 18  # In pixels.
MAX_BAR_LENGTH = 30  # In characters.
BOX_SIZE_BINS = (0, 8, 16, 32, 64, 128, 256, np.inf)


@dataclass
class DatasetCheck:
    dataset: DatasetIndex
    statistics: LabelStatistics
    image_sizes: Counter[Size]  # Of the decodable images.

    @property
    def errors(self) -> list[str]:
        """The issues that abort a run or drop a labeled image from it."""
        issues = self.dataset.issues
        return list(dict.fromkeys(issues.errors + [f"{message}." for message in issues.skipped]))

    def print(self) -> None:
        dataset, statistics = self.dataset, self.statistics
        sizes = [f"{w}×{h} ({count})" for (w, h), count in self.image_sizes.most_common()]
        print(f"{dataset.directory}: {describe_dataset(dataset)}.\nSizes: {format_names(sizes)}")
        label_counts, unit = statistics.label_counts, get_task(dataset.task).evaluator.unit
        table = create_table("class", *dict.fromkeys(("images", unit)))
        table.add_column("")
        for name, count in label_counts.most_common():
            counts = {"images": statistics.image_counts[name], unit: count}.values()
            table.add_row(name, *map(str, counts), _format_bar(count, max(label_counts.values())))
        print_table(table, f"{len(label_counts)} classes, {label_counts.total()} {unit}.")
        if statistics.box_sizes is not None and len(statistics.box_sizes):
            histogram = np.histogram(statistics.box_sizes, BOX_SIZE_BINS)[0].tolist()
            table = create_table("box size in pixels", "boxes")
            table.add_column("")
            for low, high, count in zip(BOX_SIZE_BINS, BOX_SIZE_BINS[1:], histogram, strict=False):
                bin_label = f"{low} to {high}" if np.isfinite(high) else f"{low} or more"
                table.add_row(bin_label, str(count), _format_bar(count, max(histogram)))
            median = np.median(statistics.box_sizes)
            print_table(table, f"Size is the square root of the area. The median is {median:.0f}.")
        self._print_attributes()
        print()
        for level, messages in (("warning", dataset.issues.warnings), ("error", self.errors)):
            for message in dict.fromkeys(messages):
                print(f"{level}: {message}")

    def _print_attributes(self) -> None:
        """Print the image count of each attribute value, and how to select images by them."""
        tagged = [record.attributes for record in self.dataset.records if record.attributes]
        if tagged:
            print("\nImages by attribute:")
            for key, counts in sorted(count_attributes(self.dataset).items()):
                values = [f"{value} ({count})" for value, count in counts.most_common()]
                print(f"  {key}: {format_names(values, 20)}")
            # The example takes its values from one image, so it never selects an empty set.
            selector = ",".join(map("=".join, sorted(tagged[0].items())[-2:]))
            argument = shlex.quote(f"NAME={self.dataset.directory}:{selector}")
            print(f"To select images by attribute, pass --data or --test {argument}")

    def write_contact_sheet(self, output_directory: Path | None) -> Path:
        """Write a grid of evenly sampled images with their labels drawn, and return its path."""
        dataset_root = self.dataset.directory.resolve()
        if Path(output_directory or "output").resolve().is_relative_to(dataset_root):
            if output_directory:
                raise UserError(
                    f"--output {output_directory} is inside the dataset, which is never written to."
                )
            output_directory = Path(tempfile.mkdtemp(prefix="clipgap-"))
        records, cells = self.dataset.records, []
        indices = np.linspace(0, len(records) - 1, COLUMN_COUNT * ROW_COUNT).astype(int)
        for index in np.unique(indices):
            with suppress(UnreadableImageError, UserError):
                if records and (image := self.statistics.draw_labels(records[index])):
                    cells.append((records[index].image.name, ImageOps.pad(image, CELL_SIZE)))
        width, height = CELL_SIZE[0], CELL_SIZE[1] + CAPTION_HEIGHT
        row_count = max(1, -(-len(cells) // COLUMN_COUNT))
        sheet = Image.new("RGB", (COLUMN_COUNT * width, row_count * height))
        draw = ImageDraw.Draw(sheet)
        for cell_index, (name, image) in enumerate(cells):
            x, y = width * (cell_index % COLUMN_COUNT), height * (cell_index // COLUMN_COUNT)
            sheet.paste(image, (x, y + CAPTION_HEIGHT))
            draw_label(draw, name[:64], (x, y + CAPTION_HEIGHT), 12, (255, 255, 255))
        path = (output_directory or Path("output/check-data")) / CONTACT_SHEET_FILE
        check_outputs([path])
        save_image(sheet, path, quality=88)
        return path


def check_data(path: Path, task: str | None = None) -> DatasetCheck:
    load_installed_plugins()
    path, where, split = parse_location(path)
    dataset = detect_format(path, get_task(task).datasets.label_type if task else None)
    dataset.records = filter_records(dataset, where)
    dataset.records = select_records(dataset, split or ALL_SPLITS)
    if split and not dataset.records:
        raise UserError(f"{path} has no {split} split.")
    dataset.task = task or dataset.task
    statistics = get_task(dataset.task).autoconfig.compute_statistics(dataset)
    try:
        require_distinct_classes(dataset, ClassNames())
    except UserError as error:
        dataset.issues.errors.append(str(error))
    image_sizes: Counter[Size] = Counter()
    records_by_digest, images_by_depth = defaultdict(list), defaultdict(list)
    with (
        Progress("Decoding the images", len(dataset.records)) as progress,
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        results = pool.map(_inspect_image, (record.image for record in dataset.records))
        for record, result in zip(dataset.records, results, strict=True):
            if isinstance(result, str):
                dataset.issues.skipped.append(result)
            else:
                size, bit_depth, digest = result
                image_sizes[size] += 1
                records_by_digest[digest].append(record)
                if bit_depth:
                    images_by_depth[bit_depth].append(record.image)
            progress.advance()
    dataset.issues.warnings += [
        _describe_duplicates(records) for records in records_by_digest.values() if len(records) > 1
    ]
    dataset.issues.warnings += _describe_bit_depths(images_by_depth)
    return DatasetCheck(dataset, statistics, image_sizes)


def _inspect_image(path: Path) -> tuple[Size, int | None, str] | str:
    """Return the result of `verify_image` and the file digest, or an error message."""
    try:
        return *verify_image(path), hash_file(path)
    except UnreadableImageError as error:
        return str(error)


def _describe_duplicates(records: list[ImageRecord]) -> str:
    is_leak = len({record.split for record in records}) > 1
    leak_message = (
        ", in different splits. A copy of a training image is not scored" if is_leak else ""
    )
    files = format_names([str(record.image) for record in records])
    return f"{files} are identical files{leak_message}."


def _describe_bit_depths(images_by_depth: dict[int, list[Path]]) -> list[str]:
    """Return a warning for each bit depth below 16 that 16-bit files are read with."""
    messages, max_depth = [], max(images_by_depth, default=0)
    for depth, images in sorted(images_by_depth.items()):
        message = (
            f"{len(images)} 16-bit files have no value above {2**depth - 1}, and are read as "
            f"{depth}-bit data: {format_names(list(map(str, images)), 3)}."
        )
        if depth < max_depth:
            message += (
                f" If they are dark frames of the {max_depth}-bit data in other files, they appear "
                f"{2 ** (max_depth - depth)} times as bright as they are."
            )
        if depth < 16:
            messages.append(message)
    return messages


def _format_bar(count: int, max_count: int) -> str:
    return "#" * -(-MAX_BAR_LENGTH * count // max(max_count, 1))
