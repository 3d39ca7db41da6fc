"""The REML and ML criteria of a linear mixed model, their derivatives, and their optimum."""
