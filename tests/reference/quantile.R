# Writes tests/reference/quantile.json. Run from the project's root.
suppressPackageStartupMessages({ library(quantreg); library(splines) })
read_table <- function(name) {
  path <- file.path("examples", paste0(name, ".csv"))
  read.csv(if (file.exists(path)) path else file.path("tests/data", paste0(name, ".csv")))
}
summarize_fit <- function(name, formula, quantile, weights = NULL) {
  data <- read_table(name)
  data$w <- if (is.null(weights)) 1 else data[[weights]]
  fit <- rq(as.formula(formula), quantile, data, weights = w)
  table <- suppressWarnings(summary(fit, se = "nid"))$coefficients
  list(data = name, formula = formula, quantile = quantile, weights = weights,
       table = unname(table), loss = sum(fit$weights * resid(fit) * (quantile - (resid(fit) < 0))))
}
boston <- "medv ~ lstat + rm + crim + ptratio"
fits <- list(
  summarize_fit("stackloss", "stack.loss ~ Air.Flow + Water.Temp + Acid.Conc.", 0.5),
  summarize_fit("Boston", boston, 0.1),
  summarize_fit("Boston", boston, 0.75),
  summarize_fit("Boston", boston, 0.5, "dis"),
  summarize_fit("Boston", "medv ~ 0 + lstat + rm", 0.98),
  summarize_fit("mcycle", "accel ~ bs(times, df = 8)", 0.4),
  summarize_fit("airquality", "log(Ozone) ~ Solar.R + Wind + Temp", 0.6),
  summarize_fit("Prestige", "prestige ~ log(income) + education + type", 0.45)
)
data <- read_table("Boston")
several <- rq(as.formula(boston), c(0.25, 0.5, 0.75), data)
test_slopes <- function(joint) suppressWarnings(anova(several, joint = joint))$table[c("ndf", "Tn", "pvalue")]
nested <- suppressWarnings(anova(rq(as.formula(boston), 0.75, data), rq(medv ~ lstat + rm, 0.75, data)))
limits <- suppressWarnings(predict(rq(as.formula(boston), 0.75, data), data[1:3, ], interval = "confidence", se = "nid"))
jsonlite::write_json(
  list(fits = fits, equal_slopes = unname(as.matrix(rbind(test_slopes(FALSE), test_slopes(TRUE)))),
       nested = unlist(nested$table[c("ndf", "Tn", "pvalue")], use.names = FALSE), limits = unname(limits)),
  "tests/reference/quantile.json", auto_unbox = TRUE, digits = I(13), null = "null")
