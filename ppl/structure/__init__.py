"""Analysis of a traced model: factor graphs, Gaussian structure, conjugacy and rewrites."""
