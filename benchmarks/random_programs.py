"""Checks the factor graphs of random array programs against brute force.

    python -m benchmarks.random_programs FIRST LAST

Each seed makes a log joint of two finite arrays and a real number from a few random steps. The
derived graph must give the program's own value at every one of the 432 joint states. The program
is run for that by NumPy itself, so the truth owes nothing to the code under test.

A second, larger copy of the program has 48 variables in each array. It must also agree, at random
states, or be refused; and it may be refused only if one of its terms reads a whole array.
"""

import argparse
import collections
import itertools
import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import StructureError
from ppl.structure.graphs.graph import FactorGraph
from ppl.structure.graphs.tables import Factorisation

# Each step makes an (n, 3) array from the earlier ones `a` and `b`, the finite arrays `z` (n values
# from 0 to 2) and `s` (n values from 1 to 2), the finite scalar `u`, the real `t` and constants.
LOCAL_STEPS = [
    "a[::-1]",
    "a[:, ::-1]",
    "a[rows]",
    "a[rows - n]",
    "a[:, columns]",
    "xp.roll(a, 1, 0)",
    "xp.roll(a, -2, 1)",
    "xp.roll(a, 2)",
    "a.reshape(3, n).T",
    "a.T.reshape(n, 3)",
    "a.reshape(-1)[::-1].reshape(n, 3)",
    "a @ table",
    "table[z]",
    "table[:, z].T",
    "table[s][:, ::-1]",
    "table[z, s][:, None] + a",
    "table[z - 1] * a",
    "cube[z, s]",
    "cube[u][z]",
    "cube[s - 1, :, z]",
    "cube[u, z[0]] + a",
    "a[xp.arange(n), z][:, None] + data",
    "a[:, u][:, None] * data",
    "xp.take_along_axis(a, s[:, None], 1) + data",
    "one_hot(z) * a",
    "one_hot(z) @ table",
    "xp.where(mask, a, b)",
    "xp.where(mask, a, 0.0)",
    "mask * a",
    "xp.where(s[:, None] == 1, a, b)",
    "xp.where(a > 0.123, a, t * b)",
    "xp.where(z[:, None] == xp.roll(z, 1)[:, None], a, -a)",
    "xp.concatenate([a[:1], b[:-1]])",
    "xp.concatenate([a[:, 1:], b[:, :1]], 1)",
    "xp.concatenate([a[::2], b[1::2]])",
    "xp.stack([a, b])[s - 1, xp.arange(n)]",
    "xp.stack([a[:, 0], b[:, 1], t * z], -1)",
    "xp.pad(a[1:], ((0, 1), (0, 0)))",
    "xp.tile(a[:, :1], (1, 3))",
    "xp.repeat(a[:, 1:2], 3, 1)",
    "set_row(a, 1, b[0])",
    "xp.tril(a)",
    "a + b",
    "a - b",
    "a * b",
    "a * t",
    "a / (1 + t * t)",
    "a * z[:, None]",
    "a + (z // 2 + s % 2)[:, None]",
    "xp.tanh(a)",
    "xp.abs(a) ** 1.5",
    "xp.maximum(a, b)",
    "xp.logaddexp(a, t)",
    "xp.clip(a, -0.5, t)",
    "a - a.mean(1, keepdims=True)",
    "a - a.max(1, keepdims=True)",
    "xp.cumsum(a, 1)",
    "xp.sort(a, 1)",
    "xp.einsum('ni,nij->nj', a, cube[z])",
    "band @ a",
    "add_rows(a, rows[:2], b[:2])",
    "xp.convolve(a[:, 0], table[0, :2], 'same')[:, None] + b",
    "xp.prod(a, 1, keepdims=True) + data",
    "table[xp.argmax(a + tilt, 1)]",
    "previous(a, z)",
    "switch(u, a, b)",
]
WHOLE_STEPS = [
    "a - a.mean(0)",
    "a * (z - z.mean())[:, None]",
    "xp.cumsum(a, 0)",
    "a[z]",
    "table[z[z]] + a",
    "xp.sort(a, 0)",
    "a + xp.max(s)",
    "a[u] + data",
    "set_row(a, u, b[0])",
    "running(a)",
]
ENDINGS = [
    "a",
    "a.sum()",
    "t * a.sum(0)",
    "-((data - a) ** 2).sum(1) / 2",
    "xp.where(mask, a, 0.0).mean()",
    "a.sum(1) + xp.log(zeros[z, s])",
    "xp.where(z[:, None] == s[:, None], -xp.inf, a)",
    "(a[1:] * b[:-1]).sum() - b.sum()",
]
STATES = {"z": range(3), "s": range(1, 3), "u": range(2)}


class Outcome(NamedTuple):
    verdict: str
    source: list[str]


def random_source(seed: int) -> tuple[list[str], list[int]]:
    """A program's lines, and for each the earlier array that it calls `b`."""
    rng = random.Random(seed)
    steps = [
        rng.choice(WHOLE_STEPS if rng.random() < 0.08 else LOCAL_STEPS)
        for _ in range(rng.randint(1, 4))
    ]
    lines = [*steps, rng.choice(ENDINGS)]
    return lines, [rng.randrange(3 + number) for number in range(len(lines))]


