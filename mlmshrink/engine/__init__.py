"""The numerical core: arrays in, arrays out. ``docs/method.md`` derives what it computes.

`rows` reduces the data to cross-products, `sparse` or `iterative` solves with them, and `optimiser`
minimises an objective. `linear`, `generalized` and `residuals` are the objectives, and `families`
the responses.

Notation, used throughout: ``y = Xβ + ZΛu + ε`` with ``u`` and ``√w ε`` standard normal times σ.
``C = Λ'Z'WZΛ + I = LL'`` and ``S`` is the u-block of the inverse of Henderson's matrix.
Whatever depends on Λ carries a leading batch axis, and a single fit is a batch of one.
"""
