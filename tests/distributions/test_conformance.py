"""A user's distribution that breaks the interface is refused, and one that keeps to it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.distributions import constraints


def family(log_density, event_shape=(), **members):
    def initialise(self, loc):
        dist.Distribution.__init__(self, loc=loc, event_shape=event_shape)

    rule = constraints.real_vector if event_shape else constraints.real
    usual = {"arg_constraints": {"loc": rule}, "support": rule, "__init__": initialise}
    return type("Mine", (dist.Distribution,), {**usual, "log_density": log_density, **members})


def entries(self, value):
    return norm.logpdf(value, self.loc)


def summed(self, value):
    return entries(self, value).sum()


def log_joint(make, y, shape=()):
    def model():
        ppl.observe("y", make(ppl.sample("mu", dist.Flat().expand(shape))), y)

    target = ppl.unconstrained(model)
    return jax.jit(target.log_density)(np.zeros(target.dimension))


@pytest.mark.parametrize(
    "make, y, shape, message",
    [
        (family(summed), np.ones(5), (), r"returned the shape \(\).*Do not sum"),
        (family(summed, (3,)), np.ones((3, 3)), (3,), "Do not sum"),
        (family(entries, (3,)), np.ones((3, 3)), (3,), "Sum over the axes of the event"),
        (family(entries, (3,)), np.ones((5, 3)), (3,), "Sum over the axes of the event"),
        (lambda mu: family(summed)(mu).independent(1), np.ones(3), (3,), "Do not sum"),
        (
            lambda mu: dist.Mixture(dist.Categorical([0.5, 0.5]), family(summed)(mu)),
            1.0,
            (2,),
            "Do not sum",
        ),
        (family(lambda self, x: np.sum(np.log(x)) + self.loc), np.ones(4), (), "Do not sum"),
        (family(lambda self, x: np.exp(x - self.loc)), np.ones(4), (), "jnp.log for np.log"),
        (family(lambda self, x: None), 1.0, (), "returned None"),
        (family(entries, support=property(lambda self: "real")), 1.0, (), "must be a constraint"),
    ],
)
def test_a_density_that_breaks_the_interface_is_refused_at_its_site(make, y, shape, message):
    with pytest.raises(ppl.ModelError, match=f"Site 'y': Mine.*{message}"):
        log_joint(make, y, shape)


def test_a_summed_density_is_refused_outside_a_model_too():
    with pytest.raises(ppl.ModelError, match="Do not sum"):
        family(summed)(0.0).log_prob(np.arange(3.0))


def test_densities_of_the_right_shape_or_constant_ones_are_accepted():
    class Vectors(family(entries, (3,))):
        def log_density(self, value):
            return super().log_density(value).sum(-1)

    constant = family(lambda self, value: -jnp.exp(self.loc))
    assert log_joint(constant, np.ones(5)) == pytest.approx(-5)
    term = stats.norm.logpdf(1)
    assert log_joint(Vectors, np.ones((5, 3)), (3,)) == pytest.approx(15 * term)
    assert log_joint(family(summed, (3,)), np.ones(3), (3,)) == pytest.approx(3 * term)


@pytest.mark.parametrize(
    "members, message",
    [
        ({"support": "positive"}, "support must be a constraint.*'positive'"),
        ({"support": lambda self: constraints.real}, "Put @property above it"),
        ({"arg_constraints": {"loc": "real"}}, "arg_constraints must map"),
        ({"__init__": lambda self, x: dist.Distribution.__init__(self, x)}, r"\(loc=loc\)"),
    ],
)
def test_a_class_that_is_declared_wrongly_is_refused(members, message):
    with pytest.raises(ppl.ModelError, match=message):
        family(entries, **members)(0.5)
