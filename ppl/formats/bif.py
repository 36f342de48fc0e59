"""Read Bayesian networks in the Bayesian Interchange Format (BIF)."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.errors import suggest
from ppl.formats.network import Network, Variable, normalised, parents_first
from ppl.formats.source import Source, parse_entry, quoted
from ppl.runtime.types import FilePath

if TYPE_CHECKING:
    from lark import Lark, Tree

    class Token(str):
        """Lark's token as the parser returns it, always with its position in the text."""

        type: str
        line: int
        start_pos: int
        end_pos: int

        def update(self, value: str) -> Token: ...


# Programs differ in whether they write commas, and the bar after the child, so both are optional.
# A run of numbers is one token, which makes large tables several times faster to parse.
GRAMMAR = r"""
start: (_network | variable | probability)*
_network: "network" title "{" _PROPERTY* "}"
title: NAME*
variable: "variable" NAME+ "{" _PROPERTY* _type _PROPERTY* "}"
_type: "type" "discrete" "[" SIZE "]" "{" NAME+ "}" ";"
probability: "probability" "(" NAME+ ("|" NAME*)? ")" "{" (_PROPERTY | entry)* "}"
entry: (TABLE | DEFAULT | "(" NAME+ ")") NUMBERS+ ";"

TABLE: "table"
DEFAULT: "default"
SIZE: /[0-9]{1,18}/
NUMBERS: /[-+.0-9][-+.0-9eE,\s]*/
NAME: /"[^"\n]+"/ | /(?:[^\s,;(){}\[\]|"\/]|\/(?![\/*]))++/
_PROPERTY: /property\b(?:"[^"\n]*"|[^;])*+;/

%ignore /[\s,]+/
%ignore /\/\/[^\n]*/
%ignore /\/\*[\s\S]*?\*\//
"""
TOKEN_WORDS = {
    "NAME": "a name",
    "NUMBERS": "a number",
    "SIZE": "the number of states",
    "_PROPERTY": "'property ...;'",
}

States = dict[str, dict[str, int]]  # variable -> state -> its position


def read_bif(path: FilePath) -> Network:
    """Read a Bayesian network from a file in the Bayesian Interchange Format.

    Args:
        path: A `.bif` or `.bif.gz` file.

    Returns:
        A model with no arguments, in which each variable is a `Categorical` site under its own
        name. Its `states` maps each variable to the names of its states, which `ppl.condition` and
        `ppl.do` accept as values.

    Raises:
        DataError: If the file cannot be read, or is malformed. The message then gives the line.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "weather.bif")
    ...     _ = path.write_text('''
    ...         variable rain { type discrete [ 2 ] { yes, no }; }
    ...         probability ( rain ) { table 0.2, 0.8; }''')
    ...     weather = read_bif(path)
    >>> weather.variables[0].states
    ('yes', 'no')
    """
    source = Source(path)
    blocks: dict[str, list[Any]] = {"title": [], "variable": [], "probability": []}
    for block in _parse(source).children:
        blocks[block.data].append(block.children)
    if not blocks["variable"]:
        raise source.error(1, "the file declares no variable.")
    states, declared_on = _declared_states(source, blocks["variable"])

    variables: dict[str, Variable] = {}
    lines: dict[str, int] = {}
    for parts in blocks["probability"]:
        header = _header(source, parts, states)
        name, line = _name(header[0]), header[0].line
        if name in variables:
            problem = f"{quoted(name)} has a probability block already, on line {lines[name]}."
            raise source.error(line, problem)
        entries = [part for part in parts if not isinstance(part, str)]
        variables[name], lines[name] = _variable(source, header, entries, states), line
    for name, line in declared_on.items():
        if name not in variables:
            raise source.error(line, f"{quoted(name)} has no probability block.")
    ordered = parents_first(source, [variables[name] for name in states], lines.__getitem__)
    return Network(source.path.name.split(".")[0], ordered)


