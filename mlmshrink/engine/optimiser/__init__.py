"""Newton's method over covariance matrices, for any objective and for a batch of starts."""
