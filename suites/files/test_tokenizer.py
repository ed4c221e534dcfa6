"""Checks that a model's tokenizer files agree with each other, and with its GGUF."""

from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.formats import tables
from llm_conformance.fixtures.tokenizer_files import load_sentencepiece_processor, sentencepiece_file
from llm_conformance.harness.api import Check, Failure, Sweep, cut
from llm_conformance.suites.files.sample_texts import SAMPLE_SENTENCES, character_class_combinations
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.model_settings import (
    ADDED_TOKENS_IN_TOKENIZER_CONFIG,
    ADDED_TOKENS_IN_TOKENIZER_JSON,
    GGUF_TOKENS_KEY,
)
from llm_conformance.suites.shared.files.steps import default_if_none
from llm_conformance.suites.shared.relations import at_least

WHY_LEFTOVER_TRAINING_SETTINGS_MATTER = {
    "truncation": "Runtimes that load this file directly will silently truncate longer prompts.",
    "padding": "Runtimes that load this file directly will feed pad tokens to the model.",
    "model.dropout": "The same text will get different ids each time it is encoded.",
}
DELETE_STALE_FILE_ADVICE = (
    "Runtimes and converters that read this file will tokenize differently. Delete it if it is out of date."
)
RECONVERT_GGUF_ADVICE = (
    "In llama.cpp, the model will get different ids than it was trained on. Convert the model again from "
    "this folder."
)


@file_rule("agreement.encode", gguf=False)
def test_no_training_settings_or_duplicate_ids(files: ModelFiles, check: Check) -> None:
    """tokenizer.json has no settings left over from training, and no two of its tokens share an id."""
    if not files.has_tokenizer_json:
        return
    claim(
        check,
        "leftover settings",
        files.setting,
        None,
        [f"tokenizer.json: {key}" for key in WHY_LEFTOVER_TRAINING_SETTINGS_MATTER],
        lambda failure: (
            f"{files.describe_setting_location(failure.input)} is enabled, which is usually left over from "
            f"training. {WHY_LEFTOVER_TRAINING_SETTINGS_MATTER[failure.input.partition(': ')[2]]} Set it to "
            "null."
        ),
        relation=relations.is_falsy,
        # Embedding models are published with these settings on purpose.
        warn=lambda _: bool(files.model.config) and not files.is_generative,
    )
    claim(
        check,
        "one text per id",
        files.operation(Files.shared_ids),
        [],
        ["tokenizer.json: model.vocab"],
        lambda failure: (
            f"model.vocab in tokenizer.json gives the id {failure.actual[0]} to both {failure.actual[1]!r} "
            f"and {failure.actual[2]!r}. The model cannot tell them apart, and one will be decoded as the "
            "other. Restore the file from the base model."
        ),
    )


@file_rule("agreement.encode", gguf=False)
def test_bpe_has_enough_merges(files: ModelFiles, check: Check) -> None:
    """A BPE tokenizer.json has enough merges to produce its tokens."""
    if files.has_tokenizer_json and files.read(files.operation(Files.merges)) is not None:
        merged_tokens = sum(len(token) > 1 for token in files.vocabulary.pieces.values() if token.isascii())
        claim(
            check,
            "enough merges",
            files.operation(Files.merges),
            merged_tokens // 2,
            ["tokenizer.json: model.merges"],
            lambda failure: (
                f"model.merges in tokenizer.json has {failure.actual:,} entries, far too few for its "
                f"{len(files.vocabulary.pieces):,} tokens. Text will be split into smaller tokens than the "
                "model was trained on. Restore the file from the base model."
            ),
            relation=at_least,
        )


@file_rule("agreement.encode", gguf=False)
def test_added_token_flags_agree(files: ModelFiles, check: Check) -> None:
    """Added tokens have the same matching flags in tokenizer.json and tokenizer_config.json."""
    if not (files.has_tokenizer_json and files.model.setting(ADDED_TOKENS_IN_TOKENIZER_CONFIG)):
        return
    tokens, read_field = Sweep(lambda: list(files.vocabulary.ids)), files.operation(Files.listed_as)
    for flag in ("lstrip", "rstrip", "single_word", "normalized"):

        def explain(failure: Failure, flag: str = flag) -> str:
            return (
                f'{failure.input} has "{flag}" set in only one of tokenizer.json and tokenizer_config.json, '
                "so runtimes may tokenize the text next to it differently. Give it the value that was used "
                "in training, in both files."
            )

        def is_minor(failure: Failure, flag: str = flag) -> bool:
            return (
                flag == "normalized"
                or files.vocabulary.ids[failure.input] not in files.added_token_ids_in_prompts
            )

        claim(
            check,
            f"{flag} in both files",
            read_field.using(place=ADDED_TOKENS_IN_TOKENIZER_CONFIG, field=flag),
            read_field.using(place=ADDED_TOKENS_IN_TOKENIZER_JSON, field=flag),
            tokens,
            explain,
            relation=relations.equal_if_both_set,
            warn=is_minor,
        )


