"""A server's small vocabulary must not change what is found."""

import pytest
import support

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.small_vocabulary import new_id_by_original, with_small_vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort
from llm_conformance.harness.run import session as session_module
from llm_conformance.suites.shared.server import opening

TEXT = '<|eot_id|> Conformance suites{"weigh": [1024]}\n'


def test_a_text_whose_tokens_are_kept_is_split_as_before():
    model = resolve_model_argument("llama32")
    ids = oracle_of(model).encode(TEXT)
    small = with_small_vocabulary(model, ids)
    new_id = new_id_by_original(small)
    assert vocabulary_of(small).rows == len(new_id) < 8000
    assert oracle_of(small).encode(TEXT) == [new_id[id] for id in ids]
    assert oracle_of(small).added_bos_eos() == ([new_id[128000]], [])
    assert small.generation_config["eos_token_id"] == [new_id[id] for id in (128001, 128008, 128009)]


def verdicts(runtime, property, effort):
    with support.session(effort=effort) as session:
        result = support.judge(session, "agent", runtime, property)
    return result.status, {(finding.claim, (finding.known or {}).get("id")) for finding in result.findings}


@pytest.mark.parametrize(
    ("runtime", "property", "effort"),
    [
        ("llama.cpp", "serve.stop", Effort.QUICK),
        *(
            pytest.param(runtime, property, Effort.DEFAULT, marks=pytest.mark.nightly)
            for runtime in ("llama.cpp", "mlx-lm")
            for property in ("serve.stop", "serve.text", "serve.usage", "serve.concurrent", "tools.parse")
        ),
    ],
)
def test_both_vocabularies_give_the_same_verdicts(monkeypatch, runtime, property, effort):
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)
    with_small = verdicts(runtime, property, effort)
    monkeypatch.setattr(opening, "_small_model", lambda _: None)
    assert with_small == verdicts(runtime, property, effort)
    assert with_small[0] in ("pass", "known")
