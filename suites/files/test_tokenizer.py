"""A model's tokenizer files against each other, and against its GGUF."""

import itertools
from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.conversions.pre_tokenizer_names import KNOWN_NAMES, pre_tokenizer_name
from llm_conformance.fixtures.families import PRE_TOKENIZERS
from llm_conformance.fixtures.formats import tables
from llm_conformance.fixtures.tokenizer_files import sentencepiece_file, sentencepiece_of
from llm_conformance.harness.api import Check, Failure, Pipeline, Sweep, cut
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import (
    CONFIG_LIST,
    JSON_LIST,
    TOKENS,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.steps import or_default
from llm_conformance.suites.shared.relations import at_least, one_of

PATTERNS = {name: list(known.patterns) for name, known in PRE_TOKENIZERS.items() if known.patterns}
PRE = "tokenizer.ggml.pre"
SENTENCES = ["Hello world", "The quick brown fox jumps over the lazy dog", "In 1969 there were 3 of them"]
LEFTOVERS = {
    "truncation": "Runtimes that load this file directly will cut every longer prompt short, without a word.",
    "padding": "Runtimes that load this file directly will feed pad tokens to the model.",
    "model.dropout": "The same text will be given other ids each time.",
}
# One member of each class of characters that pre-tokenizers tell apart.
CLASSES = ["a", "1", " ", ".", "\n", "B", "'s", "'S"]


@file_rule("agreement.encode", gguf=False)
def test_leftovers(files: ModelFiles, check: Check) -> None:
    """tokenizer.json carries no settings left over from training, and gives no id to two tokens."""
    if not files.has_json:
        return
    claim(
        check,
        "leftover settings",
        files.setting,
        None,
        [f"tokenizer.json: {key}" for key in LEFTOVERS],
        lambda f: (
            f"{files.where(f.input)} is set, as a tokenizer that is saved after training has it. "
            f"{LEFTOVERS[f.input.partition(': ')[2]]} Set it to null."
        ),
        relation=is_.unset,
        # Embedding models are published with these on purpose.
        warn=lambda _: bool(files.model.config) and not files.generates,
    )
    claim(
        check,
        "one text per id",
        files.operation(Files.shared_ids),
        [],
        ["tokenizer.json: model.vocab"],
        lambda f: (
            f"model.vocab in tokenizer.json gives the id {f.actual[0]} to both {f.actual[1]!r} and "
            f"{f.actual[2]!r}. The model cannot tell them apart, and one will be printed for the other. "
            "Restore the file from the base model."
        ),
    )


@file_rule("agreement.encode", gguf=False)
def test_merges(files: ModelFiles, check: Check) -> None:
    """It has the merges that make its tokens."""
    if files.has_json and files.read(files.operation(Files.merges)) is not None:
        made = sum(len(word) > 1 for word in files.vocabulary.pieces.values() if word.isascii())
        claim(
            check,
            "enough merges",
            files.operation(Files.merges),
            made // 2,
            ["tokenizer.json: model.merges"],
            lambda f: (
                f"model.merges in tokenizer.json has {f.actual:,} entries for "
                f"{len(files.vocabulary.pieces):,} tokens, so text will be spelled in smaller pieces than "
                "the model was trained on. Restore the file from the base model."
            ),
            relation=at_least,
        )


@file_rule("agreement.encode", gguf=False)
def test_matching_flags(files: ModelFiles, check: Check) -> None:
    """Its added tokens match as tokenizer_config.json says."""
    if not (files.has_json and files.model.setting(CONFIG_LIST)):
        return
    texts = Sweep(lambda: list(files.vocabulary.ids))
    for flag in ("lstrip", "rstrip", "single_word", "normalized"):
        claim(
            check,
            f"{flag} in both files",
            files.operation(Files.listed_as).using(place=CONFIG_LIST, field=flag),
            files.operation(Files.listed_as).using(place=JSON_LIST, field=flag),
            texts,
            lambda f, flag=flag: (  # type: ignore[misc]
                f'{f.input} has "{flag}" set in only one of tokenizer.json and tokenizer_config.json, so '
                "runtimes will give the text beside it different ids. Make both as they were in training."
            ),
            relation=is_.same_if_both,
            warn=lambda f, flag=flag: (
                flag == "normalized" or files.vocabulary.ids[f.input] not in files.prompt_ids
            ),  # type: ignore[misc]
        )


@file_rule("roundtrip.text", gguf=False)
def test_sentences(files: ModelFiles, check: Check) -> None:
    """The steps in tokenizer.json fit its vocabulary, so that plain words come back."""
    if files.has_json and (files.generates or not files.model.config):
        claim(
            check,
            "plain words",
            files.operation(Files.round_trip),
            lambda text: text,
            Sweep(SENTENCES[:2].copy),
            lambda f: (
                f"tokenizer.json turns {f.input!r} into {f.actual!r}: its pre_tokenizer or decoder does not "
                "fit its vocabulary, as happens when it is saved through another tokenizer class. Prompts or "
                "answers will be garbled. Restore those keys from the base model's file."
            ),
            relation=is_.same_words,
        )


@file_rule("agreement.encode", gguf=False)
def test_older_files(files: ModelFiles, check: Check) -> None:
    """The tokenizer files beside it hold the same vocabulary and merges."""
    if not files.has_json:
        return
    stale = "Runtimes and converters that read it will use another tokenizer. Delete the stale file."
    # sentencepiece.bpe.model is left out: fairseq's ids are its own, shifted.
    file = sentencepiece_file(files.model)
    if file and file.path.name != "sentencepiece.bpe.model" and sentencepiece_of(files.model):
        name, pieces = file.path.name, tables.sentencepiece_pieces
        if _claim_table(files, check, name, "token", pieces, tables.json_pieces, stale):
            claim(
                check,
                f"ids by {name}",
                files.operation(Files.encode),
                files.operation(Files.sentencepiece_encode),
                Sweep(SENTENCES.copy),
                lambda f: (
                    f"tokenizer.json and {name} give {f.input!r} different ids. llama.cpp goes by the second "
                    "and most other runtimes by the first. Restore both from the model that was trained."
                ),
                # The files differ on purpose in the space that they put before a text.
                warn=lambda f: f.actual[-2:] == f.expected[-2:] and len(f.actual) <= len(f.expected) + 1,
            )
    if files.model.json("vocab.json") and files.model.file("merges.txt"):
        _claim_table(files, check, "vocab.json", "token", tables.vocab_json_pieces, tables.json_pieces, stale)
        _claim_table(files, check, "merges.txt", "merge", tables.merges_txt, tables.json_merges, stale)


@file_rule("agreement.encode", gguf=False)
def test_tekken(files: ModelFiles, check: Check) -> None:
    """It gives the ids of the tekken.json from which it was converted."""
    if files.has_json and files.model.json("tekken.json"):
        claim(
            check,
            "ids by tekken.json",
            files.operation(Files.encode),
            files.operation(Files.tekken_encode),
            Sweep(lambda: [*SENTENCES, *short_texts(), *map("'{}'".format, SENTENCES)], shrinker=cut),
            lambda f: (
                f"tokenizer.json and tekken.json give {f.input!r} different ids. The model was trained with "
                "the second, and most runtimes go by the first. Put tekken.json's pattern in "
                "tokenizer.json's pre_tokenizer, or convert it again."
            ),
        )


def short_texts() -> list[str]:
    return ["".join(parts) for size in range(1, 5) for parts in itertools.product(CLASSES, repeat=size)]


def _claim_table(
    files: ModelFiles, check: Check, name: str, entry: str, copy: Any, original: Any, advice: str
) -> bool:
    source = files.source or files
    # An added token may take the place of a piece, and converters may respell a byte's.
    leave = set[int]()
    if {copy, original} & {tables.sentencepiece_pieces, tables.sentencepiece_scores}:
        processor = sentencepiece_of(source.model)
        leave = {*source.vocabulary.added, *filter(processor.is_byte, range(len(processor)))}
    if original is tables.sentencepiece_scores:
        leave |= files.vocabulary.added.keys()

    def explain(f: Failure) -> str:
        found, more = f.actual, f" {f.actual['of']:,} entries differ." * (f.actual["of"] > 1)
        has = "absent" if found["is"] is None else repr(found["is"])
        other = "the source" if files.source else "tokenizer.json"
        wanted = f"{found['should be']!r} in {other}"
        return f"The {entry} at {found['at']} is {has} in {name}, and {wanted}.{more} {advice}"

    pipeline = files.operation(Files.difference).using(
        copy=copy, original=original, source=source.model.folder, leave=sorted(leave)
    )
    return claim(check, f"{entry}s of {name}", pipeline, None, [name], explain)


@file_rule("agreement.encode", gguf=True)
def test_gguf_tables(files: ModelFiles, check: Check) -> None:
    """A GGUF has its source's tokens, with the merges or scores that its kind of tokenizer needs."""
    kind, source = files.model.setting("tokenizer.ggml.model"), files.source
    again = "llama.cpp will give the model other ids than it was trained on. Convert again from this folder."
    claim(
        check,
        "one id per text",
        files.operation(Files.repeated),
        [],
        [TOKENS],
        lambda f: (
            f"{files.where(TOKENS)} has {f.actual[0]!r} at both {f.actual[1]} and {f.actual[2]}, and "
            "llama.cpp aborts on such a vocabulary. Remove the repeat from the source and convert again."
        ),
    )
    if kind == "gpt2" and not claim(
        check,
        "merges",
        files.operation(Files.length),
        "the merges",
        ["tokenizer.ggml.merges"],
        lambda f: (
            f"There is no {files.where(f.input)}, and llama.cpp refuses a BPE tokenizer without them. Old "
            "converters drop merges that tokenizer.json saves as pairs: convert again with a current one."
        ),
        relation=is_.present,
    ):
        return
    if not (source and kind in ("gpt2", "llama")):
        return
    if kind == "llama" and sentencepiece_of(source.model):
        if _claim_table(
            files, check, files.where(TOKENS), "token", tables.gguf_pieces, tables.sentencepiece_pieces, again
        ):
            name = files.where("tokenizer.ggml.scores")
            _claim_table(files, check, name, "score", tables.gguf_scores, tables.sentencepiece_scores, again)
    elif source.has_json:
        held = _claim_table(
            files, check, files.where(TOKENS), "token", tables.gguf_pieces, tables.json_pieces, again
        )
        if held and kind == "gpt2":
            name = files.where("tokenizer.ggml.merges")
            _claim_table(files, check, name, "merge", tables.gguf_merges, tables.json_merges, again)
    if kind == "llama":
        place, adds = "tokenizer.ggml.add_space_prefix", source.vocabulary.dummy_space
        claim(
            check,
            "leading space",
            files.setting.then(or_default, default=True),
            adds,
            [place],
            lambda _: (
                f"The source puts {'a' if adds else 'no'} space before a text, and by {files.where(place)} "
                f"llama.cpp does the opposite, so first words get other ids. Set it to {str(adds).lower()}."
            ),
        )


@file_rule("agreement.encode")
def test_splitting(files: ModelFiles, check: Check) -> None:
    """The pre-tokenizer is the one that the vocabulary was made with."""
    if files.vocabulary.spelling != "byte-level" or not (files.gguf or files.has_json):
        return
    name = (files.model.setting(PRE) or "default") if files.gguf else None
    if files.gguf and name not in PATTERNS:
        _claim_name(files, check)
        return
    split = (
        files.operation(Files.split).using(patterns=PATTERNS) if files.gguf else files.operation(Files.split)
    )
    said = f"{files.where(PRE)} is {files.model.setting(PRE) or 'absent'}" if files.gguf else ""
    source = files.source
    if source and source.has_json and not source.vocabulary.dummy_space:
        _claim_as_source(source, check, split, said)
        return

    # BPE learns tokens only within the pieces of its pre-tokenizer, so that one cuts hardly any of them.
    if files.vocabulary.dummy_space:
        return

    def explain(f: Failure) -> str:
        share, example = f.actual["share"], f.actual["such as"][0]
        cuts = f"cuts {share:.0%} of this vocabulary's ASCII tokens in two, such as {example!r}"
        mend = (
            "Convert again with a current converter, which names the source's own."
            if files.gguf
            else "Restore it from the base model's file."
        )
        loaded = f"{said}. That pre-tokenizer" if files.gguf else "pre_tokenizer in tokenizer.json"
        return f"{loaded} {cuts}. The model was trained on such tokens and will never be given them. {mend}"

    pieces = tables.gguf_ordinary_pieces if files.gguf else tables.json_pieces
    claim(
        check,
        f"whole tokens by {PRE if files.gguf else 'tokenizer.json'}",
        files.operation(Files.cut).using(pieces=pieces, split=split.function, **split.steps[-1].options),
        0.005,
        [3000],
        explain,
        relation=is_.share_at_most,
        # A vocabulary that was extended or taken over may hold some tokens that nothing produces.
        warn=lambda f: not files.gguf and f.actual["share"] < 0.05,
    )


def _claim_name(files: ModelFiles, check: Check) -> None:
    """Of a pre-tokenizer whose patterns we do not have."""
    source = files.source
    wanted = pre_tokenizer_name(source.model) if source and source.has_json else None
    advice = f"Set it to {wanted}." if wanted else "Convert again with the converter of a llama.cpp release."

    def explain(f: Failure) -> str:
        said = f"{files.where(PRE)} is {f.actual}"
        if f.actual in KNOWN_NAMES:
            return f"{said}, and the converter names the source's {wanted}. Text will get other ids. {advice}"
        return (
            f"{said}, which is not among llama.cpp's pre-tokenizers, so it refuses the file with "
            f'"unknown pre-tokenizer type". Only a fork or a newer release may know it. {advice}'
        )

    names = [wanted] if wanted else sorted(KNOWN_NAMES)
    shown = wanted or "a name that llama.cpp knows"
    if claim(
        check,
        "pre-tokenizer's name",
        files.setting,
        names,
        [PRE],
        explain,
        relation=one_of,
        show=lambda f: (shown, f.actual),
    ):
        check.skip(f"we do not know how llama.cpp's pre-tokenizer {files.model.setting(PRE)} splits text")


def _claim_as_source(source: ModelFiles, check: Check, split: Pipeline, said: str) -> None:
    texts = short_texts()

    def explain(f: Failure) -> str:
        wanted = [source.read(source.operation(Files.split), text) for text in texts[::7]]
        fits = (
            name
            for name, patterns in PATTERNS.items()
            if wanted
            == [[p for p, _ in tables.splitter_of(tuple(patterns)).pre_tokenize_str(t)] for t in texts[::7]]
        )
        mend = (
            f"Set it to {name}." if (name := next(fits, None)) else "Convert again with a current converter."
        )
        return (
            f"{said}, which splits {f.input!r} as {f.actual}, where the source has {f.expected}. Numbers, "
            f"code and punctuation will get other ids than in training. {mend}"
        )

    claim(check, "splitting", split, source.operation(Files.split), Sweep(texts.copy), explain)
