"""Generalized linear mixed models: η = Xβ + ZΛu + offset, with u standard normal.

ℓ is a row's log-likelihood, its *score* is dℓ/dη, and its weight W is the observed -d²ℓ/dη².
The *auxiliary* parameters are those beside Λ: the dispersion α = 1/θ if there is one, and then β.
"""
