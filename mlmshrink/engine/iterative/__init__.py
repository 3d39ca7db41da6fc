"""Solving ``C = Λ'Z'WZΛ + I`` where its Cholesky factor would be too dense.

The leaves are eliminated exactly. Of the core, only small *clusters* of levels that lean on each
other are factorised. That gives an incomplete factor L with ``C = L(I - A)L'``, where the
*remainder* A acts on the core alone, is zero within each cluster, and is never formed.

Conjugate gradients solve with ``I - A``. Its log determinant and its share of the inverse's
blocks are estimated from random *probes*, as in Kündig and Sigrist (arXiv 2505.09552). The probes
have little left to find: L's share is exact, so is the trace of A, and A's leading directions are
taken out first.
"""
