# R's side of generalized.py. For each replicate in a table, writes what lme4 says of one term.
suppressMessages(library(lme4))
arguments <- setNames(commandArgs(trailingOnly = TRUE), c("formula", "family", "term", "data", "out"))
table <- read.csv(arguments["data"], stringsAsFactors = TRUE)

one <- function(rows) {
  fit <- glmer(as.formula(arguments["formula"]), rows, family = arguments[["family"]])
  found <- coef(summary(fit))[arguments["term"], ]
  reach <- qnorm(0.975) * found[[2]]
  sd <- attr(VarCorr(fit)$g, "stddev")[[1]]
  c(estimate = found[[1]], lower = found[[1]] - reach, upper = found[[1]] + reach, sd = sd)
}
quietly <- function(rows) tryCatch(suppressWarnings(suppressMessages(one(rows))), error = function(e) NA)
write.csv(do.call(rbind, lapply(split(table, table$replicate), quietly)), arguments["out"])
