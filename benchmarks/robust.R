# R's side of robust.py. For each design, prints clubSandwich's seconds, errors, df and joint test.
suppressMessages({library(lme4); library(nlme); library(clubSandwich)})
tables <- lapply(commandArgs(trailingOnly = TRUE), read.csv, stringsAsFactors = TRUE)
exam <- tables[[1]]
trial <- tables[[2]]

close <- lmeControl(msTol = 1e-12, niterEM = 200)
fits <- list(
  lmer(normexam ~ schgend + sex + standLRT + (standLRT | school), exam),
  lmer(y ~ f + x + (1 | g) + (1 | h), trial),
  lme(y ~ f + x, trial, ~ x | g, weights = varFixed(~ I(1 / w)), control = close),
  gls(y ~ f + x, trial, correlation = corAR1(form = ~ t | g)),
  lme(y ~ f + x, trial, ~ 1 | g, corAR1(form = ~t), varIdent(form = ~ 1 | arm), control = close)
)
for (fit in fits) {
  test <- function() coef_test(fit, "CR2")
  table <- test()
  seconds <- median(replicate(5, system.time(test())[["elapsed"]]))
  joint <- Wald_test(fit, constrain_zero(2:3), "CR2")
  cat(format(c(seconds, table$SE, table$df_Satt, joint$Fstat, joint$df_denom), digits = 12), "\n")
}
