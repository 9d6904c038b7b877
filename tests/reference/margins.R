# Reference results for means, contrasts and slopes. Run from the root: Rscript tests/reference/margins.R
suppressPackageStartupMessages({ library(emmeans); library(splines); library(jsonlite) })
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)
set.seed(12)
n <- 120
plot <- sample(rep(1:12, 10))
site <- c(1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 6)[plot]
raw <- data.frame(
  x = round(runif(n, 1, 20), 2), z = round(rnorm(n, 5), 2), dose = sample(c(1, 2, 10), n, TRUE),
  flag = rbinom(n, 1, 0.3), h = sample(c("u", "v", "w"), n, TRUE), plot = sprintf("p%02d", plot),
  site = paste0("s", site), g = c("a", "a", "a", "b", "b", "c")[site],
  unit = paste0("r", c(1, 2, 3, 1, 2, 1)[site]), treated = c(0, 0, 0, 0, 1, 1)[site]
)
raw$y <- round(site + with(raw, sqrt(x) + z * (h == "u") + rnorm(n)), 2)
data <- raw
for (name in c("h", "plot", "site", "g", "unit")) data[[name]] <- factor(data[[name]])

extract_columns <- function(grid) {
  table <- as.data.frame(summary(grid, infer = c(FALSE, FALSE)))
  index <- match("SE", names(table))
  list(estimate = I(table[[index - 1]]), std_error = I(table$SE))
}
means_case <- function(formula, factor, at = NULL, by = NULL, equivalent = formula) {
  # emmeans takes a string literal in a formula for a variable.
  fit <- lm(as.formula(gsub("h == 'u'", "h == intToUtf8(117)", equivalent)), data)
  # It also reduces a factor that appears only inside conditions to one value, unless given its levels.
  levels <- if (grepl("h == ", formula)) list(h = levels(data$h)) else list()
  grid <- emmeans(fit, factor, by = by, at = c(levels, at))
  list(formula = formula, factor = factor, at = at, by = by, means = extract_columns(grid),
       contrasts = extract_columns(pairs(grid)))
}
# emtrends uses a forward difference, so its step is small and the tests' tolerance is 1e-5.
slopes_case <- function(formula, at, equivalent = formula) {
  fit <- lm(as.formula(equivalent), data)
  grid <- emtrends(fit, names(at), var = "x", at = at, delta.var = 1e-7)
  list(formula = formula, at = at, slopes = extract_columns(grid))
}
means <- list(
  means_case("y ~ g + x * I(x > 9)", "g"),
  means_case("y ~ g + x * I(x > 12)", "g"),
  means_case("y ~ g * I(x > 9) + z", "g", list(x = c(5, 15)), "x"),
  means_case("y ~ g + I(h == 'u') * x", "g"),
  means_case("y ~ g + I(h == 'u') * x", "h"),
  means_case("y ~ g + ifelse(h == 'u', x, z)", "g"),
  means_case("y ~ g + as.numeric(h == 'u' & x > 9)", "g"),
  means_case("y ~ g + flag * x + I(flag * z)", "g"),
  means_case("y ~ g + factor(dose) + dose:x", "g"),
  means_case("y ~ g + factor(dose) + dose:x", "dose"),
  means_case("y ~ g * poly(x, 2) + offset(log(z))", "g"),
  means_case("y ~ g / site", "g"),
  means_case("y ~ g / site", "site"),
  means_case("y ~ g / unit", "g"),
  means_case("y ~ g / unit", "unit"),
  means_case("y ~ g + site + x", "g"),
  means_case("y ~ g / site + h", "h"),
  means_case("y ~ h * (g / site) + x", "g", by = "h"),
  means_case("y ~ g / site / plot", "g"),
  means_case("y ~ g + site + plot + h", "h"),
  means_case("y ~ treated + site", "treated"),
  means_case("y ~ g * h", "g"),
  means_case("y ~ C(g, sum) * C(h, helmert) + x", "g", equivalent = "y ~ g * h + x"),
  means_case("y ~ ordered(g) * x + ordered(dose)", "g", equivalent = "y ~ g * x + factor(dose)"),
  means_case("y ~ C(g, sum) / C(site, sum)", "g", equivalent = "y ~ g / site"),
  means_case("y ~ 0 + C(g, sum) + C(h, poly):x", "g", equivalent = "y ~ 0 + g + h:x")
)
slopes <- list(
  slopes_case("y ~ x * I(x > 9)", list(x = c(2, 9.0001, 15))),
  slopes_case("y ~ pmax(x - 9, 0) + x + abs(x - 4)", list(x = c(3.9999, 4, 9, 9.0001))),
  slopes_case("y ~ poly(x, 3) * g + log(x):z", list(x = c(2, 11), g = c("a", "c"))),
  slopes_case("y ~ ns(x, 4) * h", list(x = c(0.5, 7, 25))),
  slopes_case("y ~ bs(log(x), 5) + x:I(x^2)", list(x = c(3, 12))),
  slopes_case("y ~ scale(x) * z", list(z = c(4, 6))),
  slopes_case("y ~ x * C(g, sum) * ordered(h)", list(g = c("a", "b", "c")), "y ~ x * g * h"),
  slopes_case("y ~ x * (g / site)", list(g = c("a", "b", "c")))
)
write_json(list(data = raw, means = means, slopes = slopes), "tests/reference/margins.json",
           digits = NA, auto_unbox = TRUE, null = "null", na = "null", dataframe = "columns")
