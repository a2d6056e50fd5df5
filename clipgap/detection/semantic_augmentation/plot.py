"""The paper's PCA plot of augmented source crops and real crops from other domains."""

from pathlib import Path

import torch
from torch import Tensor

from clipgap.utils.drawing import set_figure_fonts
from clipgap.utils.files import write_atomically


def plot_embeddings(
    source: Tensor, augmented: dict[str, Tensor], real: dict[str, Tensor], path: Path
) -> None:
    """Plot groups of embeddings [N, E] in two panels with the same PCA projection.

    The projection is fitted to the source and `real` embeddings, so its axes capture the
    differences between real domains. If `real` is empty, `augmented` is used instead.
    """
    # Import lazily: matplotlib would add about 0.3 s to the startup of every other command.
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    pca_inputs = torch.cat([source, *(real or augmented).values()])
    mean = pca_inputs.mean(dim=0)
    components = torch.linalg.svd(pca_inputs - mean, full_matrices=False).Vh[:2]
    panels = [
        ("Real crops (drawn only, never trained on)", real, colormaps["tab10"]),
        ("Source crops with each augmentation's spatial mean", augmented, colormaps["tab20"]),
    ]
    with rc_context({"text.parse_math": False}):  # Render "$" in prompts literally.
        figure = Figure(figsize=(13, 7), layout="constrained")
        subplots = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, (title, groups, colormap) in zip(subplots, panels, strict=True):
            axes.scatter(*components @ (source - mean).T, s=20, color="black", label="source")
            for index, (name, embeddings) in enumerate(groups.items()):
                points = components @ (embeddings - mean).T
                axes.scatter(*points, s=14, color=colormap(index % colormap.N), label=name)
            axes.set(title=title, xlabel="first component", ylabel="second component")
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, fontsize="small")
        set_figure_fonts(figure)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=110)
