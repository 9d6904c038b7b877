"""`analyze`, and the report that it returns."""

import os
from dataclasses import dataclass
from functools import cached_property

from hatmatrix.analysis.effects import Effects
from hatmatrix.analysis.final_model import select_final_model
from hatmatrix.analysis.report_sections import build_sections
from hatmatrix.analysis.script import build_script
from hatmatrix.analysis.summary import Summary
from hatmatrix.analysis.table_profile import profile_table
from hatmatrix.analysis.validation import Validation
from hatmatrix.data.types import ColumnLike, DataFrame, Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.families.family import get_family
from hatmatrix.models.fit import Fit
from hatmatrix.reporting.localization import MessageCatalog
from hatmatrix.reporting.page import Page
from hatmatrix.reporting.report import Document, render_document
from hatmatrix.reporting.tables import build_table, convert_to_frame
from hatmatrix.runtime.atomic_write import open_atomic
lazy from hatmatrix.reporting.word import render_word_document


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `analyze`: its `findings`, its `code`, and the page that `save` writes."""

    summary: Summary
    document: Document
    catalog: MessageCatalog

    @property
    def findings(self) -> list[str]:
        return list(self.document.findings)

    @property
    def code(self) -> str:
        return self.document.code

    @property
    def fit(self) -> Fit | None:
        """The final model, behind every finding, or None if there are more columns than rows."""
        return self.summary.model.fit

    @cached_property
    def recommended_fit(self) -> Fit:
        """The model that the report recommends for prediction, fitted to all the rows used."""
        model, name = self.summary.model, self.summary.recommended
        if name is None:
            raise HatmatrixError(
                f"No model is recommended, because {len(model.rows)} rows are too few to fit or "
                f"compare models of {len(model.frame.design.names):,} columns."
            )
        return self.summary.validation.refit_model(name)

    @property
    def comparison(self) -> DataFrame:
        """The table of `compare`, or None if the data is too small or degenerate. The model of
        `fit` is named "final"."""
        if not (rows := self.summary.validation.rows):
            return None
        rows = [row | {"recommended": row["model"] == self.summary.recommended} for row in rows]
        table = build_table(list(rows[0]), [list(row.values()) for row in rows])
        return convert_to_frame(table, self.summary.model.table.origin.is_pandas)

    @property
    def _plot_labels(self) -> dict[str, str]:
        column_names = {*self.summary.model.table.columns, self.summary.model.response}
        return {
            text: translation
            for text, translation in self.catalog.plot_labels.items()
            if text not in column_names
        }

    @cached_property
    def html(self) -> str:
        return render_document(self.document, self.catalog.get_name, self._plot_labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML file, or a Word file if `path` ends in .docx."""
        if os.fspath(path).lower().endswith(".docx"):
            page = render_word_document(self.document, self.catalog.get_name, self._plot_labels)
        else:
            page = self.html.encode("utf-8", "replace")
        with open_atomic(path) as file:
            file.write(page)

    def build_page(self) -> Page:
        document = self.document
        return Page(
            document.title,
            [],
            [*document.findings, *filter(None, [document.caveat])],
            document.findings_heading,
        )

    def __repr__(self) -> str:
        return self.build_page().render_text()

    def _repr_html_(self) -> str:
        return self.build_page().render_html()


@check_keywords
def analyze(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "auto",
    cluster: ColumnLike | None = "auto",
    time: ColumnLike | None = "auto",
    language: str = "en",
    folds: Folds | None = None,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
) -> Report:
    """Read a table, choose and check a model, compare it with others, and write a report.

    Parameters
    ----------
    formula
        A formula such as "y ~ .", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    family
        A family of `glm`. By default it follows from the response: continuous, binary, a count
        or a proportion.
    cluster
        Labels of repeatedly measured units, as a column name or an array, or "none". By default
        an id column is looked for.
    time
        The rows' dates or times, as a column name or an array, or "none" to ignore their order.
        By default a date or year column is looked for.
    language
        "en" or "zh".
    folds
        The number of folds, or each row's group as a column name or an array. By default the
        folds keep clusters whole, or run forward in time, or else are random.
    seed
        The seed of the random assignment of rows to folds.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> hm.analyze("y1 ~ x1", "examples/anscombe.csv", folds=3).findings[0]
    'A linear model accounts for 67% of the variation in y1 (p = 0.0022), ...'
    """
    catalog, seed = MessageCatalog(language), check_count("seed", seed, least=0)
    check_choice("missing", missing, ("drop", "error"))
    if family != "auto":
        family = get_family(family).distribution.name
    options = {"weights": weights, "folds": folds, "missing": missing}
    profile = profile_table(formula, data, family, cluster, time, **options)
    model = select_final_model(profile, missing, seed)
    summary = Summary(model, Effects(model, catalog), Validation(model, seed), catalog)
    has_several_inputs = len(model.spec.inputs) > 1
    caveat = catalog.format_message("caveat", y=model.response, is_adjusted=has_several_inputs)
    document = Document(
        language=catalog.language,
        title=catalog.format_message("title", y=model.response),
        formula=(profile.spec if model.spec.seasons else model.spec).build_call().formula,
        findings_heading=catalog.format_message("findings"),
        findings=summary.list_findings(),
        caveat=caveat * (summary.has_association or model.fit is None),
        sections=build_sections(summary),
        code_heading=catalog.format_message("code"),
        code=build_script(summary, data),
    )
    return Report(summary, document, catalog)