@file_rule("roundtrip.text", gguf=False)
def test_simple_sentences_round_trip(files: ModelFiles, check: Check) -> None:
    """Simple sentences survive being encoded and decoded with tokenizer.json."""
    if files.has_tokenizer_json and (files.is_generative or not files.model.config):
        claim(
            check,
            "plain words",
            files.operation(Files.round_trip),
            lambda text: text,
            Sweep(SAMPLE_SENTENCES[:2].copy),
            lambda failure: (
                f"Encoding and decoding with tokenizer.json turns {failure.input!r} into {failure.actual!r}. "
                "Its pre_tokenizer or decoder does not match its vocabulary, which happens when it is saved "
                "through the wrong tokenizer class. Prompts or answers will be garbled. Restore those two "
                "keys from the base model's file."
            ),
            relation=relations.same_words_ignoring_case,
        )


@file_rule("agreement.encode", gguf=False)
def test_slow_tokenizer_files_agree_with_tokenizer_json(files: ModelFiles, check: Check) -> None:
    """A tokenizer.model, vocab.json or merges.txt has the same tokens and merges as tokenizer.json."""
    if not files.has_tokenizer_json:
        return
    # sentencepiece.bpe.model is skipped, because fairseq models deliberately shift its ids.
    file = sentencepiece_file(files.model)
    if file and file.path.name != "sentencepiece.bpe.model" and load_sentencepiece_processor(files.model):
        name = file.path.name
        if _claim_same_tokens_merges_or_scores(
            files, check, name, "token", tables.sentencepiece_pieces, tables.json_pieces
        ):
            claim(
                check,
                f"ids by {name}",
                files.operation(Files.encode),
                files.operation(Files.sentencepiece_encode),
                Sweep(SAMPLE_SENTENCES.copy),
                lambda failure: (
                    f"tokenizer.json and {name} encode {failure.input!r} to different ids. Most runtimes use "
                    f"tokenizer.json, but llama.cpp uses {name}. Restore both files from the model that was "
                    "trained."
                ),
                warn=_differs_only_in_first_word,
            )
    if files.model.json("vocab.json") and files.model.file("merges.txt"):
        _claim_same_tokens_merges_or_scores(
            files, check, "vocab.json", "token", tables.vocab_json_pieces, tables.json_pieces
        )
        _claim_same_tokens_merges_or_scores(
            files, check, "merges.txt", "merge", tables.merges_txt, tables.json_merges
        )


def _differs_only_in_first_word(failure: Failure) -> bool:
    """The two formats may deliberately differ in whether they put a space before the text."""
    return failure.actual[-2:] == failure.expected[-2:] and len(failure.actual) <= len(failure.expected) + 1


@file_rule("agreement.encode", gguf=False)
def test_tekken_json_agrees(files: ModelFiles, check: Check) -> None:
    """tokenizer.json gives the same ids as the tekken.json that it was converted from."""
    if files.has_tokenizer_json and files.model.json("tekken.json"):
        quoted = [f"'{sentence}'" for sentence in SAMPLE_SENTENCES]
        claim(
            check,
            "ids by tekken.json",
            files.operation(Files.encode),
            files.operation(Files.tekken_encode),
            Sweep(lambda: [*SAMPLE_SENTENCES, *character_class_combinations(), *quoted], shrinker=cut),
            lambda failure: (
                f"tokenizer.json and tekken.json encode {failure.input!r} to different ids. The model was "
                "trained with tekken.json, but most runtimes use tokenizer.json. Copy the regex from "
                "tekken.json into the pre_tokenizer of tokenizer.json, or convert the tokenizer again."
            ),
        )


