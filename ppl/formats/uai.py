"""Read Markov and Bayesian networks in the format of the UAI inference competitions."""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppl.effects import condition
from ppl.errors import DataError
from ppl.formats.network import (
    ROUNDING,
    TOLERANCE,
    Network,
    Potential,
    Variable,
    normalised,
    parents_first,
)
from ppl.formats.source import Source, parse_entry, quoted
from ppl.formats.uai_dialects import DIALECTS, dialect_of, in_standard_order
from ppl.runtime.types import FilePath

Evidence = FilePath | Mapping[int, int] | Mapping[str, int]


def read_uai(
    path: FilePath, evidence: Evidence | None = None, *, dialect: str | None = None
) -> Callable[[], Any]:
    """Read a Markov network or a Bayesian network from a file in the UAI format.

    Args:
        path: A `.uai` or `.uai.gz` file of the type MARKOV or BAYES.
        evidence: The observed states, as the path of an evidence file or as a mapping such as
            `{3: 1}` or `{"x3": 1}`.
        dialect: The order of the entries in a BAYES table: "standard", "pyagrum" or "pgmpy". By
            default it is recognised from the file.

    Returns:
        A model with no arguments, whose sites are `x0`, `x1` and so on. Its log evidence is the log
        partition function, ln Z.

    Raises:
        DataError: If a file cannot be read or is malformed, if the evidence does not match the
            network, or if the dialect is unknown.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "pair.uai")
    ...     _ = path.write_text("MARKOV  2  2 2  1  2 0 1  4 3.0 1.0 1.0 3.0")
    ...     read_uai(path)
    <Network 'pair' of 2 variables>
    """
    if dialect is not None and dialect not in DIALECTS:
        raise DataError(f"dialect must be one of {DIALECTS}, but is {dialect!r:.60}.")
    network = _read_network(_Words(Source(path)), dialect)
    if evidence is None:
        return network
    sizes = {variable.name: variable.table.shape[-1] for variable in network.variables}
    if isinstance(evidence, Mapping):
        values = _check_evidence(evidence, sizes)
    else:
        values = _read_evidence(_Words(Source(evidence)), sizes)
    return condition(network, values) if values else network


