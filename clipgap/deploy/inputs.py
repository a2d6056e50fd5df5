"""The input files of `predict`, and the paths of their outputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipgap.data.paths import list_files
from clipgap.data.video import INPUT_SUFFIXES, is_video_path
from clipgap.errors import UserError
from clipgap.utils.files import get_partial_path
from clipgap.utils.strings import normalize_name

PREDICTIONS_FILE = "predictions.json"
VISUALIZATION_DIRECTORY, LABEL_MAP_DIRECTORY = "pictures", "label_maps"


@dataclass(frozen=True, slots=True)
class InputFile:
    """An image or video. The paths of its outputs are relative to the output directory."""

    path: Path
    name: str  # Unique among the inputs of a run. It can include directories.

    @property
    def visualization_path(self) -> str:
        suffix = ".mp4" if is_video_path(self.path) else ".jpg"
        return f"{VISUALIZATION_DIRECTORY}/{self.name}{suffix}"

    def get_label_map_path(self, frame_index: int = 0) -> str:
        frame = f".frames/{frame_index:06}" if is_video_path(self.path) else ""
        return f"{LABEL_MAP_DIRECTORY}/{self.name}{frame}.png"

    def list_outputs(self, output_directory: Path) -> Iterator[Path]:
        """Yield every path that may be written. For a video, yield the existing label maps."""
        yield output_directory / self.visualization_path
        label_map_path = output_directory / self.get_label_map_path()
        if is_video_path(self.path):
            yield from label_map_path.parent.glob("[0-9]" * 6 + "*.png")
        else:
            yield label_map_path


def find_inputs(
    inputs: Sequence[Path], output_directory: Path
) -> tuple[list[InputFile], list[Path]]:
    """Expand files and directories. Return the images and videos, and the other files."""
    reserved_directories = [
        (output_directory / name).resolve()
        for name in (VISUALIZATION_DIRECTORY, LABEL_MAP_DIRECTORY)
    ]
    predictions_path = output_directory / PREDICTIONS_FILE
    has_previous_run = predictions_path.exists() or get_partial_path(predictions_path).exists()
    for directory in reserved_directories:
        if not has_previous_run and directory.is_dir() and list_files(directory):
            raise UserError(
                f"{directory} contains files that `clipgap predict` did not write. "
                "Choose another --output."
            )
    log_path = output_directory / "log.txt"
    reserved_paths = [*reserved_directories, predictions_path.resolve(), log_path.resolve()]

    def is_output_path(path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, reserved_paths))

    stems_and_paths, other_files = [], []
    for input_path in inputs:
        if not input_path.exists():
            raise UserError(f"No such file or directory: {input_path}.")
        if is_output_path(input_path):
            raise UserError(f"Input {input_path} would be overwritten. Choose another --output.")
        if not input_path.is_dir():
            stems_and_paths.append((input_path.stem, input_path))
            continue
        prefix = Path(input_path.resolve().name if len(inputs) > 1 else "")
        all_paths = [path for path in list_files(input_path) if not is_output_path(path)]
        paths = [path for path in all_paths if path.suffix.lower() in INPUT_SUFFIXES]
        if not paths:
            raise UserError(
                f"{input_path} contains no image or video files ({', '.join(INPUT_SUFFIXES)})."
            )
        other_files += [path for path in all_paths if path.suffix.lower() not in INPUT_SUFFIXES]
        stems_and_paths += [
            ((prefix / path.relative_to(input_path)).with_suffix("").as_posix(), path)
            for path in paths
        ]
    return assign_unique_names(stems_and_paths), other_files


def assign_unique_names(stems_and_paths: Sequence[tuple[str, Path]]) -> list[InputFile]:
    files = []
    name_counts: Counter[str] = Counter()
    for stem, path in stems_and_paths:
        name = stem
        while name_counts[normalize_name(name)]:
            name_counts[normalize_name(stem)] += 1
            name = f"{stem}-{name_counts[normalize_name(stem)]}"
        name_counts[normalize_name(name)] += 1
        files.append(InputFile(path, name))
    return files
