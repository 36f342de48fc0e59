"""Covariance functions for Gaussian processes (Rasmussen and Williams, 2006, chapter 4).

>>> from ppl.distributions import kernels
>>> kernel = kernels.Matern(2.0, nu=0.5) * kernels.Periodic(period=1.0) + 0.25
>>> round(float(kernel([0.0, 2.0])[0, 1]), 2)
0.62
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, linalg
from ppl.distributions.arrays import ArrayInput, as_array, as_float, describe
from ppl.distributions.batched import Parameters
from ppl.distributions.pytree import Pytree
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray

__all__ = ["Kernel", "Linear", "Matern", "Periodic", "RationalQuadratic", "SquaredExponential"]

# With more columns than this, distances are computed by one matrix product.
_MAX_LOOPED_COLUMNS = 16


def as_inputs(x: ArrayInput) -> AnyArray:
    """Return the inputs of a process as a matrix with one row for each input."""
    x = as_array(x)
    if x.ndim not in (1, 2):
        raise ModelError(
            "The inputs of a Gaussian process must have the shape (rows,) or (rows, columns), "
            f"but have {x.shape}. For a process with other inputs in each group, use ppl.vmap."
        )
    return x[:, None] if x.ndim == 1 else x


class Kernel(Pytree):
    """The base class of covariance functions.

    `kernel(x)` gives the covariance matrix of the inputs `x`, and `kernel(x, other)` that between
    two sets of inputs. Kernels add and multiply, with each other and with variances. A subclass
    defines `matrix` and `variances`, whose inputs have the shape (rows, columns).

    >>> from ppl.distributions import kernels
    >>> (kernels.Linear() + 1.0)([1.0, 2.0]).tolist()
    [[2.0, 3.0], [3.0, 5.0]]
    """

    __array_ufunc__ = None  # makes NumPy defer to `__rmul__` for `array * kernel`

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        is_user_defined = not cls.__module__.startswith(f"{__package__}.")
        if is_user_defined and "matrix" in vars(cls) and "variances" not in vars(cls):
            cls.variances = Kernel._diagonal  # type: ignore[method-assign]

    def _diagonal(self, x: Array) -> Array:
        """Compute the variances from `matrix`, for a subclass that overrides only that.

        The `variances` that it would inherit describe its parent's kernel.
        """
        return jax.vmap(lambda row: self.matrix(row[None], row[None])[0, 0])(x)

    def matrix(self, x: Array, other: Array) -> Array:
        """Compute the covariances between two sets of inputs. A subclass defines this.

        Args:
            x: Inputs of shape (n, columns).
            other: Inputs of shape (m, columns).

        Returns:
            A matrix of shape (n, m).

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise ModelError(f"The kernel {type(self).__name__} defines no `matrix`.")

    def variances(self, x: Array) -> Array:
        """Compute the diagonal of `matrix(x, x)`. A subclass may define this, to save work.

        Args:
            x: Inputs of shape (n, columns).

        Returns:
            A vector of length n.

        Raises:
            ModelError: If the subclass defines neither this method nor `matrix`.
        """
        raise ModelError(f"The kernel {type(self).__name__} defines no `variances`.")

    def __call__(self, x: ArrayInput, other: ArrayInput | None = None) -> Array:
        """Return the covariance matrix of the inputs `x`, or that between them and `other`."""
        x = as_float(as_inputs(x))
        other = x if other is None else as_float(as_inputs(other))
        if x.shape[1] != other.shape[1]:
            raise ModelError(
                f"A kernel's two sets of inputs need the same columns, but have the shapes "
                f"{x.shape} and {other.shape}."
            )
        return self.matrix(x, other)

    def on(self, columns: int | Sequence[int]) -> "Kernel":
        """Apply the kernel to some columns of the inputs only.

        Args:
            columns: A column number or a list of them, counted from 0.

        Returns:
            A kernel that ignores the other columns.

        Raises:
            ModelError: If the columns are not integers.

        >>> from ppl.distributions import kernels
        >>> kernels.Linear().on([0, 2])
        OnColumns(kernel=Linear(amplitude=1), columns=(0, 2))
        """
        return _OnColumns(self, columns)

    def parameters(self) -> Parameters:
        """List the parameters, including those of any kernel that this one is made from.

        Yields:
            The name of each parameter, its value, and the constraint that it must satisfy.
        """
        for value in vars(self).values():
            if isinstance(value, Kernel):
                yield from value.parameters()

    def __add__(self, other: "Kernel | ArrayInput") -> "Kernel":
        return _Sum(self, _as_kernel(other))

    def __mul__(self, other: "Kernel | ArrayInput") -> "Kernel":
        return _Product(self, _as_kernel(other))

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        shown = [f"{name}={describe(x)}" for name, x in vars(self).items() if name[0] != "_"]
        return f"{type(self).__name__.lstrip('_')}({', '.join(shown)})"


