"""Padding, offsets, prefills, masks and tool prompts pass on a healthy adapter, and fail on broken ones."""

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


def test_a_loss_mask_over_a_user_fails(fake, tmp_path):
    source = fake.model("llama32").folder.path  # its words mark the messages
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(source / name)
    (tmp_path / "config.json").write_text('{"planted": ["trains on later users"]}')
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
