"""Marginal means, slopes and their contrasts, as emmeans defines them."""
