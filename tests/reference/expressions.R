# Stores a table with every column type, seeded random expressions with their values, and the
# coefficients of formulas with contrasts. Run from the project's root.
invisible(Sys.setlocale("LC_COLLATE", "C"))
Sys.setenv(TZ = "UTC")
set.seed(12)
n <- 24
add_missing <- function(x) replace(x, sample(n, 2), NA)
draw <- function(values) add_missing(sample(rep_len(values, n)))
days <- as.Date("2021-03-01") + 0:7
times <- as.POSIXct("2021-03-01") + 3600 * c(0, 30, 48, 72, 72.5, 96, 130, 170)
data <- data.frame(
  y = round(rnorm(n), 2), x = round(rnorm(n, 2, 3), 2), v = add_missing(round(runif(n, -4, 9), 1)),
  k = draw(c(1L, 2L, 10L, 50L, -3L)), b = draw(c(TRUE, FALSE)),
  flag = sample(rep_len(c(TRUE, FALSE), n)), s = draw(c("b", "a", "C", "d e")),
  f = factor(draw(c("q", "p", "r")), c("r", "unused", "p", "q")),
  o = ordered(draw(c("low", "mid", "high")), c("low", "mid", "high")),
  d = draw(days), t = draw(times), z = draw(times + 25 * 86400),
  u = as.difftime(draw(c(90, 3600, 5400, 45000)), units = "secs"),
  id = draw(paste0("10000000000000000", 1:4))
)
attr(data$z, "tzone") <- "Europe/Berlin"

# Each <kind> is replaced by a random production. Leaves are used once the depth is exhausted.
leaves <- list(
  number = c("x", "v", "k", "x", "v", "k", "2", "0.5", "(-3)", "10"),
  logical = c("b", "flag", "b", "flag", "TRUE", "NA"),
  text = c("s", "s", "'a'", "'TRUE'", "'10'"),
  factor = c("f", "factor(k)", "factor(s)", "factor(id)", "factor(b)", "factor(d)"),
  ordered = c("o", "ordered(k)", "ordered(s)"),
  date = c("d", "d", "as.Date('2021-03-04')"),
  time = c("t", "t", "as.POSIXct('2021-03-04 06:00:00')"),
  duration = "u",
  order = c("<", "<=", ">", ">="), equality = c("==", "!="),
  unit = c("'secs'", "'mins'", "'hours'", "'days'", "'weeks'")
)
productions <- list(
  number = c(
    "(<number> + <number>)", "(<number> - <logical>)", "<number> * <number>", "(-<number>^2)",
    "(<logical> * <number>)", "(<logical> + <logical>)", "(<number> / (abs(<number>) + 1))",
    "(k %% 3)", "(k %/% -4)", "log(abs(<number>) + 1, base = 3)", "sqrt(abs(<number>))",
    "round(v * 0.05, 2)", "round(x, 1)", "round(<number>)", "floor(<number>)", "sign(<number>)",
    "ceiling(<number>)", "as.integer(<number>)", "atan(<number>)", "plogis(<number>)",
    "pmin(<number>, <number>, <number>)", "pmax(<number>, <logical>, na.rm = TRUE)",
    "ifelse(<logical>, <number>, <number>)", "ifelse(<logical>, <number>, NA)",
    "as.numeric(<factor>)", "as.integer(<ordered>)", "as.numeric(<logical>)", "unclass(<date>)",
    "as.numeric(as.character(factor(k)))", "as.numeric(<duration>, units = <unit>)",
    "as.numeric(<date> - <date>)", "as.numeric(<time>)", "(<duration> / <duration>)",
    "(v - mean(v, na.rm = TRUE))", "(x / sd(x))", "(k - median(k, na.rm = TRUE))"
  ),
  logical = c(
    "(<number> <order> <number>)", "(k <equality> <number>)", "(<logical> <equality> 1)",
    "(<logical> <equality> <logical>)", "(<logical> <order> <number>)", "(!<logical>)",
    "(<logical> & <logical>)", "(<logical> | <logical>)", "(<number> & <logical>)",
    "xor(<logical>, <logical>)", "is.na(<number>)", "is.na(<factor>)", "is.na(<time>)",
    "is.na(<text>)", "(<number> %in% c(1, 2, 10))", "(k %in% c(50, NA))", "(<logical> %in% 1)",
    "(<text> %in% c('a', 'C'))", "(<factor> %in% c('p', '2', NA))", "(<factor> %in% 1:10)",
    "(<text> <equality> <text>)", "(<factor> <equality> <text>)", "(<factor> <equality> 1)",
    "(<text> <equality> <logical>)", "(k <equality> '10')", "(o <order> 'mid')",
    "('mid' <order> o)", "(ordered(k) <order> 2)", "(<date> <order> <date>)",
    "(<date> <equality> '2021-03-04')", "(<time> <order> '2021-03-05')",
    "(<time> <equality> '2021-03-04')", "(<time> <order> '2021/03/04 00:15')",
    "(<time> <order> as.POSIXct(<date>))", "(<duration> <order> <duration>)", "(u <order> 3600)",
    "(z <order> as.POSIXct('2021-03-29 02:00:00', tz = 'Europe/Berlin'))",
    "(<date> %in% as.Date(c('2021-03-02', '2021-03-05')))", "as.logical(<number>)",
    "ifelse(<logical>, <logical>, <logical>)"
  ),
  text = c(
    "ifelse(<logical>, <text>, <text>)", "ifelse(<logical>, <text>, NA)", "as.character(k)",
    "as.character(<factor>)", "as.character(<logical>)", "as.character(<date>)"
  ),
  factor = c(
    "factor(<text>)", "factor(<logical>)", "factor(<factor>)", "as.factor(<factor>)",
    "droplevels(<factor>)", "factor(round(<number>))", "relevel(<factor>, ref = 2)",
    "relevel(f, 'q')", "factor(k, labels = c('a', 'b', 'a', 'c', 'e'))", "factor(s, labels = 'L')",
    "factor(s, levels = c('d e', 'b', 'z', 'a', 'C'))", "interaction(<factor>, <logical>)",
    "interaction(s, o, drop = TRUE)", "interaction(f, k, sep = '_', lex.order = TRUE)",
    "cut(x, quantile(x, 0:4/4))", "cut(<number>, c(-Inf, 0, 2, Inf))", "cut(x, 3)",
    "cut(v, seq(-5, 10, length.out = 4), right = FALSE)", "factor(<ordered>, ordered = FALSE)"
  ),
  ordered = c("ordered(<factor>)", "factor(<ordered>)", "cut(x, 4, ordered_result = TRUE)"),
  date = c(
    "(<date> + k)", "(<date> - 1)", "(<date> + <duration>)", "as.Date(<time>)",
    "pmax(<date>, <date>)", "min(d, na.rm = TRUE)"
  ),
  time = c(
    "(<time> + <duration>)", "(<time> - k)", "as.POSIXct(<date>)", "pmin(<time>, <time>)",
    "median(t, na.rm = TRUE)"
  ),
  duration = c(
    "difftime(<time>, <time>, units = <unit>)", "difftime(<time>, <date>, units = <unit>)",
    "(<date> - <date>)", "(<duration> * 2)", "(<duration> + <duration>)", "abs(<duration>)"
  )
)
generate <- function(kind, depth) {
  is_leaf <- is.null(productions[[kind]]) || depth == 0 || (depth < 3 && runif(1) < 0.4)
  text <- sample((if (is_leaf) leaves else productions)[[kind]], 1)
  slots <- gregexpr("<[a-z]+>", text)
  kinds <- gsub("[<>]", "", regmatches(text, slots)[[1]])
  regmatches(text, slots) <- list(vapply(kinds, generate, "", depth - 1))
  text
}

