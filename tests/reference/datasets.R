# Writes the public data sets that the tests and examples use. Run from the project's root.
save <- function(folder, name, table) {
  write.csv(table, file.path(folder, paste0(name, ".csv")), row.names = FALSE, quote = FALSE)
}
from <- function(package, name) {
  found <- new.env()
  data(list = name, package = package, envir = found)
  as.data.frame(found[[name]])
}
for (name in c("cars", "longley", "anscombe", "warpbreaks", "airquality")) save("examples", name, from("datasets", name))
save("examples", "cement", from("MASS", "cement"))
save("examples", "mcycle", from("MASS", "mcycle"))

tested <- list(
  datasets = c("mtcars", "iris", "ToothGrowth", "ChickWeight", "trees", "swiss",
               "stackloss", "faithful", "quakes", "npk", "LifeCycleSavings"),
  MASS = c("Boston", "birthwt", "quine", "Insurance", "whiteside", "Pima.tr", "hills"),
  carData = c("Prestige", "Moore", "Salaries")
)
for (package in names(tested)) for (name in tested[[package]]) save("tests/data", name, from(package, name))
save("tests/data", "Wage", from("ISLR", "Wage")[c("year", "age", "education", "jobclass", "wage")])
save("tests/data", "Hitters", from("ISLR", "Hitters"))
save("tests/data", "nottem", data.frame(year = floor(as.vector(time(nottem)) + 1e-6), month = as.vector(cycle(nottem)), temp = as.vector(nottem)))
save("tests/data", "LakeHuron", data.frame(year = as.vector(time(LakeHuron)), level = as.vector(LakeHuron)))
save("tests/data", "Davis", from("carData", "Davis")[1:3])
save("tests/data", "starsCYG", from("robustbase", "starsCYG"))
save("tests/data", "AirPassengers", data.frame(month = seq(as.Date("1949-01-01"), by = "month", length.out = 144), passengers = as.vector(AirPassengers)))
