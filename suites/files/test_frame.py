"""How a model's files begin a prompt and end an answer."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import STOPS_BY_NAME
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import (
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import after_answer, instead, or_default
from llm_conformance.suites.shared.steps import count_leading


@file_rule("special.bos")
def test_no_eos(files: ModelFiles, check: Check) -> None:
    """The files of a model that continues text append no EOS to a prompt."""
    if not files.continues_text:
        return
    effect = "The model takes the prompt for finished, and will answer with nothing or with unrelated text."
    place = files.adds_place("eos")
    held = claim(
        check,
        f"no {place}",
        files.setting,
        False,
        [place],
        lambda _: (
            f"{files.where(place)} is true, as training often leaves it, so every prompt ends with EOS. "
            f"{effect} Set it to false"
            + (", and take EOS out of the post_processor." if files.has_json else ".")
        ),
        relation=is_.unset,
        fix=fixes.setting(files, place, False),
    )
    if held and files.has_json:
        claim(
            check,
            "nothing appended",
            files.operation(Files.frame),
            [],
            ["after"],
            lambda f: (
                f"post_processor in tokenizer.json appends {files.name(f.actual[0])} to every prompt, as "
                f"training often leaves it. {effect} Take it out of the post_processor's templates."
            ),
            warn=lambda f: not {*files.stops, files.role_id("eos")} & set(f.actual),
        )


@file_rule("special.bos", gguf=False)
def test_raw_bos(files: ModelFiles, check: Check) -> None:
    """They agree on whether a text is given a BOS, and give it once."""
    if not files.has_json or (bos := files.role_id("bos")) is None:
        return
    count, place = files.operation(Files.frame).then(count_leading, id=bos), files.adds_place("bos")
    claim(
        check,
        "one BOS",
        count,
        1,
        ["before"],
        lambda f: (
            f"post_processor in tokenizer.json puts {files.name(bos)} before each text {f.actual} times. "
            "The model was trained on one. Remove the others."
        ),
        relation=is_.at_most,
    )

    def explain(f: Failure) -> str:
        does = (
            "adds"
            if f.expected
            else f"begins with {files.name(files.frame[0])} and not"
            if files.frame
            else "does not add"
        )
        return (
            f"{files.where(place)} is {str(f.actual).lower()}, but post_processor in tokenizer.json {does} "
            f"{files.name(bos)}. A GGUF follows the first and tokenizers the second, so only some runtimes "
            "give the model what it was trained on. Make both say what was used in training."
        )

    expected = count.after(instead, value="before")
    claim(check, "BOS as declared", files.setting, expected, [place], explain, relation=is_.same_truth)


@file_rule("special.bos", gguf=True)
def test_gguf_bos(files: ModelFiles, check: Check) -> None:
    """A GGUF adds BOS if its source does."""
    source, place = files.source, files.adds_place("bos")
    if not (source and source.continues_text):
        return
    declared = source.model.setting(source.adds_place("bos"))
    if (declared is None and not source.has_json) or source.frame not in ([], [source.role_id("bos")]):
        return
    adds = bool(source.frame)
    # A template that writes BOS shows that the model wants one, whatever the source does with raw text.
    in_template = any(
        prompt.startswith(source.model.token("bos") or "\0") for prompt in source.sample_prompts
    )
    claim(
        check,
        "BOS of the GGUF",
        files.setting.then(or_default, default=bool(files.frame)),
        adds,
        [place],
        lambda _: (
            f"The source {'adds a' if adds else 'adds no'} BOS to a text, and by {files.where(place)} "
            f"llama.cpp {'does not' if adds else 'does'}. Prompts will not begin as they did in training. "
            f"Set it to {str(adds).lower()}."
        ),
        warn=not adds and in_template,
    )


@file_rule("special.bos")
def test_chat_bos(files: ModelFiles, check: Check) -> None:
    """The chat template begins with one BOS if the tokenizer adds one, and never with two."""
    if not (files.sample_prompts and (bos := files.model.token("bos"))):
        return
    template = files.where(files.template_place)
    chats = [chat for chat in (QUESTION, FOLLOW_UP, SYSTEM + QUESTION) if isinstance(files.chat()(chat), str)]
    claim(
        check,
        "no second BOS",
        files.chat(),
        bos * 2,
        Sweep(chats.copy),
        lambda _: (
            f"{template} begins a prompt with {bos} twice, which the model did not see in training and "
            "which makes its answers worse. Remove one."
        ),
        relation=is_.does_not_begin_with,
    )
    # A GGUF's readers add the BOS that a template leaves out.
    if not files.gguf and files.frame and files.frame == [files.role_id("bos")]:
        claim(
            check,
            "BOS in chats",
            files.chat(),
            bos,
            Sweep(chats.copy),
            lambda _: (
                f"The tokenizer puts {bos} before each text, and {template} does not. transformers will run "
                "chats without a BOS and llama.cpp with one. If the model was trained with it, begin the "
                "template with {{ bos_token }}."
            ),
            relation=is_.begins_with,
            warn=True,
        )


@file_rule("special.stop")
def test_turn_end(files: ModelFiles, check: Check) -> None:
    """The model's files stop generation on the token with which their template ends an answer."""
    if not files.continues_text:
        return
    files.chat()  # says why, if there is no template that works
    ends, stops, places = files.turn_ends, files.stops, files.stop_places
    if "Answer" not in str(files.chat()(FOLLOW_UP)):
        raise Unsupported("the chat template does not write an earlier answer; see chat.prefix")
    closing = files.added_ids(str(files.chat(prompt=False)(FOLLOW_UP[:2])).rpartition("Answer")[2])
    if not closing and not set(ends) & set(stops):
        _claim_some_end(files, check)
        return

    def explain(f: Failure) -> str:
        now = " and ".join(map(files.name, stops))
        said = f"Assistant turns end with {files.name(ends[0])}, but generation " + (
            f"stops only on {now}." if stops else "stops on nothing."
        )
        if files.gguf:
            who = "llama.cpp knows that token by name, but other readers" if rescued(f) else "The model"
            return f"{said} {who} will run on past the answer. Set {files.where(places[0])} to {ends[0]}."
        place = files.where(places[0]) if places else "eos_token_id in the model's generation_config.json"
        return f"{said} The model will run on past its answer. Add {ends[0]} to {place}."

    def rescued(_: Failure) -> bool:
        return files.vocabulary.show(ends[0]) in STOPS_BY_NAME if files.gguf else not places

    if places:
        claim(
            check,
            f"end of turn by {places[0]}",
            files.ids_at,
            ends,
            [places],
            explain,
            warn=rescued,
            relation=is_.shares_one,
            fix=fixes.stopping_on(files, places, ends),
        )
    elif named := files.model.token_places("eos"):
        texts = list(map(files.vocabulary.show, ends))
        claim(
            check,
            "end of turn",
            files.ids_at,
            texts,
            [named[:1]],
            explain,
            warn=True,
            relation=is_.shares_one,
        )


