"""Small models with quirks that no built-in profile has, for reproducing the ledger's entries."""

import contextlib
import json
import shutil

from folders.writer import Folder
from llm_conformance.fixtures.assets import PackageFile
from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.resolve import resolve_model_argument

ROPE_PARAMETERS_ONLY = {
    "rope_theta": ...,
    "rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"},
}
MISTRAL_V3 = PackageFile(
    "mistral-common", "mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3"
)


def saved_by_transformers_5(path):
    Folder(path).set("config.json", rms_norm_eps=1e-5, max_position_embeddings=4096, **ROPE_PARAMETERS_ONLY)


def with_linear_rope(path):
    Folder(path).set("config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})


def phi3_with_a_window(path):
    Folder(path).set("config.json", model_type="phi3", architectures=["Phi3ForCausalLM"], sliding_window=2047)


def with_an_unspelled_token(path):
    """As in Cohere's vocabulary, id 264 is an emoji that is not written in the byte-level alphabet."""

    def replace_token(content):
        model = content["model"]
        [old] = [text for text, id in model["vocab"].items() if id == 264]
        model["vocab"]["\N{GRINNING FACE}"] = model["vocab"].pop(old)
        model["merges"] = [
            pair for pair in model["merges"] if old not in (*pair.split(), pair.replace(" ", ""))
        ]

    folder = Folder(path)
    folder.edit("tokenizer.json", replace_token)
    folder.add_token("<|START_OF_TURN_TOKEN|>")


def write_sentencepiece_only_model(path, model_type):
    path.mkdir(parents=True)
    shutil.copy(MISTRAL_V3.path, path / "tokenizer.model")
    (path / "config.json").write_text(
        json.dumps({"model_type": model_type, "vocab_size": 32768, "eos_token_id": 2})
    )
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **named}))


def write_llama_2_tokenizer(path, legacy):
    """Phi-3 has Llama 2's tokenizer."""
    phi3 = resolve_model_argument("phi3")
    path.mkdir(parents=True)
    shutil.copy(phi3.file("tokenizer.json").path, path)
    (path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32064}))
    (path / "tokenizer_config.json").write_text(json.dumps(phi3.tokenizer_config | {"legacy": legacy}))


def write_llama_3_as_first_published(path):
    """Its turns end with <|eot_id|>, but it stops only on <|end_of_text|>. It adds no BOS."""
    shutil.copytree(resolve_model_argument("llama32").folder.path, path)
    (path / "generation_config.json").unlink()
    for name, change in {
        "config.json": {"eos_token_id": 128001},
        "tokenizer_config.json": {"eos_token": "<|end_of_text|>"},
        "tokenizer.json": {"post_processor": None},
    }.items():
        (path / name).write_text(json.dumps(json.loads((path / name).read_bytes()) | change))
    return path


def write_quirky_models(root):
    for write in (saved_by_transformers_5, with_linear_rope, phi3_with_a_window, with_an_unspelled_token):
        write(root / write.__name__)
    write_llama_3_as_first_published(root / "first_llama_3")
    for model_type in ("llama", "mistral"):
        write_sentencepiece_only_model(root / f"sentencepiece_{model_type}", model_type)
    with contextlib.suppress(Unreachable):
        for legacy in (False, True):
            write_llama_2_tokenizer(root / f"legacy_{legacy}", legacy)
    return sorted(map(str, root.iterdir()))
