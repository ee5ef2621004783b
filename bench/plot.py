"""Draws a run's speed-ups over plain JAX, from its JSON record."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bench.results import OURS, PLAIN


def _speedups(row: dict[str, Any]) -> dict[str, float]:
    """A peer that was timed on a smaller size is left out."""
    times = {
        name: result["timing"]["median"]
        for name, result in row["results"].items()
        if not result["scaled_from"]
    }
    plain = times.pop(PLAIN, None)
    return {name: plain / seconds for name, seconds in times.items()} if plain else {}


def _panels(record: dict[str, Any], height: float) -> tuple[Figure, list[tuple[Any, list[dict[str, Any]]]]]:
    """The axes and the rows of each dtype."""
    dtypes = list(dict.fromkeys(row["dtype"] for row in record["rows"]))
    figure = Figure((4.5 + 2.5 * len(dtypes), height), layout="constrained")
    figure.suptitle(
        f"Forward plus backward: speed relative to plain JAX {record['jax']}\n{record['hardware']}"
    )
    panels = figure.subplots(1, len(dtypes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        axes.set_title(dtype)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, [
        (axes, [row for row in record["rows"] if row["dtype"] == axes.get_title()]) for axes in panels
    ]


def _label_ratios(axis: Any) -> None:
    axis.set_major_locator(LogLocator(2))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}\N{MULTIPLICATION SIGN}"))


def save(figure: Figure, handles: dict[str, Any], path: Path) -> None:
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    # Text stays text, and nothing changes between runs but the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxops"}):
        figure.savefig(path, metadata={"Date": None})


def table(record: dict[str, Any], path: Path) -> None:
    labels = list(dict.fromkeys(f"{row['op']} {row['size']}" for row in record["rows"]))
    names = list(dict.fromkeys(name for row in record["rows"] for name in _speedups(row)))
    figure, panels = _panels(record, 1.8 + 0.5 * len(labels))
    handles = {}
    for axes, rows in panels:
        for row in rows:
            speedups = _speedups(row)
            for index, (name, speedup) in enumerate(speedups.items()):
                place = labels.index(f"{row['op']} {row['size']}") + 0.8 * (
                    (index + 0.5) / len(speedups) - 0.5
                )
                color = f"C{names.index(name)}"
                handles[name] = axes.barh(place, speedup - 1, 0.8 / len(speedups), left=1, color=color)
                if name == OURS:
                    axes.text(max(speedup, 1), place, f" {speedup:.1f}", va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.use_sticky_edges = False
        axes.margins(x=0.12)
        _label_ratios(axes.xaxis)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
    save(figure, handles, path)


def sweep(record: dict[str, Any], path: Path) -> None:
    figure, panels = _panels(record, 5.5)
    handles = {}
    for axes, rows in panels:
        for index, op in enumerate(dict.fromkeys(row["op"] for row in rows)):
            points = sorted(
                (math.prod(map(int, row["size"].split("x"))), _speedups(row).get(OURS, math.nan))
                for row in rows
                if row["op"] == op
            )
            (handles[op],) = axes.loglog(*zip(*points, strict=True), marker="os"[index // 10], linewidth=0.6)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xlabel("product of the sizes")
        axes.xaxis.set_minor_locator(NullLocator())
        _label_ratios(axes.yaxis)
    save(figure, handles, path)


def steps(record: dict[str, Any], path: Path) -> None:
    """Each rival at its best: the faster or the smaller of its variants."""
    figure = Figure((9, 1.6 + 0.55 * len(record["models"])), layout="constrained")
    figure.suptitle(
        f"One gradient, relative to jaxops (lower is better)\nJAX {record['jax']}, {record['hardware']}"
    )
    panels = figure.subplots(1, 2, sharey=True)
    handles = {}
    for axes, title, field in zip(
        panels, ("Time", "Temporary memory"), ("median", "temporary_bytes"), strict=True
    ):
        for place, model in enumerate(record["models"].values()):
            figures = {
                name: variant[field] for name, variant in model["variants"].items() if field in variant
            }
            for index, (label, start) in enumerate(
                {"jaxops": "jaxops", "plain JAX": "plain", "PyTorch": "torch"}.items()
            ):
                if own := [value for name, value in figures.items() if name.startswith(start)]:
                    ratio = min(own) / next(iter(figures.values()))
                    handles[label] = axes.barh(place + 0.27 * (index - 1), ratio, 0.27, color=f"C{index}")
                    axes.bar_label(handles[label], fmt=" {:.3g}\N{MULTIPLICATION SIGN}", fontsize=8)
        axes.set(title=title, xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(record["models"])), [model["name"] for model in record["models"].values()])
    panels[0].invert_yaxis()
    save(figure, handles, path)
