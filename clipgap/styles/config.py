"""Config keys of the style stage."""

from detectron2.config import CfgNode

from clipgap.clip.prompts import CLASS_PLACEHOLDER, IMAGENET_TEMPLATES, expand_templates
from clipgap.config.rules import NON_NEGATIVE, POSITIVE, Rule

STYLE_PLACEHOLDER = "{style}"
STYLE_PREFIX = f"a {STYLE_PLACEHOLDER} style of "

TEMPLATES_RULE: Rule = (
    lambda templates: (
        bool(templates)
        and all(
            isinstance(t, str) and (CLASS_PLACEHOLDER in t or t == IMAGENET_TEMPLATES)
            for t in templates
        )
    ),
    f"a list of strings that each contain {CLASS_PLACEHOLDER} for the class name, "
    f"or equal {IMAGENET_TEMPLATES} for CLIP's 80 templates",
)
STYLE_RULES: dict[str, Rule] = {
    "PROMPTSTYLER.STYLES": POSITIVE,
    "PROMPTSTYLER.STEPS": POSITIVE,
    "PROMPTSTYLER.BASE_LR": POSITIVE,
    "PROMPTSTYLER.DIVERSITY_WEIGHT": NON_NEGATIVE,
    "PROMPTSTYLER.CONTENT_WEIGHT": NON_NEGATIVE,
    "PROMPTSTYLER.TEMPLATES": TEMPLATES_RULE,
}


def add_style_config(cfg: CfgNode) -> None:
    cfg.PROMPTSTYLER = CfgNode()
    cfg.PROMPTSTYLER.STYLES = 80
    cfg.PROMPTSTYLER.STEPS = 100  # Per style.
    cfg.PROMPTSTYLER.BASE_LR = 0.002
    # If both weights are 0, the styles keep their random initialization.
    cfg.PROMPTSTYLER.DIVERSITY_WEIGHT = 1.0
    cfg.PROMPTSTYLER.CONTENT_WEIGHT = 1.0
    # Assigned to the styles round-robin.
    cfg.PROMPTSTYLER.TEMPLATES = [f"{STYLE_PREFIX}a {CLASS_PLACEHOLDER}"]


def get_style_templates(cfg: CfgNode) -> list[str]:
    """Return the templates, prepending the paper's prefix to any without a style placeholder."""
    templates = expand_templates(cfg.PROMPTSTYLER.TEMPLATES)
    return [text if STYLE_PLACEHOLDER in text else STYLE_PREFIX + text for text in templates]
