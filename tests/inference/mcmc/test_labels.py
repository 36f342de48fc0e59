"""The chains of a mixture get one labelling, but only where that leaves the density unchanged."""

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.label_switching import aligned
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
Y = np.array([-3.1, -2.9, 0.2, 3.0, 3.3])
ORDER = [2, 0, 1]


def mixture(prior=0.0):
    weights = ppl.sample("weights", dist.Dirichlet(np.ones(3)))
    centre = ppl.sample("centre", dist.Normal(prior * np.arange(3), 5))
    ppl.sample("unrelated", dist.Normal(np.arange(3.0), 1))
    ppl.deterministic("first", centre[0])
    ppl.observe("y", dist.Mixture(weights, dist.Normal(centre, 1)), Y)


def swapped_chains():
    """The chains as they should be, and with the second in another labelling."""
    centre, unrelated = RNG.normal([-3, 0, 3], 0.1, (2, 50, 3)), RNG.normal(size=(2, 50, 3))
    weights = RNG.dirichlet([40, 20, 40], (2, 50))
    wanted = {"weights": weights, "centre": centre, "unrelated": unrelated}
    found = {name: x.copy() for name, x in wanted.items()}
    for name in ("weights", "centre"):
        found[name][1] = found[name][1][:, ORDER]
    return [chains | {"first": chains["centre"][..., 0].copy()} for chains in (wanted, found)]


def test_components_are_matched_and_other_sites_of_that_size_left_alone():
    wanted, found = swapped_chains()
    result, changed = aligned(Relabeller(prepare(mixture, None)), found)
    assert changed == (1,)
    np.testing.assert_equal(result, wanted)


def test_modes_that_the_prior_tells_apart_are_kept_for_r_hat_to_show():
    found = swapped_chains()[1]
    result, changed = aligned(Relabeller(prepare(mixture, {"prior": 1.0})), found)
    assert changed == ()
    np.testing.assert_equal(result, found)


def test_components_that_are_sites_of_their_own_swap_with_their_share_and_assignments():
    def model():
        share = ppl.sample("share", dist.Beta(2, 2))
        a, b = (ppl.sample(name, dist.Normal(0, 5)) for name in "ab")
        z = ppl.sample("z", dist.Bernoulli(share).expand((5,)))
        ppl.observe("y", dist.Normal(a + z * (b - a), 1), Y)

    a, b, share = RNG.normal([-3, 3, 0.6], 0.05, (50, 3)).T
    z = np.tile(Y > 0, (50, 1)).astype(int)
    found = {"share": [share, 1 - share], "a": [a, b], "b": [b, a], "z": [z, 1 - z]}
    result, _ = aligned(
        Relabeller(prepare(model, None)), {name: np.array(x) for name, x in found.items()}
    )
    for first, second in result.values():
        np.testing.assert_allclose(second, first)