@functools.cache
def _parser() -> Lark:
    import lark

    return lark.Lark(GRAMMAR, parser="lalr", maybe_placeholders=False)


def _parse(source: Source) -> Any:
    import lark

    try:
        return _parser().parse(source.text)
    except lark.UnexpectedInput as error:
        if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
            found = "the end of the file"
        else:
            found = quoted(source.text[error.pos_in_stream :].partition("\n")[0])
        expected = sorted(
            TOKEN_WORDS.get(name) or repr(_parser().get_terminal(name).pattern.value)
            for name in error.interactive_parser.accepts() - {"$END"}
        )
        problem = f"expected {' or '.join(expected)}, but found {found}."
        if "a name" in expected and found[1] in "([])":
            problem += " Put double quotes around a name that holds brackets."
        raise source.error(error.line, problem) from None


def _name(token: Token) -> str:
    return str(token).strip('"')


def _joined(source: Source, tokens: list[Token]) -> list[Token]:
    """Join unquoted words that only spaces separate into one name, as pgmpy writes such names."""
    names: list[Token] = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        gap = source.text[before.end_pos : token.start_pos] if before else ","
        if not gap.isspace() or "\n" in gap or '"' in f"{before}{token}":
            names.append(token)
        else:
            names[-1] = names[-1].update(value=f"{names[-1]} {token}")
    return names


def _names(source: Source, tokens: list[Token], count: int) -> list[Token]:
    """Read tokens as `count` names, by taking the spaces either all as separators or all as text.

    If neither reading gives that count, the tokens are returned as they are.
    """
    if len(tokens) == count:
        return tokens
    joined = _joined(source, tokens)
    return joined if len(joined) == count else tokens


def _header(source: Source, parts: list[Token | Tree[Token]], states: States) -> list[Token]:
    """Return the child and the parents that a probability block names.

    Spaces may separate names or be part of them. The reading with fewer unknown names is chosen.
    """
    tokens = [part for part in parts if isinstance(part, str)]
    readings = tokens, _joined(source, tokens)
    return min(readings[::-1], key=lambda names: sum(_name(x) not in states for x in names))


def _declared_states(source: Source, blocks: list[list[Token]]) -> tuple[States, dict[str, int]]:
    """Return each variable's states, and the line on which it is declared."""
    states: States = {}
    lines = {}
    for tokens in blocks:
        split = [token.type for token in tokens].index("SIZE")
        (token, *stray), size = _joined(source, tokens[:split]), tokens[split]
        name, labels = _name(token), _names(source, tokens[split + 1 :], int(size))
        if stray:
            raise source.error(stray[0].line, f"expected '{{', but found {quoted(str(stray[0]))}.")
        if name in states:
            raise source.error(token.line, f"the variable {quoted(name)} is declared twice.")
        if int(size) != len(labels):
            raise source.error(
                size.line,
                f"{quoted(name)} declares {size} states but lists {len(labels)}. Correct the "
                "count, separate the states with commas, or put double quotes around each.",
            )
        states[name], lines[name] = {}, token.line
        for position, label in enumerate(labels):
            if states[name].setdefault(_name(label), position) != position:
                problem = f"{quoted(name)} lists the state {quoted(_name(label))} twice."
                raise source.error(label.line, problem)
    return states, lines


def _variable(source: Source, header: list[Token], entries: list[Any], states: States) -> Variable:
    """Build a variable from the header and the entries of its probability block."""
    name, *parents = scope = [_name(token) for token in header]
    for token, member in zip(header, scope, strict=True):
        if member not in states:
            problem = f"{quoted(member)} is not a declared variable. {suggest(member, states)}"
            raise source.error(token.line, problem)
    if reason := source.reserve_table([len(states[member]) for member in [*parents, name]]):
        raise source.error(header[0].line, reason)
    if len(set(scope)) < len(scope):
        raise source.error(header[0].line, f"the block of {quoted(name)} names a variable twice.")

    rows = _Rows(source, name, parents, states)
    for entry in entries:
        rows.add(entry.children)
    table = normalised(source, rows.complete(header[0].line), rows.locate)
    return Variable(name, tuple(states[name]), tuple(parents), table)


