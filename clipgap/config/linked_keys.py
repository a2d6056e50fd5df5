"""Keys whose value must follow another key, so that setting only that other key takes effect."""

from collections.abc import Callable, Collection

from detectron2.config import CfgNode

# Each is called with the config and the keys that one file, or the overrides, has just set.
KEY_LINKS: list[Callable[[CfgNode, Collection[str]], None]] = []


def update_linked_keys(cfg: CfgNode, keys: Collection[str]) -> None:
    for update in KEY_LINKS:
        update(cfg, keys)
