import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl.runtime.jaxpr.blocks import trace_block
from ppl.runtime.jaxpr.reach import Reach

MASK = np.array([True, False, True, True])
STEPS = {
    "pointwise": lambda x: jnp.sin(x) * x[:, :1],
    "mask": lambda x: jnp.where(MASK, x, 1.0),
    "gather": lambda x: x[np.array([0, 0, 3, 1])],
    "transpose": lambda x: x.T,
    "sum": lambda x: x + x.sum(0),
    "cumsum": lambda x: jnp.cumsum(x, 1),
    "reversed cumsum": lambda x: jax.lax.cumsum(x, 0, reverse=True),
    "product": lambda x: x @ np.arange(1.0, 17).reshape(4, 4),
    "batched product": lambda x: jnp.einsum("ij,ik->ij", x, x),
    "scan": lambda x: jax.lax.scan(
        lambda carry, row: (jnp.where(row[1], row[0], carry), carry), x[0], (x, MASK)
    )[1],
    "reversed scan": lambda x: jax.lax.scan(
        lambda carry, row: (jnp.roll(carry, 1) + row, carry), x[0], x, reverse=True
    )[1],
}


@pytest.mark.parametrize("seed", range(25))
def test_it_finds_the_entries_with_a_derivative(seed, x64):
    rng = np.random.default_rng(seed)
    names = [list(STEPS)[seed % len(STEPS)], *rng.choice(list(STEPS), 2)]

    def function(x):
        for name in names:
            x = STEPS[name](x)
        return x

    x, wanted = rng.uniform(0.5, 1, (4, 4)), rng.random((4, 4)) < 0.15
    traced, _ = trace_block(function, x)
    (found,) = Reach(traced, traced.block.inputs).of({traced.block.outputs[0]: wanted})
    weights = wanted * rng.uniform(1, 2, (4, 4))
    gradient = jax.jit(jax.grad(lambda x: (function(x) * weights).sum()))(x)
    np.testing.assert_array_equal(found, gradient != 0)
