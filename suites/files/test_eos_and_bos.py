"""Checks which tokens a model's files add to a prompt, and which tokens stop generation."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import LLAMA_CPP_STOP_TOKENS
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import (
    CHAT_WITH_FOLLOW_UP,
    SINGLE_USER_MESSAGE_CHAT,
    SYSTEM_MESSAGE_ONLY,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import (
    default_if_none,
    replace_input_with_constant,
    text_after_assistant_message,
)
from llm_conformance.suites.shared.steps import count_leading_token
from llm_conformance.suites.shared.template import TWO_TURN_CHAT


@file_rule("special.bos")
def test_eos_is_not_appended(files: ModelFiles, check: Check) -> None:
    """The files of a causal language model do not append EOS to a prompt."""
    if not files.is_causal_lm:
        return
    eos_effect = (
        "The model will treat the prompt as finished, and answer with nothing or with unrelated text."
    )
    place = files.add_bos_or_eos_setting_location("eos")
    advice = "Set it to false."
    if files.has_tokenizer_json:
        advice = "Set it to false, and remove EOS from the post_processor in tokenizer.json if it is there."
    passed = claim(
        check,
        f"no {place}",
        files.setting,
        False,
        [place],
        lambda _: (
            f"{files.describe_setting_location(place)} is true, so every prompt ends with EOS. This is often "
            f"left over from training. {eos_effect} {advice}"
        ),
        relation=relations.is_falsy,
        fix=fixes.fix_by_setting_value(files, place, False),
    )
    if not (passed and files.has_tokenizer_json):
        return

    def is_not_end_token(failure: Failure) -> bool:
        return {*files.stop_ids, files.special_token_id("eos")}.isdisjoint(failure.actual)

    def explain(failure: Failure) -> str:
        effect = (
            "The model will continue from that token and not from the prompt's last word."
            if is_not_end_token(failure)
            else eos_effect
        )
        return (
            f"The post_processor in tokenizer.json appends {files.describe_token(failure.actual[0])} to "
            f"every prompt. This is often left over from training. {effect} Remove the token from the "
            "post_processor's templates."
        )

    claim(
        check,
        "nothing appended",
        files.operation(Files.added_bos_eos),
        [],
        ["after"],
        explain,
        warn=is_not_end_token,
    )


@file_rule("special.bos", gguf=False)
def test_tokenizer_files_agree_on_bos(files: ModelFiles, check: Check) -> None:
    """The tokenizer files agree on whether to add BOS to a text, and add it at most once."""
    if not files.has_tokenizer_json or (bos := files.special_token_id("bos")) is None:
        return
    count_bos = files.operation(Files.added_bos_eos).then(count_leading_token, id=bos)
    place = files.add_bos_or_eos_setting_location("bos")
    claim(
        check,
        "one BOS",
        count_bos,
        1,
        ["before"],
        lambda failure: (
            f"The post_processor in tokenizer.json adds the BOS token {files.describe_token(bos)} "
            f"{failure.actual} times before each text. Models are trained with a single BOS. Remove the "
            "extra ones."
        ),
        relation=relations.at_most,
    )

    def explain(failure: Failure) -> str:
        if failure.expected:
            behavior = "adds"
        elif files.ids_prepended_to_every_text:
            behavior = f"adds {files.describe_token(files.ids_prepended_to_every_text[0])} and not"
        else:
            behavior = "does not add"
        return (
            f"{files.describe_setting_location(place)} is {str(failure.actual).lower()}, but the "
            f"post_processor in tokenizer.json {behavior} {files.describe_token(bos)}. A GGUF follows "
            "add_bos_token and the tokenizers library follows the post_processor, so only some runtimes "
            "start prompts as in training. Make both match what was used in training."
        )

    expected = count_bos.after(replace_input_with_constant, value="before")
    claim(
        check,
        "BOS as declared",
        files.setting,
        expected,
        [place],
        explain,
        relation=relations.absent_or_same_boolean,
    )


@file_rule("special.bos", gguf=True)
def test_gguf_adds_bos_like_original_model(files: ModelFiles, check: Check) -> None:
    """A GGUF adds BOS exactly when its source model does."""
    source, place = files.source, files.add_bos_or_eos_setting_location("bos")
    if not (source and source.is_causal_lm):
        return
    declared = source.model.setting(source.add_bos_or_eos_setting_location("bos"))
    if declared is None and not source.has_tokenizer_json:
        return
    if source.ids_prepended_to_every_text not in ([], [source.special_token_id("bos")]):
        return
    source_adds_bos = bool(source.ids_prepended_to_every_text)
    # If the template writes BOS, the model needs one, whatever the source does with raw text.
    template_writes_bos = any(
        prompt.startswith(source.model.token("bos") or "\0") for prompt in source.sample_prompts
    )
    if source_adds_bos:
        difference = "The source model adds BOS to a text, but the GGUF does not."
    else:
        difference = "The GGUF adds BOS to a text, but the source model does not."
    claim(
        check,
        "BOS of the GGUF",
        files.setting.then(default_if_none, default=bool(files.ids_prepended_to_every_text)),
        source_adds_bos,
        [place],
        lambda _: (
            f"{difference} In llama.cpp, prompts will start differently than with the source model. Set "
            f"{files.describe_setting_location(place)} to {str(source_adds_bos).lower()}."
        ),
        warn=not source_adds_bos and template_writes_bos,
    )


@file_rule("special.bos")
def test_chat_starts_with_one_bos(files: ModelFiles, check: Check) -> None:
    """A chat prompt starts with BOS if the tokenizer adds BOS to raw text, and never starts with two."""
    if not (files.sample_prompts and (bos := files.model.token("bos"))):
        return
    template, render = files.describe_setting_location(files.chat_template_location), files.chat()
    chats = [
        chat
        for chat in (
            SINGLE_USER_MESSAGE_CHAT,
            CHAT_WITH_FOLLOW_UP,
            SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT,
        )
        if isinstance(render(chat), str)
    ]
    claim(
        check,
        "no second BOS",
        render,
        bos * 2,
        Sweep(chats.copy),
        lambda _: (
            f"{template} starts a prompt with the BOS token {bos} twice. The model did not see that in "
            "training, and its answers will be worse. Remove one of them."
        ),
        relation=relations.does_not_start_with,
    )
    # Runtimes that load a GGUF add BOS themselves if the template leaves it out.
    if not files.is_gguf and files.ids_prepended_to_every_text == [files.special_token_id("bos")]:
        claim(
            check,
            "BOS in chats",
            render,
            bos,
            Sweep(chats.copy),
            lambda _: (
                f"The tokenizer adds the BOS token {bos} to raw text, but {template} does not write it. "
                "Chats will run without BOS in transformers, and with BOS in llama.cpp. If the model was "
                "trained with BOS, start the template with {{ bos_token }}."
            ),
            relation=relations.starts_with,
            warn=True,
        )


def _llama_cpp_hard_codes_stop_token(files: ModelFiles, id: int) -> bool:
    return files.vocabulary.token_text(id) in LLAMA_CPP_STOP_TOKENS


@file_rule("special.stop")
def test_generation_stops_at_turn_end(files: ModelFiles, check: Check) -> None:
    """The model's files stop generation on the token with which the chat template ends an answer."""
    if not files.is_causal_lm:
        return
    render = files.chat()  # raises Unsupported, with the reason, if there is no working template
    end_ids, stop_ids, places = files.turn_end_ids, files.stop_ids, files.stop_id_setting_locations
    if "Answer" not in str(render(CHAT_WITH_FOLLOW_UP)):
        raise Unsupported("the chat template does not render earlier assistant messages; see chat.prefix")
    closing_ids = files.added_token_ids_in(
        text_after_assistant_message(str(files.chat(prompt=False)(TWO_TURN_CHAT)))
    )
    if not closing_ids and not files.stops_at_turn_end:
        _claim_assistant_turn_has_end_token(files, check)
        return

    def may_stop_anyway(_: Failure) -> bool:
        return _llama_cpp_hard_codes_stop_token(files, end_ids[0]) if files.is_gguf else not places

    def explain(failure: Failure) -> str:
        stopping = (
            f"generation stops only on {files.describe_tokens(stop_ids)}"
            if stop_ids
            else "no token is set to stop generation"
        )
        problem = f"Assistant turns end with {files.describe_token(end_ids[0])}, but {stopping}."
        effect = "The model will run on past its answer."
        if files.is_gguf:
            if may_stop_anyway(failure):
                effect = (
                    "Although llama.cpp recognizes that token by its name, other GGUF runtimes will run on "
                    "past the answer."
                )
            return f"{problem} {effect} Set {files.describe_setting_location(places[0])} to {end_ids[0]}."
        place = (
            files.describe_setting_location(places[0])
            if places
            else "eos_token_id in the model's generation_config.json"
        )
        return f"{problem} {effect} Add {end_ids[0]} to {place}."

    if places:
        claim(
            check,
            f"end of turn by {places[0]}",
            files.read_token_id_settings,
            end_ids,
            [places],
            explain,
            warn=may_stop_anyway,
            relation=relations.contains_any,
            fix=fixes.fix_by_adding_stop_id(files, places, end_ids),
        )
    elif eos_places := files.model.special_token_locations("eos"):
        end_tokens = list(map(files.vocabulary.token_text, end_ids))
        claim(
            check,
            "end of turn",
            files.read_token_id_settings,
            end_tokens,
            [eos_places[:1]],
            explain,
            warn=True,
            relation=relations.contains_any,
        )