class _Rows:
    """A conditional probability table that is being filled in.

    `lines` holds the line of the file that gave each row, or 0 if none has yet.
    """

    def __init__(self, source: Source, name: str, parents: list[str], states: States) -> None:
        self.source, self.name, self.parents, self.states = source, name, parents, states
        self.size = len(states[name])
        self.lines = np.zeros([len(states[parent]) for parent in parents], np.int32)
        self.table = np.zeros((*self.lines.shape, self.size))
        self.default: tuple[int, np.ndarray] | None = None

    def add(self, tokens: list[Token]) -> None:
        """Add one entry of a probability block: a default row, a whole table or a single row."""
        kind, line = tokens[0].type, tokens[0].line
        if kind == "DEFAULT":
            if self.default:
                raise self.source.error(line, f"{quoted(self.name)} has a second default row.")
            self.default = line, self._numbers(tokens, self.size)
        elif kind == "TABLE":
            if self.lines.any():
                raise self.source.error(line, f"this table repeats rows of {quoted(self.name)}.")
            # In a whole table the child varies slowest.
            numbers = self._numbers(tokens, self.table.size)
            self.table[...] = numbers.reshape(self.size, -1).T.reshape(self.table.shape)
            self.lines[...] = line
        else:
            labels = [token for token in tokens if token.type == "NAME"]
            row = self._row(list(map(_name, _names(self.source, labels, len(self.parents)))), line)
            if self.lines[row]:
                first, words = self.locate(row)
                raise self.source.error(line, f"the row of {words} repeats line {first}.")
            self.table[row], self.lines[row] = self._numbers(tokens, self.size), line

    def complete(self, line: int) -> np.ndarray:
        """Return the table, with the default row in place of any that is missing."""
        missing = self.lines == 0
        if self.default:
            self.lines[missing], self.table[missing] = self.default
        elif missing.any():
            _, words = self.locate(
                tuple(map(int, np.unravel_index(missing.argmax(), missing.shape)))
            )
            raise self.source.error(line, f"the row of {words} is missing. Add it, or a default.")
        return self.table

    def locate(self, row: tuple[int, ...]) -> tuple[int, str]:
        """Return the line that gave a row, and a description of the row for messages."""
        given = ", ".join(
            f"{parent} = {list(self.states[parent])[state]}"
            for parent, state in zip(self.parents, row, strict=True)
        )
        return int(self.lines[row]), quoted(self.name) + (f" given {given}" if given else "")

    def _row(self, labels: list[str], line: int) -> tuple[int, ...]:
        if len(labels) != len(self.parents):
            raise self.source.error(
                line,
                f"the row names {len(labels)} states, but {quoted(self.name)} has "
                f"{len(self.parents)} parents.",
            )
        row = []
        for parent, label in zip(self.parents, labels, strict=True):
            known = self.states[parent]
            if label not in known:
                problem = f"{quoted(parent)} has no state {quoted(label)}. {suggest(label, known)}"
                raise self.source.error(line, problem)
            row.append(known[label])
        return tuple(row)

    def _numbers(self, tokens: list[Token], count: int) -> np.ndarray:
        numbers = []
        for token in (token for token in tokens if token.type == "NUMBERS"):
            for line, text in enumerate(token.split("\n"), token.line):
                for word in text.replace(",", " ").split():
                    numbers.append(parse_entry(word))
                    if math.isnan(numbers[-1]):
                        raise self.source.error(line, f"{quoted(word)} is not a probability.")
        if len(numbers) != count:
            problem = f"{quoted(self.name)} needs {count} numbers here, but has {len(numbers)}."
            raise self.source.error(tokens[0].line, problem)
        return np.array(numbers)
