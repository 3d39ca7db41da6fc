"""The sparse Cholesky factorisation of ``C = Λ'Z'WZΛ + I``, its solves and its selected inverse.

The levels of the largest factor, the *leaves*, do not touch each other, so they are eliminated
first and all at once. What is left, the *core*, is ordered by minimum degree and factorised by
supernodes. One-factor models have no core, and nested ones have no fill.
"""
