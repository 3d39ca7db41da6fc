"""Residuals that are correlated within series, or whose variance differs between strata.

Var(ε) = σ²R, and R⁻¹ = D'D with a square D for each series. The rows times D, the *whitened*
rows, are those of an ordinary linear model. R's parameters ψ are those of a correlation structure,
followed by the logarithms of the strata's standard deviations.
"""
