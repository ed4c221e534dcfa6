"""Real-world model layouts are read, and each unreadable file gets one clear error message."""

import json
import shutil
import socket

import gguf
import pytest
import support
from folders.quirks import write_llama_3_as_first_published
from folders.writer import STOP, TEMPLATE, random

from llm_conformance.adapters.files.rows import float_rows
from llm_conformance.fixtures import hub
from llm_conformance.fixtures.conversions.gguf_graft import gguf_with_dummy_weights
from llm_conformance.fixtures.errors import ModelError, Unreachable
from llm_conformance.fixtures.formats.gguf_file import Header
from llm_conformance.fixtures.formats.ranks import LLAMA3_RANK_FILE
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.repro.stored import read_case
from llm_conformance.harness.run.replay import replay

GIT_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
PHI3 = "models/microsoft/Phi-3-mini-128k-instruct"


def truncate(name, keep):
    return lambda model: model.write(name, (model.path / name).read_bytes()[:keep])


def make_dangling_symlink(model):
    model.remove("generation_config.json")
    (model.path / "generation_config.json").symlink_to("../../blobs/0")


# (damage, a property that needs the file, a phrase in its error, a property that must still be checked)
UNREADABLE_FILE_CASES = [
    (
        lambda model: model.write("tokenizer.json", GIT_LFS_POINTER),
        "special.ids",
        "git lfs pull",
        "weights.shapes",
    ),
    (
        lambda model: model.write("model.safetensors", GIT_LFS_POINTER),
        "weights.shapes",
        "git lfs pull",
        "pad.no_collision",
    ),
    (
        lambda model: model.write("tokenizer.model", GIT_LFS_POINTER),
        "agreement.encode",
        "git lfs pull",
        "special.stop",
    ),
    (truncate("tokenizer.json", 5000), "special.ids", "tokenizer.json is not valid JSON", "weights.trained"),
    (
        truncate("generation_config.json", 9),
        "special.stop",
        "generation_config.json is not",
        "agreement.encode",
    ),
    (truncate("config.json", 20), "weights.shapes", "config.json is not valid JSON", "special.stable"),
    (truncate("model.safetensors", 100), "weights.shapes", "not a valid safetensors", "special.stop"),
    (truncate("model.safetensors", 100_000), "weights.trained", "is truncated", "special.stop"),
    (lambda model: model.write("config.json", "[]"), "weights.shapes", "JSON object", "special.stable"),
    (
        lambda model: model.write("tokenizer.json", "{}"),
        "special.ids",
        "not a valid tokenizer",
        "weights.shapes",
    ),
    (
        lambda model: model.set("tokenizer_config.json", eos_token=2),
        "special.ids",
        "text of a token",
        "agreement.encode",
    ),
    (
        lambda model: model.write("config.json", '{"a":' * 900 + "1" + "}" * 900),
        "weights.shapes",
        "nested",
        "special.stable",
    ),
    (make_dangling_symlink, "special.stop", "cp -rL", "agreement.encode"),
]


@pytest.mark.parametrize(("damage", "property", "phrase", "other"), UNREADABLE_FILE_CASES)
def test_unreadable_file(session, model, damage, property, phrase, other):
    damage(model)
    result = support.judge(session, model.path, "files", property)
    assert result.status == "error"
    assert phrase in result.reason
    assert ";" not in result.reason
    assert support.judge(session, model.path, "files", other).cases


def test_template_saved_as_utf_16(session, model):
    model.write("chat_template.jinja", TEMPLATE.encode("utf-16"))
    [finding] = support.judge(session, model.path, "files", "chat.prefix").findings
    assert "chat_template.jinja was saved as UTF-16" in finding.summary


@pytest.mark.parametrize("turns", [0, 2])
def test_template_that_hangs(session, model, monkeypatch, turns):
    monkeypatch.setattr("llm_conformance.suites.shared.files.model_files.TEMPLATE_RENDER_TIMEOUT_SECONDS", 1)
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    model.template("{{ bos_token }}", f"{{% if messages[{turns}:] %}}{loop}{{% endif %}}")
    result = support.judge(session, model.path, "files", "chat.prefix")
    [finding] = result.findings
    assert (result.status, finding.reproduced, len(finding.input)) == ("fail", True, turns + 1)
    assert "chat_template in tokenizer_config.json hangs" in finding.summary
    assert support.judge(session, model.path, "files", "special.stop").status == "pass"


