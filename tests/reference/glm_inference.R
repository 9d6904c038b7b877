# Writes glm_inference.json. Run it from the repository's root.
library(MASS)
library(car)
library(sandwich)
tight <- glm.control(epsilon = 1e-14, maxit = 500)
read_data <- function(name) read.csv(sprintf("tests/data/%s.csv", name), stringsAsFactors = TRUE)

fit_model <- function(formula, rows, options) {
  link <- if (options$link == "inverse_squared") "1/mu^2" else options$link
  weights <- if (is.null(options$weights)) rep(1, nrow(rows)) else rows[[options$weights]]
  arguments <- list(as.formula(formula), data = rows, weights = weights, control = tight)
  if (options$family == "negative_binomial") return(do.call(glm.nb, c(arguments, link = link)))
  family <- switch(options$family, gamma = Gamma(link), inverse_gaussian = inverse.gaussian(link),
    tweedie = mgcv::Tweedie(options$power, link = "log"), do.call(options$family, list(link)))
  fit <- do.call(glm, c(arguments, list(family = family)))
  # R's covariance has the weights of the last iteration but one.
  for (pass in 1:5) fit <- do.call(glm, c(arguments, list(family = family, start = coef(fit))))
  fit
}

# confint() interpolates a grid, so the limits are found here by root-finding.
profile_limits <- function(fit, column, dispersion, critical) {
  x <- model.matrix(fit)
  offset <- if (is.null(fit$offset)) 0 else fit$offset
  estimate <- coef(fit)[[column]]
  margin <- critical * sqrt(vcov(fit)[column, column])
  excess <- function(value) {
    start <- coef(fit) + (value - estimate) * vcov(fit)[, column] / vcov(fit)[column, column]
    refit <- glm.fit(x[, -column], fit$y, fit$prior.weights, start = start[-column],
                     offset = offset + value * x[, column], family = family(fit), control = tight)
    (refit$deviance - deviance(fit)) / dispersion - critical^2
  }
  sapply(c(-1, 1), function(sign) uniroot(
    excess, sort(estimate + sign * margin * c(0.3, 1.8)), tol = 1e-11 * margin)$root)
}

cases <- list()
add_case <- function(data, formula, smaller, cluster, family, link, ...) {
  options <- list(family = family, link = link, ...)
  rows <- read_data(data)
  fit <- fit_model(formula, rows, options)
  small <- fit_model(smaller, rows, options)
  is_fixed <- family %in% c("binomial", "poisson", "negative_binomial")
  dispersion <- if (is_fixed) 1 else summary(fit)$dispersion
  term_count <- length(labels(terms(fit)))
  read_tests <- function(table, statistic) list(
    statistic = head(table[[statistic]], term_count), p_value = head(table[[ncol(table)]], term_count))
  test_terms <- function(model, type) read_tests(
    Anova(model, type = type, test.statistic = if (is_fixed) "LR" else "F"),
    if (is_fixed) "LR Chisq" else 3)
  test <- if (is_fixed) "Chisq" else "F"
  sequential <- suppressWarnings(anova(fit, test = test))[-1, ]
  previous <- options(contrasts = c("contr.sum", "contr.poly"))
  type_3 <- test_terms(fit_model(formula, rows, options), 3)
  options(previous)
  nested <- if (family == "negative_binomial") anova(small, fit)[2, c("LR stat.", "Pr(Chi)")] else
    unname(anova(small, fit, test = test)[2, if (is_fixed) 4:5 else 5:6])
  last <- length(coef(fit))
  hypothesis <- linearHypothesis(fit, diag(last)[2:3, ], test = test)
  robust <- Anova(fit, test.statistic = "Wald", vcov. = vcovHC(fit, "HC3"))
  std_errors <- function(covariance) unname(sqrt(diag(covariance)))
  first_rows <- function(values) unname(head(values, 4))
  cases[[length(cases) + 1]] <<- list(
    data = data, formula = formula, smaller = smaller, cluster = cluster, options = options,
    anova = list(read_tests(sequential, if (is_fixed) "Deviance" else "F"), test_terms(fit, 2), type_3),
    nested = unname(unlist(nested)), hypothesis = c(hypothesis[2, test], hypothesis[2, ncol(hypothesis)]),
    robust_chi_square = robust$Chisq,
    std_errors = list(
      HC1 = std_errors(vcovHC(fit, "HC1")), HC2 = std_errors(vcovHC(fit, "HC2")),
      HC3 = std_errors(vcovHC(fit, "HC3")), cluster = std_errors(vcovCL(fit, rows[[cluster]], type = "HC0")),
      HAC = std_errors(NeweyWest(fit, lag = 3, prewhite = FALSE))),
    observations = lapply(list(
      leverage = hatvalues(fit), standardized = rstandard(fit), cooks_distance = cooks.distance(fit),
      studentized = if (family != "negative_binomial") rstudent(fit), dffits = dffits(fit),
      covratio = covratio(fit)), first_rows),
    dfbetas = unname(dfbetas(fit)[1, ]),
    vif = unname(as.matrix(suppressMessages(vif(fit)))[, 1]),
    profile = profile_limits(fit, last, dispersion, qt(0.975, if (is_fixed) Inf else df.residual(fit))))
}