@file_rule("special.stop")
def test_generation_stops_after_tool_call(files: ModelFiles, check: Check) -> None:
    """Generation also stops on the token that ends a tool call."""
    # If ordinary answers do not stop either, that finding is enough.
    if not (files.is_causal_lm and files.stop_id_setting_locations and files.stops_at_turn_end):
        return
    end_ids, place = files.tool_call_end_ids, files.stop_id_setting_locations[0]
    if files.is_gguf and any(_llama_cpp_hard_codes_stop_token(files, id) for id in end_ids):
        return  # a GGUF has keys for only three stop ids, so it may have to rely on the name
    claim(
        check,
        f"end of a tool call by {place}",
        files.read_token_id_settings,
        end_ids,
        [files.stop_id_setting_locations] if end_ids else [],
        lambda _: (
            f"A turn that calls a tool ends with {files.describe_token(end_ids[0])}, but generation stops "
            f"only on {files.describe_tokens(files.stop_ids)}. The model will run on past the call, and make "
            f"up the tool's result. Add {end_ids[0]} to {files.describe_setting_location(place)}."
        ),
        relation=relations.contains_any,
        fix=fixes.fix_by_adding_stop_id(files, [place], end_ids),
    )


def _claim_assistant_turn_has_end_token(files: ModelFiles, check: Check) -> None:
    candidates = (files.special_token_id("eos"), *files.stop_ids)
    stop_ids = [id for id in candidates if id in files.stop_ids and files.is_token(id)]
    claim(
        check,
        "an end token",
        files.chat(prompt=False).then(text_after_assistant_message),
        files.vocabulary.token_text(stop_ids[0]) if stop_ids else "an end token",
        [TWO_TURN_CHAT],
        lambda failure: (
            f"{files.describe_setting_location(files.chat_template_location)} ends an assistant turn with "
            f"{failure.actual!r}, which contains no token that could stop generation. A model that was "
            "fine-tuned with this template will run on past its answer. Use the template that belongs to "
            f"this tokenizer, or end assistant turns with {failure.expected}."
        ),
        relation=relations.contains,
    )


