# Additive models by mgcv::gam and glm. Run from the checkout's root: Rscript tests/reference/gam.R
suppressMessages(library(mgcv))
invisible(Sys.setlocale("LC_COLLATE", "C"))

read <- function(name) {
  path <- file.path("examples", paste0(name, ".csv"))
  if (!file.exists(path)) path <- file.path("tests", "data", paste0(name, ".csv"))
  d <- read.csv(path, stringsAsFactors = TRUE)
  for (column in intersect(c("Chick", "Diet", "District"), names(d))) d[[column]] <- factor(d[[column]])
  d
}

families <- list(gaussian = gaussian(), binomial = binomial(), poisson = poisson(),
                 gamma = Gamma(), "gamma log" = Gamma("log"))

case <- function(data, formula, family = "gaussian", weights = NULL, method = "reml",
                 select = FALSE, knots = NULL) {
  d <- read(data)
  d$.w <- if (is.null(weights)) 1 else d[[weights]]
  fit <- gam(as.formula(formula), families[[family]], d, weights = .w, select = select, knots = knots,
             method = if (method == "reml") "REML" else "GCV.Cp",
             # By default mgcv stops early enough to move a flat term's statistic by 3%.
             control = list(newton = list(conv.tol = if (family == "gaussian") 1e-8 else 1e-7)))
  fit_summary <- summary(fit)
  # At most 60 rows of each fit are kept.
  at <- unique(round(seq(1, nobs(fit), length.out = 60)))
  predicted <- predict(fit, type = "response", se.fit = TRUE)
  result <- list(
    data = data, formula = formula, family = family, weights = weights, method = method,
    select = select, knots = knots, at = at - 1, sd = sd(fitted(fit)),
    fitted = signif(as.vector(predicted$fit[at]), 7), std_error = signif(as.vector(predicted$se.fit[at]), 5),
    coef = I(unname(fit_summary$p.table[, 1])), coef_std_error = I(unname(fit_summary$p.table[, 2])),
    edf = sum(fit$edf), scale = fit$sig2, deviance_explained = fit_summary$dev.expl, aic = AIC(fit),
    log_likelihood = as.numeric(logLik(fit))
  )
  if (length(fit$smooth)) {
    result$smooths <- unname(fit_summary$s.table)
    result$concurvity <- unname(t(concurvity(fit)[, -1, drop = FALSE]))
    terms <- predict(fit, type = "terms", se.fit = TRUE)
    first <- fit$smooth[[1]]$label
    result$effect <- unname(cbind(terms$fit[at, first], terms$se.fit[at, first])[1:10, ])
  }
  Filter(Negate(is.null), result)
}