def _claim_same_tokens_merges_or_scores(
    files: ModelFiles, check: Check, location: str, entry_kind: str, read_copy: Any, read_original: Any
) -> bool:
    """Compares the tokens, merges or scores at `location` with those in the original tokenizer."""
    source = files.source or files
    # An added token may replace a SentencePiece token, and converters may write byte tokens differently.
    ignored_ids = set[int]()
    if {read_copy, read_original} & {tables.sentencepiece_pieces, tables.sentencepiece_scores}:
        processor = load_sentencepiece_processor(source.model)
        ignored_ids = {*source.vocabulary.added, *filter(processor.is_byte, range(len(processor)))}
    if read_original is tables.sentencepiece_scores:
        ignored_ids |= files.vocabulary.added.keys()

    def explain(failure: Failure) -> str:
        difference = failure.actual
        actual = "missing" if difference["is"] is None else repr(difference["is"])
        original = "the source model" if files.source else "tokenizer.json"
        problem = (
            f"The {entry_kind} at index {difference['at']} is {actual} in {location}, but "
            f"{difference['should be']!r} in {original}."
        )
        if difference["of"] > 1:
            problem += f" In total, {difference['of']:,} entries differ."
        return f"{problem} {RECONVERT_GGUF_ADVICE if files.source else DELETE_STALE_FILE_ADVICE}"

    pipeline = files.operation(Files.difference).using(
        copy=read_copy, original=read_original, source=source.model.folder, leave=sorted(ignored_ids)
    )
    return claim(check, f"{entry_kind}s of {location}", pipeline, None, [location], explain)


@file_rule("agreement.encode", gguf=True)
def test_gguf_vocabulary(files: ModelFiles, check: Check) -> None:
    """A GGUF has its source model's tokens, and the merges or scores that its tokenizer type needs."""
    tokenizer_type, source = files.model.setting("tokenizer.ggml.model"), files.source
    tokens = files.describe_setting_location(GGUF_TOKENS_KEY)
    claim(
        check,
        "one id per text",
        files.operation(Files.repeated),
        [],
        [GGUF_TOKENS_KEY],
        lambda failure: (
            f"{tokens} has the token {failure.actual[0]!r} twice, at ids {failure.actual[1]} and "
            f"{failure.actual[2]}. Loading such a vocabulary aborts llama.cpp. Remove the duplicate from the "
            "source model, and convert it again."
        ),
    )
    if tokenizer_type == "gpt2" and not claim(
        check,
        "merges",
        files.operation(Files.length),
        "the merges",
        ["tokenizer.ggml.merges"],
        lambda failure: (
            f"There is no {files.describe_setting_location(failure.input)}, and llama.cpp rejects a BPE "
            "tokenizer without merges. Old converters drop merges that tokenizer.json stores as pairs. "
            "Convert the model again with a current converter."
        ),
        relation=relations.is_truthy,
    ):
        return
    if not (source and tokenizer_type in ("gpt2", "llama")):
        return
    if tokenizer_type == "llama" and load_sentencepiece_processor(source.model):
        if _claim_same_tokens_merges_or_scores(
            files, check, tokens, "token", tables.gguf_pieces, tables.sentencepiece_pieces
        ):
            scores = files.describe_setting_location("tokenizer.ggml.scores")
            _claim_same_tokens_merges_or_scores(
                files, check, scores, "score", tables.gguf_scores, tables.sentencepiece_scores
            )
    elif source.has_tokenizer_json:
        passed = _claim_same_tokens_merges_or_scores(
            files, check, tokens, "token", tables.gguf_pieces, tables.json_pieces
        )
        if passed and tokenizer_type == "gpt2":
            merges = files.describe_setting_location("tokenizer.ggml.merges")
            _claim_same_tokens_merges_or_scores(
                files, check, merges, "merge", tables.gguf_merges, tables.json_merges
            )
    if tokenizer_type == "llama":
        place, source_adds_space = "tokenizer.ggml.add_space_prefix", source.vocabulary.adds_prefix_space
        if source_adds_space:
            difference = "The source model puts a space before each text, but the GGUF does not."
        else:
            difference = "The GGUF puts a space before each text, but the source model does not."
        claim(
            check,
            "leading space",
            files.setting.then(default_if_none, default=True),
            source_adds_space,
            [place],
            lambda _: (
                f"{difference} The first word of a prompt will get different ids in llama.cpp. Set "
                f"{files.describe_setting_location(place)} to {str(source_adds_space).lower()}."
            ),
        )
