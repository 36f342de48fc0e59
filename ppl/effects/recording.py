"""Recording the sites of one run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ppl.effects.site import Plate, Site
from ppl.effects.stack import Forward, Handler
from ppl.errors import ModelError, suggest
from ppl.runtime.types import Model, PyTree
from ppl.runtime.user_code.source import at

_Key = TypeVar("_Key")


class Trace(Mapping[str, Site]):
    """The record of one run of a model: a mapping from names to each `Site`, in the order run.

    `effects.trace` makes one.

    Attributes:
        plates: The plates that the model entered, by name.
        result: What the model returned.

    >>> import ppl
    >>> from ppl import distributions as dist, effects
    >>> run = effects.trace(lambda: ppl.observe("y", dist.Exponential(1), 2.0))()
    >>> list(run), float(run.result), float(run.log_joint())
    (['y'], 2.0, -2.0)
    """

    def __init__(self, sites: dict[str, Site], plates: dict[str, Plate], result: Any) -> None:
        self._sites, self.plates, self.result = sites, plates, result

    def __getitem__(self, name: str) -> Site:
        if name not in self._sites:
            raise KeyError(f"There is no site {name!r}. {suggest(name, self._sites)}")
        return self._sites[name]

    def __contains__(self, name: object) -> bool:
        return name in self._sites

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def log_terms(self) -> dict[str, Any]:
        """Return the `log_prob` of every latent, observed site and factor, by name."""
        kinds = ("sample", "observe", "factor")
        return {name: site.log_prob for name, site in self.items() if site.kind in kinds}

    def log_joint(self) -> jax.Array:
        """Return the log joint density of the run, which is the sum of all its terms."""
        return total(self.log_terms())

    def __repr__(self) -> str:
        return f"Trace({', '.join(f'{name}: {site.kind}' for name, site in self.items())})"


def total(terms: Mapping[_Key, PyTree]) -> jax.Array:
    """Return the sum of all the entries of all the arrays."""
    sums = [jnp.sum(array) if jnp.ndim(array) else array for array in terms.values()]
    return sum(sums[1:], sums[0]) if sums else jnp.zeros(())


def duplicate_error(site: Site) -> Exception:
    return site.error(
        "this name is used twice. Give each site its own: in a Python loop use f'name_{i}' or a "
        "plate, and around a model that is called twice use ppl.effects.scope."
    )


class Recorder(Handler):
    """Collects the sites of a single run."""

    def __init__(self, function: Model) -> None:
        super().__init__(function)
        self.sites: dict[str, Site] = {}
        self.plates: dict[str, Plate] = {}

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        self.record(site.replace(name=request.name, loops=request.loops))
        return site

    def record(self, site: Site) -> None:
        """Store a finished site. Inside a loop, that is postponed until the loop has stacked it."""
        earlier = self.sites.get(site.name)
        if site.kind == "plate":
            self._record_plate(site)
        elif site.loops and site.kind != "param":
            site.loops[-1].defer(self, site)
        elif earlier is None:
            self.sites[site.name] = site
        elif not site.kind == earlier.kind == "param":
            raise duplicate_error(site)

    def _record_plate(self, site: Site) -> None:
        """Store a plate, and check that it agrees with any earlier one of the same name."""
        (now,) = site.plates
        before = self.plates.setdefault(site.name, now)
        for what in ("size", "batch_size", "labels"):
            old, new = getattr(before, what), getattr(now, what)
            if old != new and not (what == "labels" and None in (old, new)):
                raise ModelError(
                    f"Plate {site.name!r} is entered with {what} {old!r:.60} and then with "
                    f"{new!r:.60}. Make them agree, or rename one of the two.{at(site.line)}"
                )
        if before.labels is None:
            self.plates[site.name] = now


class _Tracing(Handler):
    def __call__(self, /, *arguments: object, **keywords: object) -> Trace:
        recorder = Recorder(self.function)
        result = recorder(*arguments, **keywords)
        return Trace(recorder.sites, recorder.plates, result)


def trace(function: Model) -> Callable[..., Trace]:
    """Record the sites of a model as it runs.

    Args:
        function: The model, or any function that holds sites.

    Returns:
        A function with the same arguments, which runs the model and returns its `Trace`.

    Raises:
        ModelError: When the model runs, if two sites share a name, or a plate is entered with two
            different sizes.

    >>> import ppl
    >>> from ppl import distributions as dist, effects
    >>> run = effects.trace(lambda: ppl.observe("y", dist.Exponential(1), 2.0))()
    >>> float(run["y"].log_prob)
    -2.0
    """
    return _Tracing(function)
