"""The heuristics for mixture models, which the general engines reach through three names.

- `with_assignments` makes the assignments of each `dist.Mixture` explicit latents.
- `AssignmentStarts` draws initial assignments, which break the symmetry between components.
- `Relabeller` finds the exchangeable components, and undoes label switching.
"""

from ppl.inference.mixtures.expansion import with_assignments
from ppl.inference.mixtures.relabelling import Relabeller
from ppl.inference.mixtures.starts import AssignmentStarts

__all__ = ["AssignmentStarts", "Relabeller", "with_assignments"]
