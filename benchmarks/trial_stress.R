# R's side of trial_stress.py: Rscript trial_stress.R FOLDER. Prints each trial's number and criterion.
suppressMessages(library(mmrm))
folder <- commandArgs(trailingOnly = TRUE)[1]
trials <- read.csv(file.path(folder, "trials.csv"))

criterion <- function(trial) {
  data <- read.csv(file.path(folder, paste0(trial$seed, ".csv")))
  for (name in c("subject", "visit", "arm")) data[[name]] <- factor(data[[name]])
  formula <- as.formula(paste("y ~ base + arm * visit +", trial$term))
  -2 * logLik(mmrm(formula, data, reml = trial$reml == "True"))
}

for (row in seq_len(nrow(trials))) {
  value <- tryCatch(suppressWarnings(suppressMessages(criterion(trials[row, ]))), error = function(e) NaN)
  cat("\ncriterion", trials$seed[row], sprintf("%.17g", value), "\n")
}
