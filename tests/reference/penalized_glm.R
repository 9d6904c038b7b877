# Writes penalized_glm.json: paths and cross-validation from glmnet, and fits from pls.
# Run from the repository root: Rscript tests/reference/penalized_glm.R
library(glmnet)
library(pls)
library(jsonlite)
set.seed(18)
glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-14, mxitnr = 200)

make_data <- function(n, p) {
  x <- round((matrix(rnorm(n * p), n) + rnorm(n)) * rep(runif(p, 0.5, 3), each = n) + 2, 2)
  eta <- drop(scale(x[, 1:3]) %*% c(0.9, -0.6, 0.4))
  count <- rpois(n, exp(eta / 2))
  list(
    x = x, weights = round(runif(n, 0.5, 2), 2), offset = round(runif(n, -0.5, 0.5), 2),
    folds = rep_len(1:4, n), binomial = rbinom(n, 1, plogis(2 * eta)), poisson = count,
    gamma = round(rgamma(n, 4, 4 / exp(eta / 2)), 3), tweedie = round(rgamma(n, 2 * count, 2), 3)
  )
}
data <- list(tall = make_data(80, 6), wide = make_data(32, 45))

tweedie <- quasi(link = "log", variance = list(
  name = "mu^1.5", varfun = function(mu) mu^1.5, validmu = function(mu) all(mu > 0),
  dev.resids = function(y, mu, wt) 2 * wt * (-4 * sqrt(y) + 2 * y / sqrt(mu) + 2 * sqrt(mu)),
  initialize = expression({ n <- rep.int(1, nobs); mustart <- y + 0.1 })
))
families <- list(binomial = "binomial", poisson = "poisson", gamma = Gamma("log"), tweedie = tweedie)

fit_case <- function(shape, family, mix, has_options) {
  d <- data[[shape]]
  factors <- if (has_options) c(0, 2, rep(1, ncol(d$x) - 2)) else rep(1, ncol(d$x))
  arguments <- list(
    x = d$x, y = d[[family]], family = families[[family]], alpha = mix, penalty.factor = factors,
    weights = if (has_options) d$weights, offset = if (has_options) d$offset,
    control = list(thresh = 1e-22, maxit = 1e8)
  )
  lambda_max <- do.call(glmnet, c(arguments, nlambda = 3, lambda.min.ratio = 0.5))$lambda[1]
  penalties <- lambda_max * (if (mix) 0.9 else 0.01) * 0.6^(0:6)
  cv <- do.call(cv.glmnet, c(arguments, list(lambda = penalties, foldid = d$folds)))
  list(
    shape = shape, family = family, mix = mix, has_options = has_options, lambda_max = lambda_max,
    penalties = penalties, coef = t(as.matrix(coef(cv$glmnet.fit))), error = cv$cvm,
    std_error = cv$cvsd, min = cv$lambda.min, one_se = cv$lambda.1se,
    deviance = deviance(cv$glmnet.fit), null_deviance = cv$glmnet.fit$nulldev
  )
}
cases <- list()
for (shape in names(data)) for (family in names(families)) {
  cases <- c(cases, list(fit_case(shape, family, 1, FALSE), fit_case(shape, family, 0.4, TRUE)))
  if (family == "binomial") cases <- c(cases, list(fit_case(shape, family, 0, TRUE)))
}

fit_pls <- function(d) {
  segments <- split(seq_along(d$folds), d$folds)
  fit <- plsr(d$gamma ~ d$x, 6, scale = TRUE, validation = "CV", segments = segments)
  list(
    fitted = t(fitted(fit)[, 1, ]), error = drop(fit$validation$PRESS) / nrow(d$x),
    variance = cumsum(fit$Xvar) / fit$Xtotvar
  )
}
write_json(list(data = data, cases = cases, pls = lapply(data, fit_pls)),
           "tests/reference/penalized_glm.json", auto_unbox = TRUE, digits = I(11))
