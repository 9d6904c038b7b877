# glmnet, lm.ridge and pls on public data. Run from the project's root.
suppressPackageStartupMessages({ library(glmnet); library(pls) })
read <- function(name) {
  path <- file.path(c("examples", "tests/data"), paste0(name, ".csv"))
  na.omit(read.csv(path[file.exists(path)][1], stringsAsFactors = TRUE))
}
prepared <- function(data, formula, rows = NULL) {
  d <- read(data)
  if (!is.null(rows)) d <- d[seq_len(rows), ]
  list(d = d, x = model.matrix(as.formula(formula), d)[, -1], y = model.response(model.frame(as.formula(formula), d)),
       folds = (seq_len(nrow(d)) - 1) %% 5 + 1)
}
shown <- c(1, 10, 30, 60, 100)
net <- function(data, formula, mix, rows = NULL, weights = NULL, factors = NULL, intercept = TRUE) {
  p <- prepared(data, formula, rows)
  options <- list(p$x, p$y, alpha = mix, intercept = intercept, control = list(thresh = 1e-22, maxit = 1e8),
                  weights = if (is.null(weights)) rep(1, nrow(p$x)) else p$d[[weights]],
                  penalty.factor = if (is.null(factors)) rep(1, ncol(p$x)) else factors)
  own <- do.call(glmnet, options)$lambda
  penalties <- own[1] * (own[2] / own[1])^(0:99)  # glmnet stops its own path early
  cv <- do.call(cv.glmnet, c(options, list(lambda = penalties, foldid = p$folds)))
  list(data = data, formula = formula, rows = rows,
       options = list(mix = mix, weights = weights, penalty_factors = factors, intercept = intercept),
       places = shown - 1, penalties = penalties[shown], coef = t(unname(as.matrix(coef(cv$glmnet.fit))))[shown, ],
       error = cv$cvm, std_error = cv$cvsd[shown], nonzero = unname(cv$nzero[shown[-1]]), min = cv$lambda.min, `1se` = cv$lambda.1se)
}
wide <- "mpg ~ (disp + hp + drat + wt + qsec + carb + cyl + gear)^2"
nets <- list(
  net("Hitters", "Salary ~ .", 1), net("Hitters", "Salary ~ .", 0.3), net("Hitters", "Salary ~ .", 0),
  net("longley", "Employed ~ .", 1), net("Boston", "medv ~ . - rad", 0.5, weights = "rad"),
  net("swiss", "Fertility ~ .", 0.7, factors = c(0, 1, 2, 1, 0.5)), net("swiss", "Fertility ~ .", 0.5, intercept = FALSE),
  net("mtcars", wide, 1, rows = 30), net("mtcars", wide, 0.2, rows = 30, weights = "gear"))

ridge <- function(data, formula) {
  p <- prepared(data, formula)
  n <- nrow(p$x)
  fit <- function(k) MASS::lm.ridge(p$y ~ p$x, lambda = n * k)
  ks <- c(0.001, 0.05, 2)
  list(data = data, formula = formula, ks = ks, coef = unname(coef(fit(ks))), modified_hkb = fit(0)$kHKB / n,
       gcv = exp(optimize(function(at) fit(exp(at))$GCV, c(-12, 0), tol = 1e-9)$minimum))
}
components <- function(data, formula, rows = NULL, most) {
  p <- prepared(data, formula, rows)
  fit <- pcr(p$y ~ p$x, ncomp = most, scale = TRUE, validation = "CV", segments = split(seq_along(p$y), p$folds))
  list(data = data, formula = formula, rows = rows, error = drop(fit$validation$PRESS) / length(p$y),
       shares = unname(cumsum(explvar(fit))) / 100, slopes = unname(drop(coef(fit, ncomp = 3)) / fit$scale),
       fitted = head(unname(fitted(fit)[, 1, 3])))
}
jsonlite::write_json(list(
  nets = nets,
  ridge = list(ridge("cement", "y ~ ."), ridge("longley", "Employed ~ ."), ridge("Hitters", "Salary ~ .")),
  pcr = list(components("cement", "y ~ .", most = 4), components("Hitters", "Salary ~ .", most = 19), components("mtcars", wide, 30, 20))
), "tests/reference/shrinkage.json", auto_unbox = TRUE, digits = I(12), null = "null")
