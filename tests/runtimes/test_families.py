"""Each tokenizer format works as an oracle and converts to GGUF. Family quirks are not reported."""

import json
import shutil

import pytest
from folders.quirks import MISTRAL_V3, write_sentencepiece_only_model
from support import judge, session, shared

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.conversions.pre_tokenizer_names import pre_tokenizer_name
from llm_conformance.fixtures.errors import Unsupported
from llm_conformance.fixtures.families import KNOWN_TOKENIZERS, PRE_TOKENIZER_DETECTION_TEXT
from llm_conformance.fixtures.formats.ranks import LLAMA3_RANK_FILE, read_tiktoken_ranks, write_tiktoken_ranks
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.files import scripted_folder
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of

QWEN2, QWEN3 = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-0.6B"
GEMMA, GPT_OSS, DEEPSEEK = "google/gemma-3-4b-it", "openai/gpt-oss-20b", "deepseek-ai/DeepSeek-V3"
KIMI, NEMO = "moonshotai/Kimi-K2-Instruct", "mistralai/Mistral-Nemo-Base-2407"


@pytest.fixture(scope="module")
def search():
    with session(no_known=True) as running, pytest.MonkeyPatch.context() as patch:
        patch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
        yield running


def published_model(search, name):
    return search.model(str(shared(f"models/{name}")))


def folder_with(tmp_path, file):
    shutil.copy(file.path, tmp_path / "tokenizer.model")
    return resolve_model_argument(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "library", "pre"),
    [
        (QWEN2, "tokenizers", "qwen2"),
        (KIMI, "tiktoken", "kimi-k2"),
        (NEMO, "tiktoken", "tekken"),
        (DEEPSEEK, "tokenizers", "deepseek-v3"),
        (GPT_OSS, "tokenizers", "gpt-4o"),
    ],
)
def test_oracle_ids_match_the_hash_in_llama_cpps_converter(search, name, library, pre):
    model = published_model(search, name)
    assert (oracle_of(model).library.name, pre_tokenizer_name(model)) == (library, pre)


def test_llama_4_rank_file_encodes_like_metas_tokenizer(tmp_path):
    from llama_models.llama4.tokenizer import Tokenizer as MetaTokenizer

    model, text = (
        folder_with(tmp_path, KNOWN_TOKENIZERS["llama4"].file),
        f"<|header_start|>{PRE_TOKENIZER_DETECTION_TEXT}<|eot|>",
    )
    oracle, expected = (
        oracle_of(model),
        MetaTokenizer.get_instance().encode(text, bos=False, eos=False, allowed_special="all"),
    )
    assert oracle.encode(text) == oracle.independent_of(str(oracle.library)).encode(text) == expected
    assert pre_tokenizer_name(model) == "llama4"
    with session() as quick:
        assert judge(quick, tmp_path, "llama-models", "special.ids").status == "pass"


def test_unknown_rank_file_has_no_oracle_but_is_still_round_tripped(search, tmp_path):
    ranks = {piece: rank for piece, rank in read_tiktoken_ranks(LLAMA3_RANK_FILE.path).items() if rank < 2000}
    write_tiktoken_ranks(tmp_path / "own.tiktoken", ranks | {b"\xff\xfe": 2000})
    with pytest.raises(Unsupported, match="contains no pre-tokenizer pattern"):
        oracle_of(resolve_model_argument(str(tmp_path)))
    result = judge(search, tmp_path, "tiktoken", "roundtrip.text")
    assert result.status == "pass"
    assert any("pattern is not known" in note for note in result.notes)


def test_sentencepiece_piece_types_decide_which_tokens_are_special(tmp_path):
    vocabulary = vocabulary_of(folder_with(tmp_path, MISTRAL_V3))
    specials = [vocabulary.added[vocabulary.ids[text]].special for text in ("[INST]", "[REFERENCE_DOC_0]")]
    assert specials == [True, False]


def test_ledger_entry_for_an_ignored_tokenizer_class_is_not_stale(tmp_path):
    """For this model type, AutoTokenizer ignores the LlamaTokenizer that the files name."""
    write_sentencepiece_only_model(tmp_path / "model", "mistral")
    with session() as quick:
        assert judge(quick, tmp_path / "model", "transformers", "agreement.encode").status == "pass"


@pytest.mark.nightly
def test_gemmas_runs_of_spaces_are_ordinary_text_in_llama_cpp_too(search):
    model, text = published_model(search, GEMMA), "def f():\n    return  12345 \t猫"
    assert vocabulary_of(model).utf8_tokens[138] == "  "
    assert judge(search, model.name, "llama.cpp", "agreement.decode").status == "pass"
    encode = search.runtime("llama.cpp").open(model, Tokenizer).operation(Tokenizer.encode)
    assert encode(text) == oracle_of(model).encode(text)


