# R's side of stress.py: Rscript stress.R FOLDER. Prints each design's number and criterion.
suppressMessages(library(lme4))
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
source(file.path(dirname(script), "family.R"))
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
  link <- if (is.na(design$link) || design$link == "") "logit" else design$link
  # For other links lme4 uses the expected curvature, and so has another criterion.
  canonical <- design$family == "poisson" || (design$family == "binomial" && link == "logit")
  if (canonical && design$zero == "~ 0") {
    control <- glmerControl(tolPwrss = 1e-12, calc.derivs = FALSE)
    return(-2 * logLik(glmer(formula, data, design$family, control)))
  }
  family_criterion(formula, data, design$family, link, design$zero, design$dispersion, FALSE)
}

for (row in seq_len(nrow(designs))) {
  # glmmTMB never returns from some designs, so each is fitted in a process that can be stopped.
  job <- parallel::mcparallel(suppressWarnings(suppressMessages(criterion(designs[row, ]))))
  value <- parallel::mccollect(job, wait = FALSE, timeout = 15)[[1]]
  if (is.null(value)) tools::pskill(job$pid, tools::SIGKILL)
  if (!is.numeric(value)) value <- NaN
  cat("\ncriterion", designs$seed[row], sprintf("%.17g", value), "\n")
}
