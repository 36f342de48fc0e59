"""The sparse Cholesky factorisation, in NumPy or in JAX, where it can be differentiated.

`plan_elimination` reads a sparsity pattern once. `factorize` then serves any matrix with that
pattern.
"""

from ppl.numerics.sparse.cholesky import Cholesky, factorize
from ppl.numerics.sparse.plan import Plan, plan_elimination

__all__ = ["Cholesky", "Plan", "factorize", "plan_elimination"]
