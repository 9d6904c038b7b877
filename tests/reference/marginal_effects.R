# Writes marginal_effects.json. Run it from the repository's root.
library(emmeans)
library(marginaleffects)
invisible(Sys.setlocale("LC_COLLATE", "C"))
tight <- glm.control(epsilon = 1e-14, maxit = 500)
cases <- list()

# `options` are the keywords of hm.glm, or NULL for hm.ols.
start_model <- function(data, formula, options = NULL, family = NULL) {
  rows <<- read.csv(sprintf("tests/data/%s.csv", data), stringsAsFactors = TRUE)
  arguments <- list(as.formula(formula), data = quote(rows))
  if (is.null(options)) {
    fit <<- do.call("lm", arguments)
  } else {
    arguments <- c(arguments, list(family = family, control = tight))
    # R's covariance has the weights of the last iteration but one.
    fit <<- do.call("glm", c(arguments, list(start = coef(do.call("glm", arguments)))))
  }
  model <<- list(data = data, formula = formula, options = options)
}
add_case <- function(method, arguments, expected) {
  cases[[length(cases) + 1]] <<- c(model, list(method = method, arguments = arguments, expected = expected))
}
from_emmeans <- function(grid, columns = 1:5, ...) {
  table <- summary(grid, infer = TRUE, ...)
  limits <- attr(table, "clNames")
  list(
    estimate = table[[attr(table, "estName")]], std_error = table$SE, p_value = table$p.value,
    lower = table[[limits[1]]], upper = table[[limits[2]]]
  )[columns]
}
# marginaleffects differentiates numerically, so its estimates are differentiated here by
# Richardson extrapolation, which is accurate enough for a tolerance of 1e-6.
from_averages <- function(compute, covariance = vcov(fit), order = NULL, is_log = FALSE) {
  estimate_at <- function(coefficients) {
    values <- compute(set_coef(fit, coefficients))$estimate
    if (is.null(order)) values else values[order]
  }
  scales <- sqrt(diag(vcov(fit)))
  jacobian <- numDeriv::jacobian(
    function(u) estimate_at(coef(fit) + u * scales), 0 * scales,
    method.args = list(eps = 0.02, r = 2)
  ) %*% diag(1 / scales)
  estimate <- estimate_at(coef(fit))
  std_error <- sqrt(diag(jacobian %*% covariance %*% t(jacobian)))
  if (is_log) list(estimate = exp(estimate), std_error = exp(estimate) * std_error)
  else list(estimate = estimate, std_error = std_error)
}
# emmeans gives a quasi-likelihood fit z tests by default, whereas summary.glm gives t tests.
get_df <- function() if (family(fit)$family %in% c("binomial", "poisson")) Inf else df.residual(fit)
# This is emtrends(regrid = "response"), with a central difference in place of its forward one.
from_trends <- function(factor, x) {
  step <- 5e-4 * sd(rows[[x]])
  grid <- regrid(ref_grid(fit, at = setNames(list(mean(rows[[x]]) + c(-step, step)), x)))
  from_emmeans(contrast(emmeans(grid, x, by = factor), list(slope = c(-1, 1) / (2 * step))), 1:2)
}
add_grid_cases <- function(factor, x, is_ratio = TRUE) {
  means <- emmeans(fit, factor, df = get_df())
  add_case("means", list(factor = factor), from_emmeans(means))
  add_case("means", list(factor = factor, scale = "response"), from_emmeans(means, type = "response"))
  add_case("contrasts", list(factor = factor), from_emmeans(pairs(means), 1:3))
  add_case("contrasts", list(factor = factor, scale = "response", adjust = "none"),
           from_emmeans(pairs(regrid(means), adjust = "none")))
  add_case("contrasts", list(factor = factor, scale = "response", ratio = TRUE, adjust = "bonferroni"),
           from_emmeans(pairs(regrid(means, "log"), adjust = "bonferroni"), type = "response"))
  if (is_ratio) add_case("contrasts", list(factor = factor, ratio = TRUE, adjust = "holm"),
                         from_emmeans(pairs(means, adjust = "holm"), type = "response"))
  add_case("contrasts", list(factor = factor, comparison = "polynomial"), from_emmeans(contrast(means, "poly")))
  add_case("contrasts", list(factor = factor, comparison = "consecutive", adjust = "holm"),
           from_emmeans(contrast(means, "consec", adjust = "holm")))
  if (!is.null(x)) add_case("slopes", list(variable = x, by = factor, scale = "response"), from_trends(factor, x))
}
add_average_cases <- function(factor, x, by, covariance = vcov(fit)) {
  add <- function(method, arguments, compute, ...) {
    add_case(method, c(arguments, average = TRUE), from_averages(compute, covariance, ...))
  }
  step <- 1e-4 * sd(rows[[x]])
  add("means", list(factor = factor), function(m) avg_predictions(m, variables = setNames(list(levels(rows[[factor]])), factor), type = "response", vcov = FALSE))
  add("slopes", list(variable = factor), function(m) avg_slopes(m, variables = factor, vcov = FALSE))
  add("slopes", list(variable = x), function(m) avg_slopes(m, variables = x, eps = step, vcov = FALSE))
  add("slopes", list(variable = x, by = by), function(m) avg_slopes(m, variables = x, by = by, eps = step, vcov = FALSE))
  add("contrasts", list(factor = factor, comparison = "control", ratio = TRUE),
      function(m) avg_comparisons(m, variables = factor, comparison = "lnratioavg", vcov = FALSE), is_log = TRUE)
}

