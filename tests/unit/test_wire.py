"""Values sent between the harness and a worker arrive unchanged, and data is never decoded as code."""

import json
from pathlib import Path

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import SEEDED

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.workers import wire

TEXTS = st.text(st.characters())  # lone surrogates too, which a model's JSON can hold
KEYS = st.sampled_from(["$function", "$path", "function", "raised", "array"]) | st.text()
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | KEYS | TEXTS
TAGGED_VALUES = st.builds(Raised, st.text(), st.text()) | st.sampled_from([Path("/a b/é"), wire.dumps])


def nested(leaves):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=10)


@SEEDED
@given(nested(SCALARS | TAGGED_VALUES))
def test_a_message_is_one_line_and_round_trips(message):
    line = wire.dumps(message)
    assert line.index(b"\n") == len(line) - 1
    assert repr(wire.loads(line)) == repr(message)


@SEEDED
@given(arrays(st.sampled_from(["<f2", "<f4", ">f8", "<i8", "?"]), array_shapes(min_side=0, max_side=3)))
def test_an_array_or_a_view_round_trips_exactly(array):
    for sent in (array, array.T, array[::2]):
        arrived = wire.loads(wire.dumps(sent))
        assert (arrived.dtype, arrived.shape, arrived.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


def test_a_function_tag_from_another_run_is_plain_data(monkeypatch):
    stored = json.loads(wire.dumps(wire.dumps))
    monkeypatch.setattr(wire, "TYPE_TAG_KEY", "another")
    assert wire.loads(wire.dumps(stored)) == stored


def test_a_numpy_scalar_becomes_a_number_and_other_objects_are_rejected():
    assert wire.loads(wire.dumps([numpy.int64(3)])) == [3]
    with pytest.raises(TypeError, match="returned a set"):
        wire.dumps({1})
