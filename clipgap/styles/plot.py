"""The paper's t-SNE plot of style-content features."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from clipgap.evaluation.projection import MIN_POINTS, plot_points, project_features

logger = logging.getLogger(__name__)
MAX_STYLES, MAX_CLASSES = 100, 10


def plot_styles(features: Tensor, classes: Sequence[str], path: Path) -> None:
    """Plot `features` [styles, classes, E] colored by class, up to MAX_STYLES and MAX_CLASSES."""
    subset = features[:MAX_STYLES, :MAX_CLASSES]
    if len(samples := subset.flatten(0, 1).numpy()) < MIN_POINTS:
        return
    labels = {
        f"t-SNE of each class in {len(subset)} styles": [*classes[:MAX_CLASSES]] * len(subset)
    }
    plot_points(project_features(samples, "tsne"), labels, path)
    logger.info(f"Saved the style plot to {path}.")