cases <- list(
  cr = case("mcycle", "accel ~ s(times, bs='cr', k=20)"),
  ps = case("mcycle", "accel ~ s(times, bs='ps', k=15)"),
  ps_orders = case("mcycle", "accel ~ s(times, bs='ps', k=15, m=c(1, 1))"),
  tp = case("mcycle", "accel ~ s(times, bs='tp', k=12)"),
  ts = case("Boston", "medv ~ s(age, bs='ts', k=10) + s(lstat, rm, bs='ts', k=15)"),
  cc = case("nottem", "temp ~ s(month, bs='cc', k=8) + s(year, bs='cr', k=10)"),
  cc_period = case("nottem", "temp ~ s(month, bs='cc', k=10)", knots = list(month = c(0.5, 12.5))),
  missing = case("airquality", "log(Ozone) ~ s(Solar.R, bs='cr', k=10) + s(Wind, bs='cr', k=10) + s(Temp, bs='cr', k=10)"),
  ordinary = case("Wage", "wage ~ s(age, bs='cr', k=10) + s(year, bs='cr', k=5) + education"),
  by_factor = case("Wage", "wage ~ jobclass + s(age, bs='cr', k=8, by=jobclass)"),
  by_number = case("Boston", "medv ~ s(lstat, bs='cr', k=10) + s(dis, bs='cr', k=8, by=rm)"),
  weights = case("Prestige", "prestige ~ s(log(income), bs='tp', k=8) + s(education, bs='ps', k=8) + women", weights = "census"),
  surface = case("quakes", "depth ~ s(long, lat, k=40)"),
  te = case("Boston", "log(medv) ~ te(lstat, rm, k=c(5, 6)) + s(crim, bs='cr', k=6)"),
  te_mixed = case("airquality", "Ozone ~ te(Wind, Temp, bs=c('ps', 'tp'), k=5)"),
  te_three = case("airquality", "log(Ozone) ~ te(Wind, Temp, Solar.R, k=3)"),
  te_by = case("Salaries", "salary ~ discipline + te(yrs.since.phd, yrs.service, k=4, by=discipline)"),
  ti = case("Boston", "medv ~ s(lstat, bs='cr', k=8) + s(rm, bs='cr', k=8) + ti(lstat, rm, k=5)"),
  ti_ps = case("Boston", "medv ~ ti(lstat, bs='ps', k=6) + ti(dis, k=6) + ti(lstat, dis, bs=c('ps', 'cr'), k=5)"),
  re = case("ChickWeight", "weight ~ s(Time, bs='cr', k=6) + Diet + s(Chick, bs='re')"),
  re_slopes = case("ChickWeight", "weight ~ s(Time, bs='cr', k=6) + s(Chick, bs='re') + s(Time, Chick, bs='re')"),
  fixed = case("mcycle", "accel ~ s(times, bs='cr', k=9, fx=TRUE)"),
  sp = case("Boston", "medv ~ s(lstat, bs='cr', k=8, sp=30) + s(rm, bs='tp', k=8, sp=0.1) + s(dis, bs='ps', k=8)"),
  sp_tensor = case("Boston", "medv ~ te(lstat, rm, k=5, sp=c(2, -1)) + ti(dis, nox, k=4, sp=c(1, 5))"),
  sp_levels = case("ChickWeight", "weight ~ s(Time, bs='cr', k=6, by=Diet, sp=40) + Diet + s(Chick, bs='re', sp=3)", "gamma log"),
  select = case("Boston", "medv ~ s(lstat, bs='cr', k=8) + s(age, bs='cr', k=8) + s(zn, bs='tp', k=6) + s(ptratio, bs='ps', k=6)", select = TRUE),
  select_te = case("airquality", "log(Ozone) ~ te(Wind, Temp, k=4) + s(Day, bs='cr', k=6)", select = TRUE),
  gcv = case("airquality", "Ozone ~ s(Wind, bs='cr', k=8) + s(Temp, bs='cr', k=8)", method = "gcv"),
  binomial = case("Pima.tr", "type ~ s(glu, bs='cr', k=8) + s(age, bs='cr', k=8) + s(bmi, bs='cr', k=8) + ped", "binomial"),
  binomial_rare = case("Wage", "I(wage > 250) ~ s(age, bs='tp', k=8) + jobclass", "binomial"),
  binomial_te = case("birthwt", "low ~ te(age, lwt, k=4) + smoke", "binomial"),
  binomial_counts = case("Insurance", "cbind(Claims, Holders - Claims) ~ s(log(Holders), bs='cr', k=6) + Group + s(District, bs='re')", "binomial"),
  binomial_gcv = case("Pima.tr", "type ~ s(age, bs='cr', k=6) + glu", "binomial", method = "gcv"),
  poisson = case("quakes", "stations ~ s(mag, bs='cr', k=8) + s(depth, bs='ps', k=10) + s(long, lat, k=20)", "poisson"),
  poisson_offset = case("Insurance", "Claims ~ offset(log(Holders)) + Group + s(Age, bs='re') + s(District, bs='re')", "poisson"),
  gamma = case("airquality", "Ozone ~ s(Wind, bs='cr', k=8) + s(Temp, bs='cr', k=8)", "gamma"),
  gamma_log = case("trees", "Volume ~ s(Girth, bs='cr', k=6) + s(Height, bs='cr', k=6)", "gamma log"),
  gamma_log_wide = case("Boston", "crim ~ s(dis, bs='cr', k=10) + s(lstat, bs='tp', k=8)", "gamma log"),
  # A step on the quadratic model diverges here, as crim is so skewed.
  gamma_astray = case("Boston", "crim ~ s(tax, bs='ps', k=8) + s(lstat, bs='cr', k=8)", "gamma log"),
  # Another minimum of the criterion is lower, but only by 2.2.
  two_minima = case("iris", "Sepal.Width ~ s(Petal.Width, bs='tp', k=6) + s(Petal.Length, bs='cr', k=6)"),
  gamma_weights = case("airquality", "Ozone ~ s(Wind, bs='ps', k=8) + s(Temp, bs='cr', k=8)", "gamma log", weights = "Month")
)

fit_glm_case <- function(data, formula, family) {
  fit <- glm(as.formula(formula), families[[family]], read(data), control = list(epsilon = 1e-14, maxit = 50))
  fit_summary <- summary(fit)
  list(data = data, formula = formula, family = family, table = unname(coef(fit_summary)), aic = AIC(fit),
       deviance = deviance(fit), null_deviance = fit$null.deviance, scale = fit_summary$dispersion)
}

glms <- list(
  gaussian = fit_glm_case("Salaries", "salary ~ rank * yrs.service + discipline", "gaussian"),
  binomial = fit_glm_case("Pima.tr", "type ~ glu + poly(age, 2) + bmi", "binomial"),
  counts = fit_glm_case("Insurance", "cbind(Claims, Holders - Claims) ~ District + Group", "binomial"),
  poisson = fit_glm_case("Insurance", "Claims ~ District + Group + Age + offset(log(Holders))", "poisson"),
  no_intercept = fit_glm_case("quine", "Days ~ 0 + Age + Eth", "poisson"),
  gamma = fit_glm_case("trees", "Volume ~ log(Girth) + Height", "gamma"),
  gamma_log = fit_glm_case("trees", "Volume ~ log(Girth) + log(Height)", "gamma log")
)

jsonlite::write_json(list(gam = cases, glm = glms), "tests/reference/gam.json", auto_unbox = TRUE, digits = I(11))
