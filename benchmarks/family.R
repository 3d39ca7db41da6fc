# Fits one of glmer's families by glmmTMB or clmm, with standard errors or without.
suppressMessages({
  library(glmmTMB)
  library(ordinal)
})

# The criterion, or NaN. Unless the log density is concave, a fit that glmmTMB has not converged on is
# often on a spike of the criterion.
family_criterion <- function(formula, data, family, link, zero, dispersion, se) {
  if (family == "ordinal") {
    response <- all.vars(formula)[1]
    data[[response]] <- factor(data[[response]], ordered = TRUE)
    return(-2 * as.numeric(logLik(do.call(clmm, list(formula, data, link = link, Hess = se)))))
  }
  family <- switch(family,
    binomial = binomial(link), poisson = poisson(), negative_binomial = nbinom2(),
    negative_binomial1 = nbinom1(), truncated_poisson = truncated_poisson(),
    truncated_negative_binomial = truncated_nbinom2(), beta_binomial = betabinomial(),
    gamma = Gamma("log"), tweedie = tweedie(), beta = beta_family(), ordered_beta = ordbeta(),
    gaussian = gaussian(), student_t = t_family()
  )
  if (family$family == "Gamma" && zero != "~ 0") family <- ziGamma("log")
  fit <- glmmTMB(formula, data, family, as.formula(zero), as.formula(dispersion), se = se)$fit
  concave <- family$family %in% c("binomial", "nbinom2") && zero == "~ 0" && dispersion == "~ 1"
  if (fit$convergence == 0 || concave) 2 * fit$objective else NaN
}
