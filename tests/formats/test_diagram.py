import re
import shutil
from xml.etree import ElementTree

import pytest

import ppl
from ppl import distributions as dist

ODD_NAME = 'a"]; x -> y [label="<b>&amp;\\N\\'


def model(group, y=None):
    scale = ppl.sample("scale", dist.HalfNormal(1))
    with ppl.plate("group", group.levels):
        level = ppl.deterministic("level", scale * ppl.sample("raw", dist.Normal(0, 1)))
    ppl.factor("penalty", -scale)
    with ppl.plate("row", len(group)):
        ppl.observe("y", dist.Normal(level[group.codes], 1), y)


def odd_model():
    with ppl.plate(ODD_NAME, 2):
        ppl.sample(ODD_NAME, dist.Normal(0, 1))


def edges(diagram):
    names = dict(re.findall(r'(site\d+) \[label="(\w+)', diagram.dot))
    names |= {k: f"[{x}]" for k, x in re.findall(r'(\w+_term) .*xlabel="(\w+)"', diagram.dot)}
    return [(names[a], names[b]) for a, b in re.findall(r"(\w+) -> (\w+)", diagram.dot)]


@pytest.mark.long
def test_a_plate_diagram_needs_no_observations():
    diagram = ppl.draw(model, {"group": ["a", "b", "a"]})
    expected = {("scale", "level"), ("raw", "level"), ("scale", "penalty"), ("level", "y")}
    assert set(edges(diagram)) == expected
    assert re.search(r'label="group \(2\)"[^}]*"raw[^}]*"level"[^}]*}', diagram.dot)
    assert re.search(r'label="row \(3\)"[^}]*"y\\nNormal"[^}]*filled', diagram.dot)
    assert diagram.dot == ppl.draw(model, {"group": ["a", "b", "a"], "y": [1, 2, 3]}).dot


def test_an_intervention_cuts_the_edges_into_its_site():
    diagram = ppl.draw(ppl.do(model, {"level": 0.0}), {"group": ["a"]})
    assert set(edges(diagram)) == {("scale", "penalty"), ("level", "y")}


def test_a_factor_graph_has_a_square_for_each_term():
    diagram = ppl.draw(model, {"group": ["a"]}, kind="factor")
    assert diagram.dot.count("shape=square") == 4
    assert {("scale", "[penalty]"), ("level", "[Normal]"), ("[Normal]", "y")} < set(edges(diagram))
    with pytest.raises(ppl.ModelError, match="'plate' or 'factor'"):
        ppl.draw(model, {"group": ["a"]}, kind="factors")


def test_names_stay_inside_their_quotes(monkeypatch):
    diagram = ppl.draw(odd_model)
    assert "->" not in re.sub(r'"(\\.|[^"\\])*"', "", diagram.dot)
    monkeypatch.setenv("PATH", "")
    shown = diagram._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;" in shown and "install Graphviz" in shown


@pytest.mark.skipif(not shutil.which("dot"), reason="needs the Graphviz program")
def test_graphviz_shows_names_as_they_are():
    svg = ElementTree.fromstring(ppl.draw(odd_model)._repr_mimebundle_()["image/svg+xml"])
    texts = {node.text for node in svg.findall(".//{*}text")}
    assert texts == {ODD_NAME, f"{ODD_NAME} (2)", "Normal"}
