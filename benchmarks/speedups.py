"""Draw the README's picture from `speedups.csv`, which holds measured speed-ups over `jax.jit`.

    python benchmarks/speedups.py [--libraries TABLE...] [--npbench TABLE...] [--workloads TABLE...]

A TABLE is the saved output of a race: a heading that has a column "speed-up", and a row for each
program, parted by spaces or by bars. A suite's tables replace all its rows in the data file. A
program that is in several gets their median. One that failed is kept, and drawn as having failed.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
SUITES = {
    "libraries": "Published libraries, as shipped",
    "npbench": "NPBench",
    "workloads": "Our own workloads, which we tuned on",
}
FAILED = "failed"
GAIN, LOSS = "#2b6cb0", "#c53030"


def read_table(path):
    """Each program's name and speed-up, which is NaN if it failed."""
    column, found = None, []
    for line in Path(path).read_text().splitlines():
        if "speed-up" in line and column is None:
            # A heading such as "XLA ms" is one column.
            headings = line.split("|") if "|" in line else line.replace(" ms", "").split()
            column = [heading.strip() for heading in headings if heading].index("speed-up")
        elif column and (cells := line.strip("| ").split("|" if "|" in line else None)):
            if "FAILED" in line:
                found.append((line.partition("FAILED")[0].strip(), math.nan))
            elif len(cells) > column and _is_number(cells[1]) and _is_number(cells[column]):
                found.append((cells[0].strip(), float(cells[column])))
    if not found:
        raise ValueError(f'{path}: found no rows under a heading with "speed-up"')
    return found


def _is_number(text):
    return text.strip().replace(".", "", 1).isdigit()


def medians(tables):
    runs = defaultdict(list)
    for name, speedup in (pair for table in tables for pair in read_table(table)):
        runs[name].append(speedup)
    return {
        name: math.nan if any(map(math.isnan, each)) else statistics.median(each)
        for name, each in runs.items()
    }


def load(path):
    data = {suite: {} for suite in SUITES}
    with path.open(newline="") as file:
        for suite, name, speedup in [*csv.reader(file)][1:]:
            data[suite][name] = math.nan if speedup == FAILED else float(speedup)
    return data


def save(data, path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["suite", "program", "speed-up"])
        for suite, speedups in data.items():
            for name, x in sorted(speedups.items()):
                writer.writerow([suite, name, FAILED if math.isnan(x) else f"{x:.3g}"])


def summary(speedups):
    known = [x for x in speedups.values() if not math.isnan(x)]
    failed = f", {len(speedups) - len(known)} failed" if len(known) < len(speedups) else ""
    return (
        f"{len(speedups)} programs{failed}: median {statistics.median(known):.1f}, "
        f"geometric mean {statistics.geometric_mean(known):.1f}, worst {min(known):.2f}"
    )


def draw(data, path):
    """One scale for all, on which a bar goes up from 1 for a gain and down for a loss."""
    figure = Figure(figsize=(10, 8.4), layout="constrained")
    panels = dict(zip(SUITES, figure.subplots(len(SUITES), sharey=True), strict=True))
    known = [x for speedups in data.values() for x in speedups.values() if not math.isnan(x)]
    for suite, axes in panels.items():
        ranked = sorted(
            data[suite].items(), key=lambda pair: 0 if math.isnan(pair[1]) else -pair[1]
        )
        heights = [1 if math.isnan(x) else x for _, x in ranked]
        colours = [GAIN if x >= 1 else LOSS for x in heights]
        axes.bar([name for name, _ in ranked], [x - 1 for x in heights], bottom=1, color=colours)
        size, slant = (8, 0) if len(ranked) <= 10 else (6.5, 40)
        for place, (_, x) in enumerate(ranked):
            label = FAILED if math.isnan(x) else f"{x:.0f}" if x >= 9.95 else f"{x:.1f}"
            above = {"xytext": (0, 2), "textcoords": "offset points", "ha": "center"}
            axes.annotate(label, (place, max(heights[place], 1)), size=size, **above)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(yscale="log", ylim=(min(0.7, 0.8 * min(known)), 1.6 * max(known)))
        axes.margins(x=0.01)
        axes.set_title(f"{SUITES[suite]}\n{summary(data[suite])}", loc="left", size=10)
        axes.tick_params("x", labelsize=size + 0.5, labelrotation=slant, length=0)
        for label in axes.get_xticklabels() if slant else ():
            label.set(ha="right", rotation_mode="anchor")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("speed, as a multiple of jax.jit's", size=10)
    figure.savefig(path, dpi=110)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for suite in SUITES:
        parser.add_argument(f"--{suite}", nargs="+", metavar="TABLE")
    parser.add_argument("--data", type=Path, default=HERE / "speedups.csv")
    parser.add_argument("-o", "--output", default=HERE.parent / "docs/pictures/speedups.png")
    options = parser.parse_args(words)
    data = load(options.data) if options.data.exists() else {suite: {} for suite in SUITES}
    try:
        data |= {suite: medians(tables) for suite in SUITES if (tables := vars(options)[suite])}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if missing := [suite for suite in SUITES if not data[suite]]:
        parser.error(f"{options.data} has no figures for {missing[0]}; give --{missing[0]} TABLE")
    save(data, options.data)
    draw(data, options.output)
    for suite, title in SUITES.items():
        print(f"{title}: {summary(data[suite])}")


if __name__ == "__main__":
    main()
