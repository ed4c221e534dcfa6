"""Each built-in ledger entry for texts, servers and tools matches its own fault and no other.

No runtime is run. pinned_failures.json records what the real runtime returned for each entry's input. For a
new entry, copy `claim`, `input`, `expected` and `actual` (or `raised`) from its finding in results.json.
test_numerical_ledger.py does the same for the entries on logits.
"""

import json
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
from fakes.models import write_model
from folders.quirks import write_quirky_models
from folders.templates import link_qwen3_with_template
from support import TESTS, shared
from unit import test_numerical_ledger

from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS, read_ledger
from llm_conformance.harness.ledger.signatures.schemas import OptionalPropertyIsRequired
from llm_conformance.reports.differences import is_token_id_list
from llm_conformance.suites.tokenizer.decoded_text import claim_options_for_decoded_text

PINNED = json.loads((TESTS / "unit/pinned_failures.json").read_bytes())
# ENTRIES has every entry that test_numerical_ledger.py does not test.
NUMERICAL_ENTRIES = {(entry.id, entry.property, entry.claim) for entry in test_numerical_ledger.ENTRIES}
ENTRIES = [
    pytest.param(entry, id=f"{entry.id}-{entry.runtime}")
    for entry in read_ledger(BUILT_IN_LEDGERS)
    if (entry.id, entry.property, entry.claim) not in NUMERICAL_ENTRIES
]
HANG = "hang: no answer within 60 s"
EXCEPTIONS = [
    "crash: the process ended with SIGSEGV",
    HANG,
    "KeyError: 'content'",
    "IndexError: tuple index out of range",
    'ServerError: HTTP 400 from /chat/completions: {"error": "invalid request"}',
    "ServerError: the stream has an error event",
]


