# Reference values for spline terms, smoothing splines, loess and the plug-in bandwidth.
library(splines)
data <- list(
  cars = read.csv("examples/cars.csv"),
  mcycle = read.csv("examples/mcycle.csv"),
  Prestige = read.csv("tests/data/Prestige.csv"),
  faithful = read.csv("tests/data/faithful.csv"),
  quakes = read.csv("tests/data/quakes.csv"),
  swiss = read.csv("tests/data/swiss.csv"),
  Wage = read.csv("tests/data/Wage.csv", stringsAsFactors = TRUE)
)
probe <- function(d) round(seq(1, nrow(d), length.out = 7))
weights_of <- function(d, weighted) if (weighted) 1 + seq_len(nrow(d)) %% 4 else rep(1, nrow(d))
# Between the rows, and for the first and last a little outside them.
moved <- function(d, columns) {
  new <- d[probe(d), columns, drop = FALSE]
  for (name in columns) new[[name]] <- new[[name]] + 0.07 * sd(d[[name]]) * c(-1, 1, 1, -1, 1, -1, 1)
  new
}

term_case <- function(name, formula, outside = TRUE) {
  d <- data[[name]]
  fit <- lm(as.formula(formula), d)
  new <- d[probe(d), all.vars(as.formula(formula))[-1], drop = FALSE]
  if (outside) new[[1]] <- seq(min(d[[names(new)[1]]]) - 2, max(d[[names(new)[1]]]) + 3, length.out = 7)
  p <- suppressWarnings(predict(fit, new, se.fit = TRUE))
  list(data = name, formula = formula, coef = unname(coef(fit)), names = names(coef(fit)),
       new = as.list(new), fit = unname(p$fit), se = unname(p$se.fit))
}

spline_case <- function(name, x, y, df, weighted = FALSE) {
  d <- data[[name]]
  fit <- smooth.spline(d[[x]], d[[y]], w = weights_of(d, weighted), df = df, all.knots = TRUE)
  new <- moved(d, x)
  list(data = name, formula = paste(y, "~", x), weighted = weighted, df = fit$df,
       lambda = fit$lambda, new = as.list(new), fit = predict(fit, new[[x]])$y,
       slope = predict(fit, new[[x]], deriv = 1)$y, bend = predict(fit, new[[x]], deriv = 2)$y)
}

# The same penalised problem, written as an additive model with a knot at every distinct value.
criterion_case <- function(name, x, y, method) {
  d <- data.frame(x = data[[name]][[x]], y = data[[name]][[y]])
  knots <- sort(unique(d$x))
  fit <- mgcv::gam(y ~ s(x, bs = "cr", k = length(knots)), data = d, knots = list(x = knots),
                   method = c(reml = "REML", gcv = "GCV.Cp")[[method]])
  p <- predict(fit, d[probe(d), ], se.fit = TRUE)
  list(data = name, formula = paste(y, "~", x), method = method, df = sum(fit$edf),
       rows = probe(d) - 1, fit = as.vector(p$fit), se = as.vector(p$se.fit))
}

loess_case <- function(name, formula, span = 0.75, degree = 2, robust = FALSE, weighted = FALSE) {
  d <- data[[name]]
  d$w <- weights_of(d, weighted)
  fit <- loess(as.formula(formula), d, weights = w, span = span, degree = degree,
               family = if (robust) "symmetric" else "gaussian",
               control = loess.control(surface = "direct", statistics = "exact"))
  new <- moved(d, all.vars(as.formula(formula))[-1])
  p <- predict(fit, new, se = TRUE)
  list(data = name, formula = formula, span = span, degree = degree, robust = robust,
       weighted = weighted, rows = probe(d) - 1, fitted = unname(fitted(fit)[probe(d)]),
       new = as.list(new), fit = unname(p$fit), se = unname(p$se.fit), sigma = fit$s,
       df = fit$trace.hat, t_df = p$df)
}

plugin_case <- function(name, x, y) {
  list(data = name, formula = paste(y, "~", x),
       bandwidth = KernSmooth::dpill(data[[name]][[x]], data[[name]][[y]], gridsize = 4001))
}

jsonlite::write_json(list(
  terms = list(
    term_case("Wage", "wage ~ bs(age, df = 6)"),
    term_case("Wage", "wage ~ bs(age, knots = c(25, 40, 60))"),
    term_case("Wage", "wage ~ bs(age)"),
    term_case("Wage", "wage ~ bs(age, 5, degree = 1)"),
    term_case("Wage", "wage ~ 0 + bs(age, df = 6, degree = 2, intercept = TRUE)"),
    term_case("Wage", "wage ~ bs(age, df = 5, Boundary.knots = c(25, 70))"),
    term_case("Wage", "wage ~ ns(age, 4)"),
    term_case("Wage", "wage ~ ns(age)"),
    term_case("Wage", "wage ~ ns(age, knots = 40)"),
    term_case("Wage", "wage ~ 0 + ns(age, df = 4, intercept = TRUE)"),
    term_case("Wage", "wage ~ ns(age, df = 3, Boundary.knots = c(25, 70))"),
    term_case("Wage", "wage ~ ns(age, df = 3) * jobclass + ns(year, 2)"),
    term_case("Prestige", "prestige ~ ns(education, 2):bs(log(income), 3)"),
    term_case("Wage", "wage ~ cut(age, c(10, 30, 45.5, 90)) * jobclass"),
    term_case("Wage", "wage ~ cut(age, breaks = c(10, 30, 50, Inf), right = FALSE)"),
    term_case("Wage", "wage ~ cut(age, c(18, 40, 80), include.lowest = TRUE)", outside = FALSE),
    term_case("cars", "dist ~ cut(speed, 4)", outside = FALSE)
  ),
  splines = list(
    spline_case("cars", "speed", "dist", 5),
    spline_case("mcycle", "times", "accel", 12),
    spline_case("mcycle", "times", "accel", 25, weighted = TRUE),
    spline_case("Wage", "age", "wage", 16)
  ),
  criteria = list(
    criterion_case("mcycle", "times", "accel", "reml"),
    criterion_case("mcycle", "times", "accel", "gcv"),
    criterion_case("faithful", "waiting", "eruptions", "reml"),
    criterion_case("faithful", "waiting", "eruptions", "gcv")
  ),
  loess = list(
    loess_case("cars", "dist ~ speed"),
    loess_case("cars", "dist ~ speed", span = 2, degree = 1),
    loess_case("cars", "dist ~ speed", robust = TRUE),
    loess_case("mcycle", "accel ~ times", span = 0.3, weighted = TRUE),
    loess_case("mcycle", "accel ~ times", span = 0.2, degree = 0),
    loess_case("mcycle", "accel ~ times", span = 0.4, robust = TRUE, weighted = TRUE),
    loess_case("quakes", "mag ~ depth", span = 0.3),
    loess_case("Prestige", "prestige ~ income + education", span = 0.5, degree = 1),
    loess_case("Prestige", "prestige ~ income + education", span = 1.5, weighted = TRUE),
    loess_case("Prestige", "prestige ~ income + education + women", robust = TRUE),
    loess_case("swiss", "Fertility ~ Agriculture + Examination + Education + Catholic", span = 0.9)
  ),
  plugin = list(
    plugin_case("mcycle", "times", "accel"),
    plugin_case("cars", "speed", "dist"),
    plugin_case("faithful", "waiting", "eruptions"),
    plugin_case("Wage", "age", "wage")
  )
), "tests/reference/curves.json", auto_unbox = TRUE, digits = I(13))
