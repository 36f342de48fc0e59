"""Explaining the variables that a model lacks after it has been unpickled.

A pickle holds the globals that a function's code names, but not those that it finds with `eval`.
Sending every global instead would disclose data that the model never read.
"""

import contextlib
import sys
from collections.abc import Iterator

from ppl.errors import ModelError
from ppl.runtime.types import Model
from ppl.tracing.frozen.freezing import Frozen, frozen_within


class UnpickledModel(Frozen):
    """A frozen model or guide that came out of a pickle."""

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        with explaining_unsent_variables(self):
            return super().__call__(*arguments, **keywords)


@contextlib.contextmanager
def explaining_unsent_variables(model: Model) -> Iterator[None]:
    """If the model was unpickled, turn a NameError in the block into an error that says why."""
    already_handling = sys.exception()
    try:
        yield
    except Exception as error:
        if not isinstance(frozen_within(model), UnpickledModel):
            raise
        # The NameError may be behind another error, such as that of the check for changes.
        cause: BaseException | None = error
        while cause is not None and cause is not already_handling:
            if isinstance(cause, NameError) and cause.name:
                raise _not_sent(cause.name) from None
            cause = cause.__context__
        raise


def _not_sent(name: str) -> ModelError:
    return ModelError(
        f"The model reads the variable {name!r}, which was not sent with this pickled fit. A "
        "pickle holds only the globals that the code names directly, and not those that it looks "
        f"up with eval. Name {name} directly or pass it in the data, and fit again; or use "
        "fit.save and ppl.load(path, model)."
    )