@pytest.mark.parametrize(
    ("name", "runtime", "property", "is_expected_finding"),
    [
        (QWEN3, "llama.cpp", "agreement.encode", lambda f: (f.expected, f.actual) == ([1953], [64, 53839])),
        pytest.param(
            DEEPSEEK, "llama.cpp", "agreement.encode", lambda f: "~" in f.input, marks=pytest.mark.nightly
        ),
        (QWEN3, "mlx-lm", "roundtrip.stream", lambda f: (f.input, f.actual) == ([151669], "!")),
        (DEEPSEEK, "files", "special.bos", lambda f: "add_bos_token" in f.summary),
    ],
)
@pytest.mark.nightly
def test_the_search_finds_a_family_specific_fault(search, name, runtime, property, is_expected_finding):
    result = judge(search, published_model(search, name).name, runtime, property)
    assert result.status == "fail", result.reason
    assert any(map(is_expected_finding, result.findings)), result.findings


@pytest.mark.nightly
def test_gpt_oss_as_first_published_does_not_stop_after_a_call(search, tmp_path):
    folder = shutil.copytree(shared(f"models/{GPT_OSS}"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [200002, 199999]}')
    assert [200012] in [
        finding.expected for finding in judge(search, folder, "files", "special.stop").findings
    ]


@pytest.mark.parametrize("runtime", ["transformers", "tiktoken"])
def test_tekken_tokenizer_is_checked(search, runtime):
    result = judge(search, published_model(search, NEMO).name, runtime, "special.stable")
    assert result.status == "pass", (result.reason, result.findings)


def test_tokenizer_json_that_disagrees_with_tekken_json_is_reported(search, tmp_path):
    from llm_conformance.fixtures.assembled import tokenizer_json

    model = published_model(search, NEMO)
    content = json.loads(tokenizer_json(model).path.read_bytes())
    content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = KNOWN_TOKENIZERS["llama3"].pattern
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    shutil.copy(model.file("tekken.json").path, tmp_path)
    findings = judge(search, tmp_path, "files", "agreement.encode").findings
    assert "ids by tekken.json" in [finding.claim for finding in findings]


@pytest.mark.parametrize("runtime", ["files", "transformers", "llama.cpp"])
def test_template_that_requires_content_parts_receives_them(search, model, runtime):
    model.template("{{ m.content }}", "{{ m.content[0]['text'] + '' }}")
    model.set("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    result = judge(search, model.path, runtime, "chat.prefix")
    assert result.status == "pass", (result.reason, result.findings)


@pytest.mark.parametrize("runtime", ["llama.cpp", "mlx-lm"])
def test_a_runtime_may_set_enable_thinking_itself(search, model, runtime):
    switch = "{% if enable_thinking is defined %}{{ 'Think' if enable_thinking else 'Answer' }}: {% endif %}"
    model.template("<|turn|>assistant\n", "<|turn|>assistant\n" + switch)
    result = judge(search, model.path, runtime, "chat.agrees")
    assert result.status == "pass", (result.reason, result.findings)


def test_token_that_ends_a_tool_call_must_be_a_stop_token(search, model):
    call = "{{ m.tool_calls[0].function.arguments | tojson }}<|image|>"
    model.template("<|stop|>", "{% if m.tool_calls %}" + call + "{% else %}<|stop|>{% endif %}")
    [finding] = judge(search, model.path, "files", "special.stop").findings
    assert "calls a tool ends with <|image|>" in finding.summary


@pytest.mark.parametrize("spare_token", ["</think>", "<|tool|>"])
def test_a_token_used_by_the_template_is_never_suggested_as_the_pad(search, model, spare_token):
    def leave_one_spare(content):
        tokens = content["added_tokens"]
        for token in tokens[4:]:
            token["special"] = False
        tokens[-1].update(content=spare_token, special=True)

    model.edit("tokenizer.json", leave_one_spare)
    model.template("{{ m.content }}", "{{ '<|' + 'tool' + '|>' if m.role == 'x' }}{{ m.content }}")
    model.set("tokenizer_config.json", pad_token="<|stop|>", added_tokens_decoder=...)
    [finding] = judge(search, model.path, "files", "pad.no_collision").findings
    assert finding.summary.endswith("add a new pad token and resize the embeddings.")


@pytest.mark.parametrize("model_type", ["granite", "llama"])
def test_scripted_model_loads_with_the_original_models_tokenizer_class(model, model_type):
    """Otherwise a server would show a fault of GPT2Tokenizer that it does not have on Granite or OLMo 2."""
    auto = pytest.importorskip("transformers").AutoTokenizer
    model.set("config.json", model_type=model_type)
    model.set("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    scripted = scripted_folder(resolve_model_argument(str(model.path)))
    assert type(auto.from_pretrained(scripted.path)) is type(auto.from_pretrained(model.path))


def test_without_tokenizer_json_an_invalid_byte_may_only_erase_its_own_byte_run(tmp_path):
    write_sentencepiece_only_model(tmp_path / "model", "mistral")
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": 2}')
    answers = scripted_model_of(resolve_model_argument(str(tmp_path / "model")))
    texts = answers.valid_texts(
        [answers.first_token_id, *answers.encode_as_bytes(b"\n\xaa"), answers.first_token_id]
    )["texts"]
    assert {text.replace("\ufffd", "").strip() for text in texts} == {"A\nA", "AA"}
