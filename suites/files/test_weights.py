"""The stored tensors against the tokenizer and the config."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.weights import HEAD
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import TOKENS, ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.steps import instead, plus, rows_in
from llm_conformance.suites.shared.files.stored import is_adapter, reader, require_weights, sample_ids
from llm_conformance.suites.shared.relations import at_least

# Keys by which a config gives its matrices another number of rows than vocab_size.
OTHER_SIZES = re.compile(
    r"(padded|decoder|draft|tgt|src|output|input)_vocab_size|pad_vocab_size|embedding_size|prompt_types"
)


@file_rule("weights.shapes", gguf=False)
def test_tokens_have_rows(files: ModelFiles, check: Check) -> None:
    """The stored tensors fit the tokenizer and the config. Every token has a row in the embedding."""
    vocabulary = files.vocabulary
    if files.row_count is None or files.only_ranks:
        _claim_meta_size(files, check)
        return
    rows = files.read(files.row_count)
    beyond = [id for id in range(rows, vocabulary.size) if files.is_token(id)] or [vocabulary.size - 1]
    stored = files.weights.embedding if files.row_count.function.operation.role is Files.shape else None

    def explain(f: Failure) -> str:
        size = f"{stored} has {rows:,} rows" if stored else f"config.json provides for {rows:,} ids"
        return (
            f"The tokenizer has {files.name(f.actual)}, but {size}. A prompt that holds the token will crash "
            f"the model, and converters refuse it. Call resize_token_embeddings({vocabulary.size}) and train "
            "the new rows, or take the token out."
        )

    def for_a_relative(f: Failure) -> bool:
        """A model often keeps the tokenizer of a relative that sees images, or was trained on masks."""
        return f.actual not in files.prompt_ids and bool(re.search("image|video|audio|mask", f.input))

    added = [vocabulary.added[id].text for id in beyond if id in vocabulary.added]
    if added and not set(beyond) & vocabulary.pieces.keys():
        pipeline, source = files.token_id, Sweep(added.copy)
        claim(
            check,
            "rows for tokens",
            pipeline,
            files.row_count,
            source,
            explain,
            warn=for_a_relative,
            relation=is_.has_row,
        )
    else:
        claim(
            check,
            "rows for tokens",
            files.operation(Files.last_id),
            files.row_count,
            ["the highest id"],
            explain,
            relation=is_.has_row,
        )


@file_rule("weights.shapes", gguf=False)
def test_rows_have_tokens(files: ModelFiles, check: Check) -> None:
    """Most rows have a token."""
    if files.continues_text and files.row_count:
        size = files.vocabulary.size
        claim(
            check,
            "tokens for rows",
            files.row_count,
            size * 3 // 2 + 1024,
            ["the number of rows"],
            lambda f: (
                f"The model has rows for {f.actual:,} ids, and the tokenizer has only {size:,} tokens. It is "
                "another model's, or was cut short, so prompts and answers will be garbled. Use the "
                "tokenizer that the weights were trained with."
            ),
            relation=is_.at_most,
        )


def _claim_meta_size(files: ModelFiles, check: Check) -> None:
    if files.row_count is None:
        raise Unsupported("neither weights nor a config say how many rows the model has")
    size = files.vocabulary.size
    claim(
        check,
        "rows for tokens",
        files.row_count,
        size,
        ["vocab_size"],
        lambda f: (
            f"The model has rows for {f.actual:,} ids, and its tokenizer has {size:,} tokens. A prompt that "
            "holds one of the others will crash it. Use the tokenizer that belongs to this checkpoint."
        ),
        relation=at_least,
    )


@file_rule("weights.shapes", tokenizer=False)
def test_matrices(files: ModelFiles, check: Check) -> None:
    """The embedding and the head have the number of rows that the files declare."""
    weights, model = files.weights, files.model
    place = files.arch("vocab_size") if files.gguf else model.config_place("vocab_size")
    declared = (
        files.operation(Files.length).after(instead, value=TOKENS)
        if files.gguf
        else files.setting.after(instead, value=place)
    )
    if files.gguf and model.setting(TOKENS):
        for key in (place, "tokenizer.ggml.token_type", "tokenizer.ggml.scores"):
            claim(
                check,
                "lengths",
                files.setting if key == place else files.operation(Files.length),
                declared,
                [key] if model.setting(key) is not None else [],
                lambda f: (
                    f"{files.where(f.input)} counts {f.actual:,} tokens, and {TOKENS} has {f.expected:,}. "
                    "Runtimes will refuse the file or misread tokens. Convert again."
                ),
            )
    require_weights(files)
    if not files.gguf and (
        type(model.setting(place)) is not int or any(map(OTHER_SIZES.search, _keys(files)))
    ):
        return

    def explain(f: Failure) -> str:
        said = f"{f.input} has {f.actual:,} rows, but "
        if files.gguf:
            return (
                f"{said}{files.where(TOKENS)} has {f.expected:,} tokens, and llama.cpp will refuse the file. "
                "In the source, give the embedding, the head and vocab_size one size, and convert again."
            )
        others = {weights.rows(name) for name in (weights.embedding, weights.head)} - {None, f.actual}
        mend = "Resize the embedding and the head together." if others else f"Set it to {f.actual}."
        return f"{said}{files.where(place)} asks for {f.expected:,}. The model will not load. {mend}"

    rows, more = files.operation(Files.shape).then(rows_in), architecture(model.model_type).input_only_rows
    names = [name for name in (weights.embedding, weights.head) if weights.rows(name)]
    if more and weights.embedding in names:
        claim(check, "embedding rows", rows, declared.then(plus, more=more), [names.pop(0)], explain)
    held = claim(check, "rows", rows, declared, Sweep(names.copy), explain)
    if held and more and weights.rows(weights.embedding) and weights.rows(weights.head):
        claim(
            check,
            "input-only ids",
            rows,
            rows.after(instead, value=weights.head),
            [weights.embedding],
            lambda f: (
                f"Ids {f.expected} to {f.actual - 1} have a row in {f.input} and none in {weights.head}: "
                f"they can be read and never emitted{_such_as(files, range(f.expected, f.actual))}. That is "
                "this architecture's design, but a penalty that indexes the logits by the prompt's ids "
                "reaches past them, and llama.cpp refuses such a GGUF. Do not pad the head to match."
            ),
            relation=is_.at_most,
            warn=True,
        )


def _keys(files: ModelFiles) -> list[str]:
    return [
        key
        for key, value in files.model.text_config.items()
        if value not in (None, files.model.text_config["vocab_size"])
    ]


def _such_as(files: ModelFiles, ids: range) -> str:
    try:
        return "".join(f", as {files.name(id)}" for id in ids[:1] if files.is_token(id))
    except Unsupported:
        return ""


@file_rule("weights.shapes", gguf=False, tokenizer=False)
def test_tie(files: ModelFiles, check: Check) -> None:
    """A head is stored unless it is tied, and a tied one is the embedding."""
    weights, model = require_weights(files), files.model
    outer, flag = model.config.get("tie_word_embeddings"), model.text_config.get("tie_word_embeddings")
    if (
        is_adapter(files)
        or not (files.generates and weights.rows(weights.embedding))
        or outer not in (None, flag)
    ):
        return
    assert weights.embedding
    place, rows = model.config_place("tie_word_embeddings"), weights.rows(weights.embedding)

    def tying(tied: bool, assumes: str) -> fixes.Fix:
        places = {place, *["config.json: tie_word_embeddings"] * (outer is not None)}
        return fixes.fix(files, lambda _: [{"place": each, "set": tied} for each in sorted(places)], assumes)

    # A head under a name that we do not know still has a row for each id.
    lookalikes = [
        name
        for name, tensor in weights.tensors.items()
        if len(tensor["shape"]) == 2 and rows in tensor["shape"] and "embed_tokens" not in name
    ]
    if weights.head or not set(lookalikes) - {weights.embedding}:
        claim(
            check,
            "a head",
            files.operation(Files.head).using(names=HEAD, default=not architecture(model.model_type).untied),
            "a stored head, or the embedding",
            [place],
            lambda _: (
                f"No lm_head is stored, and {files.where(place)} is {'absent' if flag is None else 'false'}. "
                "transformers will draw a random head, and the model will write noise. Set it to true if the "
                "base model ties its head to the embedding; otherwise save again, with the head."
            ),
            relation=is_.present,
            fix=tying(
                True,
                "the head was the embedding in training: one of its own cannot be brought back",
            )
            if not (model.base and model.base.text_config.get("tie_word_embeddings") is False)
            else None,
        )
    if flag and weights.head and weights.rows(weights.head) == rows:
        names = [weights.embedding, weights.head]
        kinds = {weights.tensors[name]["dtype"] for name in names}
        read = [reader(files, name) for name in names]
        claim(
            check,
            "tied head",
            files.operation(Files.apart).using(read=read, ids=sample_ids(files), place=place),
            0.0 if len(kinds) == 1 and kinds != {"U32"} else 0.2,  # room for quantization
            [names],
            lambda _: (
                f"{files.where(place)} is true, but the stored {weights.head} differs from "
                f"{weights.embedding}: they were trained or merged apart. Runtimes that obey the flag will "
                "throw the head away. Set it to false."
            ),
            relation=is_.at_most,
            fix=tying(False, "the stored head is the one that was trained"),
        )
