"""The search for a density's modes, which all engines share.

No local diagnostic can detect a mode that was never visited. So `find_modes` maximizes from many
dispersed starts and estimates the mass of each distinct mode by sampling. `density_modes` applies
it to a `Density`.

In this package, a climb is one BFGS maximization, a peak is a local maximum, and a mode is a peak
with the mass around it. Rivals are the modes with non-negligible mass, if there are several.
"""

from ppl.inference.mode_search.approximations import density_modes, is_affordable, missed_modes
from ppl.inference.mode_search.search import Modes, find_modes

__all__ = ["Modes", "density_modes", "find_modes", "is_affordable", "missed_modes"]
