"""What the user stated in a config, as opposed to what it inherited."""

from dataclasses import dataclass, field
from pathlib import Path

from detectron2.config import CfgNode


@dataclass
class ConfigOrigin:
    file: Path | None = None  # The YAML file that was loaded.
    # By dotted key, where the user set it: "the overrides", or the path of a YAML file.
    stated_keys: dict[str, str] = field(default_factory=dict)
    dumped_weights: str | None = None  # MODEL.WEIGHTS in `file`, if that is a run's config.yaml.
    continues_earlier_run: bool = False  # The run was started before format version 3.


def get_origin(cfg: CfgNode) -> ConfigOrigin:
    """Return the mutable origin of `cfg`. It is cloned and pickled with `cfg`, but not dumped."""
    return vars(cfg).setdefault("_origin", ConfigOrigin())
