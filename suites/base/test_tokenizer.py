"""A model's tokenizer against its base's."""

from collections.abc import Iterator
from functools import cache

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.conversions.from_gguf import pre_tokenizer_of
from llm_conformance.fixtures.conversions.pre_tokenizer_names import pre_tokenizer_name
from llm_conformance.fixtures.tokenizer_files import sentencepiece_file
from llm_conformance.harness.api import Effort, Failure, NotJudged, Pipeline, Source, Sweep, cut
from llm_conformance.suites.base.comparison import Comparison, base_rule, has_tokenizer
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.stored import is_adapter
from llm_conformance.suites.shared.text import sweeps, texts

TOKENIZER_FILES = ["tokenizer.json", "tekken.json", "vocab.json", "*.model", "*.model.v*", "*.tiktoken"]
# transformers builds a tokenizer by these, whatever tokenizer.json says.
SWITCHES = (
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)
RESTORE = "Copy the tokenizer from the base, and add any new tokens to that."


@base_rule("base.tokenizer")
def test_ids(pair: Comparison) -> None:
    """Text gets the ids that the base gives it, added tokens aside."""
    files, base = pair.files, pair.base
    if not (pair.has_tokenizer or files.gguf or is_adapter(files)) and has_tokenizer(base):
        claim(
            pair.check,
            "a tokenizer",
            files.operation(Files.saved),
            "a tokenizer's file",
            [TOKENIZER_FILES],
            lambda _: "The base has a tokenizer, and none was saved with this model. Copy the base's files.",
            relation=is_.present,
        )
        return
    pair.require_tokenizer()
    if _claim_tokens(pair):
        for label, encode, expected, ascii_only in _encoders(pair):
            if _claim_ids(pair, label, encode, expected, ascii_only) and label == "ids" and not ascii_only:
                _claim_text(pair)


def _claim_tokens(pair: Comparison) -> bool:
    ours, theirs = pair.files.vocabulary, pair.base.vocabulary
    # One that has become an added token is for base.special.
    ids = [id for id, piece in theirs.pieces.items() if ours.pieces.get(id) != piece and id not in ours.added]
    return claim(
        pair.check,
        f"tokens{_of(pair.files)}",
        pair.assembled(pair.files).operation(Files.piece),
        pair.assembled(pair.base).operation(Files.piece),
        Sweep(lambda: ids[:100] or list(theirs.words)[-1:]),
        lambda f: (
            f"Id {f.input} is {f.expected!r} in the base, and "
            f"{'no token' if f.actual is None else repr(f.actual)} here. {len(ids):,} of the base's tokens "
            f"differ, so their rows stand for other text than they were trained on. {RESTORE}"
        ),
    )


def _of(files: ModelFiles) -> str:
    return " of the GGUF" * files.gguf


def _encoders(pair: Comparison) -> Iterator[tuple[str, Pipeline, Pipeline, bool]]:
    """Like is held against like where both have a format. Across formats, only ASCII text is settled."""
    if not all(_splits_are_known(pair, side) for side in (pair.files, pair.base)):
        return
    ours, theirs = (_by_format(pair, side) for side in (pair.files, pair.base))
    rebuilt = pair.files.gguf or pair.base.gguf
    for name in [name for name in ours if name in theirs]:
        yield f"{name}{_of(pair.files)}", ours[name], theirs[name], rebuilt
    if not ours.keys() & theirs.keys():
        yield f"ids across formats{_of(pair.files)}", *ours.values(), *theirs.values(), True  # type: ignore[misc]


def _by_format(pair: Comparison, side: ModelFiles) -> dict[str, Pipeline]:
    loaded = pair.assembled(side)
    found = {"ids": loaded.operation(Files.encode)} if loaded.operations(Files.encode) else {}
    if not found or sentencepiece_file(side.model):
        found["ids by SentencePiece"] = loaded.operation(Files.sentencepiece_encode)
    return found


def _splits_are_known(pair: Comparison, side: ModelFiles) -> bool:
    """Where they are not, a GGUF must at least have the name that the converter gives the base."""
    if not side.gguf or side.vocabulary.spelling != "byte-level" or pre_tokenizer_of(side.model).patterns:
        return True
    key, base = "tokenizer.ggml.pre", pair.base
    pair.check.skip(f"we do not know how llama.cpp's pre-tokenizer {side.model.setting(key)} splits text")
    if pair.files.gguf and (name := base.model.setting(key) if base.gguf else pre_tokenizer_name(base.model)):
        claim(
            pair.check,
            "pre-tokenizer of the GGUF",
            pair.files.setting,
            name,
            [key],
            lambda f: f"{pair.files.where(key)} is {f.actual}, and the base's is {name}. Convert again.",
        )
    return False


