"""Indices that JAX would drop or clamp, and terms that a plate would count wrongly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.inference import guides, svi
from ppl.tracing.checks.rows import check_minibatches
from ppl.tracing.preparation import prepare

CODES = np.array([0, 1, 2, 1])
LEAVING_OUT = {
    "one_hot": lambda a, g: jax.nn.one_hot(g, 3) @ a,
    "one_hot across": lambda a, g: a @ jax.nn.one_hot(g, 3, axis=0),
    "one_hot in vmap": lambda a, g: jax.vmap(lambda i: jax.nn.one_hot(i, 3) @ a)(g),
    "one_hot in map": lambda a, g: lax.map(lambda i: jax.nn.one_hot(i, 3) @ a, g),
    "segment_sum": lambda a, g: jax.ops.segment_sum(a[CODES], g, 3),
    "in buckets": lambda a, g: jax.ops.segment_sum(a[CODES], g, 3, bucket_size=2),
    "segment_prod in jit": jax.jit(lambda a, g: jax.ops.segment_prod(a[CODES], g, 3)),
    "segment_sum in vmap": lambda a, g: jax.vmap(lambda x: jax.ops.segment_sum(x * g, g, 3))(a),
}
READING = {
    "uint8": lambda a, g: a[g.astype(np.uint8)],
    "uint32 in vmap": lambda a, g: jax.vmap(lambda i: a[i])(g.astype(np.uint32)),
    "uint16 in map": lambda a, g: lax.map(lambda i: a[i], g.astype(np.uint16)),
    "second axis": lambda a, g: jnp.tile(a, (9, 1))[CODES, g.astype(np.uint8)],
    "take": lambda a, g: jnp.take(a, g.astype(np.uint8)),
    "take_along_axis": lambda a, g: jnp.take_along_axis(a, g.astype(np.uint8), 0),
    "add": lambda a, g: a.at[g.astype(np.uint8)].add(1.0),
    "rows in vmap": lambda a, g: jax.vmap(lambda row, i: row[i])(jnp.tile(a, (4, 1)), g),
    "bincount": lambda a, g: jnp.bincount(g, a[CODES], length=3),
    "switch": lambda a, g: jax.vmap(lambda i: lax.switch(i, [jnp.sum, jnp.min, jnp.max], a))(g),
}


def indexed(how, codes):
    def model(g):
        a = ppl.sample("a", dist.Normal(np.zeros(3), 1))
        ppl.observe("y", dist.Normal(how(a, g).sum(), 1), 0.0)

    return prepare(model, {"g": codes})


@pytest.mark.parametrize("name", LEAVING_OUT | READING)
def test_an_index_past_the_end_is_refused(name):
    how = (LEAVING_OUT | READING)[name]
    indexed(how, CODES)
    with pytest.raises(ppl.DataError, match=r"index is 3.* size 3.*look 1-based"):
        indexed(how, CODES + 1)


@pytest.mark.parametrize("name", LEAVING_OUT)
def test_minus_one_leaves_a_row_out_as_the_error_advises(name):
    with pytest.raises(ppl.DataError, match="the index -1"):
        indexed(LEAVING_OUT[name], np.array([0, 1, 2, 7]))
    indexed(LEAVING_OUT[name], np.array([0, 1, 2, -1]))


@pytest.mark.parametrize(
    "how",
    [
        lambda a, g: (g[:, None] == jnp.arange(3)) @ a,
        lambda a, g: jax.ops.segment_sum(a[CODES], g, 3, mode="drop"),
        lambda a, g: a.at[g.astype(np.uint8)].get(mode="fill", fill_value=0),
        lambda a, g: jnp.interp(g, jnp.arange(3), a) + jnp.sort(a)[0] + jnp.median(a),
    ],
)
def test_what_is_meant_to_pass_the_end_is_legal(how):
    assert "y" in indexed(how, CODES + 1).sites


def in_while(a, g):
    return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, a[g].sum()), (0, 0.0))[1]


@pytest.mark.parametrize(
    "how",
    [
        in_while,
        lambda a, g: lax.cond(a[0] < 100, lambda: a[g], lambda: jnp.zeros(4)),
        lambda a, g: lax.cond(a[0] > 100, lambda: 0.0, lambda: a[int(g.max())]),
        lambda a, g: lax.map(lambda i: lax.cond(i > 0, lambda: a[i], lambda: 0.0), g),
    ],
)
def test_an_index_in_a_branch_or_a_while_loop_is_checked(how):
    indexed(how, CODES)
    with pytest.raises(ppl.DataError, match=r"index is 3.* size 3"):
        indexed(how, CODES + 1)


def test_an_index_is_legal_in_a_branch_that_is_not_taken():
    def guarded(a, g):
        return lax.map(lambda i: lax.cond(i < 3, lambda: a[i], lambda: 0.0), g)

    assert "y" in indexed(guarded, CODES + 1).sites


X = np.random.default_rng(0).normal(size=6)
ROWS = {"x": X, "y": 2 * X}


def with_factor(log_weight):
    def model(x, y):
        w = ppl.sample("w", dist.Normal(np.zeros(6), 1))
        with ppl.plate("row", len(x)) as rows:
            z = ppl.sample("z", dist.Normal(0, 1))
            terms = dist.Normal(w[0] * x, 1).log_prob(y)
            ppl.factor("f", log_weight(terms=terms, w=w, z=z, x=x, rows=rows))

    return model


@pytest.mark.parametrize(
    "log_weight",
    [
        lambda terms, **_: terms.sum(),
        lambda terms, **_: 0.5 * terms.sum(keepdims=True) - 1,
        lambda terms, **_: jnp.stack([terms, terms]).ravel().sum(),
        lambda terms, **_: lax.scan(lambda total, x: (total + x, None), 0.0, terms)[0],
        lambda terms, **_: sum(terms),
        lambda terms, rows, **_: sum(2 * terms[row] for row in rows),
        lambda z, **_: -z @ z,
        lambda w, rows, **_: -jnp.sum(w[rows] ** 2),
    ],
)
def test_a_factor_that_is_summed_over_its_own_plate_is_refused(log_weight):
    with pytest.raises(ppl.ModelError, match=r"'f'.* already summed over .* 'row'.* 6 times"):
        prepare(with_factor(log_weight), ROWS)


@pytest.mark.parametrize(
    ("log_weight", "expected"),
    [
        (lambda terms, **_: terms, stats.norm.logpdf(X).sum()),
        (lambda terms, **_: terms.mean(), stats.norm.logpdf(X).sum()),
        (lambda terms, **_: sum(terms) / len(terms), stats.norm.logpdf(X).sum()),
        (lambda z, **_: z[0] + z[1], 12),
        (lambda w, **_: -(w[0] ** 2), -6),
        (lambda w, x, **_: w[0] * jnp.sum(x), 6 * X.sum()),
        (lambda w, **_: dist.Normal(np.zeros(6), 1).log_prob(w).sum(), 36 * stats.norm.logpdf(1)),
    ],
)
def test_any_other_factor_counts_for_each_row(log_weight, expected):
    value = ppl.log_joint(with_factor(log_weight), ROWS)({"w": np.ones(6), "z": np.ones(6)})
    assert value - 12 * stats.norm.logpdf(1) == pytest.approx(expected, rel=1e-5)


def test_pythons_sum_over_a_minibatch_is_refused():
    def model(x, y):
        slope = ppl.sample("slope", dist.Normal(0, 1))
        with ppl.plate("row", len(x), batch_size=2) as rows:
            ppl.factor("f", sum(dist.Normal(slope * x[rows], 1).log_prob(y[rows])))

    with pytest.raises(ppl.ModelError, match="already summed"):
        prepare(model, ROWS)


def test_only_the_plate_that_repeats_a_sum_matters():
    def model(y, axis):
        mean = ppl.sample("mean", dist.Normal(0, 1))
        with ppl.plate("group", 2):
            terms = dist.Normal(mean, 1).log_prob(y)
            ppl.factor("by group", terms.sum(1))
            with ppl.plate("member", 3):
                ppl.factor("f", terms if axis is None else terms.sum(axis, keepdims=True))

    prepare(model, (X.reshape(2, 3), None))
    for axis, plate in enumerate(["group", "member"]):
        with pytest.raises(ppl.ModelError, match=f"'f'.* plate '{plate}'"):
            prepare(model, (X.reshape(2, 3), axis))


def after_the_plate(statement):
    def model(x, y):
        slope = ppl.sample("slope", dist.Normal(0, 1))
        with ppl.plate("row", len(x), batch_size=2) as rows:
            noise = ppl.sample("noise", dist.Normal(0, 1))
        statement(dist.Normal(slope * x[rows], 1), y[rows], noise)

    return model


@pytest.mark.parametrize(
    "statement",
    [
        lambda normal, y, _: ppl.observe("y", normal, y),
        lambda normal, y, _: ppl.factor("y", normal.log_prob(y).sum()),
        lambda _, __, noise: ppl.observe("y", dist.Normal(noise.sum(), 1), 0.0),
    ],
)
def test_a_minibatch_outside_its_plate_is_refused(statement):
    with pytest.raises(ppl.ModelError, match=r"'y' reads the minibatch .* only 2 of the 6 rows"):
        svi.fit(after_the_plate(statement), guides.MeanField(), ROWS, seed=0)


def test_a_minibatch_may_enter_its_plate_again_or_be_scaled_by_hand():
    def again(normal, y, _):
        with ppl.plate("row", 6, batch_size=2):
            ppl.observe("y", normal, y)

    by_hand = effects.scale(lambda normal, y, _: ppl.observe("y", normal, y), 3.0)
    for statement in (again, by_hand):
        assert check_minibatches(prepare(after_the_plate(statement), ROWS)) is None