@pytest.fixture(scope="module")
def model_named(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_quirky_models(root / "quirks")
    (write_model(root / "plain") / "generation_config.json").write_text('{"do_sample": true}')

    @cache
    def model_named(name):
        if name.startswith("templates/"):
            link_qwen3_with_template(root / name, name.removeprefix("templates/"))
        try:
            if (root / name).exists():
                return resolve_model_argument(str(root / name))
            return resolve_model_argument(str(shared(f"models/{name}")) if "/" in name else name)
        except Unreachable as reason:
            pytest.skip(str(reason))

    return model_named


def pinned_failure(entry):
    """The recorded failure for an entry. If two share an input, their pipeline name (`way`) decides."""
    candidates = [
        case for case in PINNED[entry.id] if (case["claim"], case["input"]) == (entry.claim, entry.input)
    ]
    [pinned] = [case for case in candidates if "way" not in case or entry.applies_to_pipeline(case["way"])]
    return pinned


def matches(entry, model, case):
    expected, raised = case.get("expected"), case.get("raised")
    shown = expected, raised or case["actual"]
    failure = SimpleNamespace(
        input=case["input"], expected=expected, valid_outputs=[expected], reported_values=shown, raised=raised
    )
    return replace(entry, signature=entry.signature.for_model(model)).matches(failure)


def id_of_letter_z(model):
    if model.architecture:  # a tiny:ARCH has no tokenizer
        return 0
    return next(id for id, text in vocabulary_of(model).utf8_tokens.items() if text == "z")


def with_second_fault(output, model, is_truncated=False):
    """Variants of the output with text dropped, added or replaced, or with a different count."""
    if isinstance(output, str):
        without_a_letter = re.sub("[A-Za-z]", "", output, count=1)
        return [
            without_a_letter,
            "" if without_a_letter != output else output,
            f"{output} z",
            f"z{output}",
            "z",
        ]
    if type(output) is int:
        return [output // 2, output - 15, output + 15, output * 2 + 1]
    if output and is_token_id_list(output):
        texts, z = vocabulary_of(model).utf8_tokens, id_of_letter_z(model)
        words = [id for id in output if re.search("[A-Za-z]", texts.get(id, ""))]
        return [[id for id in output if id not in words[:1]], [] if words else output, [*output, z], [z]]
    if isinstance(output, dict) and "calls" in output:
        calls = output["calls"]
        return [
            output | {"content": "z"},
            output | {"reasoning": "z"},
            output | {"calls": [] if calls else [{"name": "z", "arguments": {}}]},
            *(
                output | {"calls": [call | {"arguments": {"word": "z"}}]}
                for call in calls
                if not is_truncated
            ),
        ]
    if isinstance(output, list) and len(output) == 2:  # a server's text and finish_reason
        return [[text, output[1]] for text in with_second_fault(output[0], model)]
    return [[*output, "z"]] if isinstance(output, list) else []


def other_faults(pinned, model):
    """Different failures on the entry's own input, which therefore still contains the trigger."""
    own_type = pinned.get("raised", "").partition(":")[0]
    for exception in EXCEPTIONS:
        if not (own_type == "crash" and exception.startswith("crash")):  # a crash has no message of its own
            yield pinned | {"raised": exception}
    if "raised" in pinned:
        yield pinned | {"raised": f"{own_type}: z" if own_type != "crash" else "hang: z"}
        for output in ("", "z", [], [id_of_letter_z(model)]):
            yield pinned | {"raised": None, "expected": "a", "actual": output}
        return
    for output in with_second_fault(pinned["actual"], model, is_truncated=pinned["claim"] == "cut off"):
        # Once a grammar has forced the scripted model off its script, any text may follow.
        is_arbitrary = pinned["claim"] == "valid instance" and output == f"{pinned['actual']} z"
        if output not in (pinned["actual"], pinned["expected"]) and not is_arbitrary:
            yield pinned | {"actual": output}
    # The input has more text, away from the trigger, and that text is lost too.
    input, expected = pinned["input"], pinned["expected"]
    if all(isinstance(value, str) or (value and is_token_id_list(value)) for value in (input, expected)):
        longer = [
            f"z{value}" if isinstance(value, str) else [id_of_letter_z(model), *value]
            for value in (input, expected)
        ]
        yield pinned | {"input": longer[0], "expected": longer[1]}


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_entry_matches_its_own_fault_and_no_other(entry, model_named):
    pinned = pinned_failure(entry)
    model = model_named(pinned["model"])
    assert entry.applies_to_model(model)
    assert matches(entry, model, pinned)
    matched = [other for other in other_faults(pinned, model) if matches(entry, model, other)]
    # It hangs by a race, so that cannot be pinned.
    hangs_too = entry.id == "ollama-ends-a-call-within-a-string" and "reasoning" not in entry.input
    assert [other.get("raised") or other["actual"] for other in matched] == ([HANG] if hangs_too else [])


@pytest.mark.parametrize(
    "entry", [entry for entry in ENTRIES if entry.values[0].only_on or entry.values[0].model_type]
)
def test_a_model_specific_entry_excludes_an_unaffected_model(entry, model_named):
    assert not all(
        entry.applies_to_model(model_named(name)) for name in ("plain", "quirks/sentencepiece_mistral")
    )


OPTIONAL = {"type": "object", "properties": {"count": {"type": "integer"}, "name": {"type": "null"}}}


@pytest.mark.parametrize(
    ("under", "schema", "value", "should_match"),
    [
        ("", {"type": "array", "items": OPTIONAL}, [{"count": 1}], True),
        ("", OPTIONAL, {"count": 1, "name": None}, False),
        ("", {"type": "integer"}, 1, False),
        ("allOf", {"allOf": [OPTIONAL]}, {"name": None}, True),
        ("allOf", {"anyOf": [OPTIONAL]}, {"name": None}, False),
    ],
)
def test_requires_optional_needs_an_instance_that_omits_a_property(under, schema, value, should_match):
    signature = OptionalPropertyIsRequired(under)
    case, generated = {"schema": schema, "value": value}, json.dumps({"word": value})
    assert signature.matches(case, generated, '{"word": huz') is should_match


CHATML = "<|im_start|>system\nRules<|im_end|>\n<|im_start|>user\nOne<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "should_match"),
    [
        (CHATML, True),
        (CHATML.replace("Rules", "Rule"), False),
        (CHATML.replace("One", "One One"), False),
        (CHATML.replace("system", "user"), False),
        (CHATML.replace("<|im_end|>", "", 1), False),
        (CHATML.removesuffix("<|im_start|>assistant\n"), False),
        (CHATML[CHATML.index("<|im_start|>user") :], False),
        (f"<|im_start|>{CHATML}<|im_end|>", False),
    ],
)
def test_ollama_template_entry_requires_a_builtin_format_with_unchanged_messages(
    prompt, should_match, model_named
):
    [entry, *_] = [
        entry for entry in read_ledger(BUILT_IN_LEDGERS) if entry.id == "ollama-replaces-the-template"
    ]
    encode = oracle_of(model := model_named("smollm2")).encode
    messages = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "One"}]
    case = {
        "input": messages,
        "expected": encode(CHATML.replace("Rules", "Today. Rules")),
        "actual": encode(prompt),
    }
    assert matches(entry, model, case) == should_match


def test_ollamas_template_may_join_the_messages_around_an_empty_one(model_named):
    [entry, *_] = [
        each for each in read_ledger(BUILT_IN_LEDGERS) if each.id == "ollama-replaces-the-template"
    ]
    roles_and_texts = [("user", "a"), ("assistant", ""), ("user", "")]
    case = {
        "input": [{"role": role, "content": text} for role, text in roles_and_texts],
        "expected": [32010, 263, 32007, 32001, 32007, 32010, 263, 28177, 29871, 32007, 32001],
        "actual": [32010, 29871, 13, 29874, 13, 13, 263, 28177, 29871, 2, 29871, 13, 32001, 29871, 13],
    }
    assert matches(entry, model_named("phi3"), case)
    with_another_word = [6716 if id == 29874 else id for id in case["actual"]]
    assert not matches(entry, model_named("phi3"), case | {"actual": with_another_word})


