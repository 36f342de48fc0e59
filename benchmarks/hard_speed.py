"""The hard suite in ppl, NumPyro, nutpie and Stan.

    python -m benchmarks.hard_speed RESULTS.json [--compiled FOLDER] [--cases FILE.py]

Each tool gets a fresh process for each posterior. Every run is added to the file as it ends, and
the same command goes on from there. `benchmarks.hard_report` prints the results. The measures are
defined in docs/benchmarks.md.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import hard, hard_report, hard_stan, nuts, nuts_report
from benchmarks.nuts_tools import DRAWS, PATIENCE, Job

TOOLS = "ppl", "numpyro", "nutpie", "stan"
PEER_CHAINS = 2


def make_parser(description, seeds):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("results", type=Path, help="a JSON file, made if it does not exist")
    parser.add_argument("--cases", help="a Python file with build(name, ppl, dist)")
    parser.add_argument("--only", nargs="+", choices=hard.NAMES, default=hard.NAMES)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--again", action="store_true", help="forget these tools' earlier runs")
    return parser


def moments_folder(results):
    return str(results.with_suffix(".moments"))


def _earlier_results(tools, options):
    """Those that still count. The file names its cases, so that two sets are never mixed."""
    results = nuts.read(options.results)
    if results.setdefault("cases", options.cases) != options.cases:
        sys.exit(f"{options.results} is of other cases: {results['cases'] or 'our own'}.")
    for name in set(options.only) & set(results) if options.again else ():
        results[name] = {key: x for key, x in results[name].items() if key.split()[0] not in tools}
    options.results.write_text(json.dumps(results, indent=1))
    return results


def _is_done(tool, entries, seeds):
    expected = 2 if tool in ("numpyro", "nutpie") else 1
    return sum("dropped" in x or len(x["runs"]) >= seeds for x in entries.values()) == expected


def run(tools, options, **settings):
    """Make the runs that the file lacks, one tool after another. Return those that failed."""
    results, jobs = _earlier_results(tools, options), []
    settings |= {"seeds": (options.seeds,) * 2, "moments": moments_folder(options.results)}
    for tool in tools:
        for name in options.only:
            earlier = nuts_report.configurations(results.get(name, {}), tool)
            if not _is_done(tool, earlier, options.seeds):
                cold = tool == "ppl"
                jobs.append(Job(tool, name, options.cases, cold=cold, earlier=earlier, **settings))
    return nuts.measure_all(jobs, options.results)


def main():
    parser = make_parser(__doc__, seeds=3)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--compiled", help="a folder that keeps what Stan and nutpie compile")
    parser.add_argument("--chains", type=int, default=PEER_CHAINS, help="of a peer; one per core")
    parser.add_argument("--draws", type=int, default=DRAWS, help="of each chain of a peer")
    parser.add_argument(
        "--patience",
        type=float,
        default=PATIENCE,
        help="a peer's second configuration is stopped at this multiple of its first's time",
    )
    options = parser.parse_args()
    tools = list(options.tools)
    if "stan" in tools and (reason := hard_stan.why_unavailable()):
        print(f"Stan is skipped: {reason}", file=sys.stderr)
        tools.remove("stan")
    settings = {key: getattr(options, key) for key in ("compiled", "chains", "draws", "patience")}
    failed = run(tools, options, **settings)
    print(hard_report.tables(nuts.read(options.results)))
    nuts.exit_if_any(failed)


if __name__ == "__main__":
    main()
