"""Stepwise selection and best subsets."""

import hatmatrix as hm
from benchmarks.datasets import NUMERIC, SUM, make_r_peer
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn


def register_stepwise(name, terms, run, **options):
    @register_job(f"stepwise, {name}")
    def build_case(table):
        def call(*data):
            return hm.stepwise(*data, **options).steps()

        peers = [make_r_peer("R step", table, run, "deviance(result)")] * (len(table) < 1e5)
        return SweepCase(
            call,
            f"y ~ {terms}",
            lambda steps: steps["rss"].to_numpy()[-1],
            peers,
            estimator=lambda: sklearn.Stepwise(**options),
        )


MIXED = f"{SUM} + g * h + x7:h"
register_stepwise("AIC", SUM, f"step(lm(y ~ {SUM}, d), ~ {SUM}, trace = 0)")
register_stepwise("factors", MIXED, f"step(lm(y ~ {MIXED}, d), ~ {MIXED}, trace = 0)")
register_stepwise(
    "forward by BIC",
    SUM,
    f"step(lm(y ~ 1, d), ~ {SUM}, direction = 'forward', k = log(nrow(d)), trace = 0)",
    direction="forward",
    criterion="bic",
)


@register_job("best_subsets, weighted")
def build_subsets_case(table):
    def call(*data, **weights):
        return hm.best_subsets(*data, **weights).subsets()

    run = "summary(regsubsets(x, d$y, d$w, nvmax = 10))"
    setup = f"library(leaps); x <- as.matrix(d[paste0('x', 1:{len(NUMERIC)})])"
    peer = make_r_peer("leaps", table, run, "result$rss", setup=setup)
    return SweepCase(call, f"y ~ {SUM}", lambda best: best["rss"], [peer], weighted=True)
