"""The interface between a variational family and the engine that fits it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeGuard

import jax
import numpy as np
from jax.typing import ArrayLike

from ppl.inference.guides.covariances import Covariance, Diagonal
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.types import PyTree

if TYPE_CHECKING:
    import optax

Params = dict[str, PyTree]

REQUIRED_METHODS = ("init", "sample", "log_prob")


@dataclass(frozen=True, eq=False)
class Start:
    """A rough normal approximation of the posterior, which ppl passes to `Guide.init`.

    Attributes:
        loc: The mean of each coordinate.
        covariance: The covariance, in the form that `Defaults.covariance` asks for.
        metric: The curvature of the log density, or None if the start is a guess that has not
            looked at the posterior, as in `svi.build`.
        seed: A seed for random initial values, such as the weights of a network.

    >>> def init(self, start):
    ...     return {"loc": start.loc, "log_scale": np.log(start.scale)}
    """

    loc: np.ndarray
    covariance: Covariance
    metric: LowRankMetric | None
    seed: int

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation of each coordinate."""
        return self.covariance.sd

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.loc)


@dataclass(frozen=True)
class Defaults:
    """How `svi.fit` fits a guide where the caller does not say.

    Attributes:
        optimizer: An optax optimiser, for a guide that holds a network. Its rate is then halved
            whenever the ELBO stops rising. With None, steps are scaled by the measured curvature.
        particles: The number of draws for each of the default steps.
        covariance: Builds the covariance of the `Start` from the curvature and the dimension.

    >>> from ppl.inference import guides
    >>> guides.Defaults(particles=16).particles
    16
    """

    optimizer: "optax.GradientTransformation | None" = None
    particles: int = 8
    covariance: Callable[[LowRankMetric, int], Covariance] = Diagonal.matching


class Guide:
    """A family of distributions over the flat vector of a model's unconstrained coordinates.

    A subclass defines `init`, `sample` and `log_prob` with `jax.numpy`, and its distributions must
    have a positive density everywhere. ppl supplies the start, the gradient estimator, the
    stopping rule, checkpoints and the check of the result.

    >>> import jax.numpy as jnp
    >>> from jax.scipy.stats import norm
    >>> from ppl.inference import guides
    >>> class Normals(guides.Guide):
    ...     def init(self, start):
    ...         return {"loc": start.loc, "log_scale": jnp.log(start.scale)}
    ...     def sample(self, params, noise):
    ...         return params["loc"] + jnp.exp(params["log_scale"]) * noise
    ...     def log_prob(self, params, x):
    ...         return norm.logpdf(x, params["loc"], jnp.exp(params["log_scale"])).sum()
    >>> Normals().noise_size(3)
    3
    """

    # A point mass has no density, so it is fitted to the mode, and its ELBO bounds nothing.
    is_point_mass: ClassVar[bool] = False

    # A normal guide defines this method, which takes the parameters and returns the mean and the
    # covariance. Its fit then has exact moments.
    as_normal: ClassVar[Callable[..., tuple[ArrayLike, Covariance]] | None] = None

    # A normal guide that may have any covariance of the same form as its `Start` defines this
    # method, as the built-in ones do. It then replaces the default Newton steps.
    natural_step: ClassVar[Callable[..., tuple[np.ndarray, Covariance]] | None] = None

    # A class sets this if its methods are tested elsewhere and its `repr` identifies it. They are
    # then neither checked before each fit nor hashed for a checkpoint. It is never inherited.
    is_verified: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        """A subclass that changes the distribution must not inherit claims about the old one."""
        super().__init_subclass__(**options)
        cls.is_verified = vars(cls).get("is_verified", False)
        owners = [_owner(cls, name) for name in REQUIRED_METHODS]
        for name in ("is_point_mass", "as_normal", "natural_step", "describe"):
            if not all(issubclass(_owner(cls, name), owner) for owner in owners):
                setattr(cls, name, vars(Guide)[name])

    def init(self, start: Start) -> Params:
        """Choose the first parameters. Floating numbers are learnt, and the rest stay unchanged.

        Args:
            start: A rough approximation of the posterior, with `loc`, `scale` and `dimension`.

        Returns:
            A dict of unconstrained arrays or pytrees.
        """
        raise NotImplementedError

    def sample(self, params: Params, noise: jax.Array) -> ArrayLike:
        """Make one draw, as a differentiable function of the parameters.

        Args:
            params: A dict like the one that `init` returned.
            noise: Independent standard normals, `noise_size` of them.

        Returns:
            A vector of shape (dimension,).
        """
        raise NotImplementedError

    def log_prob(self, params: Params, x: jax.Array) -> ArrayLike:
        """Evaluate the density of the draws.

        Args:
            params: A dict like the one that `init` returned.
            x: A vector of shape (dimension,).

        Returns:
            The normalised log density, as one number.
        """
        raise NotImplementedError

    def noise_size(self, dimension: int) -> int:
        """Say how many normals one draw takes.

        Args:
            dimension: The number of unconstrained coordinates of the model.

        Returns:
            By default, one for each coordinate. `sample` must then be one-to-one.
        """
        return dimension

    def defaults(self, dimension: int) -> Defaults:
        """Choose the settings with which to fit this guide, where the caller gives none.

        Args:
            dimension: The number of unconstrained coordinates of the model.

        Returns:
            A `Defaults`.
        """
        return Defaults()

    def describe(self, params: Params) -> Params:
        """Convert the parameters to the form in which `fit.params` and `svi.build` show them.

        Args:
            params: A dict like the one that `init` returned.

        Returns:
            A dict of arrays. By default it is `params` itself.
        """
        return params


def _owner(cls: type, name: str) -> type:
    """The class from which `cls` has this attribute."""
    return next(base for base in cls.__mro__ if name in vars(base))


def is_automatic(guide: object) -> TypeGuard[Guide]:
    """Whether this is a `Guide` to fit through its methods. A callable one is a written guide."""
    return isinstance(guide, Guide) and not callable(guide)
