"""The two plots, as SVG."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import cost, progress
from .results import FAST, LABELS, MODELS, SLOW, Link, Results

COLOURS = {
    "local": "#999999",
    "rpc": "#cc79a7",
    "ddp": "#d55e00",
    "ddp-fp16": "#e69f00",
    "stock": "#56b4e9",
    "tuned": "#009e73",
    "tuned-16": "#8c6d31",
    "thinwire": "#0033aa",
}
Panel = Callable[[Axes, Results, str], None]


def _width(method: str) -> float:
    return 2.5 if method == "thinwire" else 1.2


def _step_time(axes: Axes, results: Results, model: str) -> None:
    rates = [round(30 * 1.25**power) for power in range(22)]
    for method, colour in COLOURS.items():
        slow, fast = (results.training(model, method, link) for link in (SLOW, FAST))
        line = [cost.predict_ms(fast, Link("", rate)) for rate in rates]
        axes.plot(rates, line, color=colour, linewidth=_width(method), label=LABELS[method])
        axes.plot([SLOW.mbit, FAST.mbit], [slow["step_ms"], fast["step_ms"]], "o", color=colour)
    axes.set(xscale="log", yscale="log", ylabel="Step, ms")
    axes.set_xlabel("Mbit/s (dots: measured; lines: the cost model)")


def _loss(axes: Axes, results: Results, model: str) -> None:
    for method, losses in progress.curves(results, model).items():
        step_s = results.training(model, method, SLOW)["step_ms"] / 1000
        seconds = [step_s * step for step in range(1, len(losses) + 1)]
        colour = COLOURS[method]
        axes.plot(seconds, losses, color=colour, linewidth=_width(method), label=LABELS[method])
    axes.set(xscale="log", xlabel=f"Seconds at {SLOW.name}", ylabel="Training loss")


PLOTS: dict[str, Panel] = {"step-time": _step_time, "loss": _loss}


def draw(panel: Panel, results: Results, path: Path) -> None:
    """One panel for each model."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for number, (model, name) in enumerate(MODELS.items(), 1):
        axes = figure.add_subplot(1, len(MODELS), number, title=name)
        panel(axes, results, model)
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    # Text stays text, and equal results give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "thinwire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
