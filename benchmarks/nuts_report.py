"""The tables and the plot of a run of `benchmarks.nuts`.

python -m benchmarks.nuts_report RESULTS.json [--plot FILE.svg]
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.posteriors import NAMES

PEERS = {"numpyro": "NumPyro", "nutpie": "nutpie", "blackjax": "BlackJAX"}
MORE_IS_BETTER = ("throughput", "squares", "call_throughput", "call_squares")
MEASURES = {
    "efficiency": "Gradients per ESS",
    "throughput": "ESS per second",
    "squares": "ESS of squares per second",
    "cold": "Cold process, s",
    "call_throughput": "ESS per second of a whole call",
    "call_seconds": "Whole call, s",
}


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.{2 if value < 10 else 3}g}"


def configurations(row, tool):
    """A tool's modes and forms, by their labels."""
    return {label: entry for label, entry in row.items() if label.startswith(tool)}


def advantage(row, peer, key):
    """Ours over the peer's, or over its best mode or form. None where it was not measured."""
    entries = configurations(row, peer).values()
    theirs = [entry[key] for entry in entries if key in entry and "dropped" not in entry]
    if not theirs or key not in row["ppl"]:
        return None
    ours = row["ppl"][key]
    return ours / max(theirs) if key in MORE_IS_BETTER else min(theirs) / ours


def geometric_mean(ratios):
    known = [ratio for ratio in ratios if ratio]
    return float(np.exp(np.mean(np.log(known)))) if known else None


def times(ratio):
    return "" if ratio is None else f"{number(ratio)}×"


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def suite_table(suite, keys):
    """For each measure, our value and then our advantage over each peer."""
    columns = {}
    for key in keys:
        columns[MEASURES[key]] = [*(number(row["ppl"].get(key)) for row in suite.values()), ""]
        for peer, title in PEERS.items():
            ratios = [advantage(row, peer, key) for row in suite.values()]
            if mean := geometric_mean(ratios):
                columns[title + " " * len(columns)] = [*map(times, ratios), f"**{times(mean)}**"]
    rows = zip([*suite, "Geometric mean"], *columns.values(), strict=True)
    return markdown(["Posterior", *map(str.strip, columns)], rows)


def summary_table(suite):
    """The advantages again, in forms that one extreme posterior cannot carry."""
    rows = []
    for key, (peer, title) in itertools.product(MEASURES, PEERS.items()):
        ratios = {name: x for name, row in suite.items() if (x := advantage(row, peer, key))}
        if ratios:
            usual = [ratio for name, ratio in ratios.items() if name != "diamonds"]
            means = geometric_mean(ratios.values()), geometric_mean(usual)
            median, least = statistics.median(ratios.values()), min(ratios, key=ratios.get)
            worst = f"{times(ratios[least])} on {least}"
            rows.append([MEASURES[key], title, *map(times, (*means, median)), worst])
    headings = "Geometric mean", "Without diamonds", "Median", "Least"
    return markdown(["Measure", "Peer", *headings], rows)


def others_table(others):
    keys = "efficiency", "throughput", "divergences", "seconds"
    rows = [
        [
            *(name, tool, *(number(entry[key]) for key in keys)),
            times(row["ppl"]["throughput"] / entry["throughput"]) * (tool != "ppl"),
        ]
        for name, row in others.items()
        for tool, entry in row.items()
        if tool != "ppl plain" and "throughput" in entry and "dropped" not in entry
    ]
    headings = "Gradients per ESS", "ESS per second", "Divergences", "Seconds", "Our advantage"
    return markdown(["Posterior", "Tool", *headings], rows)


def rewrites_table(results):
    rows = [
        [name, "; ".join(row["ppl"]["rewrites"])]
        + [
            times(advantage(row, "ppl plain", key)) * bool(row["ppl"]["rewrites"])
            for key in ("efficiency", "throughput")
        ]
        + [number(1e6 * row["ppl"]["gradient_seconds"]), f"{row['ppl']['gradient_share']:.0%}"]
        for name, row in results.items()
        if "rewrites" in row["ppl"]
    ]
    headings = "Rewrites", "Fewer gradients", "More throughput", "Gradient, µs", "Share of time"
    return markdown(["Posterior", *headings], rows)


def tables(results):
    results = {name: row for name, row in results.items() if "throughput" in row.get("ppl", {})}
    suite = {name: row for name, row in results.items() if name in NAMES}
    others = {name: row for name, row in results.items() if name not in NAMES}
    groups = ("call_throughput", "call_seconds"), ("efficiency", "throughput"), ("squares", "cold")
    parts = [*(suite_table(suite, keys) for keys in groups), summary_table(suite)]
    return "\n\n".join([*parts, others_table(others), rewrites_table(results)])


def plot(results, path):
    import matplotlib.pyplot as plt

    names = [name for name in reversed(NAMES) if name in results]
    tools = dict.fromkeys(tool for name in names for tool in results[name] if tool != "ppl plain")
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for tool, marker in zip(tools, "osD^vP", strict=False):
        speeds = [results[name].get(tool, {}).get("throughput", np.nan) for name in names]
        axes.scatter(speeds, names, label=tool, marker=marker)
    axes.set(xscale="log", xlabel="Least bulk ESS per second")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(tools), frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    print(tables(results))
    if options.plot:
        plot(results, options.plot)