for (link in c("logit", "probit", "cloglog")) {
  add_case("Pima.tr", "type ~ npreg + glu + bmi + ped", "type ~ glu", "npreg", "binomial", link)
  add_case("birthwt", "low ~ lwt + smoke * factor(race)", "low ~ lwt + smoke", "age", "binomial", link)
  for (family in c("binomial", "quasibinomial")) add_case(
    "Insurance", "cbind(Claims, Holders - Claims) ~ factor(District) + I(Age == '>35')",
    "cbind(Claims, Holders - Claims) ~ I(Age == '>35')", "Group", family, link)
}
for (family in c("poisson", "quasipoisson", "negative_binomial")) {
  add_case("Insurance", "Claims ~ factor(District) + I(Group == '<1l') + offset(log(Holders))",
           "Claims ~ factor(District) + offset(log(Holders))", "Age", family, "log")
  add_case("quine", "Days ~ Eth * Age + Sex", "Days ~ Eth + Age", "Age", family, "log")
  add_case("quakes", "stations ~ mag + depth", "stations ~ mag", "mag", family, "sqrt")
}
add_case("birthwt", "ftv ~ age + lwt", "ftv ~ age", "age", "poisson", "log", weights = "race")
add_case("quine", "Days ~ Eth * Sex", "Days ~ Eth", "Age", "tweedie", "log", power = 1.5)
for (link in c("identity", "log", "inverse"))
  for (family in c("gaussian", "gamma", "inverse_gaussian"))
    add_case("mtcars", "mpg ~ wt + hp", "mpg ~ wt", "carb", family, link)
add_case("mtcars", "mpg ~ wt + hp", "mpg ~ wt", "carb", "gamma", "log", weights = "cyl")
add_case("Salaries", "salary ~ rank * discipline + sex", "salary ~ rank", "yrs.service", "gamma", "log")

searches <- list()
add_search <- function(data, formula, family, link, criterion, direction) {
  rows <- read_data(data)
  options <- list(family = family, link = link)
  first <- if (direction == "forward") sub("~.*", "~ 1", formula) else formula
  fit <- if (family == "negative_binomial") do.call(glm.nb, list(as.formula(first), rows, control = tight)) else
    do.call(glm, list(as.formula(first), do.call(family, list(link)), rows, control = tight))
  fit <- stepAIC(fit, as.formula(formula), direction = direction,
                 k = if (criterion == "aic") 2 else log(nrow(rows)), trace = 0)
  searches[[length(searches) + 1]] <<- list(
    data = data, formula = formula, options = c(options, criterion = criterion, direction = direction),
    terms = I(labels(terms(fit))), aic = AIC(fit))
}
pima <- "type ~ npreg + glu + bp + skin + bmi + ped + age"
for (criterion in c("aic", "bic")) for (direction in c("both", "forward", "backward"))
  add_search("Pima.tr", pima, "binomial", "logit", criterion, direction)
add_search("birthwt", "low ~ age + lwt + factor(race) + smoke * ui + ht + ftv", "binomial", "probit", "aic", "both")
for (family in c("poisson", "negative_binomial"))
  add_search("quine", "Days ~ Eth * Sex + Age * Sex + Lrn", family, "log", "bic", "both")
jsonlite::write_json(list(cases = cases, searches = searches), "tests/reference/glm_inference.json",
                     digits = I(11), auto_unbox = TRUE, null = "null", na = "null")
