"""Kullback-Leibler divergences in closed form."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import linalg, special
from ppl.distributions.arrays import as_float, broadcast, floats, sum_last
from ppl.distributions.base import Distribution, Independent
from ppl.distributions.bounded import Beta, Dirichlet, Uniform
from ppl.distributions.categorical import Bernoulli, Categorical
from ppl.distributions.counts import Poisson
from ppl.distributions.degenerate import Delta
from ppl.distributions.elementary import Laplace
from ppl.distributions.gamma import Chi2, Exponential, Gamma, InverseGamma
from ppl.distributions.matrices import InverseWishart, Wishart
from ppl.distributions.multivariate import LowRankMultivariateNormal, MultivariateNormal
from ppl.distributions.normal import HalfNormal, LogNormal, Normal
from ppl.distributions.subclasses import family_of
from ppl.errors import ModelError

# Takes two distributions of the families that it is listed for.
_Rule = Callable[..., Array]
_NormalVector = Independent | MultivariateNormal | LowRankMultivariateNormal


def kl_divergence(p: Distribution, q: Distribution) -> Array:
    """Return the Kullback-Leibler divergence KL(p ‖ q), in closed form.

    Args:
        p: The distribution under which the expectation is taken.
        q: The distribution that it is compared with.

    Returns:
        The divergence in nats, for each member of the two distributions' broadcast batch.

    Raises:
        ModelError: If no closed form is known for the pair, or their shapes do not match.

    >>> from ppl import distributions as dist
    >>> float(dist.kl_divergence(dist.Normal(1, 1), dist.Normal(0, 1)))
    0.5
    """
    rule = _find_rule(p, q)
    if rule is None:
        raise ModelError(f"No closed form is known for the KL divergence from {p} to {q}.")
    shape = p._common_shape(p=p.batch_shape, q=q.batch_shape)
    return broadcast(rule(p, q), shape)


def has_closed_form(p: Distribution | None, q: Distribution | None) -> bool:
    """Return whether `kl_divergence` has a formula for this pair."""
    return _find_rule(p, q) is not None


def _find_rule(p: Distribution | None, q: Distribution | None) -> _Rule | None:
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        return None
    if p.event_shape != q.event_shape:
        return None
    if family_of(p) is Delta:
        return lambda p, q: as_float(p.log_weight) - q.log_prob(p.v)
    if family_of(p) is family_of(q) is Independent:
        return _independent if has_closed_form(p._wrapped, q._wrapped) else None
    if _is_normal_vector(p) and _is_normal_vector(q):
        return _normal_vectors
    if isinstance(p, Categorical) and isinstance(q, Categorical) and p._size != q._size:
        return None
    families = {family_of(p), family_of(q)}
    return next((rule for kinds, rule in _RULES if families <= kinds), None)


def _independent(p: Independent, q: Independent) -> Array:
    return sum_last(kl_divergence(p.base, q.base), p.reinterpreted_batch_ndims)


def _normal(p: Normal | LogNormal, q: Normal | LogNormal) -> Array:
    p_loc, q_loc, q_scale = floats(p.loc, q.loc, q.scale)
    return _centred_normal(p, q) + 0.5 * ((p_loc - q_loc) / q_scale) ** 2


def _centred_normal(
    p: Normal | LogNormal | HalfNormal, q: Normal | LogNormal | HalfNormal
) -> Array:
    """Return the divergence between two normal distributions that have the same mean."""
    log_ratio = jnp.log(as_float(p.scale)) - jnp.log(as_float(q.scale))
    return 0.5 * jnp.expm1(2 * log_ratio) - log_ratio


def _laplace(p: Laplace, q: Laplace) -> Array:
    p_loc, p_scale, q_loc, q_scale = floats(p.loc, p.scale, q.loc, q.scale)
    distance = jnp.abs(p_loc - q_loc)
    mean_distance = p_scale * jnp.exp(-distance / p_scale) + distance
    return mean_distance / q_scale + jnp.log(q_scale) - jnp.log(p_scale) - 1


def _gamma(p: Gamma | Exponential | InverseGamma, q: Gamma | Exponential | InverseGamma) -> Array:
    a, b, c, d = floats(*(x for g in (p, q) for x in (getattr(g, "concentration", 1), g.rate)))
    shape_terms = (a - c) * lax.digamma(a) - special.log_gamma(a) + special.log_gamma(c)
    return shape_terms + c * (jnp.log(b) - jnp.log(d)) + a * (d / b - 1)


def _dirichlet(p: Dirichlet, q: Dirichlet) -> Array:
    def log_beta(x: Array) -> Array:
        return special.log_gamma(x).sum(-1) - special.log_gamma(x.sum(-1))

    a, b = floats(p.concentration, q.concentration)
    expected_logs = lax.digamma(a) - lax.digamma(a.sum(-1, keepdims=True))
    return ((a - b) * expected_logs).sum(-1) - log_beta(a) + log_beta(b)


def _relative_entropy(prob: Array, log_p: Array, log_q: Array) -> Array:
    """Return p log(p / q) for each state, which is 0 where p is 0."""
    impossible = log_p == -jnp.inf
    return prob * (jnp.where(impossible, 0, log_p) - jnp.where(impossible, 0, log_q))


def _bernoulli(p: Bernoulli, q: Bernoulli) -> Array:
    success, failure = map(
        _relative_entropy, p._outcome_probs, p._log_outcome_probs, q._log_outcome_probs
    )
    return success + failure


def _categorical(p: Categorical, q: Categorical) -> Array:
    return _relative_entropy(p._probs, p.log_probs, q.log_probs).sum(-1)


def _poisson(p: Poisson, q: Poisson) -> Array:
    return special.deviance(p.mean, q.mean, p.mean - q.mean)


def _uniform(p: Uniform, q: Uniform) -> Array:
    p_low, p_high, q_low, q_high = floats(p.low, p.high, q.low, q.high)
    return jnp.where((p_low < q_low) | (p_high > q_high), jnp.inf, q.entropy() - p.entropy())


def _is_normal_vector(d: Distribution) -> bool:
    if isinstance(d, Independent):
        return family_of(d) is Independent and family_of(d.base) is Normal and d.event_dim == 1
    return family_of(d) in (MultivariateNormal, LowRankMultivariateNormal)


def _covariance_factor(d: _NormalVector) -> Array:
    """Return the lower Cholesky factor of a normal vector's covariance."""
    if isinstance(d, Independent):
        return jnp.sqrt(d.variance)[..., None] * jnp.eye(d.event_shape[0])
    return d._factor if isinstance(d, MultivariateNormal) else d.scale_tril


