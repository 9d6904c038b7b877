# Stores what lm and predict give. Run from the project's root.
invisible(Sys.setlocale("LC_COLLATE", "C"))
read <- function(name) {
  paths <- file.path(c("examples", "tests/data"), paste0(name, ".csv"))
  read.csv(paths[file.exists(paths)], stringsAsFactors = TRUE)
}
cases <- list(
  c("cement", "y ~ ."), c("cement", "y ~ . - x3"), c("cement", "y ~ (x1 + x2 + x4)^2"),
  c("cement", "y ~ 1"), c("cement", "y ~ x2:x1 + x1 + 0"), c("longley", "Employed ~ ."),
  c("cars", "dist ~ speed + I(speed^2)"), c("cars", "sqrt(dist) ~ poly(speed, 4)"),
  c("cars", "dist ~ -1 + poly(speed, degree = 3, raw = TRUE)"),
  c("cars", "dist ~ I(speed - mean(speed)) + I((speed - median(speed))^2 / sd(speed))"),
  c("cars", "dist ~ speed * I(speed > 15)"), c("cars", "dist ~ speed + pmax(speed - 15, 0)"),
  c("cars", "log(dist, 2) ~ ifelse(speed %% 2 == 0, speed, -speed^2) + I(speed %/% 5)"),
  c("trees", "log(Volume) ~ log(Girth) + offset(log(Height))"),
  c("trees", "I(Volume^(1/3)) ~ scale(Girth) * scale(Height, scale = FALSE)"),
  c("trees", "scale(Volume) ~ poly(log(Girth), 2):poly(Height, 2)"),
  c("warpbreaks", "breaks ~ wool * tension"), c("warpbreaks", "breaks ~ wool / tension"),
  c("warpbreaks", "breaks ~ wool:tension"), c("warpbreaks", "breaks ~ 0 + wool:tension"),
  c("warpbreaks", "breaks ~ 0 + wool * tension"),
  c("warpbreaks", "breaks ~ tension + wool %in% tension"),
  c("warpbreaks", "breaks ~ relevel(tension, ref = 'M') + wool"),
  c("warpbreaks", "breaks ~ factor(tension, levels = c('L', 'M', 'H'))"),
  c("warpbreaks", "breaks ~ I(tension == 'L') + I(tension %in% c('M', 'L') & wool != 'A')"),
  c("iris", "log(Sepal.Length) ~ Petal.Width * Species + poly(Sepal.Width, 2)"),
  c("iris", "Sepal.Length ~ Species / Petal.Length - 1"), c("iris", "Sepal.Length ~ .^2"),
  c("iris", "Sepal.Length ~ Petal.Width:Species"),
  c("iris", "Sepal.Length ~ 0 + Petal.Width + Sepal.Width:Species"),
  c("iris", "Sepal.Length ~ poly(Petal.Width, 2) * Species"),
  c("iris", "Sepal.Length ~ Petal.Width:Sepal.Width + Petal.Width:Species"),
  c("mtcars", "mpg ~ factor(cyl) * factor(gear)"), c("mtcars", "1 / mpg ~ wt * hp * factor(am)"),
  c("mtcars", "mpg ~ (wt + factor(am)) / (hp + factor(vs))"),
  c("mtcars", "mpg ~ factor(am):poly(wt, 2):factor(vs)"), c("mtcars", "mpg ~ factor(carb) + wt", "hp"),
  c("npk", "yield ~ factor(block) + factor(N) * factor(P) * factor(K)"),
  c("quine", "log1p(Days) ~ (Eth + Sex + Age + Lrn)^3"), c("quine", "Days ~ Eth / Sex / Age"),
  c("quine", "Days ~ Eth:Sex + Sex:Age"), c("quine", "Days ~ Eth * Sex * Age - Eth:Sex - Age"),
  c("airquality", "Ozone ~ Solar.R + Wind * Temp"),
  c("airquality", "log10(Ozone) ~ poly(Temp, 3) + scale(Wind) + factor(Month)"),
  c("Prestige", "prestige ~ type * (education + log2(income))"),
  c("Prestige", "prestige ~ education + type", "income"),
  c("Prestige", "prestige ~ 0 + education + women", "income"),
  c("ChickWeight", "weight ~ Time + factor(Chick) + factor(Diet)"),
  c("nottem", "temp ~ sin(2 * pi * month / 12) + cos(2 * pi * month / 12) + year"),
  c("Boston", "log(medv) ~ . + I(rm^2) + exp(-dis) + abs(age - 50)"),
  c("Wage", "wage ~ poly(age, 5, raw = T) + education * jobclass")
)
results <- lapply(cases, function(case) {
  data <- read(case[1])
  w <- if (length(case) == 3) data[[case[3]]]
  fit <- do.call(lm, list(as.formula(case[2]), data, weights = w))
  brief <- summary(fit)
  rows <- unique(round(seq(1, nrow(data), length.out = 6)))
  # All rows are predicted, because R would take mean(x) afresh from a few.
  predicted <- suppressWarnings(predict(fit, data, interval = "prediction", level = 0.9,
    se.fit = TRUE, weights = if (is.null(w)) 1 else w))
  list(
    data = case[1], formula = case[2], weights = case[3], names = I(names(coef(fit))),
    coef = I(unname(coef(fit))), table = unname(cbind(coef(brief), na.omit(confint(fit)))),
    n = nobs(fit), df_residual = fit$df.residual, sigma = brief$sigma, r_squared = brief$r.squared,
    adj_r_squared = brief$adj.r.squared, f_statistic = unname(c(brief$fstatistic, NA)[1]),
    log_likelihood = as.numeric(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
    residuals = unname(head(residuals(fit))), rows = rows - 1,
    intervals = unname(cbind(predicted$fit, predicted$se.fit)[rows, ])
  )
})
jsonlite::write_json(results, "tests/reference/least_squares.json", digits = I(13), auto_unbox = TRUE, na = "null")
