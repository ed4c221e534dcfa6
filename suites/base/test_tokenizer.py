"""Compares a model's tokenizer with its base model's."""

from collections.abc import Iterator
from functools import cache

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.conversions.from_gguf import pre_tokenizer_of
from llm_conformance.fixtures.conversions.pre_tokenizer_names import pre_tokenizer_name
from llm_conformance.fixtures.formats.folder import value_at_dotted_path
from llm_conformance.fixtures.tokenizer_files import sentencepiece_file
from llm_conformance.harness.api import Effort, Failure, NotJudged, Pipeline, Source, Sweep, cut
from llm_conformance.suites.base.comparison import Comparison, base_rule, has_tokenizer
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.fixes import FileEdit, fix_from_edits
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.weights import is_peft_adapter
from llm_conformance.suites.shared.text import sweeps, texts

TOKENIZER_FILE_PATTERNS = [
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
]
# transformers applies these options from tokenizer_config.json, whatever tokenizer.json says.
TOKENIZER_CONFIG_OPTIONS = (
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)
ENCODING_STEPS = ["normalizer", "pre_tokenizer", "model.ignore_merges"]
RESTORE_TOKENIZER_ADVICE = "Copy the base model's tokenizer, and add any new tokens to that copy."


@base_rule("base.tokenizer")
def test_ids_match_base(pair: Comparison) -> None:
    """Text encodes to the same ids as with the base model, except for newly added tokens."""
    files, base = pair.files, pair.base
    if not (pair.has_tokenizer or files.is_gguf or is_peft_adapter(files)) and has_tokenizer(base):
        claim(
            pair.check,
            "a tokenizer",
            files.operation(Files.saved),
            "a tokenizer's file",
            [TOKENIZER_FILE_PATTERNS],
            lambda _: (
                "The base model has a tokenizer, but none was saved with this model. Runtimes cannot encode "
                "prompts without one. Copy the base model's tokenizer files."
            ),
            relation=relations.is_truthy,
        )
        return
    pair.skip_unless_model_has_tokenizer()
    if _claim_same_vocabulary(pair):
        for label, encode, encode_base, ascii_only in _model_and_base_encode_pipelines(pair):
            passed = _claim_token_ids_match_base(pair, label, encode, encode_base, ascii_only)
            if passed and label == "ids" and not ascii_only:
                _claim_same_decoded_text(pair)


def _claim_same_vocabulary(pair: Comparison) -> bool:
    vocabulary, base_vocabulary = pair.files.vocabulary, pair.base.vocabulary
    # base.special reports an ordinary token that has become an added token.
    changed_ids = [
        id
        for id, piece in base_vocabulary.pieces.items()
        if vocabulary.pieces.get(id) != piece and id not in vocabulary.added
    ]

    def explain(failure: Failure) -> str:
        actual = "has no token" if failure.actual is None else f"is {failure.actual!r}"
        return (
            f"Id {failure.input} is {failure.expected!r} in the base model, but {actual} in this model. In "
            f"total, {len(changed_ids):,} of the base model's tokens differ, so their embedding rows no "
            f"longer stand for the text that they were trained on. {RESTORE_TOKENIZER_ADVICE}"
        )

    return claim(
        pair.check,
        pair.files.claim_label_for_folder_or_gguf("tokens"),
        pair.open_tokenizer(pair.files).operation(Files.piece),
        pair.open_tokenizer(pair.base).operation(Files.piece),
        Sweep(lambda: changed_ids[:100] or list(base_vocabulary.utf8_tokens)[-1:]),
        explain,
    )


def _model_and_base_encode_pipelines(pair: Comparison) -> Iterator[tuple[str, Pipeline, Pipeline, bool]]:
    """Yields (claim label, the model's encoder, the base's encoder, whether to compare only ASCII text).

    Tokenizer files of the same format are compared. Different formats must agree only on ASCII text.
    """
    if not all(_pre_tokenizer_is_known(pair, side) for side in (pair.files, pair.base)):
        return
    encoders, base_encoders = (
        _encode_pipelines_by_claim_label(pair, side) for side in (pair.files, pair.base)
    )
    rebuilt_from_gguf = pair.files.is_gguf or pair.base.is_gguf
    for label, encode in encoders.items():
        if label in base_encoders:
            yield (
                pair.files.claim_label_for_folder_or_gguf(label),
                encode,
                base_encoders[label],
                rebuilt_from_gguf,
            )
    if not encoders.keys() & base_encoders.keys():
        [encode], [encode_base] = encoders.values(), base_encoders.values()
        yield pair.files.claim_label_for_folder_or_gguf("ids across formats"), encode, encode_base, True


