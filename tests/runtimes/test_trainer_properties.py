"""Padding, offsets, prefills, masks and tool prompts pass on a healthy adapter, and fail on broken ones."""

import json

import pytest
from fakes.models import write_model
from folders.templates import AGENT
from support import judge, session

from llm_conformance.harness.run import session as session_module

pytest.importorskip("transformers")

TEMPLATE = AGENT.replace("<|eot_id|>", "<|end|>").replace("<|start_header_id|>", "<|turn|>")
PLANTED = {
    "truncates one side": ("agreement.encode", "padded batches"),
    "masks the right": ("agreement.encode", "padded batches"),
    "pads are not special": ("agreement.encode", "padded batches"),
    "cuts the mask's start": ("chat.mask", "truncated chat"),
    "counts bytes": ("agreement.encode", "offsets"),
    "batch keeps special": ("agreement.decode", "batches"),
    "drops switches": ("tools.prompt", "prompt"),
    "escapes": ("tools.prompt", "prompt with tools"),
    "finds the first": ("chat.prefill", "continued prompt"),
    "trims": ("chat.prefill", "continued prompt"),
    "misses the end": ("chat.mask", "assistant mask"),
}


@pytest.fixture(scope="module")
def fake():
    with session("trainer") as running, pytest.MonkeyPatch.context() as patch:
        patch.setattr(session_module, "write_bundle", lambda *_: None)
        yield running


def test_a_healthy_adapter_is_quiet(fake, tmp_path):
    model = write_model(tmp_path, chat_template=TEMPLATE)
    results = [judge(fake, model, "fake", id) for id in {id for id, _ in PLANTED.values()}]
    assert [(each.status, each.findings) for each in results] == [("pass", [])] * 5


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails(fake, tmp_path, fault):
    property, claim = PLANTED[fault]
    result = judge(fake, write_model(tmp_path, fault, chat_template=TEMPLATE), "fake", property)
    assert (result.status, {each.claim for each in result.findings}) == ("fail", {claim})


def test_masks_are_judged_where_the_template_marks_no_answers(fake, tmp_path):
    assert judge(fake, write_model(tmp_path, "misses the end"), "fake", "chat.mask").status == "fail"


def as_llama32(fake, folder, *planted):
    """Its words mark the messages."""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if file := fake.model("llama32").file(name):
            (folder / name).symlink_to(file.path)
    (folder / "config.json").write_text(json.dumps({"planted": planted}))
    return folder


@pytest.mark.parametrize(("planted", "claims"), [([], []), (["begins each message"], ["turn markers"])])
def test_a_format_of_its_own_has_the_templates_markers(fake, tmp_path, planted, claims):
    result = judge(fake, as_llama32(fake, tmp_path, *planted), "fake", "chat.agrees")
    assert result.cases and [each.claim for each in result.findings] == claims


def test_a_loss_mask_over_a_user_fails(fake, tmp_path):
    as_llama32(fake, tmp_path, "trains on later users")
    assert [each.claim for each in judge(fake, tmp_path, "fake", "chat.mask").findings] == ["loss mask"]
    assert judge(fake, "llama32", "torchtune", "chat.mask").status == "pass"


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("", "", "pass"),
        ('{{- "<|end|>" -}}\n    {%- endgeneration -%}', '{%- endgeneration -%}{{- "<|end|>" -}}', "fail"),
        (
            '{{- text(turn.content) ~ "<|end|>" -}}',
            "{% generation %}{{ turn.content }}{% endgeneration %}",
            "fail",
        ),
    ],
)
def test_a_templates_own_blocks(fake, tmp_path, old, new, status):
    model = write_model(tmp_path, chat_template=TEMPLATE.replace(old, new))
    assert judge(fake, model, "files", "chat.mask").status == status
