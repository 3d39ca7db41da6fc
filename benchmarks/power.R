# R's side of power.py. Prints the seconds of a loop of lmerTest's tests, and of emmeans' pairs.
suppressMessages({library(lmerTest); library(emmeans)})
arguments <- commandArgs(trailingOnly = TRUE)
tables <- lapply(arguments[-1], read.csv, stringsAsFactors = TRUE)
seconds <- function(work) system.time(suppressWarnings(suppressMessages(work)))[["elapsed"]]

test <- function(y) anova(lmer(as.formula(arguments[1]), cbind(tables[[1]], y = y)))
invisible(seconds(test(tables[[2]][[1]])))
fit <- lmer(y ~ f + (1 | g), tables[[3]])
cat(
  seconds(lapply(tables[[2]], test)),
  seconds(summary(pairs(emmeans(fit, "f", lmer.df = "satterthwaite")), infer = TRUE)),
  "\n"
)
