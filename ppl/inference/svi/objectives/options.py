"""The objectives that a user can ask for."""

from dataclasses import dataclass

from ppl.runtime.limits import require_count


@dataclass(frozen=True)
class ELBO:
    """The evidence lower bound, which is the default objective of `svi.fit`.

    Args:
        particles: The number of draws from the guide that estimate it at each step. More draws give
            less noisy gradients, but the same optimum.

    Raises:
        ModelError: If `particles` is not a positive integer.

    >>> from ppl.inference import svi
    >>> svi.ELBO(4)
    ELBO(particles=4)
    """

    particles: int = 1

    def __post_init__(self) -> None:
        require_count("particles", self.particles)


@dataclass(frozen=True)
class IWAE:
    """The importance-weighted lower bound on the log evidence, as an objective for `svi.fit`.

    Where the rows of a plate are independent, each is weighted by itself. The fitted guide is a
    proposal for importance sampling, and may be wider than the posterior.

    Args:
        particles: The number of draws from the guide in the bound. More draws make it tighter.

    Raises:
        ModelError: If `particles` is not a positive integer.

    >>> from ppl.inference import svi
    >>> svi.IWAE(10)
    IWAE(particles=10)
    """

    particles: int = 5

    def __post_init__(self) -> None:
        require_count("particles", self.particles)
