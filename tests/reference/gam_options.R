# Smooth options, random effects and weighted likelihoods, by mgcv::gam and glm.
# Run from the repository root: Rscript tests/reference/gam_options.R
suppressMessages(library(mgcv))

cars <- read.csv("examples/cars.csv")
chicks <- read.csv("tests/data/ChickWeight.csv")
chicks <- transform(chicks, Chick = factor(Chick), Diet = factor(Diet), o = ordered(Diet))

fit_gam <- function(formula, data, ...) {
  gam(formula, data = data, method = "REML", control = list(newton = list(conv.tol = 1e-8)), ...)
}
predict_vector <- function(...) as.vector(predict(..., type = "response"))
rows <- seq(1, nrow(chicks), by = 17)

summarize_chick_fit <- function(formula, ...) {
  fit <- fit_gam(formula, chicks, ...)
  labels <- sapply(fit$smooth, function(smooth) smooth$label)
  list(
    fitted = predict_vector(fit)[rows], edf = I(unname(summary(fit)$edf)), coef = I(unname(summary(fit)$p.coeff)),
    without_first = predict_vector(fit, exclude = labels[1])[rows],
    without_last = predict_vector(fit, exclude = labels[length(labels)])[rows],
    without_all = predict_vector(fit, exclude = labels)[rows]
  )
}

summarize_glm <- function(fit) list(coef = unname(coef(fit)), std_error = unname(sqrt(diag(vcov(fit)))), aic = AIC(fit))
small <- data.frame(x = 0:3, count = c(1, 3, 4, 9), exposure = c(10, 20, 15, 30), w = c(1, 2, 3, 1))
fit_glm <- function(formula, family, ...) {
  call <- substitute(glm(formula, family, small, control = list(epsilon = 1e-13), ...))
  summarize_glm(eval(call))
}

intercepts <- fit_gam(weight ~ Time + s(Chick, bs = "re"), chicks)
new_chick <- data.frame(Time = 10, Chick = chicks$Chick[1])
population <- predict(intercepts, new_chick, exclude = "s(Chick)", se.fit = TRUE)

results <- list(
  rows = rows - 1,
  penalty_order = lapply(c(1, 3), function(m) {
    list(m = m, fitted = predict_vector(fit_gam(dist ~ s(speed, m = m), cars), data.frame(speed = c(5, 15, 25, 40))))
  }),
  ordered = summarize_chick_fit(weight ~ Diet + s(Time, bs = "cr", k = 6) + s(Time, bs = "cr", k = 6, by = o)),
  ordered_only = summarize_chick_fit(weight ~ Time + s(Time, bs = "tp", k = 6, m = 1, by = o), family = poisson),
  slopes = summarize_chick_fit(weight ~ Time + s(Chick, bs = "re") + s(Time, Chick, bs = "re")),
  slopes_only = summarize_chick_fit(weight ~ Time + s(Time, Chick, bs = "re")),
  curve_and_intercepts = summarize_chick_fit(weight ~ s(Time, bs = "cr", k = 6) + s(Chick, bs = "re"), family = poisson),
  population = list(fitted = as.vector(population$fit), std_error = as.vector(population$se.fit),
                    std_devs = unname(sqrt(intercepts$sig2 * c(intercepts$smooth[[1]]$S.scale / intercepts$sp, 1)))),
  equal_exposures = fit_glm(count ~ x, poisson),
  exposures = fit_glm(count ~ x + offset(log(exposure)), poisson),
  frequencies = fit_glm(count ~ x, poisson, weights = w),
  weighted_trials = fit_glm(cbind(count, 10 - count) ~ x, binomial, weights = w),
  many_trials = fit_glm(cbind(count, 1e10 - count) ~ x, binomial)
)
jsonlite::write_json(results, "tests/reference/gam_options.json", auto_unbox = TRUE, digits = I(10))
