"""The search for a density's modes, which all engines share.

No local check sees a mode that was never visited. So `find_modes` maximizes from many dispersed
starts and weighs the distinct modes by sampling. `density_modes` applies it to a
`Density`.
"""

from ppl.inference.mode_search.approximations import density_modes, is_affordable, missed_modes
from ppl.inference.mode_search.search import Modes, find_modes

__all__ = ["Modes", "density_modes", "find_modes", "is_affordable", "missed_modes"]
