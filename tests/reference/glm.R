# Writes glm.json. Run it from the repository's root.
library(MASS)
library(sandwich)
tight <- glm.control(epsilon = 1e-14, maxit = 500)
read_data <- function(name) read.csv(sprintf("tests/data/%s.csv", name), stringsAsFactors = TRUE)

add_case <- function(cases, data, formula, family, link, ..., start = NULL) {
  options <- list(family = family, link = link, ...)
  rows <- read_data(data)
  rows$.weights <- if (is.null(options$weights)) 1 else rows[[options$weights]]
  r_link <- if (link == "inverse_squared") "1/mu^2" else link
  r_family <- switch(family,
    gamma = Gamma(r_link),
    inverse_gaussian = inverse.gaussian(r_link),
    negative_binomial = negative.binomial(c(options$theta, 1)[1], link = r_link),
    tweedie = mgcv::Tweedie(options$power, link = "log"),
    do.call(family, list(r_link))
  )
  arguments <- list(as.formula(formula), data = rows, weights = rows$.weights, control = tight)
  if (family == "negative_binomial" && is.null(options$theta)) {
    fit <- do.call(glm.nb, c(arguments, link = link))
  } else {
    fit <- do.call(glm, c(arguments, list(family = r_family, start = start)))
    # R's covariance has the weights of the last iteration but one.
    fit <- do.call(glm, c(arguments, list(family = r_family, start = coef(fit))))
  }
  dispersion <- if (family == "negative_binomial") 1 else summary(fit)$dispersion
  table <- summary(fit, dispersion = if (family == "negative_binomial") 1)$coefficients
  predicted <- predict(fit, rows[1:3, ], type = "response", se.fit = TRUE, dispersion = dispersion)
  c(cases, list(list(
    data = data, formula = formula, options = options, estimate = unname(table[, 1]),
    std_error = unname(table[, 2]), p_value = unname(table[, 4]), hc0 = unname(sqrt(diag(sandwich(fit)))),
    deviance = deviance(fit), null_deviance = fit$null.deviance, dispersion = dispersion,
    log_likelihood = if (family != "tweedie") as.numeric(logLik(fit)),
    theta = fit$theta, theta_std_error = fit$SE.theta,
    fitted = unname(predicted$fit), fitted_std_error = unname(predicted$se.fit)
  )))
}

cases <- list()
for (link in c("logit", "probit", "cloglog", "cauchit")) {
  cases <- add_case(cases, "Pima.tr", "type ~ npreg + glu + bmi + ped", "binomial", link)
  cases <- add_case(cases, "Insurance", "cbind(Claims, Holders - Claims) ~ I(Group == '<1l') + I(Age == '>35')", "binomial", link)
}
low <- "low ~ smoke + factor(race) + ht"
cases <- add_case(cases, "birthwt", low, "binomial", "log", start = c(-1.5, 0, 0, 0, 0))
cases <- add_case(cases, "birthwt", low, "binomial", "identity", start = c(0.3, 0, 0, 0, 0))
cases <- add_case(cases, "birthwt", "low ~ age * smoke + lwt - 1", "binomial", "logit")
cases <- add_case(cases, "birthwt", low, "binomial", "logit", weights = "race")
for (family in c("binomial", "quasibinomial")) {
  cases <- add_case(cases, "Insurance", "I(Claims / Holders) ~ I(Age == '>35')", family, "logit", weights = "Holders")
}
cases <- add_case(cases, "Insurance", "cbind(Claims, Holders - Claims) ~ I(Age == '>35')", "binomial", "logit", weights = "District")
claims <- "Claims ~ factor(District) + I(Group == '<1l') + offset(log(Holders))"
days <- "Days ~ Eth + Sex + Age + Lrn"
for (family in c("poisson", "quasipoisson", "negative_binomial")) {
  cases <- add_case(cases, "Insurance", claims, family, "log")
  cases <- add_case(cases, "quine", days, family, "log")
  cases <- add_case(cases, "quakes", "stations ~ mag + depth", family, "sqrt")
}
cases <- add_case(cases, "quine", days, "poisson", "identity", start = c(16, rep(0, 6)))
cases <- add_case(cases, "quakes", "stations ~ mag + depth", "poisson", "identity", start = c(33, 0, 0))
cases <- add_case(cases, "quine", days, "negative_binomial", "log", theta = 2)
cases <- add_case(cases, "birthwt", "ftv ~ age + lwt", "poisson", "log", weights = "race")
cases <- add_case(cases, "birthwt", "ftv ~ age + lwt", "negative_binomial", "log", weights = "race")
for (power in c(1.2, 1.7)) cases <- add_case(cases, "quine", days, "tweedie", "log", power = power)
for (link in c("identity", "log", "inverse")) {
  for (family in c("gaussian", "gamma", "inverse_gaussian")) {
    cases <- add_case(cases, "mtcars", "mpg ~ wt + hp", family, link)
  }
}
cases <- add_case(cases, "mtcars", "mpg ~ wt + hp", "inverse_gaussian", "inverse_squared")
cases <- add_case(cases, "mtcars", "mpg ~ wt + hp", "gaussian", "log", weights = "cyl")
cases <- add_case(cases, "Wage", "wage ~ poly(age, 3) + education", "gamma", "log")
jsonlite::write_json(cases, "tests/reference/glm.json", digits = NA, auto_unbox = TRUE, null = "null", na = "null")
