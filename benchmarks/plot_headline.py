"""Redraw docs/accuracy_latency.svg from the README's first table.

python benchmarks/plot_headline.py
"""

import re
from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

ROOT = Path(__file__).resolve().parents[1]


def read_rows():
    """Yield each model's name, mAP, and fp32 and int8 latency. A missing value is None."""
    lines = dropwhile(
        lambda x: not x.startswith("|"), (ROOT / "README.md").read_text().splitlines()
    )
    for line in list(takewhile(bool, lines))[2:]:
        name, _, *cells = (cell.strip(" `") for cell in line.strip("|").split("|"))
        matches = (re.match(r"[\d.]+", cell) for cell in cells)
        yield name, *(match and float(match[0]) for match in matches)


def main():
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "clipgap"})
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for name, score, fp32_ms, int8_ms in read_rows():
        color = "tab:gray" if name.startswith("YOLO") else "tab:blue"
        if score is None:
            axes.axvline(fp32_ms, color=color, linestyle=":")
            axes.annotate(f"{name} (latency only) ", (fp32_ms, 43), ha="right", va="top")
            continue
        axes.plot([int8_ms or fp32_ms, fp32_ms], [score] * 2, "o-", color=color, mfc="white")
        axes.plot(fp32_ms, score, "o", color=color)
        axes.annotate(name, (fp32_ms, score), (6, -3), textcoords="offset points")
    ticks = [5, 10, 20, 50, 100, 200, 500, 1000]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=(5, 1300), ylim=(10, 45), ylabel="Unseen mean, mAP@0.5")
    axes.set_xlabel("ms per frame on two CPU cores (filled: fp32; hollow: int8, at fp32's mAP)")
    axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs/accuracy_latency.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