@file_rule("special.stop")
def test_call_end(files: ModelFiles, check: Check) -> None:
    """They stop on the token that ends a tool call too."""
    # Where a plain answer does not stop either, that finding says it all.
    if not (files.continues_text and files.stop_places and set(files.turn_ends) & set(files.stops)):
        return
    ends, place = files.call_ends, files.stop_places[0]
    if files.gguf and any(files.vocabulary.show(id) in STOPS_BY_NAME for id in ends):
        return  # a GGUF has keys for only three, and llama.cpp knows this one by name
    claim(
        check,
        f"end of a tool call by {place}",
        files.ids_at,
        ends,
        [files.stop_places] if ends else [],
        lambda _: (
            f"A turn that calls a tool ends with {files.name(ends[0])}, but generation stops only on "
            f"{' and '.join(map(files.name, files.stops))}. The model will run on past the call, and make up "
            f"the tool's result. Add {ends[0]} to {files.where(place)}."
        ),
        relation=is_.shares_one,
        fix=fixes.stopping_on(files, [place], ends),
    )


def _claim_some_end(files: ModelFiles, check: Check) -> None:
    eos = [id for id in (files.role_id("eos"), *files.stops) if id in files.stops and files.is_token(id)]
    claim(
        check,
        "an end token",
        files.chat(prompt=False).then(after_answer),
        files.vocabulary.show(eos[0]) if eos else "an end token",
        [FOLLOW_UP[:2]],
        lambda f: (
            f"{files.where(files.template_place)} ends an answer with {f.actual!r}, which holds no token on "
            "which generation could stop. A model that was tuned on this template will run on past its "
            f"answer. Use the template that belongs to this tokenizer, or end answers with {f.expected}."
        ),
        relation=is_.contains,
    )


@file_rule("special.stop")
def test_stop_set(files: ModelFiles, check: Check) -> None:
    """They stop on the tokenizer's EOS, and on no id of ordinary text."""
    if not (files.generates and (places := files.stop_places)):
        return

    def explain(f: Failure) -> str:
        ids = f.actual if isinstance(f.actual, list) else [f.actual]
        wrong = next(id for id in ids if not is_.all_in_ranges([id], f.expected))
        effect = (
            "Answers will break off at that text" if files.is_text(wrong) else "Runtimes may never stop on it"
        )
        return (
            f"{files.where(f.input)} holds {files.name(wrong)}. {effect}. Put the id of an end token there."
        )

    allowed = files.control_ranges(*files.stops)
    held = claim(check, "stop ids", files.setting, allowed, places, explain, relation=is_.all_in_ranges)
    if files.gguf and files.model.setting("tokenizer.ggml.model") == "gpt2":
        claim(
            check,
            "an EOS in the GGUF",
            files.setting,
            "the id of the EOS token",
            places[:1],
            lambda f: (
                f"There is no {files.where(f.input)}. llama.cpp then takes id 11, which is ordinary text, "
                "and answers will break off at it. Set it to the id of the model's EOS token."
            ),
            relation=is_.is_id,
        )
    source = files.source or files
    eos = source.role_id("eos")
    # Where the template's end is missing from the stop set too, that finding says it all.
    if (
        not held
        or eos is None
        or source.gguf
        or (files.turn_ends and not set(files.turn_ends) & set(files.stops))
    ):
        return
    claim(
        check,
        f"EOS by {places[0]}",
        files.ids_at,
        sorted({eos, *source.stops}) if files.gguf else [eos],
        [places],
        lambda _: (
            f"The tokenizer's EOS is {source.name(eos)}, which trainers append to each example, but "
            "generation does not stop on it. The model will run on wherever it ends a text with it. Put "
            f"{eos} in {files.where(places[0])}."
        ),
        relation=is_.shares_one,
        warn=bool(files.turn_ends),
        fix=fixes.stopping_on(files, places, [eos]),
    )
