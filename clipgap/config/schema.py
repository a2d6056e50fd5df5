"""The config schema: detectron2's keys, the shared keys, and those of tasks and plug-ins."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from detectron2.config import CfgNode, get_cfg

from clipgap.config.defaults import (
    DETECTRON2_KEYS,
    SHARED_ROLES,
    add_shared_config,
    validate_shared_config,
)
from clipgap.config.keys import flatten, get_changed_values, is_key_in
from clipgap.config.origin import get_origin
from clipgap.config.roles import KeyRole
from clipgap.config.rules import check_rules, require_one_of
from clipgap.config.unused_keys import UnusedKeys, find_unused_shared_keys
from clipgap.errors import UserError, format_names

UnusedKeyFinder = Callable[[CfgNode], Iterable[UnusedKeys]]


@dataclass(frozen=True)
class ConfigSection:
    """The arguments of one `register_config` call."""

    add_keys: Callable[[CfgNode], None]
    validate: Callable[[CfgNode], None] | None
    roles: Mapping[str, KeyRole]
    task: str | None
    detectron2_keys: tuple[str, ...]
    find_unused_keys: UnusedKeyFinder | None


_SECTIONS = [
    ConfigSection(
        add_shared_config,
        validate_shared_config,
        SHARED_ROLES,
        None,
        DETECTRON2_KEYS,
        find_unused_shared_keys,
    )
]
# For each value of RUN.TASK, the tasks whose sections apply to it.
_TASK_LINEAGES: dict[str, tuple[str, ...]] = {}


def register_config(
    add_keys: Callable[[CfgNode], None],
    validate: Callable[[CfgNode], None] | None = None,
    roles: Mapping[str, KeyRole] | None = None,
    *,
    task: str | None = None,
    detectron2_keys: Sequence[str] = (),
    find_unused_keys: UnusedKeyFinder | None = None,
) -> None:
    """Add keys to every config that is loaded afterwards.

    Args:
        add_keys: Sets the new keys to their defaults.
        validate: Raises `UserError` for invalid values.
        roles: The role of each key that does not affect training. A name that ends in a dot
            matches a sub-tree. Keys without a role enter the fingerprint of every stage.
        task: The RUN.TASK that accepts the keys. By default, all tasks do.
        detectron2_keys: Keys of detectron2 that the caller reads. Others must keep their defaults.
        find_unused_keys: Yields the keys that a config ignores, which the user must not set.
    """
    before, after = build_default_config(), build_default_config()
    add_keys(after)
    # Fingerprints omit default values, so a changed default would go unnoticed.
    if redefined := list(get_changed_values(before, after)):
        raise UserError(
            f"{add_keys.__module__}.{add_keys.__name__} changes the default of "
            f"{format_names(redefined)}. It may only add keys; set existing keys in a YAML file."
        )
    _SECTIONS.append(
        ConfigSection(
            add_keys, validate, roles or {}, task, tuple(detectron2_keys), find_unused_keys
        )
    )


def declare_task(name: str, extends: str | None = None) -> None:
    """Accept `name` as RUN.TASK, with its own keys and those of the task that it `extends`."""
    _TASK_LINEAGES[name] = (name, *(_TASK_LINEAGES[extends] if extends else ()))


def build_default_config() -> CfgNode:
    """Return a config with the keys of all tasks and plug-ins at their defaults."""
    cfg = get_cfg()
    for section in _SECTIONS:
        section.add_keys(cfg)
    return cfg


def get_key_sections(cfg: CfgNode) -> dict[str, ConfigSection]:
    """Map each key that RUN.TASK accepts, except detectron2's own, to the section that adds it."""
    schema = get_cfg()
    detectron2_keys = dict(flatten(schema))
    sections: dict[str, ConfigSection] = {}
    for section in _get_active_sections(cfg):
        section.add_keys(schema)
        sections = {k: section for k, _ in flatten(schema) if k not in detectron2_keys} | sections
    return sections


def get_role_keys(cfg: CfgNode, *roles: KeyRole) -> tuple[str, ...]:
    """Return the keys and sub-trees that have any of `roles` under RUN.TASK, for `is_key_in`."""
    sections = _get_active_sections(cfg)
    return tuple(key for section in sections for key, r in section.roles.items() if r in roles)


def validate_config(cfg: CfgNode) -> None:
    """Raise `UserError` for an invalid value, or for a key that has no effect."""
    check_rules(cfg, {"RUN.TASK": require_one_of(*_TASK_LINEAGES)})
    sections, task_keys = _get_active_sections(cfg), get_key_sections(cfg)
    detectron2_defaults = dict(flatten(get_cfg()))
    supported = tuple(key for section in sections for key in section.detectron2_keys)
    for key in get_changed_values(cfg, build_default_config()):
        if key in detectron2_defaults and not is_key_in(key, supported):
            raise UserError(
                f"{key} is a detectron2 key that has no effect here. Leave it at "
                f"{detectron2_defaults[key]!r}; docs/configuration.md lists the supported keys."
            )
        if key not in detectron2_defaults and key not in task_keys:
            raise UserError(f"{key} has no effect when RUN.TASK is {cfg.RUN.TASK}. Remove it.")
    for section in sections:
        if section.validate is not None:
            section.validate(cfg)
    check_stated_keys(cfg)


def find_unused_keys(cfg: CfgNode, command: str | None = None) -> dict[str, str]:
    """Map each key that `command` ignores, or else that every command ignores, to the reason."""
    keys = dict(flatten(cfg))
    reasons: dict[str, str] = {}
    for section in _get_active_sections(cfg):
        for unused in section.find_unused_keys(cfg) if section.find_unused_keys else ():
            if not unused.commands or command in unused.commands:
                patterns = tuple(unused.keys.split())
                reasons |= {key: unused.reason for key in keys if is_key_in(key, patterns)}
    return reasons


def check_stated_keys(cfg: CfgNode, command: str | None = None) -> None:
    """Raise `UserError` if the user set a key that has no effect. Inherited keys are exempt."""
    reasons = find_unused_keys(cfg, command)
    if command is None:  # Validation can require resetting an inherited key to 0, False or [].
        values, changed_values = dict(flatten(cfg)), get_changed_values(cfg, build_default_config())
        reasons = {
            key: text for key, text in reasons.items() if values[key] or key in changed_values
        }
    messages = [
        f"{key} has no effect {reasons[key]}. Remove it from {source}."
        for key, source in get_origin(cfg).stated_keys.items()
        if key in reasons
    ]
    if messages:
        raise UserError("\n".join(messages))


def _get_active_sections(cfg: CfgNode) -> list[ConfigSection]:
    tasks = (None, *_TASK_LINEAGES.get(cfg.RUN.TASK, ()))
    return [section for section in _SECTIONS if section.task in tasks]
