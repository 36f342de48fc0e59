"""The search for a density's modes, which all engines share.

No local diagnostic can detect a mode that was never visited. So `find_modes` maximizes from many
dispersed starts and estimates the mass of each distinct mode by sampling. `density_modes` applies
it to a `Density`.

In this package a maximum is a local one, and a mode is a maximum together with the mass around it.
"""

from ppl.inference.mode_search.approximations import density_modes, is_affordable, missed_modes
from ppl.inference.mode_search.search import Modes, find_modes

__all__ = ["Modes", "density_modes", "find_modes", "is_affordable", "missed_modes"]
