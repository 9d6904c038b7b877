"""The row operations of a model frame."""

from dataclasses import replace

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.runtime import memory_limit
from tests.model_registry import table
from tests.support import assert_close


def create_frame(chunk_rows):
    frame = build_model_frame("y ~ x * g + z", table(), weights="w")
    frame.chunk_rows = chunk_rows
    return frame


@pytest.mark.parametrize("chunk_rows", [2, 50, 1000])
def test_materialized_rows_do_not_depend_on_the_block_size(chunk_rows):
    block, rows = create_frame(chunk_rows).materialize_rows(), table().dropna()
    indicators = [(rows["g"] == level).to_numpy(float) for level in "mt"]
    products = [rows["x"] * indicator for indicator in indicators]
    columns = [np.ones(len(rows)), rows["x"], *indicators, rows["z"], *products, rows["y"]]
    np.testing.assert_array_equal(block.to_dense(), np.column_stack(columns))
    np.testing.assert_array_equal(block.weights, rows["w"])


@pytest.mark.parametrize("chunk_rows", [50, 1000])
def test_transforms_apply_in_order_and_leave_the_original_frame_unchanged(chunk_rows):
    frame, weights = create_frame(chunk_rows), table().dropna()["w"]
    mapped = frame.map_blocks(lambda block: replace(block, weights=block.weights + 1))
    mapped = mapped.map_blocks(lambda block: replace(block, weights=block.weights**2))
    assert_close(mapped.compute_moments().weight, ((weights + 1) ** 2).sum())
    assert_close(mapped.materialize_rows().weights, (weights + 1) ** 2)
    assert_close(frame.compute_moments().weight, weights.sum())


def test_materialize_rows_checks_the_memory_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 5000)
    with pytest.raises(hm.HatmatrixError, match="needs every row in memory"):
        create_frame(50).materialize_rows()
