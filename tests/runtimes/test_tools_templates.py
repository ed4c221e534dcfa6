"""tools.prompt in the `files` runtime, on a correct template, on broken ones and on published ones."""

import pytest
import support
from folders.templates import AGENT_TEMPLATE, PUBLISHED_TEMPLATES, write_template_only_model
from support import judge, shared
from support import session as new_session

from llm_conformance.harness.options import Effort

ARGUMENTS = "tool_call.arguments | tojson"
TEXT = 'text(turn.content) ~ "<|eot_id|>"'
# name: (old text, new text, expected status, expected claim)
BROKEN_TEMPLATES = {
    "lists one tool": ("for tool in tools", "for tool in tools[:1]", "fail", "tools"),
    "lists no parameters": (
        "tool.function | tojson",
        "tool.function.name ~ tool.function.description",
        "fail",
        "tools",
    ),
    "escapes descriptions": ("tool.function | tojson", "tool.function | tojson | e", "warn", "tools in full"),
    "encodes twice": (ARGUMENTS, f"{ARGUMENTS} | tojson", "fail", "calls"),
    "renders a Python dict": (ARGUMENTS, "tool_call.arguments | string", "warn", "arguments as an object"),
    "collapses spaces": (ARGUMENTS, f'{ARGUMENTS} | replace("  ", " ")', "fail", "calls"),
    "drops a sign": (ARGUMENTS, f'{ARGUMENTS} | replace("-12", "12")', "fail", "calls"),
    "keeps one call": ("turn.tool_calls or []", "(turn.tool_calls or [])[:1]", "fail", "parallel calls"),
    "drops results": (TEXT, f'"" if turn.role == "tool" else {TEXT}', "fail", "results"),
    "repeats results": (TEXT, f'({TEXT}) * (1 + (turn.role == "tool"))', "fail", "results"),
    "encodes results": (
        TEXT,
        f'turn.content | tojson if turn.role == "tool" else {TEXT}',
        "warn",
        "results unchanged",
    ),
    "drops a role": (
        "for turn in messages",
        'for turn in messages if turn.role != "developer"',
        "warn",
        "messages in any order",
    ),
    "drops text": (
        "{{- text(turn.content) -}}",
        '{{- "" if turn.tool_calls else text(turn.content) -}}',
        "warn",
        "text beside a call",
    ),
    "omits the assistant header": (
        "if add_generation_prompt",
        'if add_generation_prompt and messages[-1].role == "user"',
        "fail",
        "turn after a result",
    ),
    "ignores a switch in earlier turns": (
        '"" if turn.reasoning_content else no_thoughts',
        '""',
        "warn",
        "prefix of the next prompt",
    ),
}


def statuses_and_claims(result):
    return {
        (finding.status, finding.claim.partition(" in tokenizer_config")[0]) for finding in result.findings
    }


@pytest.mark.parametrize("profile", ["agent", "llama32"])
def test_our_own_template_passes(session, profile):
    result = judge(session, profile, "files", "tools.prompt")
    assert (result.status, result.reason) == ("pass", "")


@pytest.mark.parametrize(("old", "new", "status", "claim"), BROKEN_TEMPLATES.values(), ids=BROKEN_TEMPLATES)
def test_a_broken_template_is_found(session, tmp_path, old, new, status, claim):
    assert AGENT_TEMPLATE.count(old) == 1
    result = judge(
        session,
        write_template_only_model(tmp_path, AGENT_TEMPLATE.replace(old, new)),
        "files",
        "tools.prompt",
    )
    assert result.status == status and (status, claim) in statuses_and_claims(result)


def test_a_template_without_tools_is_unsupported(session):
    assert judge(session, "phi3", "files", "tools.prompt").status == "unsupported"


def test_the_template_named_tool_use_is_the_one_checked(session, tmp_path):
    named = {
        "default": "{{ messages[0].content }}",
        "tool_use": AGENT_TEMPLATE.replace(ARGUMENTS, f"{ARGUMENTS} | tojson"),
    }
    model = write_template_only_model(
        tmp_path, [{"name": name, "template": text} for name, text in named.items()]
    )
    result = judge(session, model, "files", "tools.prompt")
    finding = next(finding for finding in result.findings if finding.status == "fail")
    assert finding.claim.endswith("chat_template.tool_use") and finding.reproduced


EXPECTED_WARNINGS = {
    **dict.fromkeys(("gpt-oss", "Llama-3.1", "Llama-3.2"), "results unchanged"),
    "Qwen3": "prefix of the next prompt",
}


@pytest.mark.nightly
def test_a_template_that_fails_on_a_nullable_parameter_is_found(tmp_path):
    model = write_template_only_model(tmp_path, shared("templates/Hermes-3.jinja").read_text())
    with support.session(effort=Effort.DEFAULT) as session:
        result = judge(session, model, "files", "tools.prompt")
    assert {finding.kind for finding in result.findings if finding.status == "fail"} == {
        "raises RecursionError"
    }


@pytest.mark.parametrize("name", [name for name in PUBLISHED_TEMPLATES if name != "Hermes-3"])
def test_a_published_template_gets_at_most_a_warning(session, tmp_path, name):
    model = write_template_only_model(tmp_path, shared(f"templates/{name}.jinja").read_text())
    result = judge(session, model, "files", "tools.prompt")
    assert result.status in ("pass", "warn") and result.cases > 50
    assert name not in EXPECTED_WARNINGS or ("warn", EXPECTED_WARNINGS[name]) in statuses_and_claims(result)
    assert name != "Qwen3" or ("warn", "results unchanged") not in statuses_and_claims(result)


@pytest.mark.parametrize(
    "name",
    ["DeepSeek-V3.1", *(pytest.param(name, marks=pytest.mark.nightly) for name in ("Llama-3.2", "gpt-oss"))],
)
def test_most_cases_are_judged_at_default_effort_on_a_template_that_refuses_some(tmp_path, name):
    model = write_template_only_model(tmp_path, shared(f"templates/{name}.jinja").read_text())
    with new_session(effort=Effort.DEFAULT) as session:
        result = judge(session, model, "files", "tools.prompt")
    assert result.status == "warn" and 2 * sum(result.outcomes.not_judged.values()) < result.cases