class _Parametric(Kernel):
    """A kernel with non-negative parameters, some of which may have a value for each column."""

    amplitude: AnyArray

    def __init__(self, **parameters: ArrayInput) -> None:
        self._names = tuple(parameters)
        for name, given in parameters.items():
            value = vars(self)[name] = as_array(given)
            by_column = name in ("length_scale", "period")
            if value.ndim > by_column:
                raise ModelError(
                    f"{type(self).__name__}'s {name} must be one number"
                    f"{', or one for each column,' if by_column else ','} but has shape "
                    f"{value.shape}. For a kernel of its own in each group, use ppl.vmap."
                )

    def _is_child(self, name: str, value: object) -> bool:
        return name in self._names

    def parameters(self) -> Parameters:
        for name in self._names:
            constraint = constraints.nonnegative if name == "amplitude" else constraints.positive
            yield f"{type(self).__name__}.{name}", vars(self)[name], constraint

    def _by_column(self, name: str, x: Array) -> Array:
        """Return a parameter with one entry for each column of `x`."""
        value = as_float(vars(self)[name])
        if value.shape not in ((), (1,), x.shape[1:]):
            raise ModelError(
                f"{type(self).__name__}'s {name} has {len(value)} entries, but the inputs have "
                f"{x.shape[1]} columns. Give one number, or one for each column."
            )
        return jnp.broadcast_to(value, x.shape[1:])

    def variances(self, x: Array) -> Array:
        return jnp.full(len(x), as_float(self.amplitude) ** 2)


def _sum_over_columns(term: Callable[[int, Array], Array], x: Array, other: Array) -> Array:
    """Sum `term(column, differences)` over the columns.

    Looping over the columns avoids an array of shape (rows, rows, columns).
    """
    terms = (term(i, x[:, None, i] - other[None, :, i]) for i in range(x.shape[1]))
    return functools.reduce(operator.add, terms)


class _Radial(_Parametric):
    """A kernel that depends only on the distance between two inputs, measured in length scales."""

    def correlation(self, squared_distance: Array) -> Array:
        """Return the correlation at a squared distance."""
        raise NotImplementedError

    def matrix(self, x: Array, other: Array) -> Array:
        scale = self._by_column("length_scale", x)
        if x.shape[1] <= _MAX_LOOPED_COLUMNS:
            squared = _sum_over_columns(
                lambda i, difference: difference**2 * scale[i] ** -2, x, other
            )
        else:
            centre = jnp.nanmean(other, 0)  # centring reduces the cancellation below
            left, right = (x - centre) / scale, (other - centre) / scale
            norms = (left**2).sum(1)[:, None] + (right**2).sum(1)
            squared = norms - 2 * linalg.matmul(left, right.T)
            squared = jnp.where(squared < 8 * jnp.finfo(norms.dtype).eps * norms, 0, squared)
        return as_float(self.amplitude) ** 2 * self.correlation(squared)


