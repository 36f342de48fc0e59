"""The tables of a run of `benchmarks.hard_speed`.

python -m benchmarks.hard_report RESULTS.json
"""

import argparse
import json
from pathlib import Path

from benchmarks.hard import NAMES
from benchmarks.nuts_report import configurations, geometric_mean, markdown, number, times

PEERS = {"numpyro": "NumPyro", "nutpie": "nutpie", "stan": "Stan"}
# Each measure's title, its key for ppl, and its key for the peers, who are timed on sampling alone.
WHOLE_CALL = (
    ("ESS per second of a whole call", "call_throughput", "throughput"),
    ("Of squares", "call_squares", "squares"),
)
SAMPLING = (
    ("ESS per second of sampling", "throughput", "throughput"),
    ("Evaluations per ESS", "efficiency", "efficiency"),
)


def best(row, peer):
    """The configuration with the most ESS per second, or None if the peer has not run."""
    entries = [x for x in configurations(row, peer).values() if x["runs"] and "dropped" not in x]
    return max(entries, key=lambda entry: entry["throughput"], default=None)


def advantage(row, peer, our_key, their_key):
    if (theirs := best(row, peer)) is None or not row["ppl"][our_key]:
        return None
    ratio = row["ppl"][our_key] / theirs[their_key]
    return 1 / ratio if our_key == "efficiency" else ratio


def comparison(results, measures):
    """For each measure, our value and then our advantage over each peer."""
    headings, columns = ["Posterior"], [[*results, "Geometric mean"]]
    for title, our_key, their_key in measures:
        headings.append(title)
        columns.append([*(number(row["ppl"][our_key]) for row in results.values()), ""])
        for peer, peer_title in PEERS.items():
            ratios = [advantage(row, peer, our_key, their_key) for row in results.values()]
            if mean := geometric_mean(ratios):
                headings.append(peer_title)
                columns.append([*map(times, ratios), f"**{times(mean)}**"])
    return markdown(headings, zip(*columns, strict=True))


def _details(label, entry):
    runs, note = entry["runs"], entry.get("dropped", "")
    if label == "ppl":
        warned = sum(bool(run["warning"]) for run in runs)
        note = f"{warned} warned; a cold process takes {number(entry['cold'])} s"
    keys = "seconds", "call_seconds", "ess", "throughput", "efficiency", "divergences"
    rhat = f"{entry['rhat']:.3f}" if runs else ""
    return [label, str(len(runs)), *(number(entry.get(key)) for key in keys), rhat, note]


def details(results):
    rows = [
        [name * (i == 0), *_details(label, entry)]
        for name, row in results.items()
        for i, (label, entry) in enumerate(row.items())
    ]
    measures = "Sampling, s", "Whole call, s", "ESS", "ESS per second", "Evaluations per ESS"
    return markdown(["Posterior", "Tool", "Seeds", *measures, "Divergences", "R-hat", "Note"], rows)


def tables(results):
    results = {name: results[name] for name in NAMES if name in results}
    with_ours = {name: row for name, row in results.items() if row.get("ppl", {}).get("runs")}
    parts = [comparison(with_ours, measures) for measures in (WHOLE_CALL, SAMPLING)]
    return "\n\n".join([*parts, details(results)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    print(tables(json.loads(parser.parse_args().results.read_text())))
