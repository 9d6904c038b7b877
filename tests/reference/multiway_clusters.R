# Writes multiway_clusters.json: Rscript tests/reference/multiway_clusters.R
library(sandwich)
data("PetersenCL")
d <- subset(PetersenCL, firm <= 40 & (firm + year) %% 7 != 0)
d$period <- (d$year + 1) %/% 2
d$region <- (d$firm + d$year) %% 6
d$event <- as.numeric(d$y > 0)
linear <- lm(y ~ x, d)
logistic <- glm(event ~ x, binomial, d, control = list(epsilon = 1e-15))
cases <- list()
for (cluster in list(c("firm", "year"), c("firm", "period"), c("firm", "period", "region")))
  for (type in c("HC0", "HC1", "HC2", "HC3"))
    for (model in c("ols", if (type %in% c("HC0", "HC1")) "glm")) {
      covariance <- vcovCL(if (model == "ols") linear else logistic, d[cluster], type = type)
      stopifnot(eigen(covariance)$values > 0)
      cases[[length(cases) + 1]] <- list(
        model = model, cluster = cluster, type = type, covariance = unname(covariance))
    }
jsonlite::write_json(list(data = as.list(d), cases = cases),
                     "tests/reference/multiway_clusters.json", digits = I(15), auto_unbox = TRUE)
