# R's side of stress.py: Rscript stress.R FOLDER. Prints each design's number and criterion.
suppressMessages({
  library(lme4)
  library(glmmTMB)
})
folder <- commandArgs(trailingOnly = TRUE)[1]
designs <- read.csv(file.path(folder, "designs.csv"))

criterion <- function(design) {
  data <- read.csv(file.path(folder, paste0(design$seed, ".csv")))
  for (name in c("a", "b", "c")) data[[name]] <- factor(data[[name]])
  formula <- as.formula(design$formula, env = environment())
  if (design$family == "gaussian") {
    control <- lmerControl(calc.derivs = FALSE, check.nobs.vs.nRE = "ignore")
    return(-2 * logLik(lmer(formula, data, design$reml == "True", control, weights = w)))
  }
  family <- switch(design$family, binomial = binomial(design$link), poisson = poisson(), nbinom2())
  # For other links lme4 uses the expected curvature, and so has another criterion.
  if (design$family == "poisson" || design$link == "logit") {
    return(-2 * logLik(glmer(formula, data, family, glmerControl(tolPwrss = 1e-12, calc.derivs = FALSE))))
  }
  2 * glmmTMB(formula, data, family, se = FALSE)$fit$objective
}

for (row in seq_len(nrow(designs))) {
  value <- tryCatch(suppressWarnings(suppressMessages(criterion(designs[row, ]))), error = function(e) NaN)
  cat("\ncriterion", designs$seed[row], sprintf("%.17g", value), "\n")
}
