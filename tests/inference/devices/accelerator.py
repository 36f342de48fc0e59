"""A CPU that takes the strategy of an accelerator, and lowers all that it runs for real ones."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
from jax import export

from ppl.runtime import compilation, devices, internals

LOWERED = {}  # the text of each compiled step, by its jaxpr


def _lowering_jit(function, **options):
    assert "compiler_options" not in options
    plain = jax.jit(function, **options)
    runnable = jax.jit(function, compiler_options=internals.CPU_OPTIONS, **options)

    def call(*arguments, **keywords):
        jaxpr = plain.trace(*arguments, **keywords).jaxpr
        if jaxpr not in LOWERED:
            exported = export.export(plain, platforms=["cuda", "tpu"])(*arguments, **keywords)
            LOWERED[jaxpr] = exported.mlir_module()
        return runnable(*arguments, **keywords)

    return call


@contextlib.contextmanager
def imitated():
    """Fails unless the block compiles steps that need neither the host nor a CPU's compiler."""
    LOWERED.clear()
    with (
        mock.patch.object(devices, "platform", lambda: "gpu"),
        mock.patch.object(
            compilation, "jax", SimpleNamespace(jit=_lowering_jit, sharding=jax.sharding)
        ),
    ):
        yield
    assert LOWERED
    for text in LOWERED.values():
        assert not any(word in text for word in ("_callback", "is_host_transfer", "xla_cpu"))
