# R's side of families.py: Rscript families.R TABLE.csv FORMULA FAMILY LINK ZERO DISPERSION.
# Prints the median seconds and the criterion.
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
source(file.path(dirname(script), "family.R"))
given <- commandArgs(trailingOnly = TRUE)
data <- read.csv(given[1], stringsAsFactors = TRUE)
if ("RESP" %in% names(data)) data$RESP <- factor(data$RESP)
if ("judge" %in% names(data)) data$judge <- factor(data$judge)
times <- c()
while (sum(times) < 1.5 && length(times) < 5) {
  times <- c(times, system.time(
    value <- family_criterion(as.formula(given[2]), data, given[3], given[4], given[5], given[6], TRUE)
  )[["elapsed"]])
}
# The first call loads code, unless it is the only one.
cat(median(if (length(times) > 1) times[-1] else times), sprintf("%.17g", value), "\n")
