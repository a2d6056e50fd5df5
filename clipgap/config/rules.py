"""Validation rules for config values."""

from collections.abc import Callable, Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from clipgap.config.keys import flatten
from clipgap.errors import UserError

# A rule is a predicate, and a description of the values that it accepts.
Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda value: value > 0, "positive")
NON_NEGATIVE: Rule = (lambda value: value >= 0, "non-negative")
FRACTION: Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
STRINGS: Rule = (
    lambda values: all(isinstance(value, str) and value.strip() for value in values),
    "a list of non-empty strings; quote any that YAML would parse as a number or a boolean",
)


def require_one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def require_value(expected: object) -> Rule:
    return lambda value: value == expected, str(expected)


def build_size_rule(min_size: int) -> Rule:
    return (
        lambda size: len(size) in (0, 2) and all(type(n) is int and n >= min_size for n in size),
        f"[], or a height and a width of {min_size} or more",
    )


def require_subclass(registry: Registry, base_class: type, *other_names: str) -> Rule:
    """Accept the name of any registered subclass of `base_class`, and `other_names`."""
    classes = {name: item for name, item in registry if isinstance(item, type)}
    return require_one_of(*(n for n in classes if issubclass(classes[n], base_class)), *other_names)


# For tasks whose batches are not sampled by domain.
NO_CROSS_DOMAIN_RULES: dict[str, Rule] = {
    "MIXSTYLE.CROSS_DOMAIN": (
        lambda enabled: not enabled,
        "False, because only classifiers pair images across domains",
    )
}


def check_rules(cfg: CfgNode, rules: Mapping[str, Rule]) -> None:
    values = dict(flatten(cfg))
    for key, (predicate, description) in rules.items():
        if not predicate(values[key]):
            raise UserError(f"{key} is {values[key]!r}, but must be {description}.")


def check_rules_for_setting(cfg: CfgNode, rules: Mapping[str, Rule], setting: str) -> None:
    """Check `rules` that hold because of `setting`, which the error message then names."""
    check_rules(cfg, {key: (rule[0], f"{rule[1]} with {setting}") for key, rule in rules.items()})
