# R's side of inference.py. Prints the seconds of bootMer, of the profile and of Kenward-Roger.
suppressMessages(library(lmerTest))
tables <- lapply(commandArgs(trailingOnly = TRUE), read.csv, stringsAsFactors = TRUE)
seconds <- function(work) system.time(suppressWarnings(suppressMessages(work)))[["elapsed"]]

sleep <- lme4::lmer(Reaction ~ Days + (Days | Subject), tables[[1]])
hsb <- lmer(mAch ~ meanses * cses + sector * cses + (cses | school), tables[[2]])
invisible(summary(as_lmerModLmerTest(sleep), ddf = "Kenward-Roger"))
cat(
  seconds(bootMer(sleep, function(fit) c(fixef(fit), getME(fit, "theta"), sigma(fit)), 1000)),
  seconds(confint(sleep)),
  seconds(summary(hsb, ddf = "Kenward-Roger")),
  "\n"
)
