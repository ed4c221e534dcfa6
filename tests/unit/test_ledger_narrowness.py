"""Each built-in entry on texts, servers and tools takes its own fault, and no other in the same cell.

No runtime is run. pinned_failures.json has what each pinned input gave on the real one: for a new entry,
copy `claim`, `input`, `expected` and `actual` (or `raised`) from its finding in results.json.
test_numerical_ledger.py does the same for the entries on logits.
"""

import json
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
from fakes.models import write_model
from folders.quirks import quirks
from folders.templates import on_qwen3
from support import TESTS, shared
from unit import test_numerical_ledger

from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.ledger import BUILT_IN, read_ledger
from llm_conformance.reports.parting import is_ids

PINNED = json.loads((TESTS / "unit/pinned_failures.json").read_bytes())
# Every entry that the other file does not test.
TESTED_THERE = {(entry.id, entry.property, entry.claim) for entry in test_numerical_ledger.ENTRIES}
ENTRIES = [
    pytest.param(entry, id=f"{entry.id}-{entry.runtime}")
    for entry in read_ledger(BUILT_IN)
    if (entry.id, entry.property, entry.claim) not in TESTED_THERE
]
EXCEPTIONS = [
    "crash: the process ended with SIGSEGV",
    "hang: no answer within 60 s",
    "KeyError: 'content'",
    "IndexError: tuple index out of range",
    'ServerError: HTTP 400 from /chat/completions: {"error": "invalid request"}',
    "ServerError: the stream has an error event",
]


@pytest.fixture(scope="module")
def model_named(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    quirks(root / "quirks")
    write_model(root / "plain")

    @cache
    def model_named(name):
        if name.startswith("templates/"):
            on_qwen3(root / name, name.removeprefix("templates/"))
        try:
            if (root / name).exists():
                return resolve(str(root / name))
            return resolve(str(shared(f"models/{name}")) if "/" in name else name)
        except Unreachable as reason:
            pytest.skip(str(reason))

    return model_named


def pinned_failure(entry):
    """Two symptoms on one input are told apart by the `way` of each."""
    own = [each for each in PINNED[entry.id] if (each["claim"], each["input"]) == (entry.claim, entry.input)]
    [pinned] = [each for each in own if "way" not in each or entry.covers(each["way"])]
    return pinned


def matches(entry, model, case):
    expected, raised = case.get("expected"), case.get("raised")
    shown = expected, raised or case["actual"]
    failure = SimpleNamespace(input=case["input"], expected=expected, shown=shown, raised=raised)
    return replace(entry, signature=entry.signature.for_model(model)).matches(failure)


def word_id(model):
    return next(id for id, text in vocabulary_of(model).words.items() if text == "z")


def damaged(output, model, is_cut=False):
    """The output with a second fault on top: text that is lost, added or replaced, or another length."""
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
    if output and is_ids(output):
        texts, z = vocabulary_of(model).words, word_id(model)
        words = [id for id in output if re.search("[A-Za-z]", texts.get(id, ""))]
        return [[id for id in output if id not in words[:1]], [] if words else output, [*output, z], [z]]
    if isinstance(output, dict) and "calls" in output:
        calls = output["calls"]
        return [
            output | {"content": "z"},
            output | {"reasoning": "z"},
            output | {"calls": [] if calls else [{"name": "z", "arguments": {}}]},
            *(output | {"calls": [call | {"arguments": {"word": "z"}}]} for call in calls if not is_cut),
        ]
    if isinstance(output, list) and len(output) == 2:  # a server's text and finish_reason
        return [[text, output[1]] for text in damaged(output[0], model)]
    return [[*output, "z"]] if isinstance(output, list) else []


def other_faults(pinned, model):
    """Failures on the pinned input, which therefore still holds the entry's trigger."""
    own_type = pinned.get("raised", "").partition(":")[0]
    for exception in EXCEPTIONS:
        if not (own_type == "crash" and exception.startswith("crash")):  # a crash has no message of its own
            yield pinned | {"raised": exception}
    if "raised" in pinned:
        yield pinned | {"raised": f"{own_type}: z" if own_type != "crash" else "hang: z"}
        for output in ("", "z", [], [word_id(model)]):
            yield pinned | {"raised": None, "expected": "a", "actual": output}
        return
    for output in damaged(pinned["actual"], model, is_cut=pinned["claim"] == "cut off"):
        if output not in (pinned["actual"], pinned["expected"]):
            yield pinned | {"actual": output}
    # The input has more text, away from the trigger, and that is lost too.
    input, expected = pinned["input"], pinned["expected"]
    if all(isinstance(each, str) or (each and is_ids(each)) for each in (input, expected)):
        longer = [
            f"z{each}" if isinstance(each, str) else [word_id(model), *each] for each in (input, expected)
        ]
        yield pinned | {"input": longer[0], "expected": longer[1]}


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_entry_takes_its_own_fault_and_no_other(entry, model_named):
    pinned = pinned_failure(entry)
    model = model_named(pinned["model"])
    assert entry.is_about(model)
    assert matches(entry, model, pinned)
    taken = [other for other in other_faults(pinned, model) if matches(entry, model, other)]
    assert [other.get("raised") or other["actual"] for other in taken] == []


@pytest.mark.parametrize(
    "entry", [each for each in ENTRIES if each.values[0].only_on or each.values[0].model_type]
)
def test_an_entry_about_some_models_leaves_out_one_without_the_cause(entry, model_named):
    assert not all(entry.is_about(model_named(name)) for name in ("plain", "quirks/sentencepiece_mistral"))


CHATML = "<|im_start|>system\nRules<|im_end|>\n<|im_start|>user\nOne<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "is_taken"),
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
def test_ollamas_template_is_one_of_its_own_with_the_very_messages(prompt, is_taken, model_named):
    [entry] = [each for each in read_ledger(BUILT_IN) if each.id == "ollama-replaces-the-template"]
    encode = oracle_of(model := model_named("smollm2")).encode
    messages = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "One"}]
    case = {
        "input": messages,
        "expected": encode(CHATML.replace("Rules", "Today. Rules")),
        "actual": encode(prompt),
    }
    assert matches(entry, model, case) == is_taken
