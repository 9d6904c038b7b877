# Writes robust.json: Rscript tests/reference/robust.R
# The data are from the R packages datasets, MASS and robustbase.
suppressMessages({library(robustbase); library(MASS); library(jsonlite)})
cases <- list(
  stackloss = list(setNames(stackloss, c("air", "water", "acid", "y")), "y ~ air + water + acid"),
  stars = list(setNames(starsCYG, c("x", "y")), "y ~ x"),
  phones = list(as.data.frame(phones), "calls ~ year"),
  hbk = list(hbk, "Y ~ X1 + X2 + X3"),
  coleman = list(coleman, "Y ~ salaryP + fatherWc + sstatus + teacherSc + motherLev"),
  hills = list(transform(hills, w = 1 / dist^2), "time ~ dist + climb"),
  education = list(transform(education[-1], Region = letters[Region]), "Y ~ Region + X1 + X2 + X3")
)
describe <- function(fit, scale, weights) list(
  coef = unname(coef(fit)), std_error = unname(sqrt(diag(vcov(fit)))), sigma = scale,
  weights = unname(weights))
results <- lapply(cases, function(case) {
  d <- case[[1]]; f <- as.formula(case[[2]]); w <- if ("w" %in% names(d)) d$w else rep(1, nrow(d))
  environment(f) <- environment()
  # On hbk, lmrob finds the least scale from only some seeds. On coleman, some seeds leave
  # it with S residuals that are not those of its S coefficients, so ties go to the first seed.
  runs <- lapply(1:10, function(seed) {
    set.seed(seed)
    lmrob(f, d, weights = w, refine.tol = 1e-11, rel.tol = 1e-11, k.max = 5000, max.it = 5000)
  })
  mm <- runs[[which.min(signif(sapply(runs, `[[`, "scale"), 6))]]
  fits <- list(mm = c(describe(mm, mm$scale, mm$rweights), r_squared = summary(mm)$r.squared))
  for (name in c("huber", "bisquare", "hampel")) {
    m <- rlm(f, d, weights = w, psi = get(paste0("psi.", name)), acc = 1e-12, maxit = 5000)
    fits[[name]] <- describe(m, m$s, m$psi(m$wresid / m$s))
  }
  list(data = as.list(d), formula = case[[2]], fits = fits)
})
write_json(results, "tests/reference/robust.json", digits = 11, auto_unbox = TRUE)