def _encode_pipelines_by_claim_label(pair: Comparison, side: ModelFiles) -> dict[str, Pipeline]:
    tokenizer = pair.open_tokenizer(side)
    encoders = {"ids": tokenizer.operation(Files.encode)} if tokenizer.operations(Files.encode) else {}
    if not encoders or sentencepiece_file(side.model):
        encoders["ids by SentencePiece"] = tokenizer.operation(Files.sentencepiece_encode)
    return encoders


def _pre_tokenizer_is_known(pair: Comparison, side: ModelFiles) -> bool:
    """If we lack a GGUF's pre-tokenizer regexes, this also checks that its name is the base model's."""
    if (
        not side.is_gguf
        or side.vocabulary.token_format != "byte-level"
        or pre_tokenizer_of(side.model).patterns
    ):
        return True
    key, base = "tokenizer.ggml.pre", pair.base
    pair.check.skip(
        "text splitting is not checked, because llm-conformance does not have the regexes of llama.cpp's "
        f"pre-tokenizer {side.model.setting(key)}"
    )
    if pair.files.is_gguf and (
        name := base.model.setting(key) if base.is_gguf else pre_tokenizer_name(base.model)
    ):
        claim(
            pair.check,
            "pre-tokenizer of the GGUF",
            pair.files.setting,
            name,
            [key],
            lambda failure: (
                f"{pair.files.describe_setting_location(key)} is {failure.actual or 'missing'}, but the base "
                f"model's pre-tokenizer is {name}. Text may get different ids than in training. Convert the "
                "model again with a current converter."
            ),
        )
    return False


def _claim_token_ids_match_base(
    pair: Comparison, label: str, encode: Pipeline, encode_base: Pipeline, ascii_only: bool
) -> bool:
    vocabulary, base_vocabulary, check = pair.files.vocabulary, pair.base.vocabulary, pair.check
    new_ids = {
        id
        for id in (*vocabulary.pieces, *vocabulary.added)
        if id not in base_vocabulary.pieces and id not in base_vocabulary.added
    }
    changed_tokens = {
        token.text for id, token in vocabulary.added.items() if base_vocabulary.ids.get(token.text) != id
    }
    changed_tokens |= base_vocabulary.ids.keys() - vocabulary.ids.keys()
    if new_ids or changed_tokens:
        changed_ids = {vocabulary.ids[text] for text in changed_tokens & vocabulary.ids.keys()}
        examples = ", ".join(vocabulary.token_text(id) for id in sorted(new_ids | changed_ids)[:5])
        pair.note_difference_from_base(
            f"it has new tokens, such as {examples}." if examples else "some added tokens were removed."
        )

    def excuse_changed_tokens(failure: Failure) -> NotJudged | None:
        if failure.raised:
            return None
        if new_ids.isdisjoint(failure.actual) and not any(text in failure.input for text in changed_tokens):
            return None
        return NotJudged(
            "changed-token",
            "the text contains a token that was added, removed or given a new id since the base model",
        )

    def explain(failure: Failure) -> str:
        if failure.raised:
            return (
                f"The tokenizer fails on {failure.input!r} ({failure.raised}), which the base model's "
                f"tokenizer can encode. {RESTORE_TOKENIZER_ADVICE}"
            )
        advice = RESTORE_TOKENIZER_ADVICE
        if pair.files.is_gguf:
            advice = "Convert the model again with a current converter."
        elif _edits_restoring_steps(pair, ENCODING_STEPS):
            advice = "Restore those steps in tokenizer.json each time that transformers 5 has saved it."
        return (
            f"{failure.input!r} encodes to different ids than in the base "
            f"model{_describe_changed_tokenizer_component(pair)}. The weights were trained on the base "
            f"model's ids. {advice}"
        )

    sources = _ascii_test_texts(pair.base, check.effort) if ascii_only else _unicode_test_texts(pair)
    return check.that(
        label,
        encode,
        encode_base,
        *sources,
        excuse=excuse_changed_tokens,
        explain=explain,
        stop_at_first=True,
        fix=fix_from_edits(pair.files, lambda _: _edits_restoring_steps(pair, ENCODING_STEPS)),
    )


