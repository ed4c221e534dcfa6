"""The ids and kinds of special tokens, across a model's files."""

from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import STOPS_BY_NAME
from llm_conformance.fixtures.tokens import AddedToken
from llm_conformance.harness.api import Check, Failure, Sweep, same
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import (
    CONFIG_LIST,
    FOLLOW_UP,
    JSON_LIST,
    MARKER,
    MEDIA_KEYS,
    QUESTION,
    SYSTEM,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import instead
from llm_conformance.suites.shared.relations import one_of

LISTS = (CONFIG_LIST, "added_tokens.json", JSON_LIST, "tokenizer.json: post_processor")
MORE_TOKENS = [
    "tokenizer_config.json: additional_special_tokens",
    "tokenizer_config.json: extra_special_tokens",
    "special_tokens_map.json: additional_special_tokens",
]


@file_rule("special.ids", gguf=False)
def test_lists(files: ModelFiles, check: Check) -> None:
    """Every list of added tokens in the model's files gives a token the same id."""
    token_id = files.token_id
    for place in LISTS:
        if not place.startswith("tokenizer.json"):
            files.model.json(place.partition(": ")[0])  # says so if it is unreadable

        def explain(f: Failure, place: str = place) -> str:
            there = "has no such token" if f.expected is None else f"gives it {f.expected}"
            other = f", and has {files.name(f.actual)} there" * (
                files.is_token(f.actual) and files.vocabulary.show(f.actual) != f.input
            )
            return (
                f"{files.where(place)} says that {f.input} is {f.actual}, but the tokenizer {there}{other}. "
                "Runtimes read different files, so they will feed the model different ids. Correct the "
                "entry that is wrong, or save the whole tokenizer again into an empty folder."
            )

        texts = files.read(files.operation(Files.listed), place)
        claim(
            check,
            f"ids in {place}",
            files.operation(Files.listed_as).using(place=place),
            token_id,
            Sweep(texts.copy),
            explain,
            relation=is_.absent_or_same,
            warn=lambda f: _both_reserved(files, f.input, f.actual),
        )


def _both_reserved(files: ModelFiles, text: str, id: Any) -> bool:
    other = files.vocabulary.added.get(id) if type(id) is int else None
    return AddedToken(text, True).reserved and (other is None or other.reserved)


@file_rule("special.ids", gguf=False)
def test_roles(files: ModelFiles, check: Check) -> None:
    """The tokens that they name as BOS, EOS, unknown or otherwise special exist."""
    roles = [role for role in ("bos", "eos", "unk") if files.model.token(role)]
    claim(
        check,
        "named tokens",
        files.id_at,
        "a token of the vocabulary",
        [files.model.token_places(role)[0] for role in roles],
        lambda f: (
            f"{files.where(f.input)} is {f.actual}, which the vocabulary does not have. transformers will "
            "add it under a new id that the model never learned, and other runtimes will split it into "
            "pieces. Name a token that this tokenizer has."
        ),
        relation=is_.is_no_text,
    )
    for place in MORE_TOKENS if files.has_json else []:
        claim(
            check,
            place,
            files.operation(Files.unlisted).using(find=files.token_id.function),
            [],
            [place],
            lambda f: (
                f"{files.where(f.input)} has {f.actual[0]}, which tokenizer.json does not. transformers will "
                "add it under a new id that the model never learned, and other runtimes will split it into "
                "pieces. Remove it, or add it properly and resize the embeddings."
            ),
        )


@file_rule("special.ids", gguf=False, tokenizer=False)
def test_token_map(files: ModelFiles, check: Check) -> None:
    """They are the same in special_tokens_map.json."""

    def explain(f: Failure) -> str:
        return (
            f"{f.input.rpartition(' ')[2]} is {f.expected} in tokenizer_config.json and {f.actual} in "
            "special_tokens_map.json. Which of them counts depends on the runtime and its release. "
            "Make them the same."
        )

    def harmless(f: Failure) -> bool:
        ids = {files.vocabulary.ids.get(str(text)) for text in (f.actual, f.expected)}
        return f.input.endswith(("pad_token", "unk_token")) or ids <= set(files.stops)

    for role in ("bos", "eos", "pad", "unk"):
        if len(files.model.token_places(role)) == 2:
            config = files.setting.after(instead, value=f"tokenizer_config.json: {role}_token")
            place = f"special_tokens_map.json: {role}_token"
            claim(
                check,
                "token map",
                files.setting,
                config,
                [place],
                explain,
                warn=harmless,
                relation=is_.same_if_both,
            )


@file_rule("special.ids", gguf=False)
def test_config_ids(files: ModelFiles, check: Check) -> None:
    """The configs give those tokens the tokenizer's ids."""
    if not files.generates:
        return
    if (bos := files.role_id("bos")) is not None:
        named = files.id_at.after(instead, value=files.model.token_places("bos")[0])
        claim(
            check,
            "BOS id",
            files.setting,
            named,
            files.config_places("bos_token_id"),
            lambda f: (
                f"{files.where(f.input)} is {files.name(f.actual)}, but the tokenizer's BOS is "
                f"{files.name(bos)}. Runtimes and converters that go by the config will begin prompts with "
                f"the wrong token. Set it to {bos}."
            ),
            relation=is_.absent_or_same,
            warn=lambda f: (
                bos not in files.prompt_ids and files.is_token(f.actual) and not files.is_text(f.actual)
            ),
        )
    place = files.model.config_place("eos_token_id")
    if (
        (eos := files.role_id("eos")) is not None
        and place not in files.stop_places
        and files.model.setting(place)
    ):
        claim(
            check,
            "EOS id",
            files.ids_at,
            sorted({eos, *files.stops}),
            [[place]],
            lambda f: (
                f"{files.where(place)} is {files.name(f.actual[0])}, but the tokenizer's EOS is "
                f"{files.name(eos)}. Runtimes that do not read generation_config.json will not stop. "
                f"Set it to {eos}."
            ),
            relation=is_.shares_one,
        )
    places = [place for key in MEDIA_KEYS for place in files.config_places(key)]
    claim(
        check,
        "media tokens",
        files.setting,
        files.control_ranges(*map(files.model.setting, places)),
        # Some architectures mark media with a negative id, which the processor puts in.
        [place for place in places if not str(files.model.setting(place)).startswith("-")],
        lambda f: (
            f"{files.where(f.input)} is {files.name(f.actual)}. The model looks for that id to place an "
            "image or a sound, and no prompt will mark one with it. Give the config and the tokenizer the "
            "id that the model was trained with."
        ),
        relation=is_.all_in_ranges,
    )


@file_rule("special.ids", gguf=True)
def test_gguf_ids(files: ModelFiles, check: Check) -> None:
    """A GGUF's special ids are control tokens, and are those of its source."""
    key = "tokenizer.ggml.bos_token_id"
    claim(
        check,
        "BOS of the GGUF",
        files.setting,
        files.control_ranges(files.model.setting(key)),
        [key],
        lambda f: (
            f"{files.where(key)} is {files.name(f.actual)}. Every prompt that is given a BOS will begin "
            "with that. Set it to the id of the model's BOS token."
        ),
        relation=is_.all_in_ranges,
        warn=lambda _: not files.frame and "bos_token" not in (files.model.chat_template or ""),
    )
    if (source := files.source) is None:
        return
    claim(
        check,
        "added tokens of the GGUF",
        files.token_id,
        source.token_id,
        # The converter spells the space mark of an added token as a space, and drops those without a row.
        Sweep(lambda: [t.text for id, t in source.vocabulary.added.items() if _is_kept(files, id, t)]),
        lambda f: (
            f"{f.input} is {f.expected} in the source, and {'absent' if f.actual is None else f.actual} in "
            "the GGUF. llama.cpp will not give the model the id that it was trained on. Convert again from "
            "this folder."
        ),
        warn=lambda f: _both_reserved(files, f.input, f.expected),
    )
    if (bos := source.role_id("bos")) is not None and bos in source.prompt_ids:
        claim(
            check,
            "BOS of the source",
            files.setting,
            bos,
            [key],
            lambda f: (
                f"{files.where(key)} is {'absent' if f.actual is None else files.name(f.actual)}, but the "
                f"source's BOS is {source.name(bos)}. Prompts will begin with the wrong token. Set it to "
                f"{bos}."
            ),
            relation=is_.absent_or_same if files.model.setting("tokenizer.ggml.model") == "llama" else same,
        )


def _is_kept(files: ModelFiles, id: int, token: AddedToken) -> bool:
    assert files.source
    rows = files.source.vocabulary.rows
    return (
        id < rows and bool(token.text.strip()) and (token.special or MARKER.fullmatch(token.text) is not None)
    )


@file_rule("special.stable")
def test_markers(files: ModelFiles, check: Check) -> None:
    """Each marker that the chat template writes is a token of the vocabulary."""
    chats = [chat for chat in (FOLLOW_UP, QUESTION, SYSTEM + QUESTION) if isinstance(files.chat()(chat), str)]
    prompts = files.vocabulary.added_pattern.sub(" ", " ".join(files.sample_prompts))
    markers = [
        marker for marker in dict.fromkeys(MARKER.findall(prompts)) if marker[1] in "|｜" or "_" in marker
    ]
    # Some models were tuned on markers as plain text. Then no turn ends with one.
    borrowed = not set(files.turn_ends) & set(files.stops)
    claim(
        check,
        "markers",
        files.chat().then(
            files.operation(Files.unknown).using(markers=markers, find=files.token_id.function)
        ),
        [],
        Sweep(chats.copy),
        lambda f: (
            f"The chat template writes {' and '.join(f.actual[:3])}, which the vocabulary does not have, so "
            "the model sees it in pieces. Unless it was trained that way, use the template that belongs to "
            "this tokenizer, or add the token and train it."
        ),
        warn=not borrowed,
    )


@file_rule("special.stable", gguf=False)
def test_flags(files: ModelFiles, check: Check) -> None:
    """The files mark control tokens as special, and let them match in any context."""
    if not files.has_json:
        return
    added, used = files.vocabulary.added, {*files.prompt_ids, *files.stops}
    special = files.operation(Files.listed_as).using(place=JSON_LIST, field="special")
    if files.model.setting(CONFIG_LIST):
        claim(
            check,
            "special in both files",
            files.operation(Files.listed_as).using(place=CONFIG_LIST, field="special"),
            special,
            Sweep(lambda: [token.text for token in added.values()]),
            lambda f: (
                f"{f.input} is special in only one of tokenizer.json and tokenizer_config.json. Some "
                'runtimes will print it in answers and others hide it. Give it the same "special" in both.'
            ),
            relation=is_.same_if_both,
            warn=True,
        )
    claim(
        check,
        "stop tokens are special",
        special,
        True,
        [added[id].text for id in files.stops if id in added and not added[id].disputed],
        lambda f: (
            f"Generation stops on {f.input}, which tokenizer.json does not mark as special, so it will be "
            'printed at the end of answers. Set its "special" to true.'
        ),
        warn=True,
    )
    texts = [token.text for id, token in added.items() if id in used]
    claim(
        check,
        "matching in context",
        files.operation(Files.count),
        1,
        Sweep(lambda: [[a, text, b] for text in texts for a in ("", " ", "a", "\n") for b in ("", " ", "a")]),
        lambda f: (
            f"In {''.join(f.input)!r}, tokenizer.json does not find the token {f.input[1]} and spells it in "
            'pieces, in training data as in prompts. Set its "normalized" and "single_word" to false.'
        ),
        warn=not files.sample_prompts,
    )


@file_rule("special.stable", gguf=True)
def test_gguf_types(files: ModelFiles, check: Check) -> None:
    """A GGUF does not store them as ordinary text."""
    written = MARKER.findall(" ".join(files.sample_prompts))
    ids = {files.read(files.token_id, text) for text in set(written)} - {None}
    ids |= {id for id in files.stops if files.is_token(id) and not files.is_text(id)}
    if source := files.source:
        ids |= {id for text, id in source.vocabulary.controls.items() if files.vocabulary.show(id) == text}

    def explain(f: Failure) -> str:
        mended = "llama.cpp knows this one by name, but other readers" if rescued(f) else "llama.cpp"
        return (
            f"{files.name(f.input)} has the type {f.actual} in tokenizer.ggml.token_type. {mended} will "
            "split it into pieces in prompts, and print it in answers. Mark it as special in the source's "
            "tokenizer files and convert again."
        )

    def rescued(f: Failure) -> bool:
        return files.vocabulary.show(f.input) in STOPS_BY_NAME

    claim(
        check,
        "token types",
        files.operation(Files.token_type),
        ["CONTROL", "USER_DEFINED", "UNKNOWN"],
        Sweep(lambda: sorted(ids, key=lambda id: (files.vocabulary.show(id) in STOPS_BY_NAME, id))),
        explain,
        warn=rescued,
        relation=one_of,
    )
