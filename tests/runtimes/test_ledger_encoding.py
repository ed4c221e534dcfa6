"""A known fault of a runtime's `encode` explains the same symptom in its other calls, and nothing else."""

import json

import pytest
from fakes.models import write_model
from folders.quirks import write_llama_2_tokenizer, write_sentencepiece_only_model
from support import judge, session

from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.families import MODEL_TYPES_IGNORING_TOKENIZER_CLASS
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.ledger import CellLedger, read_ledger
from llm_conformance.harness.ledger.signatures import signature_classes_by_name

# In a chat, this trigger spans the end of a message and the template's text after it.
FAULT = "misses special after newline"
ENTRY = """
[[known]]
id = "misses-special"
runtime = "fake"
versions = ">=1"
property = "agreement.encode"
claim = "special tokens"
input = "\\n<|end|>"
signature = { name = "text", pattern = '\\n<\\|', differs_in = '' }
reason = "After a line break, no special token is parsed."
"""


def chat_findings(tmp_path, *faults, ledger=ENTRY):
    (tmp_path / "known.toml").write_text(ledger)
    with session("tokenizer", known=(tmp_path / "known.toml",)) as fake:
        return judge(fake, write_model(tmp_path / "model", *faults), "fake", "chat.agrees").findings


def test_known_encode_fault_explains_wrong_chat_ids(tmp_path):
    assert [finding.known["id"] for finding in chat_findings(tmp_path, FAULT)] == ["misses-special"]


@pytest.mark.parametrize("other", ["drops system", "forgets old turns"])
def test_a_separate_chat_fault_is_still_reported(tmp_path, other):
    assert {finding.status for finding in chat_findings(tmp_path, FAULT, other)} >= {"fail"}


@pytest.mark.parametrize("ledger", [ENTRY.replace("'\\n<", "'\\t<"), ENTRY + "ways = '^encode_unparsed'"])
def test_an_entry_for_another_fault_or_another_call_explains_nothing(tmp_path, ledger):
    assert {finding.status for finding in chat_findings(tmp_path, FAULT, ledger=ledger)} == {"fail"}


@pytest.mark.parametrize(("faults", "explained"), [([FAULT], True), ([], False)])
def test_known_encode_fault_explains_only_the_token_count_that_encode_gives(tmp_path, faults, explained):
    (tmp_path / "known.toml").write_text(ENTRY)
    prompt = "<|turn|>user\nOne\n<|end|>"
    with session("tokenizer") as fake:
        runtime, model = fake.runtime("fake"), fake.model(str(write_model(tmp_path / "model", *faults)))
        listed = CellLedger(read_ledger([tmp_path / "known.toml"]), runtime, model, "tools.prompt")
        [entry] = listed.entries_for_claim("prompt's length")
        right, wrong = (len(oracle_of(model).encode(prompt, parse)) for parse in (True, False))
        expected = {"lengths": [right], "prompts": [prompt]}
        matched_counts = [
            count for count in range(100) if entry.signature.matches({"turns": []}, expected, count)
        ]
    assert matched_counts == ([wrong] if explained else [])


def test_transformers_legacy_flag_explains_the_space_after_a_templates_own_token(tmp_path):
    """As in TinyLlama, whose template has text right after </s>."""
    try:
        write_llama_2_tokenizer(tmp_path / "model", legacy=False)
    except Unreachable as reason:
        pytest.skip(str(reason))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    with session() as quick:
        result = judge(quick, tmp_path / "model", "transformers", "chat.agrees")
    assert result.status == "known", result.findings
    assert "transformers-follows-legacy-flag" in [finding.known["id"] for finding in result.findings]


def test_non_legacy_sentencepiece_fault_also_explains_long_runs(tmp_path):
    """As in Mistral 7B. The long runs are explained by the entry of agreement.encode."""
    write_sentencepiece_only_model(tmp_path / "model", "mistral")
    file = tmp_path / "model/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"legacy": False}))
    with session() as quick:
        result = judge(quick, tmp_path / "model", "transformers", "roundtrip.long_runs")
    assert result.status == "known", result.findings


def test_list_of_ignored_tokenizer_classes_matches_transformers():
    auto = pytest.importorskip("transformers.models.auto.tokenization_auto")
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    generic = ("TokenizersBackend", "MistralCommonBackend")
    ignored = {name for name, used in auto.TOKENIZER_MAPPING_NAMES.items() if used in generic}
    assert ignored & CAUSAL.keys() <= MODEL_TYPES_IGNORING_TOKENIZER_CLASS <= ignored


def test_tokens_held_back_for_different_stop_strings_are_one_fault(tmp_path):
    """The scripted words depend on the vocabulary. Here, each ends with the start of a stop string."""
    write_sentencepiece_only_model(tmp_path / "model", "mistral")
    with session() as quick:
        model = quick.model(str(tmp_path / "model"))
    signature = signature_classes_by_name()["stop_start_lost"]().for_model(model)
    script = {"ids": oracle_of(model).encode("An item https"), "stop": [" https#", "ms#"], "max_tokens": 3}
    right = [[" An item https", "length"]]
    assert signature.matches(script, right, [" An", "length"])
    assert not signature.matches(script | {"stop": [" https#"]}, right, [" An", "length"])
    assert not signature.matches(script, right, ["", "length"])


def test_known_encode_fault_explains_a_chat_containing_u2581():
    """Its text cannot be recovered from the ids. llama.cpp has a known fault on every Phi-3 prompt."""
    with session() as real:
        result = judge(real, "phi3", "llama.cpp", "chat.agrees")
    assert [finding.known and finding.known["id"] for finding in result.findings] == [
        "llama-cpp-ignores-rstrip"
    ]
