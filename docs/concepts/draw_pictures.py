"""Draw length-control.svg and gate.svg, the illustrations of the pages beside this file.

    python docs/concepts/draw_pictures.py

The answers in both pictures are simulated. lens.svg is a plain diagram, edited as text.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

RIGHT = {"color": "#0072b2", "marker": "o", "s": 14, "label": "right answer"}
WRONG = {"color": "#d55e00", "marker": "x", "s": 22, "label": "wrong answer"}
GREY = "#555555"
STYLE = {
    "font.size": 11,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "fixed",  # The same picture then gives the same file.
}


def plot_answers(axes: Axes, x: np.ndarray, y: np.ndarray, wrong: np.ndarray) -> None:
    axes.scatter(x[~wrong], y[~wrong], **RIGHT)
    axes.scatter(x[wrong], y[wrong], **WRONG)


def length_control() -> Figure:
    """Show a score that only follows length beside one that also separates within a bin."""
    rng = np.random.default_rng(0)
    length = np.linspace(0, 1, 120)
    wrong = rng.random(len(length)) < 0.1 + 0.8 * length
    noise = rng.normal(scale=0.12, size=len(length))
    scores = {
        "A score that is only length:\nwithin a bin, right and wrong are mixed": length + noise,
        "A score that knows more:\nwithin a bin, wrong answers score higher": (
            0.3 * length + 0.5 * wrong + noise
        ),
    }
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
    for axes, (title, score) in zip(panels, scores.items(), strict=True):
        for start in (0, 0.4, 0.8):
            axes.axvspan(start, start + 0.2, color="#ececec", linewidth=0, zorder=0)
        plot_answers(axes, length, score, wrong)
        axes.set(title=title, xlabel="length, in bins", ylabel="score", xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def gate() -> Figure:
    """Show answers in the order of their chance of being wrong, cut by a threshold."""
    rng = np.random.default_rng(0)
    chance = rng.beta(0.9, 1.7, size=130)
    wrong = rng.random(len(chance)) < chance
    threshold = 0.25
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.axvspan(threshold, 1, color="#ececec", linewidth=0, zorder=0)
    axes.axvline(threshold, color="black")
    # The height only spreads the answers out.
    plot_answers(axes, chance, rng.random(len(chance)), wrong)
    axes.text(threshold / 2, 1.12, "kept: few are wrong", ha="center")
    axes.text((1 + threshold) / 2, 1.12, "deferred to a person", ha="center")
    axes.set(xlim=(0, 1), ylim=(-0.06, 1.3), yticks=[], xlabel="estimated chance of being wrong")
    axes.set_xticks([0, threshold, 1], ["0", "threshold", "1"])
    axes.spines["left"].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def save(figure: Figure, name: str) -> None:
    figure.text(0.99, 0.02, "Illustration: simulated answers", ha="right", color=GREY, size=9)
    figure.savefig(Path(__file__).with_name(name), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    with plt.rc_context(STYLE):
        save(length_control(), "length-control.svg")
        save(gate(), "gate.svg")
