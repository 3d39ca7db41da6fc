"""Generalized linear mixed models: η = Xβ + ZΛu + offset, with u standard normal.

A row has J *predictors*: the mean's η, and one for each other parameter of its distribution. The
first R have random effects. ℓ is a row's log-likelihood, its *score* is dℓ/dη, and its weight W is
the observed -d²ℓ/dη². The *auxiliary* parameters are all those beside Λ, with β last.
"""
