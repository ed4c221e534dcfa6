"""source.weights and source.logits pass right conversions and merges, and name what is wrong with others."""

import shutil

import gguf
import numpy
import pytest
import support
from folders.writer import EMBEDDING, Folder, random

from llm_conformance.harness.run import session as session_module

QUERY, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)

    def judge(model, property="source.weights", runtime="files", **folders):
        options = {name: value if name == "gguf" else str(value.path) for name, value in folders.items()}
        with support.session(**options) as session:
            return support.judge(session, model.path, runtime, property)

    return judge


def outcome(result):
    return result.status, [finding.kind for finding in result.findings]


def with_zero_rows(matrix):
    return numpy.concatenate([matrix[:40], 0 * matrix[40:42], matrix[42:]])


def test_a_cast_and_a_quantization_pass(judge, model, source):
    model.save({name: tensor.astype("float16") for name, tensor in model.tensors.items()})
    assert outcome(result := judge(model, source=source)) == ("pass", []) and result.cases == 21
    model.save(source.tensors)
    model.quantize_as_mlx()
    assert outcome(judge(model, source=source)) == ("pass", [])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (QUERY, lambda tensor: None, "missing"),
        (QUERY, numpy.zeros_like, "zeroed"),
        (QUERY, lambda tensor: tensor.T.copy(), "transposed"),
        (DOWN, lambda tensor: tensor.T.copy(), "transposed"),
        (QUERY, lambda tensor: tensor.reshape(4, 2, 8, 64).swapaxes(1, 2).reshape(64, 64), "permuted"),
        (DOWN, lambda tensor: 2 * tensor, "scaled"),
        (DOWN, lambda tensor: tensor + numpy.inf, "not finite"),
        (DOWN, lambda tensor: tensor + 0.01 * tensor[::-1], "differs"),
        ("model.norm.weight", lambda tensor: tensor + 1, "off by one"),
        (EMBEDDING, with_zero_rows, "damaged rows"),
    ],
)
def test_a_changed_tensor_is_named_with_its_cause(judge, model, source, name, change, cause):
    model.store({name: change(model.tensors[name])})
    assert outcome(result := judge(model, source=source)) == ("fail", [cause])
    assert name in result.findings[0].summary


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0])
def test_a_gguf_is_compared_with_its_folder(judge, model, tmp_path, kind):
    assert outcome(judge(model, gguf=model.convert(tmp_path / "right.gguf", kind=kind))) == ("pass", [])
    wrong = model.convert(tmp_path / "wrong.gguf", tensors={"blk.0.attn_q.weight": model.tensors[QUERY]})
    assert outcome(judge(model, gguf=wrong)) == ("fail", ["not permuted"])


@pytest.fixture
def adapter(tmp_path):
    (adapter := Folder(tmp_path / "adapter")).make_adapter(b=0.1)
    adapter.set("adapter_config.json", lora_alpha=8)
    return adapter


def update():
    return 2 * 0.1 * random(64, 4) @ random(4, 64)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (1, ("pass", [])),
        (0, ("fail", ["not merged"])),
        (8, ("fail", ["wrong scale"])),
        (0.5, ("fail", ["wrong scale"])),
    ],
)
def test_a_merge_is_compared_with_the_base_plus_the_adapter(judge, model, source, adapter, scale, expected):
    model.store({QUERY: model.tensors[QUERY] + scale * update()})
    assert outcome(judge(model, source=adapter, base=source)) == expected
    warns = "some weight has moved" in [
        finding.claim for finding in judge(model, "base.weights", base=source).findings
    ]
    assert warns == (scale == 0)


