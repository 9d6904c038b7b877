# Reference results for the inference tests. Run from the root: Rscript tests/reference/inference.R
suppressPackageStartupMessages({
  library(car); library(emmeans); library(lmtest); library(sandwich); library(nlme)
  library(MASS); library(quadprog); library(jsonlite)
})
emm_options(msg.interaction = FALSE)
table_of <- function(name) {
  path <- file.path("examples", paste0(name, ".csv"))
  if (!file.exists(path)) path <- file.path("tests/data", paste0(name, ".csv"))
  d <- read.csv(path)
  for (j in names(d)) if (is.character(d[[j]])) d[[j]] <- factor(d[[j]], sort(unique(d[[j]]), method = "radix"))
  d$w <- 1 + seq_len(nrow(d)) %% 4
  d
}
case <- function(data, formula, weighted = FALSE, ...) list(data = data, formula = formula, weighted = weighted, ...)
fit_of <- function(k, formula = k$formula) {
  d <- table_of(k$data)
  do.call(lm, list(as.formula(formula), d, weights = if (k$weighted) d$w))
}
each <- function(cases, f) lapply(cases, function(k) c(k, f(k)))
plain <- function(x) unname(as.matrix(x))
out <- list()

out$anova <- each(list(
  case("Moore", "conformity ~ fcategory * partner.status"),
  case("Moore", "conformity ~ fscore + fcategory * partner.status", TRUE),
  case("Prestige", "prestige ~ type * education + log(income)", TRUE),
  case("Prestige", "prestige ~ poly(income, 2) * type + women:education + women + education"),
  case("Salaries", "salary ~ rank * discipline * sex"),
  case("Salaries", "salary ~ sex * discipline + rank / discipline + yrs.service"),
  case("Salaries", "salary ~ 0 + rank * sex + yrs.service"),
  case("quine", "Days ~ Age * Lrn + Eth"),
  case("npk", "yield ~ factor(block) + factor(N) * factor(P) * factor(K)", TRUE)
), function(k) {
  fit <- fit_of(k)
  tidy <- function(a) plain(a[rownames(a) != "(Intercept)", c("Df", "Sum Sq", "F value", "Pr(>F)")])
  found <- list(type2 = tidy(suppressMessages(Anova(fit))), type1 = tidy(anova(fit)))
  if (!anyNA(coef(fit))) {
    robust <- function(fit, type) {
      a <- suppressMessages(Anova(fit, type = type, vcov. = vcovHC(fit, "HC1")))
      a[!rownames(a) %in% c("(Intercept)", "Residuals"), "F"]
    }
    old <- options(contrasts = c("contr.sum", "contr.poly")); summed <- fit_of(k); options(old)
    found <- c(found, list(type3 = tidy(Anova(summed, type = 3)), robust2 = robust(fit, 2), robust3 = robust(summed, 3)))
  }
  found
})

