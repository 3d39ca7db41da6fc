# R's side of sampling.py: Rscript sampling.R FIXED RANDOM COLUMNS TABLE.csv DRAWS.csv
suppressMessages(library(MCMCglmm))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[4])
data$group <- factor(data$group)
k <- as.integer(arguments[3])
# Parameter expansion gives half-t priors like ours, and is how MCMCglmm mixes best.
term <- list(V = diag(k), nu = k + 1, alpha.mu = rep(0, k), alpha.V = diag(k) * var(data$y))
priors <- list(
  plain = list(R = list(V = 1, nu = 0.002), G = list(list(V = diag(k), nu = k))),
  expanded = list(R = list(V = 1, nu = 0.002), G = list(term))
)
set.seed(1)
for (name in names(priors)) {
  seconds <- system.time(fit <- MCMCglmm(
    as.formula(arguments[1]), as.formula(arguments[2]), data = data, prior = priors[[name]],
    nitt = 21000, burnin = 1000, thin = 1, verbose = FALSE
  ))[["elapsed"]]
  write.csv(cbind(fit$Sol, fit$VCV), paste0(arguments[5], name), row.names = FALSE)
  cat(name, seconds, "\n")
}