# hatmatrix refuses a constant as the test of ifelse(), or as an argument of interaction().
has_constant_argument <- function(e) {
  if (!is.call(e)) return(FALSE)
  checked <- switch(deparse(e[[1]]), ifelse = 2, interaction = 2:3)
  any(lengths(lapply(as.list(e)[checked], all.vars)) == 0) ||
    any(vapply(as.list(e), has_constant_argument, TRUE))
}
describe <- function(text) {
  value <- tryCatch(eval(str2lang(text), data), condition = function(e) NULL)
  if (length(value) != n || has_constant_argument(str2lang(text))) return(NULL)
  if (length(unique(na.omit(value))) < 2) return(NULL)
  if (is.factor(value) || is.character(value) || is.logical(value)) {
    value <- factor(value)
    labels <- sub(" Inf", "Inf", levels(value)) # cut() pads Inf
    list(expression = text, levels = labels, values = as.integer(value) - 1L)
  } else if (!any(is.infinite(value) | is.nan(unclass(value)))) {
    list(expression = text, values = as.numeric(value))
  }
}
kinds <- sample(names(productions), 1000, TRUE, prob = c(6, 8, 1, 4, 0.5, 1, 1, 1))
expressions <- Filter(Negate(is.null), lapply(unique(vapply(kinds, generate, "", 3)), describe))

formulas <- c(
  "y ~ C(s, sum) * x", "y ~ C(s, helmert) + C(o, contr.sum)", "y ~ C(s, poly)",
  "y ~ C(s, contr.treatment, base = 3)", "y ~ C(s, contr.treatment(4, base = 2))",
  "y ~ C(s, SAS) + x", "y ~ ordered(k)", "y ~ factor(s, ordered = TRUE) * flag",
  "y ~ 0 + C(s, sum) + C(o, helmert)", "y ~ C(o, sum) / x", "y ~ flag / C(o, helmert)",
  "y ~ C(o, sum) * C(factor(flag), sum)", "y ~ C(o, helmert) * poly(x, 2)",
  "y ~ poly(x, as.numeric(flag) + y^2, degree = 2)", "y ~ poly(x, y, x * y, degree = 2, raw = TRUE)",
  "y ~ unclass(f) + I(o >= 'mid')", "y ~ interaction(flag, o)"
)
fits <- lapply(formulas, function(text) {
  X <- model.matrix(lm(as.formula(text), data))
  list(formula = text, rows = as.integer(rownames(X)) - 1L, matrix = unname(X))
})

columns <- lapply(data, function(x) {
  if (is.factor(x)) as.character(x) else if (is.object(x)) as.numeric(x) else x
})
stored <- list(columns = columns, expressions = unname(expressions), fits = fits)
writeLines(
  jsonlite::toJSON(stored, digits = I(15), na = "null", auto_unbox = TRUE),
  "tests/reference/expressions.json"
)
