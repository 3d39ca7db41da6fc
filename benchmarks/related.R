# R's side of related.py: Rscript related.R genomic|animals FOLDER. Prints seconds and a variance.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(file.path(arguments[2], "table.csv"))
n <- nrow(data)
if (arguments[1] == "genomic") {
  K <- matrix(readBin(file.path(arguments[2], "K.bin"), "double", n * n), n)
  seconds <- system.time(fit <- rrBLUP::mixed.solve(data$y, K = K, X = cbind(1, data$x)))
  variance <- fit$Vu
} else {
  suppressMessages(library(lme4))
  # lme4 is given the inbreeding, and takes the factor of A in place of Z.
  seconds <- system.time({
    bred <- which(data$sire > 0)
    P <- sparseMatrix(c(bred, bred), c(data$sire[bred], data$dam[bred]), x = 0.5, dims = c(n, n))
    sampling <- as.vector(1 - P %*% (1 + data$F) / 2)
    factor <- solve(as(Diagonal(n) - P, "triangularMatrix"), Diagonal(x = sqrt(sampling)))
    control <- lmerControl(check.nobs.vs.nlev = "ignore", check.nobs.vs.nRE = "ignore")
    parts <- lFormula(y ~ x + (1 | id), data, control = control)
    parts$reTrms$Zt <- as(t(factor), "generalMatrix")
    criterion <- do.call(mkLmerDevfun, parts)
    optimum <- optimizeLmer(criterion, calc.derivs = FALSE)
    fit <- mkMerMod(environment(criterion), optimum, parts$reTrms, parts$fr)
  })
  variance <- VarCorr(fit)$id[1]
}
cat(seconds[["elapsed"]], variance, "\n")