@pytest.mark.parametrize(
    ("keep", "phrase"), [(0, "cannot be read"), (30, "truncated"), (20_000, "truncated"), (-100, "truncated")]
)
def test_truncated_gguf(session, model, tmp_path, keep, phrase):
    file = model.convert(tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes()[:keep])
    result = support.judge(session, file, "files", "weights.shapes")
    assert result.status == "error"
    assert phrase in result.reason


def test_missing_part_of_a_gguf(session, model, tmp_path):
    model.convert(tmp_path / "model.gguf", split=2)
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    second.unlink()
    [finding] = support.judge(session, first, "files", "weights.shapes").findings
    assert second.name in finding.summary


def test_path_that_is_not_a_model_is_rejected(model, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, phrase in [
        (tmp_path / "empty", "holds no model"),
        (tmp_path, "Name one of them"),
        (tmp_path / "nothing", "no file or folder"),
        (tmp_path / "nothing.gguf", "no file"),
        (model.path / "config.json", "Give its folder"),
        ("not a/hub/id", "not a file, folder, built-in model name"),
    ]:
        with pytest.raises(ModelError, match=phrase):
            resolve_model_argument(str(name))


def test_notes_mention_ignored_pickles_and_remote_code(model):
    model.remove("model.safetensors")
    model.write("pytorch_model.bin", b"never opened")
    model.set("config.json", auto_map={"AutoModel": "own.Model"})
    pickled, code = resolve_model_argument(str(model.path)).notes
    assert "pickle" in pickled
    assert "never run" in code


def test_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        run = support.command("check", "org/name", "--runtime=files", f"--out={tmp_path / 'out'}", env=env)
    assert run.returncode == 2
    assert run.stdout.count("the hub cannot be reached") == 1
    assert "Traceback" not in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        ("GatedRepoError", "gated"),
        ("RepositoryNotFoundError", "no such folder"),
        ("RevisionNotFoundError", "revision"),
    ],
)
def test_hub_errors_are_explained(monkeypatch, kind, phrase):
    import huggingface_hub

    def refuse(*_, **__):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(Unreachable, match=phrase):
        resolve_model_argument("org/name")


@pytest.mark.parametrize("weights", [False, True])
def test_hub_id_with_a_revision(model, monkeypatch, weights):
    downloads = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda id, **options: downloads.append((id, options)) or model.path,
    )
    found = resolve_model_argument("org/name@v2", real_weights=weights)
    [(id, options)] = downloads
    assert (id, options["revision"], found.folder.revision) == ("org/name", "v2", "v2")
    assert (hub.WEIGHT_FILES[0] in options["allow_patterns"]) == found.weights_fetched == weights


def test_standalone_gguf_has_the_same_tokens_and_template_as_its_source(model, tmp_path):
    lone, source = (
        resolve_model_argument(str(model.convert(tmp_path / "model.gguf"))),
        resolve_model_argument(str(model.path)),
    )
    for resolved in (lone, source):
        assert (resolved.chat_template, resolved.token("eos"), resolved.token("unk")) == (
            TEMPLATE,
            "<|stop|>",
            None,
        )
    assert vocabulary_of(lone).pieces == vocabulary_of(source).pieces
    assert vocabulary_of(lone).control_tokens == vocabulary_of(source).control_tokens


def test_gguf_header_reader_agrees_with_the_gguf_package(model, tmp_path):
    file = model.convert(tmp_path / "model.gguf")
    ours, theirs = Header(file), gguf.GGUFReader(file)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.values == fields
    assert [tensor["offset"] for tensor in ours.tensors.values()] == [
        tensor.data_offset for tensor in theirs.tensors
    ]


