"""Checks that a model's chat template works, and that all saved copies of it agree."""

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.model import CHAT_TEMPLATE_LOCATIONS
from llm_conformance.harness.api import Check, Failure, Given, Sweep, equals_expected
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.generation_prompt import claim_no_user_turn_in_generation_prompt
from llm_conformance.suites.shared.files.model_files import (
    CHAT_WITH_FOLLOW_UP,
    SIMPLE_CHATS,
    SINGLE_USER_MESSAGE_CHAT,
    SYSTEM_MESSAGE_ONLY,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import (
    replace_input_with_constant,
    text_after_assistant_message,
)
from llm_conformance.suites.shared.files.tool_samples import SAMPLE_TOOLS
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.template import (
    TEMPLATE_RENDER_TIMEOUT_SECONDS,
    TWO_TURN_CHAT,
    hung_or_crashed,
    template_called_raise_exception,
)

CHATS_UP_TO_TWO_TURNS = SIMPLE_CHATS[:4]


@file_rule("chat.prefix", tokenizer=False)
def test_template_is_readable(files: ModelFiles, check: Check) -> None:
    """A saved chat template is not empty, and is encoded as UTF-8."""
    read_template = files.operation(Files.template)
    for place in ["tokenizer.chat_template"] if files.is_gguf else CHAT_TEMPLATE_LOCATIONS:
        if place.endswith(".jinja") and files.model.file(place):
            passed = claim(
                check,
                "template's encoding",
                files.operation(Files.encoding),
                ["utf-8", "utf-8-sig"],  # chat.agrees reports a byte-order mark
                [place],
                lambda failure: (
                    f"{failure.input} was saved as {failure.actual.upper()}, which runtimes cannot read. "
                    "Save it as UTF-8."
                ),
                relation=one_of,
            )
            if not passed:
                continue
        if isinstance(read_template(place), str):
            claim(
                check,
                "template is not empty",
                read_template,
                "a template",
                [place],
                lambda failure: (
                    f"{files.describe_setting_location(failure.input)} is empty. Runtimes will reject every "
                    "chat, or render an empty prompt. Copy the template from the base model, or delete this "
                    "one if the model has no template."
                ),
                relation=relations.absent_or_not_blank,
            )


@file_rule("chat.prefix", tokenizer=False)
def test_template_renders_simple_chats(files: ModelFiles, check: Check) -> None:
    """The template renders simple single-turn and multi-turn chats without dropping a message."""
    template, render = (
        files.describe_setting_location(files.chat_template_location),
        files.template_renderer(files.chat_template_location),
    )
    single_turn = files.rendered_single_user_message
    if (
        "Question" not in str(single_turn)
        and not hung_or_crashed(files.rendered_simple_chats[-1])
        and "Question" in str(render(SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT))
    ):
        check.skip("the chat template renders a user message only if there is also a system message")
        return

    raises = isinstance(single_turn, Raised) and not hung_or_crashed(single_turn)
    needs_tools = raises and isinstance(render.using(tools=SAMPLE_TOOLS)(SINGLE_USER_MESSAGE_CHAT), str)

    def is_deliberate_limit(failure: Failure) -> bool:
        return needs_tools or (template_called_raise_exception(failure.actual) and len(failure.input) > 1)

    def explain(failure: Failure) -> str:
        chat = "a chat with a single user message"
        if len(failure.input) > 1:
            chat = f"a chat with the roles {', '.join(message['role'] for message in failure.input)}"
        if hung_or_crashed(failure.actual):
            return (
                f"{template} hangs on {chat}: rendering does not finish within "
                f"{TEMPLATE_RENDER_TIMEOUT_SECONDS} s and 4 GB of memory. Look for an endless loop or a "
                "recursive macro."
            )
        if needs_tools:
            return (
                f"{template} fails on a chat that has no tools ({failure.raised}). Save it as the named "
                "template tool_use, and add a default template."
            )
        if is_deliberate_limit(failure):
            return (
                f"{template} rejects {chat} with the error {failure.actual.message!r}, so the model can be "
                "used only for single-turn chats."
            )
        if failure.raised:
            return (
                f"{template} fails on {chat} ({failure.raised}). Every such request will fail, in any "
                "runtime. Fix the template, or copy it again from the base model."
            )
        return (
            f"{template} leaves the message {failure.expected!r} out of the prompt, so the model never sees "
            "it. Check that the template reads the keys role and content, and the roles user and assistant."
        )

    for chat, output in zip(SIMPLE_CHATS, files.rendered_simple_chats, strict=False):
        if chat[:1] == SYSTEM_MESSAGE_ONLY and template_called_raise_exception(output):
            continue  # many templates deliberately reject system messages
        for text in ("Answer", "Sequel") if chat == CHAT_WITH_FOLLOW_UP else (chat[-1]["content"],):
            label, expected = f"{text} in {files.chat_template_location}", lambda _, text=text: text
            if not check.that(
                label,
                render,
                expected,
                Given([chat]),
                relation=relations.contains,
                explain=explain,
                warn=is_deliberate_limit,
            ):
                return


@file_rule("chat.prefix", tokenizer=False)
def test_system_message_is_not_dropped(files: ModelFiles, check: Check) -> None:
    """The template either renders a system message or rejects it."""
    prompt = files.chat()(SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT)
    if isinstance(prompt, str) and "Question" in prompt:
        claim(
            check,
            f"system message in {files.chat_template_location}",
            files.chat(),
            "Rules",
            [SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT],
            lambda _: (
                f"{files.describe_setting_location(files.chat_template_location)} silently drops the system "
                "message, so the model never sees those instructions. Render it into the prompt, or reject "
                "it with raise_exception."
            ),
            relation=relations.contains,
            warn=True,
        )


@file_rule("chat.prefix")
def test_prompt_is_prefix_of_next_turn(files: ModelFiles, check: Check) -> None:
    """The generation prompt ends where the answer begins, and is a prefix of the next turn's prompt."""
    render, place = files.chat(), files.chat_template_location
    chats = [chat for chat in CHATS_UP_TO_TWO_TURNS if len(chat) > 2 and "Answer" in str(render(chat))]
    if not chats:
        return
    claim_no_user_turn_in_generation_prompt(files, check)
    render_finished = files.chat(prompt=False)
    comparable = isinstance(render_finished(TWO_TURN_CHAT), str) and not _inserts_reasoning_block(files)
    passed = claim(
        check,
        f"generation prompt of {place}",
        render,
        render_finished.after(replace_input_with_constant, value=TWO_TURN_CHAT),
        [SINGLE_USER_MESSAGE_CHAT] if comparable else [],
        lambda _: (
            f"With add_generation_prompt, {files.describe_setting_location(place)} does not end the prompt "
            "with the header that it puts before an assistant message. The model may continue the user's "
            "turn, or write the header itself. Render the assistant's header under {% if "
            "add_generation_prompt %}."
        ),
        relation=relations.prompt_has_full_assistant_header,
        warn=True,
    )
    if not passed:
        return
    two_prompts = (
        files.operation(Files.turns)
        .using(chat=render.function, **render.steps[-1].options)
        .within(TEMPLATE_RENDER_TIMEOUT_SECONDS)
    )
    claim(
        check,
        f"next turn of {place}",
        two_prompts.then(files.operation(Files.encode_all)) if files.has_tokenizer_json else two_prompts,
        "two prompts, of which the second begins with the first",
        Sweep(chats.copy),
        lambda _: (
            f"With {files.describe_setting_location(place)}, one turn's prompt is not a prefix of the next "
            "turn's prompt. Servers cannot reuse their prompt cache past the first difference, and training "
            "on whole chats shows the model different tokens than inference does. Unless this is intended, "
            "render earlier turns exactly as they were first prompted."
        ),
        relation=relations.first_is_prefix_of_second,
        warn=True,
    )


def _inserts_reasoning_block(files: ModelFiles) -> bool:
    """Such a template puts a block like <think></think> before a finished answer, but not in the prompt."""
    before_answer = str(files.chat(prompt=False)(TWO_TURN_CHAT)).rpartition("Answer")[0]
    return any(word in before_answer.rpartition("Question")[2] for word in ("think", "channel"))


@file_rule("chat.prefix")
def test_end_token_is_not_doubled(files: ModelFiles, check: Check) -> None:
    """The template does not write the end-of-turn token twice."""
    if not (isinstance(files.chat(prompt=False)(TWO_TURN_CHAT), str) and files.turn_end_ids):
        return
    end_token = files.vocabulary.token_text(files.turn_end_ids[0])
    claim(
        check,
        f"one end token in {files.chat_template_location}",
        files.chat(prompt=False).then(text_after_assistant_message),
        end_token * 2,
        [TWO_TURN_CHAT],
        lambda _: (
            f"Without add_generation_prompt, {files.describe_setting_location(files.chat_template_location)} "
            f"ends a chat with {files.describe_token(files.turn_end_ids[0])} twice. Training data and cached "
            "prompts get an extra end token that the next turn's prompt does not have. Remove the second "
            "one, usually {{ eos_token }}, from the template."
        ),
        relation=relations.does_not_contain,
        warn=True,
    )


@file_rule("chat.agrees", tokenizer=False)
def test_template_copies_agree(files: ModelFiles, check: Check) -> None:
    """Every saved copy of the chat template renders the same prompts."""
    main = files.source or files
    render, place = main.chat(), main.chat_template_location
    chats = [chat for chat in CHATS_UP_TO_TWO_TURNS if isinstance(render(chat), str)]
    if not files.is_gguf and place.endswith(".jinja"):
        claim(
            check,
            "no byte-order mark",
            render,
            "\ufeff",
            [SINGLE_USER_MESSAGE_CHAT],
            lambda _: (
                f"{place} was saved with a byte-order mark (BOM). Runtimes treat it as text, so every prompt "
                "starts with U+FEFF. Save the file as UTF-8 without a BOM."
            ),
            relation=relations.does_not_start_with,
        )

    if files.is_gguf and files.model.templates and not files.template_renders:
        raise Unsupported("the GGUF's chat template does not render; see chat.prefix")
    for copy in ["tokenizer.chat_template"] if files.source else list(files.model.templates)[1:]:

        def explain(failure: Failure, copy: str = copy) -> str:
            if failure.actual is None:
                return (
                    "The source model has a chat template, but there is no "
                    f"{files.describe_setting_location(copy)}. Without it, llama.cpp falls back to ChatML. "
                    "Convert the model again, or add the template with gguf-new-metadata."
                )
            return (
                f"{files.describe_setting_location(copy)} and {main.describe_setting_location(place)} render "
                "different prompts for the same messages. Runtimes do not all read the same copy, so some "
                "will use a format that the model was not trained on. Put the template that was used in "
                "training in both places."
            )

        def is_harmless(failure: Failure, copy: str = copy) -> bool:
            """A processor's template expects multimodal messages, and a vocab-only GGUF cannot chat."""
            is_vocab_only = files.is_gguf and failure.actual is None and not files.weights.tensors
            return is_vocab_only or copy.startswith("chat_template.json")

        render_copy = files.template_renderer(copy)
        relation = equals_expected if files.source else relations.equal_if_both_set
        for chat in chats:
            if not check.that(
                f"prompts by {copy}",
                render_copy,
                render,
                Given([chat]),
                relation=relation,
                explain=explain,
                warn=is_harmless,
            ):
                break
