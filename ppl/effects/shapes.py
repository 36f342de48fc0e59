"""The shape rules: a site's axes are its plates, then further batch axes, then event axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from ppl.distributions import Distribution
from ppl.distributions.arrays import append_axes, as_array, is_concrete, to_common_backend
from ppl.effects.site import Site
from ppl.errors import DataError, ModelError
from ppl.runtime.types import AnyArray, PyTree, Shape

Numbers = ArrayLike | Sequence["Numbers"]  # an array, a number, or nested lists of numbers


def _lengths(site: Site) -> Shape:
    return tuple(plate.length for plate in site.plates)


def _in_plates(site: Site) -> str:
    return " and ".join(f"plate {plate.name!r} ({plate.length})" for plate in site.plates)


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    aligned = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


def spread_over_plates(site: Site, shape: Shape, what: str) -> Shape:
    """Return the batch shape that `shape` expands to inside the site's plates, or raise.

    `what` is the message's name for the shape.
    """
    lengths = _lengths(site)
    leading = shape[: len(lengths)]
    if shape and not (len(leading) == len(lengths) and _broadcasts_to(leading, lengths)):
        raise site.error(
            f"{what} is {shape}, but inside {_in_plates(site)} it must be () or start with "
            f"{lengths}, where 1 may stand for any size. Line up the axes with [:, None] or "
            "[None, :], or make a vector for each row with .independent(1)." + _minibatch_hint(site)
        )
    return lengths + shape[len(lengths) :]


def _minibatch_hint(site: Site) -> str:
    if all(plate.minibatch is None for plate in site.plates):
        return ""
    return " With a batch_size, take each array's rows as x[index], where `plate(...) as index`."


def numbers(site: Site, value: object, what: str = "its value") -> AnyArray:
    """Convert a value to an array of numbers, with NaN for masked entries.

    An array that already holds numbers is returned as it is, so a `DataArray` keeps its class.
    """
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(np.ma.filled(value.astype(float), np.nan))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, list | tuple):
        _refuse_ragged(site, value, what)
    try:
        return as_array(value)
    except (ModelError, DataError) as error:
        raise site.error(f"{what} must be numbers. {error}", type(error)) from None


def _refuse_ragged(site: Site, rows: Sequence[PyTree], what: str) -> None:
    lengths = {len(row) for row in rows if isinstance(row, list | tuple) or np.ndim(row)}
    if len(lengths) > 1:
        raise site.error(
            f"{what} holds sequences of different lengths, from {min(lengths)} to {max(lengths)}. "
            "Pad them at the end with NaN to one length, which marks those entries as missing.",
            DataError,
        )


def with_observation(site: Site, value: object) -> Site:
    """Give a site its observed value, after checking its shape.

    The distribution is broadcast to the shape of the value, but never the value to the
    distribution.
    """
    array, distribution = numbers(site, value), site.distribution
    shape, event, lengths = np.shape(array), distribution.event_shape, _lengths(site)
    batch = shape[: len(shape) - len(event)]
    if len(shape) < len(event) or shape[len(batch) :] != event:
        problem = f"each event of its distribution has shape {event}, and must come last"
    elif batch[: len(lengths)] != lengths:
        problem = (
            f"inside {_in_plates(site)} it must start with {lengths}. Give a value for each row"
        )
        if any(plate.labels for plate in site.plates):
            raise site.error(
                f"the observed value has shape {shape}, but {problem}, in the order of the labels. "
                "With new data, `.levels` keeps all the fitted labels: pass NaN for those that you "
                "do not need." + _minibatch_hint(site)
            )
    elif not _fits_batch(site, batch):
        problem = f"its distribution has shape {distribution.shape()}"
    else:
        return site.replace(value=array, distribution=_unexpanded(site).expand(batch))
    raise site.error(
        f"the observed value has shape {shape}, but {problem}. Make the shapes agree: drop an "
        "axis of size 1 with .ravel() or [:, 0], or add one with [:, None]." + _minibatch_hint(site)
    )


def _fits_batch(site: Site, batch: Shape) -> bool:
    """Whether the site's distribution can be broadcast to this batch shape."""
    own = _unexpanded(site).batch_shape
    if site.plates and len(own) != len(batch):
        # NumPy aligns axes from the right, which would displace the plates' axes. So only a
        # distribution that is the same for all the rows may gain axes.
        return len(own) < len(batch) and set(own) <= {1}
    return _broadcasts_to(own, batch)


def _unexpanded(site: Site) -> Distribution:
    """Return the distribution as the user wrote it, unless a handler has since replaced it."""
    if site.written and site.written[1] is site.distribution:
        return site.written[0]
    return site.distribution


def exactly_shaped(site: Site, value: object) -> AnyArray:
    """Convert a value given for a latent to an array, and check that it has the site's shape."""
    array, wanted = numbers(site, value), site.distribution.shape()
    if array.shape != wanted:
        raise site.error(
            f"the value given for it has shape {array.shape}, but the site has shape {wanted}."
        )
    return array


def aligned(site: Site, array: AnyArray, what: str, shape: Shape) -> AnyArray:
    """Add axes to a mask, a weight or a value so that it broadcasts to `shape`, or raise.

    Inside plates its axes are matched from the left. Elsewhere they are matched from the right, as
    in NumPy.
    """
    given = np.shape(array)
    if site.plates and len(site.plates) <= len(given) < len(shape):
        array = append_axes(array, len(shape) - len(given))
    ambiguous = 0 < len(given) < len(site.plates)
    if ambiguous or not _broadcasts_to(np.shape(array), shape):
        raise site.error(
            f"its {what} has shape {given}, which does not fit the site's {shape}. "
            "Line up the axes with [:, None] or [None, :]." + _minibatch_hint(site)
        )
    return array[(None,) * (len(shape) - np.ndim(array))] if np.ndim(array) else array


def terms_shape(site: Site) -> Shape:
    """The shape of the site's `log_prob`."""
    return np.shape(site.value) if site.kind == "factor" else site.distribution.batch_shape


def with_mask(site: Site, mask: Any) -> Site:
    """Leave out the terms where `mask` is false.

    An observed site's mask may also have event axes, to leave out single entries of an event.
    """
    mask = numbers(site, mask, "its mask")
    if mask.dtype != bool:
        if is_concrete(mask) and not np.isin(mask, (0, 1)).all():
            wrong = np.ravel(mask)[~np.isin(mask, (0, 1)).ravel()][0]
            raise site.error(
                f"its mask holds {wrong}, but must be true or false throughout. "
                "To weigh terms, use ppl.effects.scale."
            )
        mask = mask != 0
    shape = terms_shape(site)
    if site.kind == "observe" and mask.ndim > len(shape):
        shape = site.distribution.shape()
    mask = aligned(site, mask, "mask", shape)
    if site.mask is not None:
        _, mask, earlier = to_common_backend(mask, site.mask)
        rank = max(mask.ndim, earlier.ndim)
        mask = append_axes(mask, rank - mask.ndim) & append_axes(earlier, rank - earlier.ndim)
    return site.replace(mask=mask)
