import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl.errors import DataError, DataWarning
from ppl.formats.bif import read_bif
from tests.formats.samples import LAWN, WET


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "lawn.bif").write_text(text, encoding="utf-8")
        return read_bif(tmp_path / "lawn.bif")

    return read_text


def test_variables_come_parents_first_with_the_child_last_in_each_table(read):
    rain, hose, wet = read(LAWN).variables
    assert (rain.name, hose.name, wet.name) == ("rain", "hose", "wet")
    assert (wet.parents, wet.states) == (("rain", "hose"), ("dry", "damp", "soaked"))
    assert_allclose(wet.table, WET)


@pytest.mark.parametrize(
    "block",
    [
        '( "wet" "rain" "hose" ) { table 0 .2 .1 1 // dry\n .25 .3 .6 0 7.5E-1 .5 .3 0 ; }',
        "(wet|rain,hose){(no,on).1,.6,.3;default 1,0,0;(yes,on)0,/*;*/.25,.75;(yes,off).2,.3,.5;}",
        '(wet | rain, hose) { property "a; }" = (1, 2); table 0 .2 .1 1 .25 .3 .6 0 .75 .5 .3 0; }',
    ],
)
def test_dialects_give_the_same_table(read, block):
    network = read(LAWN[: LAWN.index("( wet")] + block)
    assert_allclose(network.variables[2].table, WET)


@pytest.mark.parametrize("name", ["<7.5", "12+", "a/b", "0", "table", "default", "été", '"a, b"'])
def test_unusual_names(read, name):
    network = read(LAWN.replace("yes", name).replace("hose", name))
    assert network.states["rain"] == (name.strip('"'), "no")
    assert network.variables[1].name == name.strip('"')


def test_rounded_rows_are_renormalised(read):
    table = read(LAWN.replace("0.1, 0.6, 0.3", "0.33333, 0.33333, 0.33333")).variables[2].table
    assert_allclose(table[1, 0], 1 / 3, rtol=1e-15)
    with pytest.warns(DataWarning, match=r"line 21.*sum to 0\.99"):
        table = read(LAWN.replace("0.1, 0.6, 0.3", "0.33, 0.33, 0.33")).variables[2].table
    assert_allclose(table[1, 0], 1 / 3, rtol=1e-15)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "0.1, 0.6, 0.3",
            "0.1, 0.6, 0.4",
            "line 21: .*'wet' given rain = no, hose = on sum to 1.1",
        ),
        ("0.1, 0.6, 0.3", "0, 0, 0", "line 21: .*sum to 0,"),
        ("0.1, 0.6, 0.3", "0.5, 0.6,\n-0.1", "line 22: '-0.1' is not a probability"),
        ("0.1, 0.6, 0.3", "0.1, 0.6, 0.3.1", "line 21: '0.3.1' is not a probability"),
        ("0.1, 0.6, 0.3", "0.1, 0.9", "line 21: 'wet' needs 3 numbers here, but has 2"),
        ("0.1, 0.6, 0.3", "nan, 0.6, 0.3", "line 21: expected a number, but found 'nan"),
        ("0.2, 0.8", "0,2, 0,8", "line 13: 'rain' needs 2 numbers"),
        ("  (no, on) 0.1, 0.6, 0.3;\n", "", "line 19: .*given rain = no, hose = on is missing"),
        ("(no, on)", "(yes, on)", "line 21: .*repeats line 20"),
        ("(no, on)", "(no, onn)", "line 21: 'hose' has no state 'onn'. Did you mean 'on'"),
        ("(no, on)", "(no)", "line 21: the row names 1 states, but 'wet' has 2 parents"),
        ("(no) 0.4, 0.6;", "table 0.1 0.4 0.9 0.6;", "line 17: this table repeats"),
        ("(no) 0.4, 0.6;", "default 1 0; default 0 1;", "line 17: .*second default"),
        ("hose | rain", "hose | rian", "line 15: 'rian' is not a declared .*mean 'rain'"),
        ("hose | rain", "hose | hose", "line 15: .*names a variable twice"),
        ("( rain ) {\n  table", "( rain | wet ) {\n  default", r"line \d+: the arcs .* a cycle"),
        ("( hose | rain )", "( rain | hose )", "line 15: .*block already, on line 12"),
        ("probability ( rain ) {\n  table 0.2, 0.8;\n}", "", "line 6: 'rain' has no probability"),
        ("variable hose", "variable rain", "line 9: .*'rain' is declared twice"),
        ("on, off }", "on, on }", "line 10: .*'on' twice"),
        ("[ 3 ]", "[ 999999999999 ]", "line 4: 'wet' declares 999999999999 states but lists 3"),
        ("type discrete [ 3 ]", "type continuous", "line 4: expected 'discrete'"),
        ("0.2, 0.8;", "0.2, 0.8", "line 14: expected ';' or a number, but found '}'"),
        ("0.0;\n}", "0.0;", "line 23: .*the end of the file"),
        (LAWN, "", "line 1: the file declares no variable"),
    ],
)
def test_a_mistake_is_reported_with_its_line(read, old, new, message):
    with pytest.raises(DataError, match=rf"lawn\.bif, {message}"):
        read(LAWN.replace(old, new))


@pytest.mark.parametrize(("parents", "message"), [(30, "50,000,000 entries"), (70, "limit of 32")])
def test_a_default_row_cannot_ask_for_a_huge_table(read, parents, message):
    names = [f"v{i}" for i in range(parents + 1)]
    text = "".join(f"variable {name} {{ type discrete [2] {{ a, b }}; }}\n" for name in names)
    with pytest.raises(DataError, match=f"line {parents + 2}: .*{message}"):
        read(text + f"probability ( {' '.join(names)} ) {{ default 0.5 0.5; }}")


@pytest.mark.long
def test_published_networks_and_their_dialects(reference_data):
    answers = sorted((reference_data / "bayesnets").rglob("*.json"))
    assert len(answers) == 19
    for path in answers:
        answer = json.loads(path.read_text())
        network = read_bif(next(path.parent.glob(f"{path.stem}.bif*")))
        assert {name: list(each) for name, each in network.states.items()} == answer["states"]
        assert sum(len(each.parents) for each in network.variables) == answer["n_arcs"]
        if len(network.variables) > 20:
            continue
        axis = {name: i for i, name in enumerate(network.states)}
        operands = []
        for each in network.variables:
            operands += [each.table, [axis[name] for name in (*each.parents, each.name)]]
        query = answer["queries"][-1]
        for name, state in query["evidence"].items():
            operands += [np.array(network.states[name]) == state, [axis[name]]]
        for name, expected in query["marginals"].items():
            joint = np.einsum(*operands, [axis[name]], optimize=True)
            assert_allclose(joint / np.exp(query["log_evidence"]), expected, atol=1e-6)
