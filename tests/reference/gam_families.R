# Expected values for test_gam_families.py. Run from this directory: Rscript gam_families.R
suppressMessages({library(mgcv); library(jsonlite)})
set.seed(1)
n <- 240
d <- data.frame(x = round(runif(n), 3), z = round(runif(n), 3), u = round(rnorm(n), 2),
                g = factor(sample(letters[1:3], n, TRUE)), id = rep(1:30, each = 8))
eta <- with(d, sin(5 * x) + 2 * (z - 0.5)^2 + 0.2 * u + 0.4 * (g == "b"))
d$normal <- round(3 + eta + rnorm(n, 0, 0.2 + 0.4 * d$x) + rnorm(30, 0, 0.2)[d$id], 3)
d$event <- rbinom(n, 1, pnorm(eta - 0.4))
d$successes <- rbinom(n, 12, plogis(eta - 0.5 + rnorm(n, 0, 0.5)))
d$count <- rnbinom(n, size = 3, mu = exp(1 + eta))
d$level <- rpois(n, 8 + 3 * eta)
d$positive <- round(rgamma(n, 12, 12 / (3 + eta)), 3)
d$claims <- round(rTweedie(exp(eta), 1.4, 1.2), 3)

terms <- "~ g + u + s(x, bs='cr', k=10) + s(z, bs='cr', k=6)"
control <- list(newton = list(conv.tol = 1e-10), epsilon = 1e-11)
fit_model <- function(formula, family, method = "REML", gamma = 1) {
  gam(as.formula(formula), family, d, method = method, gamma = gamma, control = control)
}
describe <- function(response, family, options, ...) {
  formula <- paste(response, terms)
  fit <- fit_model(formula, family, ...)
  tests <- summary(fit)
  link <- predict(fit, d[1:12, ], se.fit = TRUE)
  list(formula = formula, options = options, eta = link$fit, eta_se = link$se.fit,
       coef = coef(fit)[1:4], covariance = vcov(fit)[1:4, 1:4], edf = tests$edf, scale = fit$sig2,
       sandwich = vcov(fit, sandwich = TRUE)[1:4, 1:4], deviance = deviance(fit),
       null_deviance = fit$null.deviance, aic = AIC(fit), log_likelihood = c(logLik(fit)),
       smooth_p = tests$s.pv,
       term_p = tests$pTerms.pv, theta = if (!is.null(fit$family$n.theta)) fit$family$getTheta(TRUE))
}
case <- function(response, family, name, ...) {
  describe(response, family, list(family = name, link = sub("1/mu^2", "inverse_squared", family$link, fixed = TRUE), ...))
}
cases <- list(
  gaussian = case("normal", gaussian(), "gaussian"),
  gaussian_log = case("normal", gaussian("log"), "gaussian"),
  logit = case("event", binomial(), "binomial"),
  probit = case("event", binomial("probit"), "binomial"),
  cloglog = case("event", binomial("cloglog"), "binomial"),
  cauchit = case("cbind(successes, 12 - successes)", binomial("cauchit"), "binomial"),
  quasibinomial = case("cbind(successes, 12 - successes)", quasibinomial(), "quasibinomial"),
  poisson_identity = case("level", poisson("identity"), "poisson"),
  poisson_sqrt = case("level", poisson("sqrt"), "poisson"),
  quasipoisson = case("count", quasipoisson(), "quasipoisson"),
  gamma_identity = case("positive", Gamma("identity"), "gamma"),
  inverse_gaussian = case("positive", inverse.gaussian(), "inverse_gaussian"),
  inverse_gaussian_log = case("positive", inverse.gaussian("log"), "inverse_gaussian"),
  fixed_theta = case("count", negbin(2), "negative_binomial", theta = 2),
  estimated_theta = case("count", nb(), "negative_binomial"),
  tweedie = case("claims", Tweedie(1.4, "log"), "tweedie", power = 1.4),
  inflated_reml = describe("normal", gaussian(), list(gamma = 2), gamma = 2),
  inflated_gcv = describe("normal", gaussian(), list(gamma = 1.4, method = "gcv"), "GCV.Cp", 1.4),
  inflated_poisson = describe("count", poisson(), list(family = "poisson", gamma = 3), gamma = 3),
  inflated_ubre = describe("event", binomial(), list(family = "binomial", gamma = 1.4, method = "gcv"),
                           "GCV.Cp", 1.4)
)

compare <- function(response, family, test) {
  formulas <- paste(response, c("~ g + u + z + s(x, bs='cr', k=10)", terms))
  table <- anova(fit_model(formulas[1], family), fit_model(formulas[2], family), test = test)
  list(formulas = formulas, family = family$family, df_residual = table[[1]], df = table$Df[2],
       deviance = table$Deviance[2], p_value = table[2, ncol(table)])
}
nested <- list(compare("normal", gaussian(), "F"), compare("successes", poisson(), "Chisq"))

# The cluster sandwich, with the bias term of mgcv's own sandwich.
fit <- fit_model(paste("normal", terms), gaussian())
scores <- rowsum(model.matrix(fit) * residuals(fit, "response") / fit$sig2, d$id)
correction <- 30 / 29 * (n - 1) / (n - sum(fit$edf))
clustered <- correction * fit$Vp %*% crossprod(scores) %*% fit$Vp + fit$Vp - fit$Ve
x <- model.matrix(fit)[1:12, ]
write_json(list(data = d, cases = cases, nested = nested, clustered = clustered[1:4, 1:4],
                clustered_se = sqrt(rowSums(x %*% clustered * x))),
           "gam_families.json", digits = I(9), auto_unbox = TRUE, dataframe = "columns", null = "null")
