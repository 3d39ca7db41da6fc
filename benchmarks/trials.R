# R's side of trials.py: Rscript trials.R NAME FORMULA METHOD TABLE.csv.
# Writes one of mmrm's data sets, and prints mmrm's seconds and criterion on it.
suppressMessages(library(mmrm))
arguments <- commandArgs(trailingOnly = TRUE)
data <- get(paste0(arguments[1], "_data"))
write.csv(data, arguments[4], row.names = FALSE)
formula <- as.formula(paste(arguments[2], "+ us(AVISIT | USUBJID)"))
control <- mmrm_control()
if (arguments[3] == "kenward-roger") {
  control <- mmrm_control(method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
}
times <- c()
while (sum(times) < 2) {
  times <- c(times, system.time(summary(fit <- mmrm(formula, data, control = control)))[["elapsed"]])
}
cat(median(times), sprintf("%.17g", -2 * logLik(fit)), "\n")
