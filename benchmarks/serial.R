# R's side of serial.py: Rscript serial.R TABLE.csv. Prints nlme's seconds and criterion.
library(nlme)
data <- read.csv(commandArgs(trailingOnly = TRUE)[1])
seconds <- system.time(
  fit <- lme(y ~ t + x, data, ~ t | subject, corAR1(form = ~ t | subject), control = list(apVar = FALSE))
)[["elapsed"]]
cat(seconds, sprintf("%.17g", -2 * logLik(fit)), "\n")