def _edits_restoring_steps(pair: Comparison, keys: list[str]) -> list[FileEdit]:
    """They leave the vocabulary as it is, with any new tokens."""
    if not (pair.files.has_tokenizer_json and pair.base.has_tokenizer_json):
        return []
    own, base = (side.model.json("tokenizer.json") for side in (pair.files, pair.base))
    return [
        {"place": f"tokenizer.json: {key}", "set": bool(value) if key.endswith("merges") else value}
        for key in keys
        if (value := value_at_dotted_path(base, key)) != value_at_dotted_path(own, key)
        and (value or value_at_dotted_path(own, key))
    ]


def _describe_changed_tokenizer_component(pair: Comparison) -> str:
    if pair.files.has_tokenizer_json and pair.base.has_tokenizer_json:
        for stage in ("normalizer", "pre_tokenizer"):
            steps, base_steps = (
                getattr(side.vocabulary, stage) or "no steps" for side in (pair.files, pair.base)
            )
            if steps != base_steps:
                return f": the {stage} in tokenizer.json has {steps}, but the base model's has {base_steps}"
    return ""


def _unicode_test_texts(pair: Comparison) -> list[Source]:
    vocabulary, effort = pair.base.vocabulary, pair.check.effort
    sources: list[Source] = [
        sweeps.pre_tokenizer_edge_case_texts(vocabulary, effort),
        # There are only a few normalizers, and a sample of Unicode is enough to tell them apart.
        sweeps.texts_for_every_code_point(effort.pick(Effort.QUICK, Effort.QUICK, effort)),
        *sweeps.text_of_every_token(vocabulary, effort, False),
        texts.texts(vocabulary),
    ]
    if pair.files.has_tokenizer_json and pair.base.has_tokenizer_json:
        sources.append(sweeps.added_tokens_in_every_context(vocabulary))
    return sources


def _ascii_test_texts(base: ModelFiles, effort: Effort) -> list[Source]:
    vocabulary = base.vocabulary

    @cache
    def all_formats_must_agree(text: str) -> bool:
        # The formats deliberately differ in whether they add a space before text that starts with one.
        if vocabulary.adds_prefix_space and text[:1].isspace():
            return False
        return (
            text.isascii() and text.replace("\n", "").isprintable() and not vocabulary.added_tokens_in(text)
        )

    edge_case_texts = sweeps.pre_tokenizer_edge_case_texts(vocabulary, effort).members
    digit_runs = [f"{digit * length}+a" for digit in "13" for length in range(3, 8)]
    words = list(vocabulary.utf8_tokens.values())[:: effort.pick(13, 1, 1)]
    return [
        Sweep(lambda: filter(all_formats_must_agree, edge_case_texts())),
        Sweep(lambda: filter(all_formats_must_agree, digit_runs)),
        Sweep(lambda: filter(all_formats_must_agree, (f"7{word}" for word in words)), pack=64),
    ]


def _claim_same_decoded_text(pair: Comparison) -> None:
    round_trip, base_round_trip = (
        pair.open_tokenizer(side).operation(Files.round_trip) for side in (pair.files, pair.base)
    )
    edge_case_texts = sweeps.pre_tokenizer_edge_case_texts(pair.base.vocabulary, Effort.QUICK).members
    claim(
        pair.check,
        "text",
        round_trip,
        base_round_trip,
        Sweep(
            lambda: (text for text in edge_case_texts() if not pair.files.vocabulary.added_tokens_in(text)),
            shrinker=cut,
        ),
        lambda failure: (
            f"The ids of {failure.input!r} decode to {failure.actual!r}, but to {failure.expected!r} with "
            "the base model. Answers will be garbled. Restore the decoder in tokenizer.json from the base "
            "model's file."
        ),
        fix=fix_from_edits(pair.files, lambda _: _edits_restoring_steps(pair, ["decoder"])),
    )


@base_rule("base.tokenizer")
def test_tokenizer_options_match_base(pair: Comparison) -> None:
    """Options in tokenizer_config.json that change tokenization have the base model's values."""
    config, base_config = pair.files.model.tokenizer_config, pair.base.model.tokenizer_config
    if keys := [
        key for key in TOKENIZER_CONFIG_OPTIONS if None not in (config.get(key), base_config.get(key))
    ]:
        claim(
            pair.check,
            "switches",
            pair.files.setting,
            pair.base.setting,
            [f"tokenizer_config.json: {key}" for key in keys],
            lambda failure: (
                f"{pair.files.describe_setting_location(failure.input)} is {str(failure.actual).lower()}, "
                f"but is {str(failure.expected).lower()} in the base model. With transformers, text may be "
                "encoded or decoded differently than in training. Unless the change is intended, restore the "
                "base model's value."
            ),
            warn=True,
        )
