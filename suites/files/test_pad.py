"""The pad token that a model's files name."""

import itertools
import re
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.harness.api import Check, Sweep
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.used_rows import idle_ids, row_state

# Such as <pad>, [PAD], <|PAD_TOKEN|> and <|finetune_right_pad_id|>, but not <|scratchpad|> or <|image_pad|>.
PAD_NAME = re.compile(r"[\W_]*(finetune_right_)?pad(ding)?(_?(token|id))?[\W_]*", re.I)
MOST_RESERVED = 8  # of which the rows are read


@file_rule("pad.no_collision")
def test_pad(files: ModelFiles, check: Check) -> None:
    """Each pad that the files name has a row, and is neither ordinary text nor an end token."""
    if files.only_ranks:
        raise Unsupported("a rank file names no special tokens")
    if files.gguf:
        places = ["tokenizer.ggml.padding_token_id"]
    else:
        places = files.model.token_places("pad") or ["tokenizer_config.json: pad_token"]
        places += files.config_places("pad_token_id")
    pads = {place: files.read(files.id_at, place) for place in places}
    # One finding for a pad, however many files name it.
    groups: dict[str, list[str]] = {}
    for place, pad in pads.items():
        groups.setdefault(repr(pad), []).append(place)
    for group in groups.values():
        _claim_pad(files, check, group, pads[group[0]])


def _claim_pad(files: ModelFiles, check: Check, places: list[str], pad: Any) -> None:
    rows = files.read(files.row_count) if files.row_count else files.vocabulary.size
    others = f" (also in {', '.join(place.partition(':')[0] for place in places[1:])})" * (len(places) > 1)
    named = f"The pad is {files.name(pad)}, by {files.where(places[0])}{others}."
    source = Sweep(places.copy)

    def mend() -> str:
        if (spare := _spare_token(files, rows)) is None:
            return "No other token is shown to be unused. Add one for it, and resize the embeddings."
        return f"Use {files.name(spare)}, which nothing else uses."

    fix = fixes.fix(files, lambda _: fixes.naming(files, places, _spare_token(files, rows)))
    held = places[0].endswith("_id") or claim(
        check,
        "pad is a token",
        files.id_at,
        "a token of the vocabulary",
        source,
        lambda _: (
            f"{named} transformers will add it as {files.vocabulary.size}, for which the model "
            + ("has no row, and the first padded batch will crash. " if rows <= files.vocabulary.size else "")
            + (
                "has a spare row, but other runtimes will find no pad. "
                if rows > files.vocabulary.size
                else ""
            )
            + mend()
        ),
        relation=is_.is_no_text,
        fix=fix,
        warn=rows > files.vocabulary.size,
    )
    held = held and claim(
        check,
        "pad has a row",
        files.id_at,
        files.row_count or rows,
        source,
        lambda _: (
            f"{named} The model has rows only for ids up to {rows - 1}, so the first padded batch will "
            f"crash. Resize the embeddings, or choose another pad. {mend()}"
        ),
        relation=is_.has_row,
        fix=fix,
    )
    if not held or pad is None or isinstance(pad, list):
        return
    if type(pad) is not int or pad < 0 or files.is_text(pad):
        effect = "Wherever that text occurs it will be masked, or dropped from the output and the loss."
        claim(
            check,
            "pad is no text",
            files.id_at,
            files.control_ranges(),
            source,
            lambda _: f"{named} {effect if files.is_text(pad) else 'Padding with it will crash.'} {mend()}",
            relation=is_.all_in_ranges,
            fix=fix,
        )
    elif files.generates:
        # What a tuned model must learn to emit. A further stop id, such as a base model's, makes a fine pad.
        ends = {id for id in (files.role_id("eos"), *files.turn_ends[:1]) if id is not None} or {*files.stops}
        claim(
            check,
            "pad has no other use",
            files.id_at,
            sorted({*ends, *files.prompt_ids}),
            source,
            lambda _: (
                f"{named} That is also an end token: a trainer that masks pads masks it too, and the tuned "
                f"model never learns to stop. Before tuning, choose another. {mend()}"
                if pad in ends
                else f"{named} Prompts hold that token too, and a mask made from the pad hides it. {mend()}"
            ),
            relation=is_.none_of,
            fix=fix,
            warn=True,
        )


def _spare_token(files: ModelFiles, rows: int) -> int | None:
    """A special token with a row that is shown to have no other use.

    That is the tokenizer's own pad, a token that is named as a pad, or a reserved one whose rows training
    has not touched. That no template names a token shows nothing: a model may be tuned to read or write it.
    """
    taken = {*files.prompt_ids, *files.stops, *files.call_ends, files.role_id("bos"), files.role_id("eos")}
    # With the named templates, such as one for tools. A template may build a token from its name.
    templates = f"{files.model.templates} {files.model.tokenizer_config.get('chat_template')}"
    free = {
        id: token
        for id, token in sorted(files.vocabulary.added.items(), reverse=True)
        if token.special and id not in taken and id < rows and token.text.strip("<>[]|｜/") not in templates
    }
    if (own := files.role_id("pad")) in free:
        return own
    named = (id for id, token in free.items() if PAD_NAME.fullmatch(token.text) and not token.reserved)
    reserved = [id for id, token in free.items() if token.reserved][:MOST_RESERVED]
    return next(itertools.chain(named, (id for id in reserved if _is_untrained(files, id))), None)


def _is_untrained(files: ModelFiles, id: int) -> bool:
    """In the embedding and in the head. Without weights that can be read, nothing shows that."""
    try:
        names = list(filter(None, [files.weights.embedding, files.weights.head]))
        if not names or not all(id < (files.weights.rows(name) or 0) for name in names):
            return False
        states = [files.read(row_state(files, name, idle_ids(files, name, [id])), id) for name in names]
    except (ModelError, Unsupported):  # the rules on weights say why
        return False
    # A row that looks newly drawn may have had a little training.
    return not {"trained", "as random as a new row"} & set(states)
