"""The few words in which the suites' models are written, in ppl and in NumPyro.

Both tools run the very same model code. Each is imported only when it is asked for.
"""

from types import SimpleNamespace


def ppl_language():
    import ppl
    from ppl import distributions as dist

    return SimpleNamespace(
        dist=dist,
        sample=ppl.sample,
        observe=ppl.observe,
        factor=ppl.factor,
        deterministic=ppl.deterministic,
        plate=ppl.plate,
        flat=dist.Flat,
        half_student_t=dist.HalfStudentT,
        positive_normal=lambda loc, scale: dist.Truncated(dist.Normal(loc, scale), low=0),
        mixture=dist.Mixture,
        poisson_log=lambda log_rate: dist.Poisson(log_rate=log_rate),
    )


def numpyro_language():
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    def flat(support=dist.constraints.real, shape=()):
        split = len(shape) - support.event_dim
        return dist.ImproperUniform(support, shape[:split], shape[split:])

    def poisson(rate=None, *, log_rate=None):
        return dist.Poisson(jnp.exp(log_rate) if rate is None else rate)

    return SimpleNamespace(
        dist=SimpleNamespace(**vars(dist) | {"Flat": flat, "Poisson": poisson}),
        sample=numpyro.sample,
        observe=lambda name, distribution, value: numpyro.sample(name, distribution, obs=value),
        factor=numpyro.factor,
        deterministic=numpyro.deterministic,
        plate=numpyro.plate,
        flat=flat,
        half_student_t=lambda df, scale: dist.FoldedDistribution(dist.StudentT(df, 0, scale)),
        positive_normal=lambda loc, scale: dist.TruncatedNormal(loc, scale, low=0),
        mixture=lambda weights, parts: dist.MixtureSameFamily(dist.Categorical(weights), parts),
        poisson_log=lambda log_rate: poisson(log_rate=log_rate),
    )