@file_rule("special.stop")
def test_stop_ids_include_eos_and_no_ordinary_token(files: ModelFiles, check: Check) -> None:
    """Generation stops on the tokenizer's EOS, and does not stop on any ordinary token."""
    if not (files.is_generative and (places := files.stop_id_setting_locations)):
        return

    def explain(failure: Failure) -> str:
        ids = failure.actual if isinstance(failure.actual, list) else [failure.actual]
        invalid = next(id for id in ids if not relations.all_ids_in_ranges([id], failure.expected))
        effect = (
            "Answers will be cut off wherever that text occurs"
            if files.is_ordinary_token(invalid)
            else "Runtimes may never stop on it"
        )
        return (
            f"{files.describe_setting_location(failure.input)} makes {files.describe_token(invalid)} a stop "
            f"token. {effect}. Replace it with the id of an end token, as an integer."
        )

    allowed = files.control_token_id_ranges(*files.stop_ids)
    passed = claim(
        check, "stop ids", files.setting, allowed, places, explain, relation=relations.all_ids_in_ranges
    )
    if files.is_gguf and files.model.setting("tokenizer.ggml.model") == "gpt2":
        claim(
            check,
            "an EOS in the GGUF",
            files.setting,
            "the id of the EOS token",
            places[:1],
            lambda failure: (
                f"There is no {files.describe_setting_location(failure.input)}. By default llama.cpp then "
                "uses id 11, which is an ordinary token, so answers will be cut off at it. Set the key to "
                "the id of the model's EOS token."
            ),
            relation=relations.is_integer,
        )
    source = files.source or files
    eos = source.special_token_id("eos")
    if not passed or eos is None or source.is_gguf:
        return
    if files.turn_end_ids and not files.stops_at_turn_end:
        return  # that finding is enough
    claim(
        check,
        f"EOS by {places[0]}",
        files.read_token_id_settings,
        sorted({eos, *source.stop_ids}) if files.is_gguf else [eos],
        [places],
        lambda _: (
            f"Generation does not stop on the tokenizer's EOS token, {source.describe_token(eos)}. Trainers "
            "append that token to each example, and the model will run on whenever it ends a text with it. "
            f"Put {eos} in {files.describe_setting_location(places[0])}."
        ),
        relation=relations.contains_any,
        warn=bool(files.turn_end_ids),
        fix=fixes.fix_by_adding_stop_id(files, places, [eos]),
    )