class SquaredExponential(_Radial):
    """The squared exponential (RBF) kernel, whose functions are infinitely smooth.

    At a distance of r length scales, the covariance is amplitude² exp(-r²/2).

    Args:
        length_scale: The distance over which the function varies. It must be positive, and may be
            one number or one for each column of the inputs.
        amplitude: The standard deviation of the function's values, a number of 0 or more.

    >>> from ppl.distributions import kernels
    >>> round(float(kernels.SquaredExponential(2.0)([0.0, 2.0])[0, 1]), 3)
    0.607
    """

    def __init__(self, length_scale: ArrayInput = 1.0, *, amplitude: ArrayInput = 1.0) -> None:
        super().__init__(length_scale=length_scale, amplitude=amplitude)

    def correlation(self, squared_distance: Array) -> Array:
        return jnp.exp(-0.5 * squared_distance)


class Matern(_Radial):
    """The Matérn kernel, whose functions have a chosen degree of smoothness.

    Args:
        length_scale: The distance over which the function varies. It must be positive, and may be
            one number or one for each column of the inputs.
        amplitude: The standard deviation of the function's values, a number of 0 or more.
        nu: 0.5 for functions with no derivative, 1.5 for one derivative, or 2.5 for two.

    Raises:
        ModelError: If `nu` is any other value.

    >>> from ppl.distributions import kernels
    >>> round(float(kernels.Matern(2.0, nu=0.5)([0.0, 2.0])[0, 1]), 3)
    0.368
    """

    def __init__(
        self, length_scale: ArrayInput = 1.0, *, amplitude: ArrayInput = 1.0, nu: float = 1.5
    ) -> None:
        if not isinstance(nu, float | np.floating) or nu not in (0.5, 1.5, 2.5):
            raise ModelError(
                f"Matern's nu must be 0.5, 1.5 or 2.5, but is {describe(nu)}. "
                "SquaredExponential is the limit of a large nu."
            )
        super().__init__(length_scale=length_scale, amplitude=amplitude)
        self.nu = float(nu)

    def correlation(self, squared_distance: Array) -> Array:
        is_zero = squared_distance == 0  # the square root has no derivative there
        r = jnp.where(is_zero, 0, jnp.sqrt(2 * self.nu * jnp.where(is_zero, 1, squared_distance)))
        polynomials: dict[float, Array | int] = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}
        return polynomials[self.nu] * jnp.exp(-r)


class RationalQuadratic(_Radial):
    """The rational quadratic kernel, which mixes squared exponentials of many length scales.

    At a distance of r length scales, the covariance is amplitude² (1 + r²/2α)^-α.

    Args:
        length_scale: The distance over which the function varies. It must be positive, and may be
            one number or one for each column of the inputs.
        amplitude: The standard deviation of the function's values, a number of 0 or more.
        alpha: A positive number. As it grows, the kernel tends to `SquaredExponential`.

    >>> from ppl.distributions import kernels
    >>> round(float(kernels.RationalQuadratic(2.0)([0.0, 2.0])[0, 1]), 3)
    0.667
    """

    alpha: AnyArray

    def __init__(
        self,
        length_scale: ArrayInput = 1.0,
        *,
        amplitude: ArrayInput = 1.0,
        alpha: ArrayInput = 1.0,
    ) -> None:
        super().__init__(length_scale=length_scale, amplitude=amplitude, alpha=alpha)

    def correlation(self, squared_distance: Array) -> Array:
        alpha = as_float(self.alpha)
        return jnp.exp(-alpha * jnp.log1p(squared_distance / (2 * alpha)))


