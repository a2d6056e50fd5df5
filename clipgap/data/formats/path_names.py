"""What the names of a dataset's files and directories say about their content.

A file's components are the normalized names of the directories between the dataset root and the
file. Its scope is those components without generic names such as `images` and `labels`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from clipgap.data.images import IMAGE_SUFFIXES
from clipgap.utils.strings import normalize_name

type Components = tuple[str, ...]

# Tokens in file and directory names that identify a split, or a directory of images or labels.
SPLIT_TOKENS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_TOKENS = {"image", "images", "img", "imgs", "jpegimages", "rgb", "frames", "photos"}
LABEL_TOKENS = {"label", "labels", "annotation", "annotations", "annot", "ann", "gt", "groundtruth"}
LABEL_TOKENS |= {"mask", "masks", "seg", "segmaps", "segmentationclass", "trimaps"}
SPLIT_WORDS = SPLIT_TOKENS | {"dev": "val"}
SPLIT_WORDS |= dict.fromkeys(("eval", "evaluation", "holdout"), "test")
_JOINED_WORDS = re.compile("(data|set|split|list|images?|imgs?|samples?|files?|annot)+$")


@lru_cache(4096)
def _tokenize_name(name: str) -> tuple[str, ...]:
    # SegNet's directory names have no separator, as in `trainannot`.
    return tuple(re.findall("[a-z]+", re.sub("annot$", " annot", name.lower())))


@lru_cache(4096)
def parse_split(name: str) -> str:
    """Return the split of a name such as `train2017`, `seg_test`, `valSet` or `trainset`, or ""."""
    words = (_JOINED_WORDS.sub("", word.lower()) for word in re.findall("[A-Z]*[a-z]*", name))
    splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
    return "" if not splits or {"train", "test"} <= set(splits) else splits[0]


def get_exact_split(name: str) -> str:
    """Return the split if `name` is only a split's name, such as `Validation`, or else ""."""
    return SPLIT_WORDS.get(normalize_name(name), "")


def infer_split(names: Iterable[str]) -> str:
    """Return the first split that `names` mention, or ""."""
    return next(filter(None, map(parse_split, names)), "")


def count_common_names(directories: Iterable[Components]) -> int:
    """Return the length of the longest prefix that all `directories` share."""
    levels = zip(*directories, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def has_token(components: Components, tokens: set[str]) -> bool:
    return any(token in tokens for name in components for token in _tokenize_name(name))


def to_scope(components: Components) -> Components:
    """Drop the directory names that only identify a file type."""
    return tuple(
        name for name in components if name not in IMAGE_TOKENS and name not in LABEL_TOKENS
    )


def select_specific_names(components: Components) -> list[str]:
    """Return the names that identify neither a file type nor only a split, such as `night`."""
    generic_tokens = {*SPLIT_WORDS, *IMAGE_TOKENS, "obj", "data"}
    return [
        name
        for name in to_scope(components)
        if name not in ("data", "dataset")
        and not (parse_split(name) and generic_tokens.issuperset(_tokenize_name(name)))
    ]


def split_reference(reference: str) -> list[str]:
    """Return the names in a POSIX or Windows path, without `.` and `..`."""
    return [name for name in re.split(r"[/\\]", reference) if name not in ("", ".", "..")]


def strip_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def strip_mask_suffix(path: Path) -> str:
    """Return the stem of a mask file without a suffix such as `_mask`."""
    return re.sub(r"(?i)[_. -](masks?|labels?|gt|seg)$", "", path.stem)
