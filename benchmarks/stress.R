# R's side of stress.py: Rscript stress.R FOLDER. Prints each design's number and criterion.
suppressMessages({
  library(lme4)
  library(glmmTMB)
  library(ordinal)
})
folder <- commandArgs(trailingOnly = TRUE)[1]
designs <- read.csv(file.path(folder, "designs.csv"))

criterion <- function(design) {
  data <- read.csv(file.path(folder, paste0(design$seed, ".csv")))
  for (name in c("a", "b", "c")) data[[name]] <- factor(data[[name]])
  formula <- as.formula(design$formula, env = environment())
  if (design$family == "linear") {
    control <- lmerControl(calc.derivs = FALSE, check.nobs.vs.nRE = "ignore")
    return(-2 * logLik(lmer(formula, data, design$reml == "True", control, weights = w)))
  }
  if (design$family == "ordinal") {
    data$y <- factor(data$y, ordered = TRUE)
    return(-2 * logLik(clmm(formula, data, Hess = FALSE)))
  }
  link <- if (is.na(design$link) || design$link == "") "logit" else design$link
  family <- switch(design$family,
    binomial = binomial(link), poisson = poisson(), negative_binomial = nbinom2(),
    negative_binomial1 = nbinom1(), truncated_poisson = truncated_poisson(),
    truncated_negative_binomial = truncated_nbinom2(), beta_binomial = betabinomial(),
    gamma = Gamma("log"), tweedie = tweedie(), beta = beta_family(), ordered_beta = ordbeta(),
    gaussian = gaussian(), student_t = t_family()
  )
  # For other links lme4 uses the expected curvature, and so has another criterion.
  if (design$zero == "~ 0" && (design$family == "poisson" || (design$family == "binomial" && link == "logit"))) {
    return(-2 * logLik(glmer(formula, data, family, glmerControl(tolPwrss = 1e-12, calc.derivs = FALSE))))
  }
  fit <- glmmTMB(formula, data, family, as.formula(design$zero), as.formula(design$dispersion), se = FALSE)$fit
  # Where it has not converged, it is often at a mode whose curvature is vanishing.
  if (fit$convergence == 0) 2 * fit$objective else NaN
}

for (row in seq_len(nrow(designs))) {
  value <- tryCatch(suppressWarnings(suppressMessages(criterion(designs[row, ]))), error = function(e) NaN)
  cat("\ncriterion", designs$seed[row], sprintf("%.17g", value), "\n")
}
