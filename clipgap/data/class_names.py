"""Normalizing and renaming class names, for matching across domains and for prompts."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name, normalize_text

logger = logging.getLogger(__name__)


class ClassNames:
    """Applies DATA.NAMES. Matching treats underscores as spaces, and prefers the same case."""

    def __init__(self, cfg: CfgNode | None = None) -> None:
        pairs = [pair for item in (cfg.DATA.NAMES if cfg else ()) for pair in item.items()]
        self._renames = {normalize_class_name(str(old)): new for old, new in pairs}
        self._cased_renames = {_normalize_spelling(str(old)): new for old, new in pairs}

    def _find_rename(self, name: str) -> str | None:
        new_name = self._cased_renames.get(_normalize_spelling(name))
        return new_name or self._renames.get(normalize_class_name(name))

    def rename(self, name: str) -> str:
        return self._find_rename(name) or name

    def to_prompt_name(self, name: str) -> str:
        return self._find_rename(name) or " ".join(name.replace("_", " ").split()) or name

    def get_key(self, name: str) -> str:
        return normalize_class_name(self.to_prompt_name(name))

    def get_classes(self, labels: Sequence[str]) -> list[str]:
        """Return the unique classes, renamed or else spelled as in their first occurrence."""
        return list(map(self.rename, self.deduplicate(labels)))

    def deduplicate(self, names: Sequence[str]) -> list[str]:
        """Return the unique classes, each spelled as in its first occurrence."""
        first_spellings: dict[str, str] = {}
        for name in names:
            first_spellings.setdefault(self.get_key(name), name)
        return list(first_spellings.values())

    def require_distinct(self, names: Iterable[str], source: Path) -> None:
        """Raise `UserError` if `names`, from `source`, differ only in case and are not renamed.

        Such names can be one class (Car, car) or several (K, k). They cannot stay as they are,
        because CLIP's tokenizer lowercases prompts.
        """
        groups = defaultdict(set)
        for name in names:
            groups[normalize_class_name(name)].add(_normalize_spelling(name))
        conflicts = sorted(
            sorted(group) for group in groups.values() if not self._is_resolved(group)
        )
        if conflicts:
            first, second, *_ = conflicts[0]
            distinct_renames = (f"{first}=uppercase {first}", f"{second}=lowercase {second}")
            raise UserError(
                f"{source} has classes that differ only in case: "
                f"{format_names([' and '.join(group) for group in conflicts], 30)}. To keep them "
                f"apart, pass --rename {shlex.join(distinct_renames)} to train or eval. To merge "
                f"them, pass --rename {shlex.quote(f'{first}={second}')}."
            )

    def _is_resolved(self, spellings: set[str]) -> bool:
        """Return True if `spellings` are explicitly merged, or renamed to distinct classes."""
        targets = {name: _normalize_spelling(self.rename(name)) for name in spellings}
        is_explicit = all(name in self._cased_renames or name == targets[name] for name in targets)
        class_count = len(set(map(normalize_class_name, targets.values())))
        return len(spellings) == 1 or (is_explicit and class_count == len(set(targets.values())))


def get_class_prompt_names(cfg: CfgNode) -> list[str]:
    """Return the names in DATA.CLASSES as they appear in prompts."""
    return list(map(ClassNames(cfg).to_prompt_name, cfg.DATA.CLASSES))


def normalize_class_name(name: str) -> str:
    return normalize_name(name.replace("_", " "))


def _normalize_spelling(name: str) -> str:
    """Like `normalize_class_name`, but preserve the case."""
    return normalize_text(name.replace("_", " "))


class ClassMatcher:
    """Maps label names to indices of the configured classes, and counts unmatched names."""

    def __init__(self, classes: Sequence[str], names: ClassNames | None = None) -> None:
        """If `names` is given, it renames each label before matching."""
        name_to_index = {normalize_class_name(name): index for index, name in enumerate(classes)}
        name_to_index |= {normalize_name(name): index for index, name in enumerate(classes)}

        @cache
        def get_index(label: str) -> int:
            name = names.rename(label) if names else label
            return name_to_index.get(
                normalize_name(name), name_to_index.get(normalize_class_name(name), -1)
            )

        self._get_index = get_index
        self._unmatched: Counter[str] = Counter()

    def match(self, names: Sequence[str], is_ignored: np.ndarray | None = None) -> np.ndarray:
        """Return the class index of each name, or -1 if it is unmatched.

        Unmatched names are counted, except where `is_ignored` [names] is set.
        """
        indices = list(map(self._get_index, names))
        if -1 in indices:
            self._unmatched.update(
                name
                for position, name in enumerate(names)
                if indices[position] < 0 and (is_ignored is None or not is_ignored[position])
            )
        return np.array(indices, dtype=np.int64)

    def warn_unmatched(self, source: str) -> None:
        """Log a warning that lists the unmatched names in the dataset `source`."""
        if self._unmatched:
            counts = [f"{name} ({count})" for name, count in self._unmatched.most_common()]
            logger.warning(
                f"{source}: ignoring labels that are not in DATA.CLASSES: "
                f"{format_names(counts, 20)}. Use --rename OLD=NEW to match a different spelling."
            )