def test_tokenizer_test_gguf_keeps_the_users_wrong_metadata(model, tmp_path):
    wrong = {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.eos_token_id": STOP - 1, "general.name": "Phi3"}
    file = model.convert(tmp_path / "model.gguf", wrong)
    theirs, graft = (
        Header(file),
        Header(gguf_with_dummy_weights(resolve_model_argument(str(model.path), file)).path),
    )
    keys = [key for key in theirs.values if key.startswith("tokenizer.") or key == "general.name"]
    assert [(graft.values[key], graft.types[key]) for key in keys] == [
        (theirs.values[key], theirs.types[key]) for key in keys
    ]
    assert sorted(key for key in graft.values if key.startswith("tokenizer.")) == sorted(
        set(keys) - {"general.name"}
    )


def test_bfloat16_rows(tmp_path):
    bits = (random(5, 4).view("u4") >> 16).astype("<u2")
    header = json.dumps({"w": {"dtype": "BF16", "shape": [5, 4], "data_offsets": [0, 40]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bits.tobytes())
    assert float_rows(tmp_path, [4, 1, 2], "w") == pytest.approx(random(5, 4)[[4, 1, 2]], rel=0.01)


def test_folder_in_metas_original_format(session, tmp_path):
    shutil.copy(LLAMA3_RANK_FILE.path, tmp_path)
    (tmp_path / "params.json").write_text('{"vocab_size": 128256}')
    assert support.judge(session, tmp_path, "files", "weights.shapes").status == "pass"
    assert vocabulary_of(session.model(str(tmp_path))).control_tokens["<|eot_id|>"] == 128009


def test_sentencepiece_only(session, tmp_path):
    shutil.copytree(support.shared(PHI3), tmp_path / "phi", ignore=lambda *_: ["tokenizer.json"])
    for property in ("special.ids", "special.stop", "weights.shapes"):
        assert support.judge(session, tmp_path / "phi", "files", property).status == "pass"


def test_vocab_and_merges_only(session, model):
    content = model.json("tokenizer.json")["model"]
    model.remove("tokenizer.json")
    model.set("vocab.json", **content["vocab"])
    model.write("merges.txt", "\r\n".join(content["merges"]))
    model.set("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    for property in ("special.ids", "special.stop", "pad.no_collision", "weights.shapes", "weights.trained"):
        assert support.judge(session, model.path, "files", property).status == "pass"


def test_llama3_as_first_published_does_not_stop(session, tmp_path):
    folder = write_llama_3_as_first_published(tmp_path / "llama3")
    [finding] = support.judge(session, folder, "files", "special.stop").findings
    assert finding.summary == (
        "Assistant turns end with <|eot_id|> (128009), but generation stops only on <|end_of_text|> "
        "(128001). The model will run on past its answer. Add 128009 to eos_token_id in config.json."
    )


@pytest.mark.parametrize("name", [PHI3, "gguf/ggml-vocab-gpt-2.gguf", "gguf/ggml-vocab-phi-3.gguf"])
def test_published_files_do_not_fail(session, name):
    for property in ("agreement.encode", "special.ids", "special.stable", "special.bos", "special.stop"):
        assert support.judge(session, support.shared(name), "files", property).status in ("pass", "warn")


def test_a_hub_model_keeps_its_commit_and_its_other_templates(model, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    listed = ["config.json", "onnx/config.json", "additional_chat_templates/tools.jinja", "adapter/a.json"]
    snapshot, fetched = model.path.rename(tmp_path / ("c0ffee" * 7)[:40]), []

    def download(id, revision, **patterns):
        fetched.append((revision, list(filter_repo_objects(listed, **patterns))))
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (snapshot / "generation_config.json").write_text('{"eos_token_id": 3001}')
    with support.session() as session:
        result = support.judge(session, "org/name", "files", "special.stop")
    bundle = session.options.out / result.findings[0].repro
    assert result.model_revision == snapshot.name
    for name in ("repro.py", "evidence.txt", "case.json"):
        assert snapshot.name in (bundle / name).read_text()
    assert replay(read_case(bundle), "files", session.options).verdict == "still failing"
    assert fetched == [(revision, [listed[0], listed[2]]) for revision in (None, snapshot.name)]
