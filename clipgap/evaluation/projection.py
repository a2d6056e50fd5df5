"""Two-dimensional projections of feature vectors, and their scatter plots. P: points.

matplotlib and scikit-learn take a second to import, so they are imported lazily.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from clipgap.utils.drawing import set_figure_fonts
from clipgap.utils.files import write_atomically
from clipgap.utils.signatures import SIGNATURE

MIN_POINTS = 4
MAX_COLORS = 20
OTHER_COLOR = "0.85"
PANEL_SIZE = 8, 6  # In inches.


def project_features(features: np.ndarray, method: str) -> np.ndarray:
    """Map `features` [P, D] to [P, 2] by "tsne" or "pca". The result is deterministic."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if method == "pca":
        return PCA(2, random_state=0).fit_transform(features)
    return TSNE(perplexity=min(30, len(features) / 3), random_state=0).fit_transform(features)


def plot_points(
    points: np.ndarray, labels_by_title: Mapping[str, Sequence[str]], path: Path
) -> None:
    """Draw `points` [P, 2] once per title, colored by its labels [P]. Rare labels are gray."""
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # Do not parse "$" in a label as math.
        size = PANEL_SIZE[0] * len(labels_by_title), PANEL_SIZE[1]
        figure = Figure(figsize=size, layout="constrained")
        (panels,) = figure.subplots(1, len(labels_by_title), squeeze=False)
        for axes, (title, labels) in zip(panels, labels_by_title.items(), strict=True):
            names = [name for name, _ in Counter(labels).most_common(MAX_COLORS)]
            colormap = colormaps["tab10" if len(names) <= 10 else "tab20"]
            axes.scatter(*points[~np.isin(labels, names)].T, s=12, color=OTHER_COLOR)
            handles = [
                axes.scatter(*points[np.equal(labels, name)].T, s=12, color=colormap(i), alpha=0.7)
                for i, name in enumerate(names)
            ]
            axes.set(title=title, xticks=[], yticks=[])
            axes.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5))
        set_figure_fonts(figure)
        with write_atomically(path) as partial_path:
            figure.savefig(partial_path, dpi=110, metadata={"Comment": SIGNATURE})
