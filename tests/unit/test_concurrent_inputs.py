"""When several inputs hang a server together, an innocent one is blamed only if none fails alone."""

from types import SimpleNamespace

import pytest

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.workers.pipeline import Pipeline

ERROR = Raised("ServerError", "HTTP 500")


def run(handle, steps, inputs, seconds):
    [input] = inputs
    if isinstance(input, list):
        return [Raised("hang", "no answer")]
    return [ERROR if input == "bad" else input]


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (["good", "bad"], ["good", ERROR]),
        (["good", "fine"], [Raised("hang", "with 2 concurrent requests, no answer")]),
    ],
)
def test_a_hang_of_concurrent_inputs(inputs, outputs):
    loaded = SimpleNamespace(load=SimpleNamespace(concurrency=2), runtime=SimpleNamespace(run=run))
    assert Pipeline(loaded).concurrently().run(inputs) == outputs
