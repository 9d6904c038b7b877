# nls on public data, with the data sets that only these tests use. Run from the project's root.
write_data <- function(directory, name, table) {
  write.csv(table, file.path(directory, paste0(name, ".csv")), row.names = FALSE, quote = FALSE)
}
write_data("examples", "Puromycin", Puromycin)
write_data("tests/data", "DNase", subset(as.data.frame(DNase), Run == 1, c(conc, density)))
write_data("tests/data", "Loblolly", as.data.frame(Loblolly)[c("height", "age")])
write_data("tests/data", "wtloss", MASS::wtloss)
read_data <- function(name) {
  path <- file.path(c("examples", "tests/data"), paste0(name, ".csv"))
  read.csv(path[file.exists(path)][1])
}

# nls stops at a relative offset of 1e-5 and differentiates numerically, so its solution is refined
# with central differences and the smallest tolerance at which it still converges.
fit_nls <- function(data, formula, start = NULL, weights = NULL, refine = TRUE) {
  d <- read_data(data)
  arguments <- c(list(as.formula(formula), d), if (!is.null(weights)) list(weights = d[[weights]]))
  fit <- do.call(nls, c(arguments, if (!is.null(start)) list(start = start)))
  if (refine) for (tol in 10^(-6:-10)) {
    control <- nls.control(tol = tol, nDcentral = TRUE, maxiter = 500)
    refined <- try(do.call(nls, c(arguments, list(start = coef(fit), control = control))), TRUE)
    if (!inherits(refined, "try-error")) fit <- refined
  }
  fit
}
# confint interpolates the profile, to as few as one digit. Its limits are refined by refitting.
find_profile_limits <- function(fit, data, formula, start, weights) {
  traces <- profile(fit_nls(data, formula, start, weights, refine = FALSE), delta.t = 0.2)
  limits <- rbind(confint(traces))
  d <- read_data(data)
  w <- if (is.null(weights)) rep(1, nrow(d)) else d[[weights]]
  target <- deviance(fit) + sigma(fit)^2 * qf(0.95, 1, df.residual(fit))
  if (length(coef(fit)) > 1) for (index in seq_along(coef(fit))) for (side in 1:2) {
    values <- traces[[index]]$par.vals
    nearest <- values[which.min(abs(values[, index] - limits[index, side])), ]
    compute_excess <- function(value) {
      fixed <- do.call(substitute, list(str2lang(formula), setNames(list(value), names(nearest)[index])))
      deviance(do.call(nls, list(as.formula(fixed), d, as.list(nearest[-index]), weights = w))) - target
    }
    bracket <- sort(limits[index, side] * c(0.999, 1.001))
    limits[index, side] <- uniroot(compute_excess, bracket, extendInt = "yes", tol = 1e-13)$root
  }
  limits
}
summarize_fit <- function(data, formula, start = NULL, weights = NULL) {
  fit <- fit_nls(data, formula, start, weights)
  rows <- fit$m$gradient() / if (is.null(weights)) 1 else sqrt(weights(fit))
  profile <- find_profile_limits(fit, data, formula, start, weights)
  list(data = data, formula = formula, start = start, weights = weights, terms = names(coef(fit)),
       table = unname(coef(summary(fit))), covariance = unname(vcov(fit)), sigma = sigma(fit),
       df_residual = df.residual(fit), log_likelihood = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
       fitted = head(c(fitted(fit))), std_error = head(sqrt(rowSums(rows %*% vcov(fit) * rows))),
       profile = unname(profile))
}
shifted <- "rate ~ (Vm + dV * (state == 'treated')) * conc / (K + conc)"
fits <- list(
  summarize_fit("Puromycin", "rate ~ SSmicmen(conc, Vm, K)"),
  summarize_fit("Puromycin", "rate ~ Vm * conc / (K + conc)", list(K = 0.1, Vm = 200), "conc"),
  summarize_fit("Puromycin", shifted, list(Vm = 160, dV = 40, K = 0.05)),
  summarize_fit("DNase", "density ~ SSlogis(log(conc), Asym, xmid, scal)"),
  summarize_fit("DNase", "density ~ SSfpl(log(conc), A, B, xmid, scal)"),
  summarize_fit("DNase", "density ~ SSfpl(-log(conc), A, B, xmid, scal)"),
  summarize_fit("DNase", "density ~ SSlogis(-log(conc), Asym, xmid, scal)"),
  summarize_fit("DNase", "density ~ SSgompertz(log(conc), Asym, b2, b3)"),
  summarize_fit("Loblolly", "height ~ SSasymp(age, Asym, R0, lrc)"),
  summarize_fit("wtloss", "Weight ~ SSasymp(Days, Asym, R0, lrc)"),
  summarize_fit("wtloss", "Weight ~ b0 + b1 * 2^(-Days / th)", list(b0 = 90, b1 = 95, th = 120)),
  summarize_fit("trees", "Volume ~ a * Girth^b * Height^c", list(a = 0.002, b = 2, c = 1)),
  summarize_fit("airquality", "log(Ozone) ~ a + b * exp(-k * Wind)", list(a = 2, b = 3, k = 0.1)),
  summarize_fit("nottem", "temp ~ m + a * cos(2 * pi * (month - p) / 12)", list(m = 50, a = 10, p = 7))
)

nested <- list(
  list(formula = "rate ~ Vm * conc / (K + conc)", start = list(Vm = 200, K = 0.05)),
  list(formula = shifted, start = list(Vm = 160, dV = 40, K = 0.05)))
table <- do.call(anova, lapply(nested, function(m) fit_nls("Puromycin", m$formula, m$start)))
# The fit with the active bound Vm <= 180.
bounded <- summarize_fit("Puromycin", "rate ~ 180 * conc / (K + conc)", list(K = 0.05))
jsonlite::write_json(
  list(fits = fits, nested = list(models = nested, table = unname(as.matrix(table))), bounded = bounded),
  "tests/reference/nonlinear.json", auto_unbox = TRUE, digits = I(13), null = "null", na = "null")