class Periodic(_Parametric):
    """The periodic kernel, whose functions repeat exactly.

    At a distance d, the covariance is amplitude² exp(-2 sin²(π d / period) / length_scale²). With
    several columns, the exponentials of the columns are multiplied.

    Args:
        length_scale: A positive number, or one for each column. A smaller one allows more detail
            within a period. It has no units.
        period: The distance after which the function repeats: a positive number, or one for each
            column.
        amplitude: The standard deviation of the function's values, a number of 0 or more.

    >>> from ppl.distributions import kernels
    >>> round(float(kernels.Periodic(period=7.0)([0.0, 7.0])[0, 1]), 3)
    1.0
    """

    def __init__(
        self, length_scale: ArrayInput = 1.0, *, period: ArrayInput, amplitude: ArrayInput = 1.0
    ) -> None:
        super().__init__(length_scale=length_scale, period=period, amplitude=amplitude)

    def matrix(self, x: Array, other: Array) -> Array:
        scale, period = self._by_column("length_scale", x), self._by_column("period", x)

        def term(column: int, difference: Array) -> Array:
            return (jnp.sin(np.pi * difference / period[column]) / scale[column]) ** 2

        return as_float(self.amplitude) ** 2 * jnp.exp(-2 * _sum_over_columns(term, x, other))


class Linear(_Parametric):
    """The linear kernel, amplitude² x·x′, whose functions are planes through the origin.

    Args:
        amplitude: The standard deviation of each slope, a number of 0 or more.

    >>> from ppl.distributions import kernels
    >>> kernels.Linear(amplitude=2.0)([1.0, 3.0]).tolist()
    [[4.0, 12.0], [12.0, 36.0]]
    """

    def __init__(self, *, amplitude: ArrayInput = 1.0) -> None:
        super().__init__(amplitude=amplitude)

    def matrix(self, x: Array, other: Array) -> Array:
        return as_float(self.amplitude) ** 2 * linalg.matmul(x, other.T)

    def variances(self, x: Array) -> Array:
        return as_float(self.amplitude) ** 2 * (x**2).sum(1)


class _Constant(_Parametric):
    """The kernel that a number stands for in a sum or a product of kernels."""

    variance: AnyArray

    def parameters(self) -> Parameters:
        yield "constant term or factor", self.variance, constraints.nonnegative

    def matrix(self, x: Array, other: Array) -> Array:
        return jnp.full((len(x), len(other)), as_float(self.variance))

    def variances(self, x: Array) -> Array:
        return jnp.full(len(x), as_float(self.variance))


def _as_kernel(value: Kernel | ArrayInput) -> Kernel:
    return value if isinstance(value, Kernel) else _Constant(variance=value)


class _Sum(Kernel):
    combine = staticmethod(operator.add)

    def __init__(self, left: Kernel, right: Kernel) -> None:
        self.left, self.right = left, right

    def matrix(self, x: Array, other: Array) -> Array:
        return self.combine(self.left.matrix(x, other), self.right.matrix(x, other))

    def variances(self, x: Array) -> Array:
        return self.combine(self.left.variances(x), self.right.variances(x))


class _Product(_Sum):
    combine = staticmethod(operator.mul)


class _OnColumns(Kernel):
    """A kernel that is applied to some columns of the inputs only."""

    def __init__(self, kernel: Kernel, columns: int | Sequence[int]) -> None:
        numbers = np.atleast_1d(columns)
        if numbers.dtype.kind not in "iu" or numbers.ndim > 1:
            raise ModelError(f"A kernel's `on` takes column numbers, but got {columns!r:.60}.")
        self.kernel, self.columns = kernel, tuple(numbers.tolist())

    def _select(self, x: Array) -> Array:
        if not all(-x.shape[1] <= column < x.shape[1] for column in self.columns):
            raise ModelError(
                f"A kernel reads the columns {list(self.columns)}, but the inputs have "
                f"{x.shape[1]}. Columns are numbered from 0."
            )
        return jnp.stack([x[:, column] for column in self.columns], axis=1)

    def matrix(self, x: Array, other: Array) -> Array:
        return self.kernel.matrix(self._select(x), self._select(other))

    def variances(self, x: Array) -> Array:
        return self.kernel.variances(self._select(x))