start_model("birthwt", "low ~ age * smoke + log(lwt) + factor(race) + ptl", list(family = "binomial"), binomial())
add_grid_cases("race", "age")
add_case("slopes", list(average = TRUE), from_averages(
  function(m) avg_slopes(m, eps = 1e-3, vcov = FALSE), order = c(1, 6, 2, 4, 5, 3)
))
add_case("slopes", list(variable = "lwt", at = list(age = c(20, 30)), average = TRUE), from_averages(function(m) {
  grid <- datagrid(model = m, age = c(20, 30), grid_type = "counterfactual")
  avg_slopes(m, newdata = grid, variables = "lwt", by = "age", eps = 1e-3, vcov = FALSE)
}))
for (expression in c("-Intercept / age", "exp(smoke + 25 * `age:smoke`)")) {
  coefficients <- setNames(coef(fit), sub("[(]Intercept[)]", "Intercept", names(coef(fit))))
  names(coefficients) <- make.names(names(coefficients))
  table <- car::deltaMethod(coefficients, gsub("`age:smoke`", "age.smoke", expression), vcov. = unname(vcov(fit)))
  add_case("estimate_expression", list(expression = expression),
           list(estimate = table[[1]], std_error = table[[2]], lower = table[[3]], upper = table[[4]]))
}

for (link in c("probit", "cloglog")) {
  start_model("Salaries", "I(salary > 1e5) ~ discipline * yrs.service + sex + I(yrs.service^2)",
              list(family = "binomial", link = link), binomial(link))
  add_average_cases("discipline", "yrs.service", "sex")
}
start_model("quine", "Days ~ Age * Sex + Eth", list(family = "quasipoisson"), quasipoisson())
add_grid_cases("Age", NULL)
add_case("contrasts", list(factor = "Age", by = "Sex", comparison = list(early = c(1, 1, -1, -1) / 2)),
         from_emmeans(contrast(emmeans(fit, "Age", by = "Sex", df = get_df()), list(early = c(1, 1, -1, -1) / 2))))
start_model("Insurance", "Claims ~ Group + Age + District + offset(log(Holders))",
            list(family = "poisson", covariance = "HC0"), poisson())
add_average_cases("Group", "Holders", "Age", sandwich::vcovHC(fit, "HC0"))
start_model("Salaries", "salary ~ rank * yrs.service + discipline", list(family = "gamma"), Gamma())
add_grid_cases("rank", "yrs.service", is_ratio = FALSE)
add_average_cases("rank", "yrs.service", "discipline")

start_model("Salaries", "log(salary) ~ rank * yrs.service + discipline")
means <- emmeans(fit, "rank")
add_case("means", list(factor = "rank", scale = "original"), from_emmeans(means, type = "response"))
add_case("contrasts", list(factor = "rank", ratio = TRUE, adjust = "none"),
         from_emmeans(pairs(means, adjust = "none"), type = "response"))
add_case("slopes", list(variable = "yrs.service", scale = "original"),
         from_trends("rank", "yrs.service"))

# The exact multivariate normal and t probabilities behind Dunnett's adjustment.
add_dunnett_case <- function(factor, comparison, method) {
  contrasts <- contrast(emmeans(fit, factor), method, adjust = "none")
  table <- summary(contrasts)
  correlation <- cov2cor(vcov(contrasts))
  df <- if (is.finite(table$df[1])) table$df[1] else 0
  set.seed(1)
  p_value <- sapply(abs(table$estimate / table$SE), function(t) {
    limit <- rep(t, nrow(table))
    1 - mvtnorm::pmvt(-limit, limit, df = df, corr = correlation, algorithm = mvtnorm::GenzBretz(1e6, 1e-7))
  })
  add_case("dunnett", list(factor = factor, comparison = comparison), list(estimate = table$estimate, p_value = p_value))
}
start_model("ChickWeight", "weight ~ factor(Diet)")
add_dunnett_case("Diet", "control", "trt.vs.ctrl")
add_dunnett_case("Diet", "consecutive", "consec")
start_model("mtcars", "mpg ~ factor(carb) + wt + hp")
add_dunnett_case("carb", "control", "trt.vs.ctrl")
start_model("birthwt", "low ~ factor(pmin(ftv, 3)) + factor(race) + age", list(family = "binomial"), binomial())
add_dunnett_case("race", "control", "trt.vs.ctrl")

jsonlite::write_json(cases, "tests/reference/marginal_effects.json", digits = 12, auto_unbox = TRUE, null = "null")