class _Words:
    """Reads a file as a sequence of words.

    Line breaks matter only for ending comments, so line numbers are computed only for messages.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._text = re.sub(r"#.*", "", source.text)
        self.words = self._text.split()
        self.position = 0

    @functools.cached_property
    def _line_ends(self) -> np.ndarray:
        counts = (len(line.split()) for line in self._text.rstrip().split("\n"))
        return np.fromiter(itertools.accumulate(counts), int)

    def line(self, position: int) -> int:
        return int(np.searchsorted(self._line_ends[:-1], position, side="right")) + 1

    def error(self, problem: str, position: int | None = None) -> DataError:
        """Return an error at the line of a word, which by default is the last one taken."""
        line = self.line(self.position - 1 if position is None else position)
        return self.source.error(line, problem)

    def take(self, count: int, what: str) -> list[str]:
        if self.position + count > len(self.words):
            raise self.error(f"the file ends before {what}.", len(self.words))
        self.position += count
        return self.words[self.position - count : self.position]

    def integer(self, what: str, low: int = 0, high: int | None = None) -> int:
        (word,) = self.take(1, what)
        value = int(word) if re.fullmatch(r"[0-9]{1,18}", word) else -1
        if value < low or (high is not None and value > high):
            bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise self.error(f"{what} must be a whole number {bounds}, not {quoted(word)}.")
        return value

    def count(self, what: str, low: int = 0) -> int:
        """Read how many items follow, and check that the rest of the file can hold them."""
        value = self.integer(what, low)
        if value > len(self.words) - self.position:
            raise self.error(f"{what} is {value:,}, more than the rest of the file can hold.")
        return value

    def reserve(self, shape: tuple[int, ...]) -> None:
        if reason := self.source.reserve_table(shape):
            raise self.error(reason)

    def finish(self) -> None:
        if self.position < len(self.words):
            word = quoted(self.words[self.position])
            raise self.error(f"expected the end of the file, but found {word}.", self.position)


def _read_network(words: _Words, dialect: str | None) -> Network:
    (kind,) = words.take(1, "the word MARKOV or BAYES")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise words.error(f"expected the word MARKOV or BAYES, but found {quoted(kind)}.")
    sizes = []
    for index in range(words.count("the number of variables", low=1)):
        sizes.append(words.integer(f"the number of states of x{index}", low=1))
        words.reserve((sizes[-1],))
    scopes = [
        _read_scope(words, index, sizes) for index in range(words.count("the number of tables"))
    ]
    starts, tables = [], []
    for index, scope in enumerate(scopes):
        starts.append(words.position + 1)
        tables.append(_read_table(words, index, tuple(sizes[member] for member in scope)))
    words.finish()

    name = words.source.path.name.split(".")[0]
    named = [tuple(f"x{member}" for member in scope) for scope in scopes]
    if kind.upper() == "MARKOV":
        return _markov_network(name, sizes, named, tables)
    dialect = dialect or dialect_of(words.source, tables)
    tables = [in_standard_order(table, dialect) for table in tables]
    potentials: tuple[Potential, ...] = ()
    if any(map(_holds_evidence, tables)):
        tables, potentials = _without_evidence(named, tables)
    return Network(name, _conditionals(words, len(sizes), named, tables, starts), potentials)


def _read_scope(words: _Words, index: int, sizes: list[int]) -> list[int]:
    length = words.count(f"the number of variables in table {index}")
    scope = [
        words.integer(f"a variable of table {index}", 0, len(sizes) - 1) for _ in range(length)
    ]
    if len(set(scope)) < length:
        raise words.error(f"table {index} names a variable twice.")
    words.reserve(tuple(sizes[member] for member in scope))
    return scope


def _read_table(words: _Words, index: int, shape: tuple[int, ...]) -> np.ndarray:
    size = words.integer(f"the size of table {index}")
    if size != math.prod(shape):
        raise words.error(
            f"table {index} declares {size:,} entries, but its variables have "
            f"{math.prod(shape):,} joint states."
        )
    entries = words.take(size, f"the last entry of table {index}")
    table = np.fromiter(map(parse_entry, entries), float, size)
    if np.isnan(table).any():
        first = int(np.isnan(table).argmax())
        problem = f"{quoted(entries[first])} in table {index} is not a finite number of at least 0."
        raise words.error(problem, words.position - size + first)
    return table.reshape(shape)  # the last variable of a scope varies fastest


def _markov_network(
    name: str, sizes: list[int], scopes: list[tuple[str, ...]], tables: list[np.ndarray]
) -> Network:
    variables = [
        Variable(f"x{i}", None, (), np.full(size, 1 / size)) for i, size in enumerate(sizes)
    ]
    with np.errstate(divide="ignore"):
        potentials = [
            Potential(f"f{i}", scope, np.asarray(np.log(table)))
            for i, (scope, table) in enumerate(zip(scopes, tables, strict=True))
        ]
    # Each site needs a distribution, so it is given a uniform one. This term cancels their
    # densities, so that the evidence is the partition function Z itself.
    potentials.append(Potential("state_count", (), np.asarray(np.log(sizes).sum())))
    return Network(name, tuple(variables), tuple(potentials))


def _rows_with_evidence(table: np.ndarray, by: float) -> np.ndarray:
    """Find the rows that sum to less than 1 - `by` in a way that evidence could explain.

    Some files include evidence by setting the other states' entries to 0, or by removing them.
    """
    with np.errstate(over="ignore"):
        return (table.sum(-1) < 1 - by) & ((table == 0).any(-1) | (table.shape[-1] == 1))


def _holds_evidence(table: np.ndarray) -> bool:
    """Whether a table has rows whose sums are too small to be explained by rounding.

    A row with a single non-zero entry has the stricter tolerance, since rounding would leave it at
    1.
    """
    if not table.ndim:
        return False
    is_single = np.count_nonzero(table, axis=-1) == 1
    return bool(
        (
            _rows_with_evidence(table, TOLERANCE)
            | (_rows_with_evidence(table, ROUNDING) & is_single)
        ).any()
    )


def _without_evidence(
    scopes: list[tuple[str, ...]], tables: list[np.ndarray]
) -> tuple[list[np.ndarray], tuple[Potential, ...]]:
    """Split each table into a conditional distribution and a potential for the rows' sums."""
    conditionals, potentials = list(tables), []
    for index, (scope, table) in enumerate(zip(scopes, tables, strict=True)):
        if not scope or not (has_evidence := _rows_with_evidence(table, ROUNDING)).any():
            continue
        with np.errstate(all="ignore"):
            sums = np.where(has_evidence, table.sum(-1), 1)[..., None]
            conditionals[index] = np.where(sums > 0, table / sums, 1 / table.shape[-1])
            potentials.append(Potential(f"f{index}", scope[:-1], np.asarray(np.log(sums[..., 0]))))
    return conditionals, tuple(potentials)