def _claim_ids(pair: Comparison, label: str, encode: Pipeline, expected: Pipeline, ascii_only: bool) -> bool:
    ours, theirs, check = pair.files.vocabulary, pair.base.vocabulary, pair.check
    new = {id for id in (*ours.pieces, *ours.added) if id not in theirs.pieces and id not in theirs.added}
    changed = {token.text for id, token in ours.added.items() if theirs.ids.get(token.text) != id}
    changed |= theirs.ids.keys() - ours.ids.keys()
    if new or changed:
        names = ", ".join(
            ours.show(id) for id in sorted(new | {ours.ids[t] for t in changed & ours.ids.keys()})[:5]
        )
        pair.say(f"new tokens, such as {names}." if names else "some added tokens are gone.")

    def excuse(f: Failure) -> NotJudged | None:
        if f.raised or (new.isdisjoint(f.actual) and not any(text in f.input for text in changed)):
            return None
        return NotJudged("changed-token", "the text holds a token that the base does not have under that id")

    def explain(f: Failure) -> str:
        if f.raised:
            return f"The base encodes {f.input!r}, and this tokenizer fails on it ({f.raised}). {RESTORE}"
        mend = "Convert again with a current converter." if pair.files.gguf else RESTORE
        return (
            f"{f.input!r} gets other ids than in the base{_cause(pair)}. The model was trained on the "
            f"base's. {mend}"
        )

    sources = _ascii(pair.base, check.effort) if ascii_only else _everything(pair)
    return check.that(label, encode, expected, *sources, excuse=excuse, explain=explain, stop_at_first=True)


def _cause(pair: Comparison) -> str:
    for step in ("normalizer", "pre_tokenizer") if pair.files.has_json and pair.base.has_json else ():
        ours, theirs = (getattr(side.vocabulary, step) or "nothing" for side in (pair.files, pair.base))
        if ours != theirs:
            return f": the {step} in tokenizer.json has {ours}, and the base's has {theirs}"
    return ""


def _everything(pair: Comparison) -> list[Source]:
    vocabulary, effort = pair.base.vocabulary, pair.check.effort
    # A normalizer shows in a sample of Unicode, since it is one of a few.
    sources: list[Source] = [
        sweeps.seams(vocabulary, effort),
        sweeps.unicode(effort.pick(Effort.QUICK, Effort.QUICK, effort)),
    ]
    sources += [*sweeps.entries(vocabulary, effort, False), texts.texts(vocabulary)]
    return sources + [sweeps.neighbours(vocabulary)] * (pair.files.has_json and pair.base.has_json)


def _ascii(base: ModelFiles, effort: Effort) -> list[Source]:
    vocabulary = base.vocabulary

    @cache
    def is_settled(text: str) -> bool:
        """The formats differ on purpose in the space that they put before a text."""
        leads = vocabulary.dummy_space and text[:1].isspace()
        return (
            text.isascii()
            and text.replace("\n", "").isprintable()
            and not (leads or vocabulary.added_in(text))
        )

    seams = sweeps.seams(vocabulary, effort).members
    words = list(vocabulary.words.values())[:: effort.pick(13, 1, 1)]
    return [
        Sweep(lambda: filter(is_settled, seams())),
        Sweep(lambda: filter(is_settled, (f"{digit * times}+a" for digit in "13" for times in range(3, 8)))),
        Sweep(lambda: filter(is_settled, (f"7{word}" for word in words)), pack=64),
    ]


def _claim_text(pair: Comparison) -> None:
    ours, theirs = (pair.assembled(side).operation(Files.round_trip) for side in (pair.files, pair.base))
    plain = sweeps.seams(pair.base.vocabulary, Effort.QUICK).members
    claim(
        pair.check,
        "text",
        ours,
        theirs,
        Sweep(lambda: (text for text in plain() if not pair.files.vocabulary.added_in(text)), shrinker=cut),
        lambda f: (
            f"The ids of {f.input!r} decode to {f.actual!r}, and in the base to {f.expected!r}. Answers will "
            "be garbled. Restore the decoder in tokenizer.json from the base's file."
        ),
    )


@base_rule("base.tokenizer")
def test_switches(pair: Comparison) -> None:
    """tokenizer_config.json asks for the same treatment of text."""
    ours, theirs = pair.files.model.tokenizer_config, pair.base.model.tokenizer_config
    if both := [key for key in SWITCHES if None not in (ours.get(key), theirs.get(key))]:
        claim(
            pair.check,
            "switches",
            pair.files.setting,
            pair.base.setting,
            [f"tokenizer_config.json: {key}" for key in both],
            lambda f: (
                f"{pair.files.where(f.input)} is {str(f.actual).lower()}, and the base's is not. "
                "transformers may treat text otherwise than it did in training. Unless that is meant, "
                "restore the base's value."
            ),
            warn=True,
        )
