"""Storing the arrays that XLA would otherwise compute again for each of their readers."""

from jax import lax

from ppl.runtime.jaxpr.blocks import POINTWISE, Operation
from ppl.runtime.jaxpr.passes.editor import MANY_ROWS, Editor

_LONGEST_REPEATED = 4  # operations; a longer chain costs more than storing and reading its result


def store_shared_arrays(editor: Editor) -> None:
    """Put a barrier after each long chain of elementwise operations that is used repeatedly."""
    chains: dict[int, int] = {}

    def rule(operation: Operation) -> int | None:
        result = operation.outputs[0]
        if operation.name not in POINTWISE or editor.size(result) < MANY_ROWS:
            return None
        length = 1 + sum(chains.get(slot, 0) for slot in set(operation.inputs))
        if length <= _LONGEST_REPEATED or not _is_used_repeatedly(editor, result):
            chains[result] = length
            return None
        copy = editor.repeat(operation, operation.inputs, editor.shape(result))
        return editor.emit(lax.optimization_barrier, [copy], editor.shape(result))

    editor.apply(rule)


def _is_used_repeatedly(editor: Editor, slot: int) -> bool:
    if editor.dtype(slot).kind != "f":
        return False
    if reader := editor.only_reader(slot):
        return reader.name == "broadcast_in_dim"
    return len(set(map(id, editor.readers[slot]))) > 1
