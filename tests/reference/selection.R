# step and leaps on public data. Run from the project's root.
library(leaps)
read <- function(name) {
  path <- file.path(c("examples", "tests/data"), paste0(name, ".csv"))
  na.omit(read.csv(path[file.exists(path)][1], stringsAsFactors = TRUE))
}
stepped <- function(data, formula, direction, criterion, start, weights = NULL) {
  d <- read(data)
  w <- if (is.null(weights)) rep(1, nrow(d)) else d[[weights]]
  largest <- formula(terms(as.formula(formula), data = d))
  first <- if (start == "full") largest else update(largest, . ~ 1)
  fit <- step(do.call(lm, list(first, d, weights = w)), scope = largest, direction = direction,
              k = if (criterion == "aic") 2 else log(nrow(d)), trace = 0)
  list(data = data, formula = formula, weights = weights,
       options = list(direction = direction, criterion = criterion, start = start),
       moves = I(as.character(fit$anova$Step)[-1]), rss = I(fit$anova$`Resid. Dev`),
       terms = I(labels(terms(fit))), aic = AIC(fit), bic = BIC(fit), fitted = head(unname(fitted(fit))))
}
steps <- list()
for (model in list(c("cement", "y ~ ."), c("Hitters", "Salary ~ ."), c("mtcars", "mpg ~ (wt + hp + qsec + factor(cyl))^2"),
                   c("quine", "log(Days + 1) ~ Eth * Sex * Age * Lrn"), c("Prestige", "prestige ~ type * (income + education) + poly(women, 2)")))
  for (how in list(c("both", "aic", "full"), c("both", "bic", "empty"), c("backward", "bic", "full"), c("forward", "aic", "empty")))
    steps[[length(steps) + 1]] <- stepped(model[1], model[2], how[1], how[2], how[3])
steps[[length(steps) + 1]] <- stepped("mtcars", "mpg ~ wt + hp + qsec + drat + am", "both", "aic", "full", "carb")

searched <- function(data, formula, weights = NULL) {
  d <- read(data)
  w <- if (is.null(weights)) rep(1, nrow(d)) else d[[weights]]
  x <- model.matrix(as.formula(formula), d)
  labels <- labels(terms(as.formula(formula), data = d))[attr(x, "assign")]
  best <- summary(regsubsets(x[, -1], model.response(model.frame(as.formula(formula), d)), weights = w, nvmax = 50))
  list(data = data, formula = formula, weights = weights, rss = best$rss, cp = best$cp, adj_r_squared = best$adjr2,
       bic = best$bic, terms = unname(apply(best$which[, -1], 1, function(used) I(labels[used]))))
}
subsets <- list(searched("cement", "y ~ ."), searched("Hitters", "Salary ~ ."), searched("longley", "Employed ~ ."),
                searched("Boston", "medv ~ (crim + nox + rm + dis + ptratio + lstat + age)^2"))
jsonlite::write_json(list(steps = steps, subsets = subsets), "tests/reference/selection.json", auto_unbox = TRUE, digits = I(13), null = "null")
