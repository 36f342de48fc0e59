import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl.structure.graphs.tables import Factorisation

RNG = np.random.default_rng(0)
N = 20_000
WORD, WEIGHT = RNG.integers(-3, 4, N), RNG.integers(1, 3, N)
TABLE = RNG.normal(size=(3, 7))


@pytest.mark.parametrize("weight", [WEIGHT, WEIGHT + RNG.random(N), 1 + np.arange(N)])
def test_rows_share_a_table_only_if_all_their_data_agree(weight, x64):
    def log_terms(v):
        return {"word": jnp.sin(weight * v["table"][v["z"], WORD])}

    form = Factorisation(log_terms, {"z": np.zeros(N, int), "table": TABLE}, {"z": range(3)})
    assert (form.formulas[0]._distinct is not None) == (weight is WEIGHT)

    def tables(table):
        return form.graph({"table": table}).tables[0]

    for found in (tables(TABLE), jax.jit(tables)(TABLE)):
        np.testing.assert_allclose(found, np.sin(weight * TABLE[:, WORD]).T, atol=1e-10)


@pytest.mark.parametrize("groups", [WORD, 0 * WORD])
def test_shared_tables_have_the_gradients_of_whole_ones(groups, x64):
    def logs(table):
        return jax.nn.log_softmax(table.T[groups])

    def log_terms(v):
        return {"z": logs(v["table"])[np.arange(N), v["z"]]}

    form = Factorisation(log_terms, {"z": np.zeros(N, int), "table": TABLE}, {"z": range(3)})
    weights = RNG.random((N, 3))
    found = jax.jit(jax.grad(lambda x: (weights * form.graph({"table": x}).tables[0]).sum()))
    wanted = jax.jit(jax.grad(lambda x: (weights * logs(x)).sum()))
    assert form.formulas[0]._distinct is not None
    np.testing.assert_allclose(found(TABLE), wanted(TABLE), atol=1e-8)
