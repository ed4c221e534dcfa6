"""A model's chat template, on its own and against its other copies."""

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.model import TEMPLATE_PLACES
from llm_conformance.harness.api import Check, Failure, Given, Sweep, same
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.generation_prompt import claim_no_user_turn
from llm_conformance.suites.shared.files.model_files import (
    FOLLOW_UP,
    PLAIN_CHATS,
    QUESTION,
    SYSTEM,
    TOOLS,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import after_answer, instead
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.template import EXCHANGE, RENDER_SECONDS, is_endless, is_refusal

CHATS = PLAIN_CHATS[:4]


@file_rule("chat.prefix", tokenizer=False)
def test_saved(files: ModelFiles, check: Check) -> None:
    """A template that is saved is not empty, and is UTF-8."""
    for place in ["tokenizer.chat_template"] if files.gguf else TEMPLATE_PLACES:
        saved = files.operation(Files.template)
        if place.endswith(".jinja") and files.model.file(place):
            held = claim(
                check,
                "template's encoding",
                files.operation(Files.encoding),
                ["utf-8", "utf-8-sig"],  # chat.agrees reports the mark
                [place],
                lambda f: (
                    f"{f.input} was saved as {f.actual.upper()}, which runtimes refuse. Save it as UTF-8."
                ),
                relation=one_of,
            )
            if not held:
                continue
        if isinstance(saved(place), str):
            claim(
                check,
                "template is not empty",
                saved,
                "a template",
                [place],
                lambda f: (
                    f"{files.where(f.input)} is empty. Runtimes will refuse every chat, or make an empty "
                    "prompt of it. Copy the template from the base model, or delete it if the model has none."
                ),
                relation=is_.not_blank,
            )


@file_rule("chat.prefix", tokenizer=False)
def test_renders(files: ModelFiles, check: Check) -> None:
    """The template renders plain chats of one turn and of several, and loses none of their messages."""
    template, pipeline = files.where(files.template_place), files.chat_at(files.template_place)
    if (
        "Question" not in str(files.first_prompt)
        and not is_endless(files.plain_prompts[-1])
        and "Question" in str(pipeline(SYSTEM + QUESTION))
    ):
        check.skip("the chat template takes no plain message from a user alone")
        return

    fails = isinstance(files.first_prompt, Raised) and not is_endless(files.first_prompt)
    needs_tools = fails and isinstance(pipeline.using(tools=TOOLS)(QUESTION), str)

    def warn(f: Failure) -> bool:
        return needs_tools or (is_refusal(f.actual) and len(f.input) > 1)

    def explain(f: Failure) -> str:
        chat = (
            f"a chat with the roles {', '.join(each['role'] for each in f.input)}"
            if f.input[1:]
            else "a plain chat"
        )
        if is_endless(f.actual):
            return (
                f"{template} hangs on {chat}: it does not finish within {RENDER_SECONDS} s and 4 GB. "
                "Look for a loop or a macro that does not end."
            )
        if needs_tools:
            return (
                f"{template} fails on a chat that has no tools ({f.raised}). Save it under the name tool_use."
            )
        if warn(f):
            return f"{template} refuses {chat} ({f.actual.message}), so the model serves single turns only."
        if f.raised:
            return (
                f"{template} fails on {chat} ({f.raised}). No runtime can apply it, so every such "
                "request will fail. Mend the template, or copy it again from the base model."
            )
        return (
            f"{template} leaves the message {f.expected!r} out of the prompt, so the model never sees it. "
            "Check the roles and keys that it looks for: they should be role and content, user and assistant."
        )

    for chat, outcome in zip(PLAIN_CHATS, files.plain_prompts, strict=False):
        if chat[:1] == SYSTEM and is_refusal(outcome):
            continue  # many templates have no place for a system message, and say so
        for text in ("Answer", "Sequel") if chat == FOLLOW_UP else (chat[-1]["content"],):
            label, wanted = f"{text} in {files.template_place}", lambda _, text=text: text
            if not check.that(
                label, pipeline, wanted, Given([chat]), relation=is_.contains, explain=explain, warn=warn
            ):
                return


@file_rule("chat.prefix", tokenizer=False)
def test_system(files: ModelFiles, check: Check) -> None:
    """It writes a system message, or refuses it."""
    if "Question" in str(prompt := files.chat()(SYSTEM + QUESTION)) and isinstance(prompt, str):
        claim(
            check,
            f"system message in {files.template_place}",
            files.chat(),
            "Rules",
            [SYSTEM + QUESTION],
            lambda _: (
                f"{files.where(files.template_place)} drops a system message without a word, so the model "
                "never sees those instructions. Write it into the prompt, or refuse it with raise_exception."
            ),
            relation=is_.contains,
            warn=True,
        )


@file_rule("chat.prefix")
def test_prefix(files: ModelFiles, check: Check) -> None:
    """Its prompt ends where an answer begins, and is a prefix of the next turn's."""
    chat, place = files.chat(), files.template_place
    chats = [each for each in CHATS if len(each) > 2 and "Answer" in str(chat(each))]
    if not chats:
        return
    claim_no_user_turn(files, check)
    held = claim(
        check,
        f"generation prompt of {place}",
        chat,
        files.chat(prompt=False).after(instead, value=EXCHANGE),
        [QUESTION] if isinstance(files.chat(prompt=False)(EXCHANGE), str) and not _thinks(files) else [],
        lambda _: (
            f"With add_generation_prompt, {files.where(place)} does not end the prompt with what it puts "
            "before an answer. The model may go on with the user's turn, or write the header itself. Write "
            "the assistant's header under {% if add_generation_prompt %}."
        ),
        relation=is_.leads_into,
        warn=True,
    )
    turns = (
        files.operation(Files.turns)
        .using(chat=chat.function, **chat.steps[-1].options)
        .within(RENDER_SECONDS)
    )
    if held:
        claim(
            check,
            f"next turn of {place}",
            turns.then(files.operation(Files.encode_all)) if files.has_json else turns,
            "two prompts, of which the second begins with the first",
            Sweep(chats.copy),
            lambda _: (
                f"With {files.where(place)}, a turn's prompt is not the beginning of the next turn's. "
                "Servers cannot reuse their cache from where the two part, and training on whole chats shows "
                "the model other tokens than serving does. Unless that is meant, write earlier turns as they "
                "were first prompted."
            ),
            relation=is_.first_begins_second,
            warn=True,
        )


def _thinks(files: ModelFiles) -> bool:
    """Such a template writes a block of thoughts into a finished answer, and leaves that to the model."""
    before = str(files.chat(prompt=False)(EXCHANGE)).rpartition("Answer")[0]
    return any(word in before.rpartition("Question")[2] for word in ("think", "channel"))


@file_rule("chat.prefix")
def test_single_end(files: ModelFiles, check: Check) -> None:
    """It does not double the token that ends a turn."""
    if not (isinstance(files.chat(prompt=False)(EXCHANGE), str) and files.turn_ends):
        return
    end = files.vocabulary.show(files.turn_ends[0])
    claim(
        check,
        f"one end token in {files.template_place}",
        files.chat(prompt=False).then(after_answer),
        end * 2,
        [EXCHANGE],
        lambda _: (
            f"With no generation prompt, {files.where(files.template_place)} ends a chat with "
            f"{files.name(files.turn_ends[0])} twice. Training data and cached prompts get an end token that "
            "the next turn's prompt lacks. Take the last one, usually {{ eos_token }}, out of the template."
        ),
        relation=is_.lacks,
        warn=True,
    )


@file_rule("chat.agrees", tokenizer=False)
def test_copies(files: ModelFiles, check: Check) -> None:
    """Every saved copy of the template gives the same prompts."""
    main = files.source or files
    chat, place = main.chat(), main.template_place
    chats = [each for each in CHATS if isinstance(chat(each), str)]
    if not files.gguf and place.endswith(".jinja"):
        claim(
            check,
            "no byte-order mark",
            chat,
            "\ufeff",
            [QUESTION],
            lambda _: (
                f"{place} was saved with a byte-order mark, which runtimes take for text, so every prompt "
                "begins with U+FEFF. Save it as UTF-8 without one."
            ),
            relation=is_.does_not_begin_with,
        )

    if files.gguf and files.model.templates and not files.renders:
        raise Unsupported("the GGUF's chat template does not render; see chat.prefix")
    for copy in ["tokenizer.chat_template"] if files.source else list(files.model.templates)[1:]:

        def explain(f: Failure, copy: str = copy) -> str:
            if f.actual is None:
                return (
                    f"The source has a chat template, and there is no {files.where(copy)}. llama.cpp will "
                    "fall back on ChatML. Convert again, or add it with gguf-new-metadata."
                )
            return (
                f"{files.where(copy)} and {main.where(place)} make different prompts of the same messages. "
                "Runtimes differ in which they read, so some will use a format that the model was not "
                "trained on. Make both the one that was used in training."
            )

        def warn(f: Failure, copy: str = copy) -> bool:
            """A processor's template is for other messages, and a bare vocabulary serves no chats."""
            bare = files.gguf and f.actual is None and not files.weights.tensors
            return bare or copy.startswith("chat_template.json")

        label, saved, relation = (
            f"prompts by {copy}",
            files.chat_at(copy),
            same if files.source else is_.same_if_both,
        )
        for each in chats:
            if not check.that(
                label, saved, chat, Given([each]), relation=relation, explain=explain, warn=warn
            ):
                break
