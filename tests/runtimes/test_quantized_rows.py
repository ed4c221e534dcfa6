"""Rows are dequantized correctly, and an untrained row is still detected after quantization."""

import gguf
import numpy
import pytest
import support
from folders.writer import EMBEDDING, HIDDEN_SIZE, LAST_RESERVED, ROWS, TURN, random

from llm_conformance.adapters.files.rows import mlx_rows

MLX_SCHEMES = [
    ("affine", 3, 32),
    ("affine", 4, 64),
    ("affine", 8, 32),
    ("mxfp4", 4, 32),
    ("nvfp4", 4, 16),
    ("mxfp8", 8, 32),
]
ROW_BY_STATE = {
    "the mean of the other rows": lambda matrix: matrix.mean(axis=0),
    "the same as that of an unused token": lambda matrix: (
        matrix[LAST_RESERVED] + 0.002 * (random(HIDDEN_SIZE) - 0.1)
    ),
    "near zero": lambda matrix: 1e-3 * matrix[0],
    None: lambda matrix: matrix[TURN],
}


@pytest.fixture(autouse=True)
def no_bundles(monkeypatch):
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)


def add_common_direction(model):
    """Real embeddings share a direction, so quantization error is large relative to row differences."""
    model.store({EMBEDDING: model.tensors[EMBEDDING] + 1.5 * (random(1, HIDDEN_SIZE) - 0.1)})


def quantize_with_mlx(model, mode, bits, group):
    mx = pytest.importorskip("mlx.core")
    parts = mx.quantize(mx.array(model.tensors[EMBEDDING]), group, bits, mode=mode)
    names = [EMBEDDING.replace("weight", part) for part in ("weight", "scales", "biases")]
    model.store({name: numpy.array(part) for name, part in zip(names, parts, strict=False)})
    model.set("config.json", quantization={"group_size": group, "bits": bits, "mode": mode})
    return numpy.array(mx.dequantize(*parts, group_size=group, bits=bits, mode=mode).astype(mx.float32))


def assert_state(session, path, state):
    result = support.judge(session, path, "files", "weights.trained")
    assert [finding.actual for finding in result.findings] == ([state] if state else []), result.reason
    assert result.status == ("fail" if state else "pass")


@pytest.mark.parametrize("scheme", MLX_SCHEMES, ids=str)
def test_dequantized_rows_match_mlx(model, scheme):
    expected = quantize_with_mlx(model, *scheme)
    assert numpy.allclose(mlx_rows(model.path, range(ROWS), EMBEDDING), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("state", ROW_BY_STATE)
@pytest.mark.parametrize("scheme", MLX_SCHEMES, ids=str)
def test_row_state_after_mlx_quantization(session, model, scheme, state):
    add_common_direction(model)
    model.set_rows(EMBEDDING, [TURN], ROW_BY_STATE[state])
    quantize_with_mlx(model, *scheme)
    assert_state(session, model.path, state)


@pytest.mark.parametrize("state", ROW_BY_STATE)
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q8_0"])
def test_row_state_after_gguf_quantization(session, model, tmp_path, kind, state):
    add_common_direction(model)
    model.set_rows(EMBEDDING, [TURN], ROW_BY_STATE[state])
    assert_state(session, model.convert(tmp_path / "model.gguf", kind=gguf.GGMLQuantizationType[kind]), state)
