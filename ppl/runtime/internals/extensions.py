"""Adding primitives and kinds of random key to JAX."""

from collections.abc import Callable, Hashable

import jax
from jax.interpreters import ad, batching, mlir

from ppl.runtime.internals.jaxprs import Aval, Primitive
from ppl.runtime.types import Shape


def define_primitive(
    name: str,
    evaluate: Callable[..., jax.Array],
    result_type: Callable[..., Aval],
    *,
    batch: Callable[..., tuple[jax.Array, int]] | None = None,
    lower: Callable[..., jax.Array] | None = None,
    jvp: Callable[..., jax.Array] | None = None,
) -> Primitive:
    """Define a primitive that has one result.

    Args:
        name: Its name in jaxprs.
        evaluate: Computes the result from concrete operands.
        result_type: Gives the type of the result from the types of the operands.
        batch: Its rule for `vmap`, which maps the operands and their batch axes to the result and
            its batch axis. By default the primitive acts on each element separately.
        lower: A JAX function that replaces the primitive in compiled code. Without one, the
            primitive cannot be compiled.
        jvp: For a primitive of one operand, maps a tangent and the operand to the result's tangent.
    """
    primitive = Primitive(name)
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_type)
    if batch is None:
        batching.defvectorized(primitive)
    else:
        batching.primitive_batchers[primitive] = batch
    if lower is not None:
        rule = mlir.lower_fun(lower, multiple_results=False)
        mlir.register_lowering(primitive, rule, cacheable=False)
    if jvp is not None:
        ad.defjvp(primitive, jvp)
    return primitive


def define_key_type(
    *,
    name: str,
    tag: str,
    key_shape: Shape,
    seed: Callable[[jax.Array], jax.Array],
    split: Callable[[jax.Array, Shape], jax.Array],
    random_bits: Callable[[jax.Array, int, Shape], jax.Array],
    fold_in: Callable[[jax.Array, int], jax.Array],
) -> Hashable:
    """Define a random number generator, for the `impl` argument of `jax.random`'s functions."""
    from jax.extend.random import define_prng_impl

    return define_prng_impl(
        key_shape=key_shape,
        seed=seed,
        split=split,
        random_bits=random_bits,
        fold_in=fold_in,
        name=name,
        tag=tag,
    )
