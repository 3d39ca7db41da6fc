"""Residuals that are correlated along series, or whose variance differs between strata.

Var(ε) = σ²V, and V⁻¹ = D'D with a bidiagonal D. The rows times D are those of an ordinary linear
model. Its parameters ψ are artanh of the correlation per step, and then each stratum's log sd.
"""