def test_an_update_that_requantizing_loses_is_named(judge, model, source, adapter):
    adapter.set("adapter_config.json", lora_alpha=4)
    a, b = random(4, 64), 0.03 * random(len(source.tensors[EMBEDDING]), 4)
    module = "base_model.model.lm_head"
    adapter.save({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, "adapter_model.safetensors")
    source.quantize_as_mlx()
    model.store({"lm_head.weight": dequantized(source, "lm_head.weight") + b @ a})
    model.quantize_as_mlx()
    assert outcome(judge(model, source=adapter, base=source)) == ("fail", ["lost to rounding"])


def dequantized(folder, name):
    stored = folder.tensors
    codes = (stored[name][..., None] >> numpy.arange(0, 32, 4, dtype="uint32")) & 15
    groups = codes.reshape(len(codes), -1, 32)
    scales, biases = (stored[name.replace("weight", part)][..., None] for part in ("scales", "biases"))
    return (groups * scales + biases).reshape(len(codes), -1).astype("float32")


def test_an_adapter_as_the_source_needs_a_base(model, adapter, tmp_path):
    done = support.command(
        "check", model.path, "--source", adapter.path, "--runtime=files", "--out", tmp_path / "out"
    )
    assert (done.returncode, "--base org/base" in done.stdout) == (2, True)


def test_a_source_without_weights_does_not_pass(judge, model, source):
    source.remove("model.safetensors")
    assert judge(model, source=source).status == "error"


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}, {"use_dora": True}]
)
def test_a_merge_by_peft_passes(judge, model, source, tmp_path, options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    targets = ["q_proj", "v_proj", "down_proj"] + ([] if options else ["embed_tokens"])
    config = peft.LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, modules_to_save=["norm"], **options
    )
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source.path), config)
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            weight.data *= 1.5
    (adapter := Folder(tmp_path / "adapter")).remove("model.safetensors", "config.json")
    tuned.save_pretrained(adapter.path, save_embedding_layers=False)
    tuned.merge_and_unload().bfloat16().save_pretrained(model.path)
    assert outcome(judge(model, source=adapter, base=source)) == ("pass", [])
    if not options:
        assert outcome(judge(model, "source.logits", "transformers", source=adapter, base=source)) == (
            "pass",
            [],
        )


@pytest.fixture
def peaked(tmp_path):
    """A source whose predictions are sharp, and depend on its attention."""
    folder, generator = Folder(tmp_path / "peaked"), numpy.random.default_rng(0)
    scales = {"lm_head": 4, "q_proj": 2}
    folder.save(
        {
            name: generator.normal(0, scales.get(name.split(".")[-2], 1) / 8, tensor.shape).astype("float32")
            if tensor.ndim == 2
            else numpy.ones_like(tensor)
            for name, tensor in folder.tensors.items()
        }
    )
    return folder


@pytest.mark.nightly
def test_a_gguf_is_run_in_llama_cpp_and_its_script_shows_the_fault(peaked, tmp_path):
    pytest.importorskip("transformers")
    right = peaked.convert(tmp_path / "right.gguf")
    wrong = peaked.convert(tmp_path / "wrong.gguf", tensors={"blk.0.attn_q.weight": peaked.tensors[QUERY]})
    with support.session(gguf=right) as session:
        result = support.judge(session, peaked.path, "llama.cpp", "source.logits")
    assert outcome(result) == ("pass", []) and "KL divergence" in result.measurements[0]
    with support.session(gguf=wrong) as session:
        for runtime, property in (("llama.cpp", "source.logits"), ("files", "source.weights")):
            [finding] = support.judge(session, peaked.path, runtime, property).findings
            assert (finding.status, finding.reproduced) == ("fail", True), finding.repro_note
    assert support.command("replay", session.options.out / finding.repro).returncode == 1


@pytest.mark.parametrize(("bits", "status"), [(8, "pass"), (2, "fail")])
def test_a_correct_quantization_can_still_ruin_a_model(judge, peaked, tmp_path, bits, status):
    mx = pytest.importorskip("mlx.core")
    shutil.rmtree((model := Folder(tmp_path / "mlx")).path)
    shutil.copytree(peaked.path, model.path)
    for name, tensor in peaked.tensors.items():
        if tensor.ndim == 2:
            parts = map(numpy.array, mx.quantize(mx.array(tensor), group_size=32, bits=bits))
            model.store(dict(zip((name, name[:-6] + "scales", name[:-6] + "biases"), parts, strict=True)))
    model.set("config.json", quantization={"group_size": 32, "bits": bits}, rms_norm_eps=1e-6)
    assert outcome(judge(model, source=peaked)) == ("pass", [])
    assert judge(model, "source.logits", "mlx-lm", source=peaked).status == status
