"""Padding, offsets, prefills, masks and tool prompts pass on a correct adapter, and fail on broken ones."""

import json

import pytest
from fakes.models import write_model
from folders.templates import AGENT_TEMPLATE
from support import judge, session

from llm_conformance.harness.run import session as session_module

pytest.importorskip("transformers")

TEMPLATE = AGENT_TEMPLATE.replace("<|eot_id|>", "<|end|>").replace("<|start_header_id|>", "<|turn|>")
PLANTED = {
    "truncates one side": ("agreement.encode", "padded batches"),
    "masks the right": ("agreement.encode", "padded batches"),
    "pads are not special": ("agreement.encode", "padded batches"),
    "cuts the mask's start": ("chat.mask", "truncated chat"),
    "counts bytes": ("agreement.encode", "offsets"),
    "batch keeps special": ("agreement.decode", "batches"),
    "ignores the stride": ("agreement.encode", "call arguments"),
    "tokens keep special": ("agreement.decode", "token strings"),
    "does not clean up": ("agreement.decode", "cleaned text"),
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


def test_a_correct_adapter_has_no_findings(fake, tmp_path):
    model = write_model(tmp_path, chat_template=TEMPLATE)
    results = [judge(fake, model, "fake", id) for id in {id for id, _ in PLANTED.values()}]
    assert [(result.status, result.findings) for result in results] == [("pass", [])] * 5


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails(fake, tmp_path, fault):
    property, claim = PLANTED[fault]
    result = judge(fake, write_model(tmp_path, fault, chat_template=TEMPLATE), "fake", property)
    assert result.status == "fail" and claim in {finding.claim for finding in result.findings}


def test_masks_are_checked_even_if_the_template_has_no_generation_blocks(fake, tmp_path):
    assert judge(fake, write_model(tmp_path, "misses the end"), "fake", "chat.mask").status == "fail"


def use_llama32_tokenizer(fake, folder, *planted):
    """These checks mark each message with a rare word, which needs a real vocabulary."""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if file := fake.model("llama32").file(name):
            (folder / name).symlink_to(file.path)
    (folder / "config.json").write_text(json.dumps({"planted": planted}))
    return folder


@pytest.mark.parametrize(("planted", "claims"), [([], []), (["begins each message"], ["turn markers"])])
def test_a_built_in_chat_format_must_use_the_templates_special_tokens(fake, tmp_path, planted, claims):
    result = judge(fake, use_llama32_tokenizer(fake, tmp_path, *planted), "fake", "chat.agrees")
    assert result.cases and [finding.claim for finding in result.findings] == claims


@pytest.mark.parametrize(
    ("fault", "claim"),
    [
        ("drops documents", "template arguments"),
        ("does not pad", "chat batches"),
        ("trusts text", "sanitized chat"),
        ("drops images", "message markers"),
        ("joins lines", "message text"),
    ],
)
def test_a_planted_fault_in_a_chat_call_fails(fake, tmp_path, fault, claim):
    result = judge(fake, write_model(tmp_path, fault, chat_template=TEMPLATE), "fake", "chat.agrees")
    assert {finding.claim for finding in result.findings} == {claim}


@pytest.mark.nightly
def test_a_loss_mask_that_covers_a_user_message_fails(fake, tmp_path):
    use_llama32_tokenizer(fake, tmp_path, "trains on later users")
    assert [finding.claim for finding in judge(fake, tmp_path, "fake", "chat.mask").findings] == ["loss mask"]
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
def test_generation_blocks_of_the_models_template_are_checked(fake, tmp_path, old, new, status):
    model = write_model(tmp_path, chat_template=TEMPLATE.replace(old, new))
    assert judge(fake, model, "files", "chat.mask").status == status
