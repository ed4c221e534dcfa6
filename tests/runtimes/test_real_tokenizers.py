"""On real runtimes, the adapters make the right calls, real faults are found, and quirks are not reported."""

import pytest
from support import judge, session, shared

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.registry import default_runtimes
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort
from llm_conformance.suites.shared.text.expected import expected_encoding, expected_roundtrip
from llm_conformance.suites.shared.text.texts import texts

PHI3 = "models/microsoft/Phi-3-mini-128k-instruct"


@pytest.fixture(scope="module")
def search():
    """A default-effort session without the ledger, so known inputs are not replayed."""
    with session(no_known=True, effort=Effort.DEFAULT) as running, pytest.MonkeyPatch.context() as patch:
        # Each repro script takes seconds to verify, and test_ledger_repros.py runs them all.
        patch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
        yield running


def tokenizer(search, model, runtime):
    try:
        return search.runtime(runtime).open(search.model(str(model)), "tokenizer")
    except Missing as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("runtime", [name for name in default_runtimes() if name != "files"])
@pytest.mark.nightly
def test_llama_cpps_public_vectors(search, runtime):
    separator = b"\n__ggml_vocab_test__\n"
    inputs = shared("gguf/ggml-vocab-llama-bpe.gguf.inp").read_bytes().split(separator)[:-1]
    lines = shared("gguf/ggml-vocab-llama-bpe.gguf.out").read_text().splitlines()
    assert len(inputs) == len(lines) == 46
    for encode in tokenizer(search, "llama32", runtime).operations(Tokenizer.encode, adds=False):
        assert [encode(text.decode()) for text in inputs] == [list(map(int, line.split())) for line in lines]


FAULTS = [
    ("llama32", "torchtune", "roundtrip.every_id", lambda f: f.input == [128011] and "KeyError" in f.actual),
    ("llama32", "torchtune", "roundtrip.text", lambda f: (f.input, f.actual) == ("<||>", "")),
    ("llama32", "llama.cpp", "agreement.encode", lambda f: f.input[0] == "\u1c89" and len(f.input) <= 3),
    ("llama32", "mlx-lm", "roundtrip.stream", lambda f: (f.input, f.actual) == ([188], "Ā")),
    (
        "llama32",
        "tiktoken",
        "roundtrip.long_runs",
        lambda f: f.input["pattern"] == " " and "Panic" in f.actual,
    ),
    ("llama32_vision", "llama-models", "special.ids", lambda f: (f.expected, f.actual) == (128256, 128011)),
    ("smollm2", "transformers", "agreement.encode", lambda f: (f.input, f.actual) == ("  0", [216, 216, 32])),
    (PHI3, "llama.cpp", "agreement.encode", lambda f: f.input.endswith("|> ") and len(f.expected) == 1),
    (PHI3, "torchtune", "roundtrip.every_id", lambda f: f.input == [32000] and "IndexError" in f.actual),
    (PHI3, "mlx-lm", "roundtrip.stream", lambda f: f.input == [32011] and "IndexError" in f.actual),
]


def model_argument(model):
    return shared(model) if model.startswith("models/") else model


@pytest.mark.parametrize(("model", "runtime", "property", "is_expected_finding"), FAULTS)
@pytest.mark.nightly
def test_the_search_finds_a_real_fault_and_shrinks_it(search, model, runtime, property, is_expected_finding):
    result = judge(search, model_argument(model), runtime, property)
    assert result.status == "fail", result.reason
    assert any(map(is_expected_finding, result.findings)), result.findings


QUIRKS = {
    "long runs are split on purpose": ("llama32", "llama-models", "roundtrip.long_runs"),
    "reserved tokens have different names": ("llama32", "llama-models", "special.ids"),
    "reserved and partial-character ids decode differently": (
        "llama32",
        "llama-models",
        "roundtrip.every_id",
    ),
    "special tokens are never parsed": ("llama32", "torchtune", "agreement.encode"),
    "a formatter has its own format": ("llama32", "torchtune", "chat.agrees"),
    "the template has a BOS of its own": ("llama32", "transformers", "special.bos"),
    "the files ask for a clean-up": ("llama32", "transformers", "roundtrip.text"),
    "the server leaves BOS out of the text": ("llama32", "llama.cpp", "special.bos"),
    "a final assistant message would be a prefill": ("llama32", "llama.cpp", "chat.prefix"),
    "a template inserts the date": ("models/meta-llama/Llama-3.2-1B-Instruct", "transformers", "chat.agrees"),
    "the tokenizer file changes text": (PHI3, "tokenizers", "roundtrip.text"),
    "a prefix space is added": (PHI3, "llama.cpp", "agreement.decode"),
    "an added token is not special": (PHI3, "llama.cpp", "special.stable"),
    "some ids have no token": (PHI3, "transformers", "roundtrip.every_id"),
    "the vocabulary lacks bytes": ("smollm2", "tokenizers", "roundtrip.text"),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_legitimate_quirk_is_not_a_failure(search, quirk):
    model, runtime, property = QUIRKS[quirk]
    result = judge(search, model_argument(model), runtime, property)
    assert result.status in ("pass", "warn"), (result.reason, result.findings)


def test_a_long_text_may_keep_its_prefix_space():
    with session() as quick:
        result = judge(quick, shared("gguf/ggml-vocab-phi-3.gguf"), "llama.cpp", "roundtrip.long_runs")
    assert [finding for finding in result.findings if finding.claim == "long text"] == []
    assert result.cases > 10


def test_a_stream_may_drop_its_first_space_if_the_adapter_declares_it(search):
    assert tokenizer(search, "llama32", "mlx-lm").operation(Tokenizer.stream)([264]) == "a"
    findings = judge(search, "llama32", "mlx-lm", "roundtrip.stream").findings
    assert all("\0" in finding.expected for finding in findings)


def test_special_ids_supplied_by_the_adapter_are_not_checked(search):
    assert judge(search, "llama32", "tiktoken", "special.ids").status == "unsupported"


def test_the_oracle_library_is_not_compared_with_itself(search):
    assert judge(search, "llama32", "tokenizers", "agreement.decode").status == "unsupported"
    padding_and_offsets = judge(search, "llama32", "tokenizers", "agreement.encode")
    assert "compared with itself" in padding_and_offsets.reason and padding_and_offsets.cases < 1000


def test_expected_roundtrip_follows_the_models_files(search):
    phi3 = search.model(str(shared(PHI3)))
    assert expected_roundtrip(phi3, True)("a▁b<|end|>\n") == "a b<|end|>"
    assert expected_roundtrip(search.model("llama32"), True)("a▁b<|eot_id|>\n") == "a▁b<|eot_id|>\n"


def test_text_with_a_byte_that_has_no_token_is_not_judged(search):
    try:
        expected = expected_encoding(oracle_of(search.model("smollm2")))
    except Unreachable as reason:
        pytest.skip(str(reason))
    assert (expected(" \x04'").reason, expected(" '")) == ("byte-without-token", [637])


def test_generated_texts_vary_and_have_no_lone_surrogate(search):
    [generated] = texts(vocabulary_of(search.model("llama32"))).input_batches(search.options)
    assert len(generated) > 500
    assert not any("\ud800" <= character <= "\udfff" for text in generated for character in text)
