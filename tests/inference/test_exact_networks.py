"""Exact inference on networks read from files, against published and peers' answers."""

import json

import numpy as np
import pytest

import ppl
from ppl.inference import exact

NETWORKS = [
    *("alarm", "andes", "asia", "cancer", "child", "earthquake", "hepar2", "insurance", "pigs"),
    *("sachs", "survey", "dialects/default_rows", "dialects/pgmpy_survey"),
    *("dialects/javabayes_asia", "dialects/javabayes_car_starts"),
    *("dialects/javabayes_dog_problem", "dialects/pyagrum_survey"),
]

GARDEN = """
network garden {}
variable rain { type discrete [2] { no, yes }; }
variable hose { type discrete [2] { off, on }; }
variable grass { type discrete [3] { dry, damp, wet }; }
probability (rain) { table 0.7, 0.3; }
probability (hose | rain) { (no) 0.6, 0.4; (yes) 0.9, 0.1; }
probability (grass | rain, hose) {
  (no, off) 1, 0, 0; (no, on) 0.1, 0.6, 0.3; (yes, off) 0.1, 0.3, 0.6; (yes, on) 0, 0.1, 0.9;
}
"""


@pytest.fixture
def garden(tmp_path):
    (tmp_path / "garden.bif").write_text(GARDEN)
    return ppl.read_bif(tmp_path / "garden.bif")


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: ppl.condition(model, {"grass": "wet"}),
        lambda model: ppl.do(ppl.condition(model, {"grass": 1}), {"hose": "on"}),
        lambda model: ppl.condition(ppl.do(model, {"hose": 0}), {"grass": "dry"}),
    ],
)
def test_a_networks_own_graph_answers_as_tracing_does(garden, ask):
    direct, traced = (exact.fit(ask(model), seed=0) for model in (garden, lambda: garden()))
    np.testing.assert_allclose(direct.probs("rain"), traced.probs("rain"))
    assert direct.log_evidence == pytest.approx(traced.log_evidence)
    assert direct.marginal("rain").states == ("no", "yes")
    assert str(direct) == str(traced)
    assert exact.most_probable(ask(garden)) == exact.most_probable(ask(lambda: garden()))


def test_a_networks_fit_is_saved_loaded_and_predicts(garden, tmp_path):
    model = ppl.condition(garden, {"grass": "wet"})
    exact.fit(model, dtype="float32").save(tmp_path / "fit.npz")
    fit = ppl.load(tmp_path / "fit.npz", model)
    rain = 0.3 * (0.9 * 0.6 + 0.1 * 0.9) / (0.3 * (0.9 * 0.6 + 0.1 * 0.9) + 0.7 * 0.4 * 0.3)
    assert fit.mean("rain") == pytest.approx(rain, rel=1e-5)
    draws = fit.predict(draws=2000, seed=0)
    assert (draws["grass"] == 2).all()
    assert abs(draws["rain"].mean() - rain) < 4 * np.sqrt(rain * (1 - rain) / 2000)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"gras": "wet"}, "Did you mean 'grass'"),
        ({"grass": "wett"}, "Did you mean 'wet'"),
        ({"grass": 3}, "'grass'"),
        ({"grass": -1}, "'grass'"),
        ({"rain": "no", "hose": "off", "grass": "wet"}, "probability zero"),
    ],
)
def test_bad_evidence_is_an_error(garden, evidence, message):
    with pytest.raises(ppl.Error, match=message):
        exact.fit(ppl.condition(garden, evidence))


def test_a_plate_of_cases_answers_as_each_case_alone(garden):
    seen = ["dry", "wet", "damp", "wet", "dry"]

    def cases():
        with ppl.plate("case", len(seen)):
            garden()

    together = exact.fit(ppl.condition(cases, {"grass": seen}))
    alone = [exact.fit(ppl.condition(garden, {"grass": state})) for state in seen]
    np.testing.assert_allclose(together.probs("hose"), [fit.probs("hose") for fit in alone])
    assert together.log_evidence == pytest.approx(sum(fit.log_evidence for fit in alone))


def load(folder, name):
    (path,) = (folder / "bayesnets").glob(f"{name}.bif*")
    answers = json.loads((folder / "bayesnets" / f"{name}.json").read_text())
    return ppl.read_bif(path), answers["queries"]


@pytest.mark.long
@pytest.mark.parametrize("name", NETWORKS)
def test_every_reference_query(reference_data, name):
    network, queries = load(reference_data, name)
    for query in queries:
        fit = exact.fit(ppl.condition(network, query["evidence"]))
        assert fit.log_evidence == pytest.approx(query["log_evidence"], abs=1e-6)
        for site, expected in query["marginals"].items():
            np.testing.assert_allclose(fit.probs(site), expected, rtol=0, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["munin1", "link"])
def test_wide_networks_answer_single_site_queries_in_little_memory(reference_data, name):
    network, queries = load(reference_data, name)
    for query in queries:
        model = ppl.condition(network, query["evidence"])
        for site, expected in list(query["marginals"].items())[::40]:
            fit = exact.fit(model, sites=[site], memory=1e8)
            assert fit.log_evidence == pytest.approx(query["log_evidence"], abs=1e-6)
            np.testing.assert_allclose(fit.probs(site), expected, rtol=0, atol=1e-6)
    with pytest.raises(ppl.StructureError, match="sites="):
        exact.fit(network, memory=1e8)


@pytest.mark.parametrize(
    ("name", "log_partition"), [("Grids_12", 697.881206), ("Promedus_24", -13.497319)]
)
def test_published_markov_networks(reference_data, name, log_partition):
    path = reference_data / "uai" / f"{name}.uai"
    model = ppl.read_uai(path, evidence=f"{path}.evid")
    fit = exact.fit(model)
    assert fit.log_evidence == pytest.approx(log_partition, abs=1e-6)
    words = path.with_suffix(".uai.MAR").read_text().split()
    published = np.array(words[2:], float).reshape(int(words[1]), 3)[:, 1:]  # all are binary
    for variable, expected in enumerate(published):
        if f"x{variable}" not in getattr(model, "values", ()):
            np.testing.assert_allclose(fit.probs(f"x{variable}"), expected, rtol=0, atol=1e-6)
