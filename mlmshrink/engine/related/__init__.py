"""Factors whose levels have a known covariance K = TT', such as the animals of a pedigree.

Their effects are ``b = (Λ ⊗ T)u`` with u standard normal, so ZT takes the place of Z and the
objectives need no change. Vectors of effects are in the coordinates of u, and the layout takes
them to the levels and back. Blocks, of Z'WZ and of the inverse, are those of the levels.
"""
