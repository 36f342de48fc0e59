"""Coordinate ascent on the evidence lower bound (ELBO), shared by `vbem`, `vmp` and `em`.

All three use the same update rule (Winn & Bishop, 2005). They differ in their schedule, and in
which sites get point estimates (Neal & Hinton, 1998).

In this package `q` is the approximate posterior, and a "unit" is one of its independent factors. A
"point" is a site or param that gets a point estimate. A "local" unit belongs to the rows of the
data, with an entry for each, and a "shared" unit is common to all the rows.
"""