def _normal_vectors(p: _NormalVector, q: _NormalVector) -> Array:
    if isinstance(q, Independent):
        trace = (p.variance / q.variance).sum(-1)
    else:
        trace = (linalg.solve_lower_matrix(_covariance_factor(q), _covariance_factor(p)) ** 2).sum(
            (-2, -1)
        )
    return 0.5 * trace - q.log_density(p.mean) - p.entropy()


def _wishart(p: Wishart | InverseWishart, q: Wishart | InverseWishart) -> Array:
    # Inverting the random matrix leaves the divergence unchanged. It turns an inverse Wishart into
    # a Wishart with the inverse scale, so the two scales exchange roles.
    denominator, numerator = (q, p) if isinstance(p, Wishart) else (p, q)
    ratio = linalg.solve_lower_matrix(denominator._factor, numerator._factor)
    trace = (ratio**2).sum((-2, -1))
    scale_terms = p._df / 2 * (trace - p._size) - q._df * linalg.log_diagonal_sum(ratio)
    df_terms = (p._df - q._df) / 2 * p._standard_log_det()
    return scale_terms + df_terms + p._log_normaliser() - q._log_normaliser()


_RULES: list[tuple[set[type], _Rule]] = [
    ({Normal}, _normal),
    ({LogNormal}, _normal),
    ({HalfNormal}, _centred_normal),
    ({Laplace}, _laplace),
    ({Gamma, Chi2, Exponential}, _gamma),
    ({InverseGamma}, _gamma),
    ({Beta}, lambda p, q: _dirichlet(p._as_dirichlet, q._as_dirichlet)),
    ({Dirichlet}, _dirichlet),
    ({Bernoulli}, _bernoulli),
    ({Categorical}, _categorical),
    ({Poisson}, _poisson),
    ({Uniform}, _uniform),
    ({Wishart}, _wishart),
    ({InverseWishart}, _wishart),
]
