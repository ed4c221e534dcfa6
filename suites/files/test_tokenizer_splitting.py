"""Checks that a byte-level BPE tokenizer has the right pre-tokenizer."""

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.conversions.pre_tokenizer_names import (
    LLAMA_CPP_PRE_TOKENIZERS,
    pre_tokenizer_name,
)
from llm_conformance.fixtures.families import PRE_TOKENIZERS
from llm_conformance.fixtures.formats import tables
from llm_conformance.harness.api import Check, Failure, Pipeline, Sweep
from llm_conformance.suites.files.sample_texts import character_class_combinations
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.relations import one_of

PRE_TOKENIZER_REGEXES = {
    name: list(known.patterns) for name, known in PRE_TOKENIZERS.items() if known.patterns
}
GGUF_PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"


@file_rule("agreement.encode")
def test_pre_tokenizer_matches_vocabulary(files: ModelFiles, check: Check) -> None:
    """The pre-tokenizer is the one that the vocabulary was trained with."""
    if files.vocabulary.token_format != "byte-level" or not (files.is_gguf or files.has_tokenizer_json):
        return
    if (
        files.is_gguf
        and (files.model.setting(GGUF_PRE_TOKENIZER_KEY) or "default") not in PRE_TOKENIZER_REGEXES
    ):
        _claim_gguf_pre_tokenizer_name_is_right(files, check)
        return
    split = files.operation(Files.split)
    if files.is_gguf:
        split = split.using(patterns=PRE_TOKENIZER_REGEXES)
    source = files.source
    if source and source.has_tokenizer_json and not source.vocabulary.adds_prefix_space:
        _claim_gguf_pre_tokenizes_like_original_model(files, source, check, split)
    elif not files.vocabulary.adds_prefix_space:
        _claim_pre_tokenizer_keeps_tokens_whole(files, check, split)


def _describe_gguf_pre_tokenizer(files: ModelFiles) -> str:
    name = files.model.setting(GGUF_PRE_TOKENIZER_KEY) or "missing"
    return f"{files.describe_setting_location(GGUF_PRE_TOKENIZER_KEY)} is {name}"


def _claim_pre_tokenizer_keeps_tokens_whole(files: ModelFiles, check: Check, split: Pipeline) -> None:
    """BPE learns tokens only within the pieces of its pre-tokenizer, so the right one splits almost none."""

    def explain(failure: Failure) -> str:
        share, example = failure.actual["share"], failure.actual["such as"][0]
        if files.is_gguf:
            subject = f"{_describe_gguf_pre_tokenizer(files)}, so llama.cpp"
            advice = (
                "Convert the model again with a current converter, which detects the right pre-tokenizer."
            )
        else:
            subject, advice = "The pre_tokenizer in tokenizer.json", "Restore it from the base model's file."
        return (
            f"{subject} splits up {share:.0%} of the vocabulary's ASCII tokens, such as {example!r}. The "
            f"model was trained on those tokens, but no text will encode to them. {advice}"
        )

    pieces = tables.gguf_ordinary_pieces if files.is_gguf else tables.json_pieces
    max_share, sample_size = 0.005, 3000
    claim(
        check,
        f"whole tokens by {GGUF_PRE_TOKENIZER_KEY if files.is_gguf else 'tokenizer.json'}",
        files.operation(Files.cut).using(pieces=pieces, split=split.function, **split.steps[-1].options),
        max_share,
        [sample_size],
        explain,
        relation=relations.split_token_fraction_at_most,
        # A vocabulary that was extended, or taken from another model, may have some unreachable tokens.
        warn=lambda failure: not files.is_gguf and failure.actual["share"] < 0.05,
    )


def _claim_gguf_pre_tokenizer_name_is_right(files: ModelFiles, check: Check) -> None:
    """For a GGUF pre-tokenizer whose regexes we do not have, only the name can be checked."""
    source = files.source
    expected = pre_tokenizer_name(source.model) if source and source.has_tokenizer_json else None
    advice = (
        f"Set it to {expected}."
        if expected
        else "Convert the model again with the converter from a llama.cpp release."
    )

    def explain(failure: Failure) -> str:
        problem = f"{files.describe_setting_location(GGUF_PRE_TOKENIZER_KEY)} is {failure.actual}"
        if failure.actual in LLAMA_CPP_PRE_TOKENIZERS:
            return (
                f"{problem}, but llama.cpp's converter identifies the source model's pre-tokenizer as "
                f"{expected}. Text will get different ids than in training. {advice}"
            )
        return (
            f"{problem}, which llama.cpp does not know, so it rejects the file with "
            f'"unknown pre-tokenizer type". A fork or a newer release may support it. {advice}'
        )

    allowed = [expected] if expected else sorted(LLAMA_CPP_PRE_TOKENIZERS)
    if claim(
        check,
        "pre-tokenizer's name",
        files.setting,
        allowed,
        [GGUF_PRE_TOKENIZER_KEY],
        explain,
        relation=one_of,
        show=lambda failure: (expected or "a name that llama.cpp knows", failure.actual),
    ):
        name = files.model.setting(GGUF_PRE_TOKENIZER_KEY)
        check.skip(
            "text splitting is not checked, because llm-conformance does not have the regexes of llama.cpp's "
            f"pre-tokenizer {name}"
        )


def _claim_gguf_pre_tokenizes_like_original_model(
    files: ModelFiles, source: ModelFiles, check: Check, split: Pipeline
) -> None:
    texts = character_class_combinations()

    def explain(failure: Failure) -> str:
        name = _find_matching_pre_tokenizer(source, texts[::7])
        advice = f"Set it to {name}." if name else "Convert the model again with a current converter."
        return (
            f"{_describe_gguf_pre_tokenizer(files)}, so llama.cpp splits {failure.input!r} into "
            f"{failure.actual}, but the source model splits it into {failure.expected}. Numbers, code and "
            f"punctuation may get different ids than in training. {advice}"
        )

    claim(check, "splitting", split, source.operation(Files.split), Sweep(texts.copy), explain)


def _find_matching_pre_tokenizer(source: ModelFiles, texts: list[str]) -> str | None:
    """The first llama.cpp pre-tokenizer that splits all of these texts as the source model does."""
    expected = [source.read(source.operation(Files.split), text) for text in texts]
    for name, regexes in PRE_TOKENIZER_REGEXES.items():
        splitter = tables.regex_pre_tokenizer(tuple(regexes))
        if expected == [[piece for piece, _ in splitter.pre_tokenize_str(text)] for text in texts]:
            return name
    return None
