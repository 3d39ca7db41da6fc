# What measure.py does, for lme4: Rscript lme4.R FORMULA FAMILY TABLE.csv
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[3], stringsAsFactors = TRUE)

fit <- function(formula, data, family = arguments[2]) {
  start <- Sys.time()
  model <- suppressWarnings(suppressMessages(
    if (family == "gaussian") {
      lmer(formula, data, control = lmerControl(calc.derivs = FALSE))
    } else {
      glmer(formula, data, family, glmerControl(optimizer = "nloptwrap", calc.derivs = FALSE))
    }
  ))
  errors <- sqrt(diag(chol2inv(getME(model, "RX")))) * sigma(model)
  c(as.numeric(Sys.time() - start, units = "secs"), -2 * logLik(model))
}
resident <- function(field) {
  if (!file.exists("/proc/self/status")) return(NaN)
  1024 * as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE)))
}

invisible(fit(Yield ~ (1 | Batch), Dyestuff, "gaussian"))
if (file.exists("/proc/self/clear_refs")) cat("5", file = "/proc/self/clear_refs")
before <- resident("VmRSS")
first <- fit(as.formula(arguments[1]), data)
memory <- resident("VmHWM") - before
times <- if (first[1] < 5) c() else first[1]
while (sum(times) < 2) times <- c(times, fit(as.formula(arguments[1]), data)[1])
cat(sprintf("%.17g", c(median(times), memory, first[2])), "\n")