@pytest.mark.parametrize(("actual", "is_known"), [(82, True), (79, True), (70, False)])
def test_lost_tokens_are_counted_from_any_valid_length(actual, is_known):
    """A server may drop the reasoning, so the prompt has 84 or 81 tokens before it loses the content."""
    [entry] = [
        e for e in read_ledger(BUILT_IN_LEDGERS) if e.id == "transformers-serve-drops-text-beside-a-call"
    ]
    turn = {"reasoning": "Thought", "content": "a", "calls": [{"name": "look_up", "arguments": {}}]}
    claim = Claim("", None, None, show=lambda f: (84, f.actual), valid_outputs=lambda f: f.expected)
    assert entry.matches(Failure(claim, {"turns": [turn]}, [84, 81], actual)) == is_known


@pytest.mark.parametrize(
    ("actual", "is_known"), [(" <s> a<|end|>\t", True), (" <s>a<|end|>\t", True), (" <s><|end|>\t", False)]
)
def test_a_known_fault_is_matched_with_or_without_an_optional_prefix_space(model_named, actual, is_known):
    [entry] = [e for e in read_ledger(BUILT_IN_LEDGERS) if e.id == "exllamav2-ignores-rstrip"]
    model = model_named("phi3")
    claim = Claim("", None, None, **claim_options_for_decoded_text(model))
    failure = Failure(claim, "\u2581<s>a<|end|>\t", " <s> a<|end|>", actual)
    assert replace(entry, signature=entry.signature.for_model(model)).matches(failure) == is_known


def test_vllm_joins_any_number_of_system_messages_but_only_beside_a_developer_message(model_named):
    [entry] = [
        entry
        for entry in read_ledger(BUILT_IN_LEDGERS)
        if (entry.id, entry.claim) == ("vllm-gathers-developer-messages", "prompt's length")
    ]
    system = {"role": "system", "content": "a"}
    for role, is_match in [("developer", True), ("system", False)]:
        turns = [{"before": [system, system]}, {"before": [system, system | {"role": role}]}]
        case = {"input": {"system": "a", "turns": turns}, "expected": 130, "actual": 114}
        assert matches(entry, model_named("agent"), case) == is_match


@pytest.mark.parametrize("text", [" [b]:12</tool_call>", '{"a": "</tool_call>"}'])
def test_an_end_of_call_marker_is_a_trigger_in_any_string(text):
    entry = next(e for e in read_ledger(BUILT_IN_LEDGERS) if e.id == "ollama-ends-a-call-within-a-string")

    def answer(word):
        return {"calls": [{"name": "look_up", "arguments": {"items": [word], "count": 1}}]}

    assert entry.signature.without_trigger(answer(text)) == answer("a")


@pytest.mark.parametrize(
    ("content", "returned", "is_known"),
    [
        ("{a", "", True),
        ("{a}{b", "{b", True),
        ("{a} or {b}", "or {b}", True),
        ('{"}a', "", True),
        ("{[}a", "", True),
        ("{]a}b", "b", True),
        ("{a} or {b}", "", False),
    ],
)
def test_vllm_loses_text_only_up_to_the_matching_brace(content, returned, is_known):
    entry = next(e for e in read_ledger(BUILT_IN_LEDGERS) if e.id == "vllm-stream-drops-json-that-is-no-call")
    message = {"content": content}
    assert entry.signature.matches(message, message, {"content": returned}) == is_known


@pytest.mark.parametrize(("returned", "is_known"), [("A", True), ("A<tool", True), ("<tool", False)])
def test_mlx_lm_loses_the_start_of_a_marker_together_with_a_last_space(model_named, returned, is_known):
    text, message = (
        entry
        for entry in read_ledger(BUILT_IN_LEDGERS)
        if entry.id == "mlx-lm-server-drops-the-last-segment" and entry.claim in ("text", "message")
    )
    assert text.signature.for_model(model_named("agent")).matches([], "A<tool ", returned) == is_known
    generated, expected, actual = ({"content": each} for each in ("A<tool ", "A<tool", returned))
    assert message.signature.matches(generated, expected, actual) == is_known


@pytest.mark.parametrize(
    ("before", "is_known"), [([["extend", [8, 45]], ["reset", None]], True), ([], False)]
)
def test_zamba2_takes_its_decoding_path_in_a_reset_cache_but_not_in_a_new_one(before, is_known):
    [entry] = [e for e in read_ledger(BUILT_IN_LEDGERS) if e.id == "transformers-zamba2-step-not-clamped"]
    history = [*before, ["extend", [82]], ["extend", [119, 44]]]
    assert entry.signature.matches(history, {}, {"error": 0.0016}) == is_known