def _conditionals(
    words: _Words,
    count: int,
    scopes: list[tuple[str, ...]],
    tables: list[np.ndarray],
    starts: list[int],
) -> tuple[Variable, ...]:
    """Read each table as the distribution of the last variable in its scope."""
    hint = "If the tables are not conditional distributions, change BAYES to MARKOV."
    variables: dict[str, Variable] = {}
    start_of: dict[str, int] = {}

    def locate(name: str, shape: tuple[int, ...], row: tuple[int, ...]) -> tuple[int, str]:
        offset = int(np.ravel_multi_index((*row, 0), shape))
        return words.line(start_of[name] + offset), f"{name} in row {offset // shape[-1]}"

    for index, (scope, table, start) in enumerate(zip(scopes, tables, starts, strict=True)):
        if not scope or scope[-1] in variables:
            owner = f"is a second one for {scope[-1]}" if scope else "has no variable"
            raise words.error(f"table {index} {owner}. {hint}", start)
        name = scope[-1]
        start_of[name] = start
        try:
            table = normalised(words.source, table, functools.partial(locate, name, table.shape))
        except DataError as error:
            raise DataError(f"{error} {hint}") from None
        variables[name] = Variable(name, None, scope[:-1], table)
    for index in range(count):
        if f"x{index}" not in variables:
            raise words.error(f"no table has x{index} as its last variable. {hint}", 2 + index)
    in_order = [variables[f"x{index}"] for index in range(count)]
    return parents_first(words.source, in_order, lambda name: words.line(start_of[name]))


def _read_evidence(words: _Words, sizes: dict[str, int]) -> dict[str, int]:
    # A file holds a count and then pairs, which is an odd number of words. An older format puts the
    # number of cases first.
    if len(words.words) % 2 == 0 and words.words[:1] == ["1"] and len(words.words) > 1:
        words.take(1, "the number of cases")
    values: dict[str, int] = {}
    count = words.integer("the number of observed variables")
    if (left := len(words.words) - words.position) != 2 * count:
        raise words.error(
            f"{count} observed variables need {2 * count} more numbers, not {left}. An evidence "
            "file holds one case: a count, then each variable and its state."
        )
    for _ in range(count):
        name = f"x{words.integer('an observed variable', 0, len(sizes) - 1)}"
        if name in values:
            raise words.error(f"{name} is observed twice.")
        values[name] = words.integer(f"the state of {name}", 0, sizes[name] - 1)
    return values


def _check_evidence(
    evidence: Mapping[int, int] | Mapping[str, int], sizes: dict[str, int]
) -> dict[str, int]:
    values: dict[str, int] = {}
    for key, state in evidence.items():
        name = key if isinstance(key, str) else f"x{key}"
        if name not in sizes:
            raise DataError(
                f"The evidence names {key!r}; the variables are x0 to x{len(sizes) - 1}."
            )
        if name in values:
            raise DataError(f"The evidence gives {name} twice.")
        if not isinstance(state, numbers.Integral) or not 0 <= state < sizes[name]:
            raise DataError(
                f"The evidence gives {name} the state {state!r}; its states are 0 to "
                f"{sizes[name] - 1}."
            )
        values[name] = int(state)
    return values