def constants(seed: int, n: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {
        "data": rng.normal(size=(n, 3)),
        "table": rng.normal(size=(3, 3)),
        "cube": rng.normal(size=(3, 3, 3)),
        "zeros": rng.random((3, 3)) * (rng.random((3, 3)) < 0.8),
        "mask": rng.random((n, 3)) < 0.6,
        "tilt": rng.normal(size=3) / 1000,  # breaks ties, which rounding would otherwise decide
        "rows": rng.integers(n, size=n),
        "columns": rng.integers(3, size=3),
        "band": np.eye(n, k=-1) * rng.normal(size=(n, n)),
    }


def jax_words(table: Any) -> dict[str, Any]:
    def previous(a: Any, z: Any) -> Any:
        return jax.lax.scan(lambda last, x: (x[1], x[0] + table[last]), z[0] * 0, (a, z))[1]

    return {
        "one_hot": lambda z: jax.nn.one_hot(z, 3),
        "add_rows": lambda a, rows, values: a.at[rows].add(values),
        "set_row": lambda a, row, value: a.at[row].set(value),
        "switch": lambda u, a, b: jax.lax.switch(u, [lambda: a, lambda: 2 * b]),
        "previous": previous,
        "running": lambda a: jax.lax.scan(lambda total, x: (total / 2 + x, total), a[0], a)[1],
    }


def numpy_words(table: Any) -> dict[str, Any]:
    def running(a: Any) -> Any:
        return np.array(list(itertools.accumulate(a[:-1], lambda c, x: c / 2 + x, initial=a[0])))

    return {
        "one_hot": lambda z: np.eye(3)[z],
        "add_rows": lambda a, rows, values: a + np.eye(len(a))[rows].T @ values,
        "set_row": lambda a, row, value: np.where(np.arange(len(a))[:, None] == row, value, a),
        "switch": lambda u, a, b: 2 * b if u else a,
        "previous": lambda a, z: a + table[np.r_[0, z[:-1]]],
        "running": running,
    }


def make_program(seed: int, n: int, xp: Any) -> Any:
    lines, others = random_source(seed)
    code = [compile(line, "<random program>", "eval") for line in lines]
    given = constants(seed, n) | {"xp": xp, "n": n}
    given |= numpy_words(given["table"]) if xp is np else {}

    def log_terms(values: dict[str, Any]) -> dict[str, Any]:
        names = given | values
        if xp is jnp:
            names |= {k: jnp.asarray(x) for k, x in given.items() if isinstance(x, np.ndarray)}
            names |= jax_words(names["table"])
        data, table = names["data"], names["table"]
        arrays = [data, table[values["s"]], data * values["t"] + table[values["z"]]]
        for line, other in zip(code, others, strict=True):
            names["a"], names["b"] = arrays[-1], arrays[other]
            arrays.append(eval(line, names))
        return {"term": arrays[-1]}

    return log_terms


def graph_value(graph: FactorGraph, states: np.ndarray) -> np.ndarray:
    """The log of the graph's product at each row of `states`."""
    total = np.full(len(states), graph.log_constant)
    for batch in graph.batches:
        rows = np.arange(len(batch)) % len(batch.log_tables)
        total += batch.log_tables[(rows, *np.moveaxis(states[:, batch.variables], -1, 0))].sum(1)
    return total


def agrees(seed: int, n: int) -> bool:
    """Derive at one value of `t`, and compare at another."""
    start = {"z": np.zeros(n, int), "s": np.ones(n, int), "u": 0, "t": 0.3}
    graph = Factorisation(make_program(seed, n, jnp), start, STATES).graph({"t": 0.8})
    if n == 3:
        states = np.array(list(np.ndindex(*graph.cardinalities)))
    else:
        states = np.random.default_rng(seed).integers(graph.cardinalities, size=(8, graph.size))
    truth = make_program(seed, n, np)
    points = {name: site.take(states) + site.lowest for name, site in graph.sites.items()}
    with np.errstate(divide="ignore"):
        expected = [
            truth({"t": 0.8} | {name: points[name][i] for name in points})["term"].sum()
            for i in range(len(states))
        ]
    return np.allclose(graph_value(graph, states), expected, rtol=1e-9, atol=1e-9)


def check(seed: int) -> Outcome:
    lines = random_source(seed)[0]
    with jax.enable_x64(True):
        if not agrees(seed, 3):
            return Outcome("WRONG", lines)
        try:
            return Outcome("agrees" if agrees(seed, 48) else "WRONG", lines)
        except StructureError:
            reads_whole = any(line in WHOLE_STEPS for line in lines)
            return Outcome("refused when large" if reads_whole else "WRONGLY REFUSED", lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="the first seed left out")
    options = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    for seed in range(options.first, options.last):
        try:
            outcome = check(seed)
        except Exception as error:
            outcome = Outcome("FAILED", [*random_source(seed)[0], repr(error)[:300]])
        counts[outcome.verdict] += 1
        if outcome.verdict.isupper():
            print(seed, *outcome, flush=True)
    print(f"JAX {jax.__version__}, seeds {options.first} to {options.last - 1}: {dict(counts)}")
    raise SystemExit(any(verdict.isupper() for verdict in counts))


if __name__ == "__main__":
    main()
