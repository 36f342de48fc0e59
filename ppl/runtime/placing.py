"""Putting a staged program, with its data, on the devices of the fit."""

from dataclasses import replace

import jax

from ppl.errors import StructureError
from ppl.runtime import devices, hosts
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.stand_ins import StandIn
from ppl.runtime.program import Program


def place(program: Program) -> Program:
    """Put a program on the fit's devices. Run the result under `jit(..., joint=True)`."""
    mesh = devices.mesh()
    if mesh is None:
        return jax.device_put(program)
    if hosts.count() > 1:
        return jax.device_put(_with_exchanges(program), hosts.own_device())
    return jax.tree.map(lambda array: devices.shard(array, mesh), program)


def _with_exchanges(program: Program) -> Program:
    code, shapes = program.code, []

    def exchange(operation: Operation) -> Operation:
        if operation.primitive is not hosts.TOTAL:
            return operation
        shapes.append(code.types[operation.inputs[0]].shape)
        return replace(operation, primitive=StandIn(hosts.add_across))

    block = code.block.mapped(exchange)
    if shapes and len(set(hosts.gathered_text(str(shapes)))) > 1:
        raise StructureError(
            "The model has another structure on the rows of some processes than on those of "
            "others. Give each a random share of the rows."
        )
    return replace(program, code=replace(code, block=block, key=(*code.key, "joint")))
