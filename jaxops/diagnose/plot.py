"""Draws each layer's range of values and gradients against the dtype's limits."""

import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.diagnose.text import shortened

_MOST_LABELS = 60
_FINE, _BLAMED, _SCALED = "#3b6ea5", "#c8372d", "#9db8d6"


def _limits(axes: Any, dtype: str, sizes: list[float]) -> None:
    info = jnp.finfo(dtype)
    least, normal, most = float(info.smallest_subnormal), float(info.tiny), float(info.max)
    # bfloat16's limits are too far away to show, unless the values come near them.
    shown = [*sizes, least, most] if dtype == "float16" else sizes or [1]
    low, high = min(shown) / 30, max(shown) * 30
    axes.set(xscale="log", xlim=(low, high))
    for start, end, colour, label in (
        (low, least, "0.78", f"zero or inf in {dtype}"),
        (most, high, "0.78", None),
        (max(least, low), normal, "0.92", "subnormal: fewer digits"),
    ):
        if start < end:
            axes.axvspan(start, end, color=colour, linewidth=0, label=label, zorder=0)


def _bars(axes: Any, bars: Sequence[tuple[float, Any]], width: float, colour: str, label: str) -> None:
    if bars:
        rows, (lows, highs) = [row for row, _ in bars], np.transpose([sizes for _, sizes in bars])
        axes.hlines(rows, lows, highs, color=colour, linewidth=width, label=label, capstyle="round")


def _number(scale: float) -> str:
    exponent = np.log2(scale)
    return f"$2^{{{exponent:.0f}}}$" if exponent.is_integer() and scale != 1 else f"{scale:g}"


def _panel(axes: Any, report: Any, direction: str) -> None:
    ranges, is_backward = report.ranges, direction == "backward"
    sizes = (each.gradients if is_backward else each.values for each in ranges)
    bars = [(row, pair) for row, pair in enumerate(sizes) if pair]
    factor = report.loss_scale / report.examined_scale if is_backward else 1
    moved = [(row + 0.35, np.multiply(pair, factor)) for row, pair in bars if factor != 1]
    width = max(0.5, 5 * _MOST_LABELS / max(len(ranges), _MOST_LABELS))
    _limits(axes, report.dtype, [size for _, pair in bars + moved for size in pair])
    _bars(axes, bars, width, _FINE, "mean to largest")
    _bars(axes, [bar for bar in bars if direction in ranges[bar[0]].blamed], 5, _BLAMED, "a finding")
    _bars(axes, moved, width / 2, _SCALED, f"at loss scale {_number(report.loss_scale)}")
    scale = f", at loss scale {_number(report.examined_scale)}" * (report.dtype == "float16")
    axes.set(title=f"Gradients{scale}" if is_backward else "Values", xlabel="magnitude in float32")


def figure(report: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        message = "report.plot needs matplotlib; install it with: pip install 'jaxops[plot]'"
        raise ModuleNotFoundError(message, name="matplotlib") from error

    ranges = report.ranges
    drawing = Figure(figsize=(11, 1.9 + 0.24 * np.clip(len(ranges), 3, _MOST_LABELS)), layout="constrained")
    panels = drawing.subplots(1, 2, sharey=True)
    _panel(panels[0], report, "forward")
    _panel(panels[1], report, "backward")

    every = -(-len(ranges) // _MOST_LABELS) or 1
    blamed = [row for row, each in enumerate(ranges) if each.blamed][:_MOST_LABELS]
    rows = [row for row in range(0, len(ranges), every) if all(abs(row - other) >= every for other in blamed)]
    names = [shortened(ranges[row].name, 48) for row in rows + blamed]
    # A name is the user's text, whatever dollar signs it has.
    panels[0].set_yticks(rows + blamed, names, fontsize=8, parse_math=False, usetex=False)
    panels[0].set_ylim(max(len(ranges), 1) - 0.3, -0.7)
    legend = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    drawing.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return drawing


def save(report: Any, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file, such as 'ranges.png'; got {path!r}")
    # Matplotlib would write to another name than the one given if that has no suffix.
    suffix = os.path.splitext(path)[1].removeprefix(".")
    figure(report).savefig(os.path.expanduser(path), format=suffix.lower() or "png", dpi=110)
