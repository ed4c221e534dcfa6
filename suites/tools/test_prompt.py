"""The prompt that a runtime makes of a conversation with tools."""

from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Conversation
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Loaded, NotJudged, kind_of_change, plain_summary, rule
from llm_conformance.suites.shared.prompts import most_alike, parting
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.template import NOT_RENDERED, with_or_without
from llm_conformance.suites.tools.conversations import conversations
from llm_conformance.suites.tools.dialect import dialect_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.prompts import ASKED, sound_prompts, stepwise, stepwise_claims


@rule("tools.prompt", stepwise_claims("prompt"))
def test_prompt(tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A conversation with tools, calls, results and reasoning gives the model's own template's prompt."""
    dialect, marks = dialect_of(files, model), list(map(vocabulary.show, declared_ids(model, "bos")))
    for operation in tokenizer.operations(Tokenizer.conversation, own_format=False):
        wire = operation.traits["wire_form"]

        def expected(
            conversation: Json, wire: bool = wire, omits: bool = operation.traits["omits_bos"]
        ) -> Any:
            sound = sound_prompts(dialect, wire, conversation)
            return with_or_without(marks, sound) if omits and not isinstance(sound, NotJudged) else sound

        stepwise(
            check,
            "prompt",
            operation.given(partial(dialect.request, form=dialect.wire_form if wire else None)),
            expected,
            conversations(dialect),
            relation=one_of,
            show=lambda f: (most_alike(f.expected, f.actual), f.actual),
            kind=lambda f: kind_of_change(*f.shown),
            explain=lambda f: (
                f"It fails on a conversation that the template takes: {f.raised}"
                if f.raised
                else parting(f.expected, f.actual)
            ),
        )


@rule("tools.prompt", {"prompt by its own code": "conversation"})
def test_own_format(tokenizer: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """So does a runtime's own code for that format, which leaves the list of tools to its caller."""
    dialect = dialect_of(files, model)

    def request(conversation: Json) -> Conversation:
        """Its messages hold one call or one text."""
        turns = [{"calls": turn["calls"][:1]} if turn.get("calls") else {} for turn in conversation["turns"]]
        return {**dialect.request({"system": "Rules", "turns": turns}), "tools": []}

    for operation in tokenizer.operations(Tokenizer.conversation, own_format=True):
        own = operation(request(ASKED))
        # A fine-tune may have another format than its base. No format raises, or loses a message.
        if (
            isinstance(own, str)
            and "Rules" in own
            and "Question" in own
            and own != dialect.render(request(ASKED))
        ):
            check.skip("it formats chats by its own code, and the model's template has another format")
            continue
        check.that(
            "prompt by its own code",
            operation.given(request),
            lambda conversation: dialect.render(request(conversation)) or NOT_RENDERED,
            *conversations(dialect),
            explain=lambda f: plain_summary(f) if f.raised else parting([f.expected], f.actual),
        )
