"""The findings of a report, and the statement of each choice behind them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.analysis.effects import SIGNIFICANCE_LEVEL, Effects
from hatmatrix.analysis.final_model import DEGENERACIES, FinalModel
from hatmatrix.analysis.validation import FINAL, MEAN, Validation
from hatmatrix.data.columns import find_missing
from hatmatrix.errors import HatmatrixError
from hatmatrix.models.linear.findings import MIN_CLUSTERS, MIN_SKEWNESS
from hatmatrix.reporting.localization import MessageCatalog
from hatmatrix.reporting.tables import Table

MAX_FINDINGS = 6
#: An association is always reported below this p-value.
_STRICT_LEVEL = 0.01
#: The loss of this proportion of the rows is the first finding.
_MIN_LOST_PROPORTION = 0.1
_MAX_CAUTIONS = 2


@dataclass(frozen=True, eq=False)
class Summary:
    model: FinalModel
    effects: Effects
    validation: Validation
    catalog: MessageCatalog

    @cached_property
    def has_association(self) -> bool:
        if self.model.fit is None or self.model.is_degenerate:
            return False
        beats_mean = bool(self.validation.rows) and not self.validation.is_competitive(MEAN)
        return self.effects.overall_p_value < (SIGNIFICANCE_LEVEL if beats_mean else _STRICT_LEVEL)

    @cached_property
    def recommended(self) -> str | None:
        return self.validation.choose_model(self.has_association)

    def list_findings(self) -> list[str]:
        """Return the problems of the data, the results, how they were obtained, and the advice."""
        model, join = self.model, self.catalog.join_sentences
        first = list(filter(None, [self.describe_row_loss(), self.describe_bad_rows()]))
        if model.is_degenerate:
            findings = model.select_findings(*DEGENERACIES)
            return [*first, *(self._format(f.kind) for f in findings), *self._describe_aliases()]
        if model.fit is None:
            sizes = {"columns": len(model.frame.design.names), "n": len(model.rows)}
            return [*first, self._format("underdetermined", **sizes), self.describe_prediction()]
        cautions = list(self.describe_cautions())[:_MAX_CAUTIONS]
        method = join(*self._describe_columns(), self.describe_covariance(), *cautions)
        last = list(filter(None, [method, self.describe_prediction()]))
        return [*first, *self._describe_results(MAX_FINDINGS - len(first) - len(last)), *last]

    def _format(self, key: str, **fields: Any) -> str:
        return self.catalog.format_message(key, y=self.model.response, **fields)

    def describe_row_loss(self) -> str:
        model, profile = self.model, self.model.profile
        total, lost, sentences = len(model.table), model.frame.n_dropped, []
        if sparse := profile.sparse_columns:
            is_complete = np.ones(len(model.rows), dtype=bool)
            for name in sparse:
                is_complete &= ~find_missing(model.used_table.columns[name])
            counts = {"total": total, "complete": int(is_complete.sum()), "n": len(model.rows)}
            sentences.append(
                self._format("sparse", columns=list(sparse), count=max(sparse.values()), **counts)
            )
        if lost >= _MIN_LOST_PROPORTION * total:
            columns = [
                self._format("missing_count", name=name, count=count)
                for name, count in model.frame.missing_counts.items()
            ]
            sentences.append(self._format("row_loss", count=lost, total=total, columns=columns))
        return self.catalog.join_sentences(*sentences)

    @cached_property
    def exclusion_table(self) -> Table | None:
        """The coefficients of the user's terms with and without the bad rows."""
        model = self.model
        spec = replace(model.profile.spec.independent, family=model.spec.family)
        try:
            before, after = spec.fit_table(model.profile.table), spec.fit_table(model.table)
        except HatmatrixError:
            return None
        if before.design.names != after.design.names:
            return None
        table = after.tabulate_coefficients()
        columns = {"term": table["term"], "before": before.coef, "after": after.coef}
        return columns | {"std_error": table["std_error"]}

    def describe_bad_rows(self) -> str:
        model, source = self.model, self.model.table.source
        if not len(model.bad_rows):
            return ""
        rows = model.bad_rows[np.argsort(model.table.positions[model.bad_rows])]
        fields = {"rows": [str(source.row_label(row)) for row in rows[:10]], "row_count": len(rows)}
        sentences = [self._format("bad_rows", **fields)]
        is_linear = model.spec.build_call().formula == model.profile.spec.build_call().formula
        if is_linear and (table := self.exclusion_table):
            first = int(model.fit.design.intercept)
            with np.errstate(divide="ignore", invalid="ignore"):
                shifts = np.nan_to_num(abs(table["after"] - table["before"]) / table["std_error"])
            index = first + int(shifts[first:].argmax()) if len(shifts) > first else 0
            values = {name: table[name][index] for name in ("term", "before", "after")}
            sentences.append(self._format("exclusion_result", **fields, **values))
        return self.catalog.join_sentences(*sentences)

    def _describe_results(self, max_count: int) -> list[str]:
        effects, join = self.effects, self.catalog.join_sentences
        if not self.has_association:
            is_weak = effects.overall_p_value < SIGNIFICANCE_LEVEL
            key = "weak_association" if is_weak else "no_association"
            if any(
                t.p_value < SIGNIFICANCE_LEVEL and effects.is_stochastic_trend(t)
                for t in effects.tests
            ):
                key = "stochastic_trend"
            return [self._format(key, p_value=effects.overall_p_value)]
        described, sentences, remaining, curved = set[str](), list[str](), [], list[str]()
        for test in effects.significant_tests:
            if test.name in described and not test.season:
                continue
            if len(sentences) == max_count:
                remaining.append(effects.format_label(test))
                is_input = not test.season and test.name in self.model.table.columns
                if (
                    is_input
                    and not effects.list_partners(test.name)
                    and effects.is_curved(test.name)
                ):
                    curved.append(remaining[-1])
                continue
            sentences.append(effects.describe_effect(test))
            partners = [] if test.season else effects.list_partners(test.name)
            described |= {*partners} if len(partners) == 1 else set()
        weak, others = list[str](), list[str]()
        for test in effects.tests:
            if test not in effects.significant_tests and test.name not in described:
                is_weak = test.p_value < SIGNIFICANCE_LEVEL
                (weak if is_weak else others).append(effects.format_label(test))
        if not sentences:
            sentences, others = [self._format("no_significant_term")], []
        sentences[0] = join(self._describe_fit(), sentences[0])
        sentences[-1] = join(
            sentences[-1],
            self._format("other_significant_terms", terms=remaining) * bool(remaining),
            self._format("other_curved_terms", terms=curved) * bool(curved),
            self._format("weak_terms", terms=weak) * bool(weak),
            self._format("nonsignificant_terms", terms=others) * bool(others),
        )
        return sentences

    def _describe_fit(self) -> str:
        model, spec = self.model, self.model.spec
        statistics, p_value = model.independent_fit.statistics(), self.effects.overall_p_value
        if spec.family != "gaussian":
            proportion = statistics["deviance_explained"]
            return self._format(
                "glm_fit", family=spec.family, proportion=proportion, p_value=p_value
            )
        y = model.profile.y[model.rows]
        y, r_squared = np.log(y) if spec.is_log else y, statistics["r_squared"]
        if spec.covariance == "ar1":
            r_squared = max(1 - float((y - model.fit.predict()).var() / y.var()), 0.0)
        is_plain = all(text.startswith("factor(") for text in spec.replacements.values())
        return self.catalog.format_message(
            "serial_fit" if spec.covariance == "ar1" else "linear_fit",
            y=f"log({model.response})" if spec.is_log else model.response,
            is_linear=is_plain and not spec.has_smooths,
            r_squared=r_squared,
            sigma=statistics["sigma"],
            p_value=p_value,
        )

    def _describe_columns(self) -> Iterator[str]:
        yield from map(self.catalog.format_note, self.model.profile.notes)
        replacements = self.model.spec.replacements
        if codes := [name for name, text in replacements.items() if text.startswith("factor(")]:
            yield self._format("codes", columns=codes)

    def describe_covariance(self) -> str:
        """Describe the covariance, unless it is the classical one."""
        model, spec = self.model, self.model.spec
        if spec.cluster:
            count = model.cluster_count
            return self.catalog.join_sentences(
                self._format("clustered", columns=list(spec.cluster), count=count),
                self._format("few_clusters") * (count < MIN_CLUSTERS),
            )
        if model.autocorrelation:
            return self._format(spec.covariance.lower(), correlation=model.autocorrelation)
        return self._format("hc3") * (spec.covariance == "HC3")

    def _describe_aliases(self) -> Iterator[str]:
        for finding in self.model.select_findings("dependency", "aliased")[:2]:
            yield self.catalog.join_sentences(
                self._format(finding.kind, name=finding.columns[0], columns=finding.columns),
                *(self._format("relation", equation=text) for text in finding.equations),
            )

    def describe_cautions(self) -> Iterator[str]:
        """Describe the limits of the final model, most serious first."""
        model = self.model
        if model.spec.firth:
            yield self._format("separation")
        yield from self._describe_aliases()
        for finding in model.select_findings("leverage_one", "influential", "high_leverage")[:1]:
            yield self._format(finding.kind, rows=finding.rows, row_count=finding.count_rows())
        for finding in model.select_findings("collinearity"):
            names = {text: name for name, text in model.spec.replacements.items()}
            columns = [names.get(label, label) for label in finding.columns]
            yield self._format("collinearity", columns=columns, **finding.figures)
        for finding in model.select_findings("outliers", "outlier_cluster")[:1]:
            yield self._format("outliers", rows=finding.rows, row_count=finding.count_rows())
        for finding in model.select_findings("excess_zeros"):
            yield self._format("excess_zeros", ratio=finding.figures["ratio"])
        for finding in model.select_findings("non_normal"):
            skewness = finding.figures["skewness"]
            side = "skewed_right" if skewness > 0 else "skewed_left"
            yield self._format(side if abs(skewness) >= MIN_SKEWNESS else "heavy_tails")

    def describe_prediction(self) -> str:
        validation, name = self.validation, self.recommended
        row, mean = validation.get_row(name or FINAL), validation.get_row(MEAN)
        if row is None or mean is None:
            return self._format("not_compared")
        metric, final = validation.metric, validation.get_row(FINAL)
        fields = {"metric": self.catalog.get_name(metric), "scheme": validation.scheme}
        fields |= {"model": self.catalog.get_name(row["model"]), "error": row[metric]}
        key = "mean_recommended" if name == MEAN else "recommended"
        sentences = [self._format(key, baseline=mean[metric], **fields)]
        if (auc := row.get("auc") or 0) > 0 and name != MEAN:
            sentences.append(self._format("auc", auc=auc))
        if name not in (FINAL, MEAN) and final:
            sentences.append(self._format("final_error", error=final[metric]))
            sentences += [self._format("forest_recommended")] * (name == "random_forest")
        if validation.comparison and (
            skipped := list(map(self.catalog.get_name, validation.skipped_models))
        ):
            count = validation.comparison.dataset.indicator_count
            sentences.append(self._format("skipped_models", count=count, models=skipped))
        return self.catalog.join_sentences(*sentences)

    def list_choices(self) -> list[str]:
        """State the family, the terms, the covariance and the folds, each with its reason."""
        model, profile, spec = self.model, self.model.profile, self.model.spec
        key = "family_given" if profile.is_family_given else "family_chosen"
        family = [self._format(key, kind=profile.response_kind, family=spec.family)]
        if model.dispersion:
            family.append(self._format("overdispersion", dispersion=model.dispersion))
        family += [self._format("log_response")] * spec.is_log
        terms = list(self._describe_columns())
        if curves := [t for t in spec.replacements.values() if not t.startswith("factor(")]:
            terms.append(self._format("curves_added", terms=curves))
        if added := spec.formula.terms[len(profile.spec.formula.terms) :]:
            labels = [":".join(node.text for node in term) for term in added]
            terms.append(self._format("interactions_added", terms=labels))
        terms += [self._format("season_added", cycle=season.cycle) for season in spec.seasons]
        terms += [self._format("data_driven")] * bool(curves or added or spec.seasons)
        dependence = [self._format("time_column", name=profile.time)] * bool(profile.time)
        dependence.append(self.describe_covariance() or self._format("classical"))
        folds = [self._format("folds", scheme=self.validation.scheme)] * bool(self.validation.rows)
        paragraphs = (family, terms, dependence, folds, [self._format("overrides")])
        return [self.catalog.join_sentences(*parts) for parts in paragraphs if parts]
