"""The manual's two pictures, from the records of races."""

import math
import statistics

from matplotlib.figure import Figure

from harness.tables import XLA, ratio

FAILED = "failed"
GAIN, LOSS = "#2b6cb0", "#c53030"
SPEED = "speed, as a multiple of jax.jit's"


def summary(speedups):
    known = [x for x in speedups.values() if not math.isnan(x)]
    failed = f"{len(speedups) - len(known)} failed; " if len(known) < len(speedups) else ""
    return (
        f"{failed}median {statistics.median(known):.1f}, "
        f"geometric mean {statistics.geometric_mean(known):.1f}, worst {min(known):.2f}"
    )


def speedups(suites, path):
    """One scale for all, on which a bar goes up from 1 for a gain and down for a loss."""
    data = {
        title: {name: ratio(record, XLA) or math.nan for name, record in records.items()}
        for title, records in suites.items()
    }
    figure = Figure(figsize=(10, 2.6 * len(data)), layout="constrained")
    panels = dict(zip(data, figure.subplots(len(data), sharey=True), strict=True))
    known = [x for each in data.values() for x in each.values() if not math.isnan(x)]
    for suite, axes in panels.items():
        ranked = sorted(
            data[suite].items(), key=lambda pair: 0 if math.isnan(pair[1]) else -pair[1]
        )
        heights = [1 if math.isnan(x) else x for _, x in ranked]
        colours = [GAIN if x >= 1 else LOSS for x in heights]
        axes.bar([name for name, _ in ranked], [x - 1 for x in heights], bottom=1, color=colours)
        size, slant = (8, 20) if len(ranked) <= 10 else (6.5, 40)
        for place, (_, x) in enumerate(ranked):
            label = FAILED if math.isnan(x) else f"{x:.0f}" if x >= 9.95 else f"{x:.1f}"
            above = {"xytext": (0, 2), "textcoords": "offset points", "ha": "center"}
            axes.annotate(label, (place, max(heights[place], 1)), size=size, **above)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(yscale="log", ylim=(min(0.7, 0.8 * min(known)), 1.6 * max(known)))
        axes.margins(x=0.01)
        axes.set_title(f"{suite}\n{summary(data[suite])}", loc="left", size=10)
        axes.tick_params("x", labelsize=size + 0.5, labelrotation=slant, length=0)
        for label in axes.get_xticklabels():
            label.set(ha="right", rotation_mode="anchor")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel(SPEED, size=10)
    figure.savefig(path, dpi=110)


def beside_peers(records, path):
    """The workloads, with marks for their peers and for what memory allows."""
    records = {name: record for name, record in records.items() if "failed" not in record}
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    gains = [ratio(record, XLA) - 1 for record in records.values()]
    axes.barh(range(len(gains)), gains, 0.6, left=1, tick_label=[*records], label="stridewise")
    marks = {
        "kept": ("jax.jit with freed memory kept", "o", "tab:gray"),
        "bound": ("one pass over memory a step", "|", "black"),
        "C": ("hand-tuned C, buffers reused", "D", "tab:orange"),
        "Numba": ("Numba", "s", "tab:green"),
    }
    for side, (label, marker, color) in marks.items():
        speeds = [x[XLA] / x.get(side, math.nan) for x in map(_seconds, records.values())]
        axes.scatter(speeds, range(len(speeds)), 60, color, marker=marker, label=label, zorder=3)
    axes.set(xscale="log", xlabel=SPEED, ylim=(len(records) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _seconds(record):
    seconds = {label: side.get("seconds", math.nan) for label, side in record["sides"].items()}
    if memory := record.get("memory"):
        seconds |= {"kept": memory["kept"], "bound": record["min_bytes"] / memory["rate"]}
    return seconds