out$diagnostics <- each(list(
  case("LifeCycleSavings", "sr ~ pop15 + pop75 + dpi + ddpi"),
  case("Prestige", "prestige ~ type + education + log(income)", TRUE),
  case("stackloss", "stack.loss ~ Air.Flow + I(2 * Air.Flow) + Water.Temp", TRUE),
  case("trees", "Volume ~ 0 + Girth + Height"),
  case("Salaries", "log(salary) ~ rank + yrs.service * sex"),
  case("LakeHuron", "level ~ year")
), function(k) {
  fit <- fit_of(k)
  w <- if (k$weighted) weights(fit) else rep(1, nobs(fit))
  e <- weighted.residuals(fit); x <- model.matrix(fit)[, !is.na(coef(fit))]; f <- fitted(fit)
  y <- model.response(model.frame(fit)); some <- 1:8
  # lmtest takes weights as counts or ignores them, so it is given the whitened problem.
  spread <- summary(lm(e^2 ~ x)); bp <- length(e) * spread$r.squared
  serial <- dwtest(I(sqrt(w) * y) ~ 0 + I(sqrt(w) * x), iterations = 200)
  if (length(e) < 100) {  # dwtest's quadrature has about five digits, so Imhof's integral refines it
    basis <- qr.Q(qr(sqrt(w) * x), complete = TRUE)[, -seq_len(ncol(x))]
    l <- eigen(crossprod(diff(basis)))$values - serial$statistic
    imhof <- Vectorize(function(u) sin(sum(atan(l * u)) / 2) / u / prod(1 + (l * u)^2)^0.25)
    exact <- 0.5 - integrate(imhof, 0, Inf, rel.tol = 1e-13)$value / pi
    stopifnot(abs(exact - serial$p.value) < 1e-5); serial$p.value <- exact
  }
  if ("(Intercept)" %in% colnames(x)) f <- f - mean(f)  # or lm may find the cube aliased
  bend <- anova(lm(y ~ 0 + x, weights = w), lm(y ~ 0 + x + I(f^2) + I(f^3), weights = w))
  if (!k$weighted && "(Intercept)" %in% colnames(x)) stopifnot(all.equal(bp, unname(bptest(fit)$statistic)))
  normal <- shapiro.test(e); outlier <- outlierTest(fit, cutoff = Inf, n.max = 1)
  errors <- function(v) unname(sqrt(diag(v)))
  groups <- (seq_len(nrow(table_of(k$data))) %% 7)[as.integer(names(e))]
  # NeweyWest's own choice of lags depends on the columns' units, so it is made on standardised ones.
  has_constant <- colnames(x)[1] == "(Intercept)"
  z <- if (has_constant) scale(x[, -1], colSums(w * x[, -1, drop = FALSE]) / sum(w), FALSE) else x
  z <- scale(z, FALSE, sqrt(colSums(w * z^2))); r <- residuals(fit)
  standard <- if (has_constant) lm(r ~ z, weights = w) else lm(r ~ 0 + z, weights = w)
  white <- lm(I(sqrt(w) * y) ~ 0 + I(sqrt(w) * x))  # vcovCL's HC2 and HC3 mishandle weights
  list(
    influence = plain(cbind(hatvalues(fit), rstandard(fit), rstudent(fit), cooks.distance(fit), dffits(fit), covratio(fit)))[some, ],
    dfbetas = plain(dfbetas(fit))[some, ], press = sum((e / (1 - hatvalues(fit)))^2),
    checks = plain(rbind(
      c(bp, pchisq(bp, spread$df[1] - 1, lower.tail = FALSE)), c(serial$statistic, serial$p.value),
      c(normal$statistic, normal$p.value), unlist(bend[2, 5:6]), c(outlier$rstudent, min(1, outlier$bonf.p, na.rm = TRUE)))),
    errors = c(
      lapply(c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3"), function(type) errors(vcovHC(fit, type))),
      list(cluster = errors(vcovCL(fit, groups)), cluster0 = errors(vcovCL(fit, groups, type = "HC0")),
           cluster2 = errors(vcovCL(white, groups, type = "HC2")), cluster3 = errors(vcovCL(white, groups, type = "HC3")),
           lags3 = errors(NeweyWest(fit, 3, prewhite = FALSE)), HAC = errors(NeweyWest(fit, floor(bwNeweyWest(standard))))))
  )
})
out$shapiro <- lapply(c(3, 4, 5, 6, 11, 12, 500), function(n) {
  test <- shapiro.test(table_of("quakes")$depth[1:n]); c(n, unname(test$statistic), test$p.value)
})

prestige <- case("Prestige", "prestige ~ type + education + log(income) + women", TRUE)
fit <- fit_of(prestige)
hypothesis <- c("typeprof = 2 * typewc", "education + women = 3")
out$hypothesis <- lapply(list(NULL, vcovHC(fit, "HC3")), function(v) {
  unname(unlist(tail(linearHypothesis(fit, hypothesis, vcov. = v), 1)[c("F", "Pr(>F)")]))
})
out$nested <- plain(anova(fit_of(prestige, "prestige ~ type"), fit_of(prestige, "prestige ~ type + education"), fit))
out$vif <- plain(vif(fit)[, 1:2])
out$slopes_differ <- unname(unlist(anova(fit, update(fit, . ~ . + type:education))[2, c(3, 5, 6)]))
x <- model.matrix(fit); w <- weights(fit); y <- model.response(model.frame(fit))
bounds <- rbind(c(0, 0, 0, 1, 1, 0), c(0, 0, 1, 0, 0, 0), c(0, -1, 0, 0, 0, 0), c(0, 0, 0, 0, 0, 1))
out$bounded <- solve.QP(crossprod(x, w * x), crossprod(x, w * y), t(bounds), c(15, 0, -5, -1), meq = 1)$solution

columns <- function(grid, ...) {
  s <- as.data.frame(summary(grid, infer = TRUE, ...)); at <- match("SE", names(s))
  plain(s[, c(names(s)[at - 1], "SE", "t.ratio", "p.value", "lower.CL", "upper.CL")])
}
out$means <- each(list(
  case("Prestige", "prestige ~ type * education + log(income)", TRUE, factor = "type"),
  case("Salaries", "salary ~ rank * sex + discipline + poly(yrs.service, 2)", factor = "rank"),
  case("mtcars", "mpg ~ factor(cyl) * wt + am + offset(hp / 100)", factor = "cyl"),
  case("quine", "Days ~ Age * Lrn + Eth", factor = "Age"),
  case("warpbreaks", "breaks ~ wool * tension", TRUE, factor = "wool:tension")
), function(k) {
  grid <- emmeans(fit_of(k), strsplit(k$factor, ":")[[1]], nesting = NULL)
  c(list(means = columns(grid)), sapply(c("tukey", "holm", "bonferroni"), function(a) columns(pairs(grid), adjust = a), simplify = FALSE))
})
fit <- fit_of(case("Prestige", "prestige ~ education * income + type * education", TRUE))
out$slopes <- list(
  numeric = columns(emtrends(fit, "income", "education", at = list(income = c(2000, 9000)))),
  factor = columns(emtrends(fit, "type", "education")),
  by = columns(pairs(emmeans(fit, "type", by = "education", at = list(education = c(8, 14))))))

tight <- glsControl(msTol = 1e-10, apVar = FALSE)
gls_result <- function(fit) list(coef = unname(coef(fit)), errors = unname(sqrt(diag(vcov(fit)))), criteria = c(logLik(fit), AIC(fit), BIC(fit)))
lake <- table_of("LakeHuron"); cars <- table_of("cars"); teeth <- table_of("ToothGrowth")
serial <- function(formula, d, weights = NULL) {
  fit <- gls(formula, d, weights = weights, correlation = corAR1(), control = tight)
  c(gls_result(fit), rho = unname(coef(fit$modelStruct$corStruct, FALSE)), sigma = fit$sigma)
}
out$ar1 <- list(serial(level ~ year, lake), serial(level ~ year, lake, weights = varFixed(~ I(1 / w))))
fit <- gls(dist ~ speed, cars, weights = varExp(form = ~speed), control = tight)
out$variance <- c(gls_result(fit), slope = 2 * unname(coef(fit$modelStruct$varStruct)), sigma = fit$sigma)
out$variance_by_group <- gls_result(gls(len ~ supp + dose, teeth, weights = varIdent(form = ~ 1 | dose), control = tight))
fit <- gls(len ~ supp * dose, teeth, correlation = corAR1(0.4, fixed = TRUE), weights = varFixed(~dose), method = "REML")
out$known <- c(gls_result(fit), list(sigma = fit$sigma, f = anova(fit)[-1, "F-value"], log_likelihood = c(logLik(update(fit, method = "ML")))))

out$boxcox <- each(list(
  case("cars", "dist ~ speed"), case("trees", "Volume ~ log(Height) + log(Girth)"),
  case("Salaries", "salary ~ rank + yrs.service + I(2 * yrs.service)", TRUE), case("trees", "Volume ~ 0 + Girth")
), function(k) {
  fit <- fit_of(k); y <- model.response(model.frame(fit)); x <- model.matrix(fit)
  refit <- function(p) lm(I(expm1(p * log(y)) / p) ~ 0 + x, weights = weights(fit))
  profile <- function(p) c(logLik(refit(p))) + (p - 1) * sum(log(y))
  best <- optimize(profile, c(-1.5, 2), maximum = TRUE, tol = 1e-10)
  edge <- function(end) uniroot(function(p) profile(p) - best$objective + qchisq(0.95, 1) / 2, sort(best$maximum + c(0, end)), tol = 1e-12)$root
  if (!k$weighted && "(Intercept)" %in% colnames(x)) stopifnot(abs(powerTransform(fit)$lambda - best$maximum) < 1e-4)
  list(power = best$maximum, interval = c(edge(-0.8), edge(0.8)), log_likelihood = best$objective, coef = unname(coef(refit(best$maximum))))
})
writeLines(toJSON(out, digits = I(13), auto_unbox = TRUE, na = "null"), "tests/reference/inference.json")
