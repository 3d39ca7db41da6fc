# R's side of sampling.py: Rscript sampling_binomial.R FIXED RANDOM ITERATIONS TABLE.csv DRAWS.csv
suppressMessages(library(MCMCglmm))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[4])
factors <- all.vars(as.formula(arguments[2]))
data[factors] <- lapply(data[factors], factor)
binary <- all(data$y + data$failures == 1)
# MCMCglmm always adds a residual to the predictor. Its variance is fixed, as its author advises
# for binary data, and the variances are expanded and the latent variables slice sampled.
term <- list(V = 1, nu = 3, alpha.mu = 0, alpha.V = 2.5^2)
prior <- list(R = list(V = 1, fix = 1), G = rep(list(term), length(factors)))
fixed <- as.formula(paste(if (binary) "y" else "cbind(y, failures)", "~", arguments[1]))
set.seed(1)
seconds <- system.time(fit <- MCMCglmm(
  fixed, as.formula(arguments[2]), data = data, prior = prior, slice = binary,
  family = if (binary) "categorical" else "multinomial2",
  nitt = as.integer(arguments[3]) + 500, burnin = 500, thin = 1, verbose = FALSE
))[["elapsed"]]
write.csv(cbind(fit$Sol, fit$VCV[, factors]), paste0(arguments[5], "expanded"), row.names = FALSE)
cat("expanded", seconds, "\n")
