"""Whether mcmc.fit with no settings converges on the hard suite, and to the peers' answers.

    python -m benchmarks.hard_accuracy RESULTS.json [--cases FILE.py]

The file is that of `benchmarks.hard_speed`, whose runs of the peers are pooled into the reference.
ppl's runs in it are kept, and more are added until there are ten.
"""

from benchmarks import hard_moments, hard_speed, nuts
from benchmarks.nuts_report import markdown

UNMIXED = 1.1  # A peer's run with a larger R-hat is left out of the reference.
MEAN_TOLERANCE, SD_TOLERANCE = 0.15, 1.15


def reference_runs(folder, name, row):
    return [
        hard_moments.load(folder, name, label, seed)
        for label, entry in row.items()
        for seed, run in enumerate(entry["runs"])
        if label != "ppl" and run["rhat"] <= UNMIXED
    ]


def table_row(folder, name, row):
    runs, peers = row["ppl"]["runs"], reference_runs(folder, name, row)
    cells = [name, f"{sum(not run['warning'] for run in runs)} of {len(runs)}"]
    if not peers:
        return [*cells, "", "", "", "0"]
    reference = hard_moments.pooled(peers)
    ours = (hard_moments.load(folder, name, "ppl", seed) for seed in range(len(runs)))
    errors = [hard_moments.worst_errors(moments, reference) for moments in ours]
    accurate = sum(
        not run["warning"] and mean.size <= MEAN_TOLERANCE and sd.size <= SD_TOLERANCE
        for run, (mean, sd) in zip(runs, errors, strict=True)
    )
    worst = map(max, zip(*errors, strict=True))
    texts = (f"{error.size:.2f} ± {error.noise:.2f}, {error.label}" for error in worst)
    return [*cells, str(accurate), *texts, str(len(peers))]


def main():
    options = hard_speed.make_parser(__doc__, seeds=10).parse_args()
    failed = hard_speed.run(["ppl"], options)
    results, folder = nuts.read(options.results), hard_speed.moments_folder(options.results)
    names = [name for name in options.only if results.get(name, {}).get("ppl", {}).get("runs")]
    counts = "Seeds with no warning", f"And within {MEAN_TOLERANCE} sd and {SD_TOLERANCE - 1:.0%}"
    headings = "Posterior", *counts, "Worst mean, in sds", "Worst ratio of sds", "Reference runs"
    print(markdown(headings, [table_row(folder, name, results[name]) for name in names]))
    for name in names:
        for seed, run in enumerate(results[name]["ppl"]["runs"]):
            if run["warning"]:
                print(f"\n{name}, seed {seed}: {run['warning']}")
    nuts.exit_if_any(failed)


if __name__ == "__main__":
    main()
