"""Blocks of rows at chosen inputs, and their derivatives with respect to one input."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats
from hatmatrix.data.source import Chunk, Column
from hatmatrix.design.batch import Batch, ModelVariables, build_batch, compute_variable_values
from hatmatrix.design.design import Design
from hatmatrix.design.layout import Product, multiply_columns
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.derivatives import differentiate_expression
from hatmatrix.formula.parser import Node, list_column_names
from hatmatrix.formula.values import InvalidValueError, recode_labels


class Tangent(NamedTuple):
    """The derivatives of a batch's columns, of the extras that depend on the input, and of the
    offset."""

    block: DesignBlock
    extras: dict[str, Floats]
    offset: Floats | float


def build_complete_batch(design: Design, columns: dict[str, Column], row_count: int) -> Batch:
    """Return the rows of `columns`, or raise an error if the model is undefined in any."""
    try:
        batch = build_batch(design, Chunk(columns, 0, row_count), ModelVariables())
    except InvalidValueError as error:
        raise HatmatrixError(f"{error.problem}. {error.remedy}".strip()) from None
    if len(batch) < row_count:
        raise HatmatrixError("A term is missing at these values. Set others with at={...}.")
    return batch


def differentiate_batch(batch: Batch, name: str) -> Tangent:
    """Differentiate with respect to the numeric input `name`. An undefined derivative is NaN."""
    design, layout = batch.design, batch.design.layout

    def get_columns(node: Node) -> Mapping[str, Column]:
        return {key: batch.get_input(key) for key in list_column_names(node)}

    def differentiate_nodes[K](nodes: Mapping[K, Node]) -> dict[K, Floats]:
        derivatives = {
            key: differentiate_expression(node, get_columns(node), name).derivative
            for key, node in nodes.items()
            if name in list_column_names(node)
        }
        return {key: np.where(np.isinf(d), np.nan, d) for key, d in derivatives.items()}

    def evaluate_operand(index: int) -> Floats:
        contrasted = {expanded: factor for factor, expanded in layout.expanded.items()}
        variable = design.variables[contrasted.get(index, index)]
        values = compute_variable_values(variable, get_columns(variable.node))
        if (matrix := variable.contrast_matrix) is None:
            return values
        return matrix[recode_labels(values, variable.levels or (), "Unknown level")]

    derivatives = differentiate_nodes(
        {index: v.node for index, v in enumerate(design.variables) if v.levels is None}
    )
    operands: dict[int, Floats] = {}

    def apply_product_rule(product: Product) -> Floats:
        total = np.zeros(len(batch))
        for index in (index for index, _ in product if index in derivatives):
            for other, _ in product:
                if other != index and other not in operands:
                    operands[other] = evaluate_operand(other)
            values: Any = operands | {index: derivatives[index]}
            total += multiply_columns(product, values)
        return total

    dense = np.zeros(batch.dense.shape, order="F")
    for column, product in enumerate(layout.products, design.intercept):
        if any(index in derivatives for index, _ in product):
            dense[:, column] = apply_product_rule(product)
    products = (product for term in layout.coded for product in term.products)
    categoricals = [
        replace(categorical, values=apply_product_rule(product))
        for categorical, product in zip(batch.categoricals, products, strict=True)
    ]
    return Tangent(
        DesignBlock(dense, batch.dense_columns, categoricals, batch.width),
        differentiate_nodes({key: v.node for key, v in design.extras.items() if v.levels is None}),
        sum(differentiate_nodes(dict(enumerate(design.offsets))).values(), 0.0),
    )
