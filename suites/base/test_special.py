"""A model's special tokens against its base's."""

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import STOPS_BY_NAME
from llm_conformance.harness.api import Failure, Pipeline, Sweep
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import JSON_LIST, ModelFiles, claim
from llm_conformance.suites.shared.files.steps import instead, or_default
from llm_conformance.suites.shared.files.stored import is_adapter
from llm_conformance.suites.shared.relations import one_of

GGUF_KEYS = {"bos": "bos", "eos": "eos", "pad": "padding"}


def _place(files: ModelFiles, role: str) -> str:
    absent = (
        f"tokenizer.ggml.{GGUF_KEYS[role]}_token_id" if files.gguf else f"tokenizer_config.json: {role}_token"
    )
    return next(iter(files.model.token_places(role)), absent)


def _restoring(files: ModelFiles, role: str, id: int | None, base: ModelFiles) -> fixes.Fix:
    """Only where the id still is the token that it was, or a new one."""
    moved = id is not None and base.is_token(id) and files.is_token(id) and base.name(id) != files.name(id)
    places = files.model.token_places(role) or [_place(files, role)]
    return fixes.fix(files, lambda _: [] if moved else fixes.naming(files, places, id))


def _name(files: ModelFiles, id: object) -> str:
    return "absent" if id is None else files.name(id)


@base_rule("base.special")
def test_eos(pair: Comparison) -> None:
    """BOS, EOS, the pad and the stop set keep their meaning. EOS is the base's, or ends a turn."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    eos, before, ends, place = (
        files.role_id("eos"),
        base.role_id("eos"),
        files.turn_ends,
        _place(files, "eos"),
    )
    if before is None:
        return
    # With a new template, the base's EOS is what a merge or a save falls back on.
    reset = bool(ends) and before not in ends and ends[:1] != base.turn_ends[:1]
    allowed = ends if reset else list(dict.fromkeys([before, *ends]))
    if files.gguf and not reset:  # whose converter may take it from a config
        allowed += [id for id in base.stops if id not in allowed and before not in ends]

    def explain(f: Failure) -> str:
        wanted = ends[0] if reset else before
        was = "as in the base" if eos == before else f"and the base's is {base.name(before)}"
        turns = f" Turns end with {files.name(ends[0])}." if ends else ""
        return (
            f"The EOS, by {files.where(place)}, is {_name(files, f.actual)}, {was}.{turns} Converters, "
            "trainers and servers that go by the tokenizer will not stop where an answer ends. Set it to "
            f"{files.name(wanted)}."
        )

    def is_rescued(_: Failure) -> bool:
        """Gemma is published so: its tuned models keep the base's EOS, and list the turn's end as a stop."""
        return eos == before and bool(set(ends) & _stops(files))

    fix = _restoring(files, "eos", ends[0] if reset else before, base)
    held = claim(
        pair.check,
        f"EOS by {place}",
        files.id_at,
        allowed,
        [place],
        explain,
        warn=is_rescued,
        relation=one_of,
        fix=fix,
    )
    if held and eos != before:
        pair.say(f"EOS is now {files.name(eos)}.")


def _stops(files: ModelFiles) -> set[int]:
    by_name = {id for text, id in files.vocabulary.ids.items() if files.gguf and text in STOPS_BY_NAME}
    return {*files.stops, *by_name}


@base_rule("base.special")
def test_stops(pair: Comparison) -> None:
    """Generation stops where the base's does, and on the end of a new template's turn."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    if not (base.generates and base.stop_places):
        return
    # An adapter is generated from with its base's configs.
    stops_of = base if is_adapter(files) and not files.stop_places else files
    places = stops_of.stop_places or ["generation_config.json: eos_token_id"]
    stops, used = _stops(stops_of), {*files.turn_ends, *files.call_ends}
    # A GGUF has room for only three.
    wanted = [id for id in base.stops if id in used or not files.gguf] if stops_of is files else []
    if files.turn_ends and files.turn_ends[:1] != base.turn_ends[:1]:  # a new format has its own ends
        if dropped := [id for id in wanted if id not in {*stops, *used}]:
            pair.say(f"generation no longer stops on {' and '.join(map(base.name, dropped))}.")
        wanted = [id for id in wanted if id not in dropped]
        wanted += [] if stops & set(files.turn_ends) else files.turn_ends[:1]
    for id in dict.fromkeys(wanted):
        if id in stops and id not in stops_of.stops:
            continue
        why = "The base stops on" if id in base.stops else "The new template ends a turn with"
        claim(
            pair.check,
            f"stop on {id} by {places[0]}",
            stops_of.ids_at,
            [id],
            [places],
            lambda _, id=id, why=why: (  # type: ignore[misc]
                f"{why} {files.name(id)}, and this model does not stop there. It will run on wherever it "
                f"writes that token. Add {id} to {files.where(places[0])}."
            ),
            warn=stops_of is base or (id not in used and bool(stops & used)),
            relation=is_.shares_one,
            fix=fixes.stopping_on(files, places, [id] * (stops_of is files)),
        )
    if gained := [id for id in files.stops if id not in base.stops and stops_of is files]:
        pair.say(f"generation also stops on {' and '.join(map(files.name, gained))}.")


@base_rule("base.special")
def test_bos(pair: Comparison) -> None:
    """A text begins and ends as the base's does."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    before, place = base.role_id("bos"), _place(files, "bos")
    effect = "Prompts will not be framed as they were in training. Restore the base's setting."
    if before in base.prompt_ids:
        claim(
            pair.check,
            f"BOS by {place}",
            files.id_at,
            before,
            [place],
            lambda f: (
                f"The BOS, by {files.where(place)}, is {_name(files, f.actual)}, and the base's is "
                f"{base.name(before)}. {effect}"
            ),
            warn=before in files.added_ids(" ".join(files.sample_prompts)) and files.frame == base.frame,
            fix=_restoring(files, "bos", before, base),
        )
    elif files.role_id("bos") not in (before, None):
        pair.say(f"BOS is now {files.name(files.role_id('bos'))}.")
    if files.has_json and base.has_json:
        claim(
            pair.check,
            "frame",
            files.operation(Files.frame),
            base.operation(Files.frame),
            ["before", "after"],
            lambda f: (
                f"post_processor in tokenizer.json puts {f.actual} {f.input} each text, and the base's "
                f"{f.expected}. {effect}"
            ),
            # A template that writes the BOS itself is often saved with a tokenizer that does not.
            warn=lambda f: f.input == "before" and not f.actual and set(f.expected) <= set(files.prompt_ids),
        )
    for role in ("bos", "eos"):
        # Where the base's own files disagree, either answer is the base's.
        declared, key = base.model.setting(base.adds_place(role)), files.adds_place(role)
        adds = bool(base.frame) if role == "bos" else bool(declared)
        default = bool(files.frame) and role == "bos"
        if files.gguf or files.model.setting(key) is not None or not files.has_json:
            claim(
                pair.check,
                f"{role.upper()} added by {key}",
                files.setting.then(or_default, default=default),
                [adds, adds if declared is None else bool(declared)],
                [key] if base.has_json or base.gguf or declared is not None else [],
                lambda f, role=role: (  # type: ignore[misc]
                    f"By {files.where(f.input)}, a text is {'given' if f.actual else 'not given'} "
                    f"{role.upper()}, and the base does the opposite. {effect}"
                ),
                warn=role == "bos" and before in files.added_ids(" ".join(files.sample_prompts))[:1],
                relation=one_of,
                fix=fixes.setting(files, key, adds),
            )


@base_rule("base.special")
def test_pad(pair: Comparison) -> None:
    """A pad of the base's own is not given up for an end token."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    pad, before, place = files.role_id("pad"), base.role_id("pad"), _place(files, "pad")
    if pad not in (before, None):
        pair.say(f"the pad is now {files.name(pad)}.")
    if before is not None and before != base.role_id("eos") and not files.gguf:
        claim(
            pair.check,
            "pad",
            files.id_at,
            [None, *({files.role_id("eos"), *files.turn_ends[:1]} - {None, before})],
            [place],
            lambda f: (
                f"The base pads with {base.name(before)}, and {files.where(place)} is "
                f"{_name(files, f.actual)}. Training then pads with an end token, and a trainer that masks "
                "pads never teaches the model to stop. Restore the base's pad."
            ),
            relation=is_.none_of,
            warn=True,
            fix=_restoring(files, "pad", before, base),
        )


@base_rule("base.special")
def test_added(pair: Comparison) -> None:
    """The base's added tokens keep their ids, and stay special."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    in_use = {*base.prompt_ids, *base.stops, *base.added_ids(base.model.chat_template or "")}
    # One that nothing uses is a free slot, which a fine-tune may rename. A converter drops those with no row.
    named = [
        token.text
        for id, token in base.vocabulary.added.items()
        if id < files.vocabulary.rows
        and not token.reserved
        and (id in in_use or token.text in files.vocabulary.ids)
    ]
    claim(
        pair.check,
        f"added tokens{' of the GGUF' * files.gguf}",
        files.token_id,
        base.token_id,
        Sweep(named.copy),
        lambda f: (
            f"{f.input} is {f.expected} in the base, and {'no token' if f.actual is None else f.actual} "
            "here. The model will not be given the id that it was trained on. Start again from the base's "
            "tokenizer."
        ),
        warn=lambda f: (
            f.actual is None
            and f.input not in (files.model.chat_template or f.input)
            and f.expected not in files.stops
        ),
    )
    controls = [
        text for text in named if files.vocabulary.ids.get(text, -1) == base.vocabulary.controls.get(text)
    ]
    if not (files.gguf or files.has_json):
        return
    is_special: Pipeline = (
        files.token_id.then(files.operation(Files.token_type))
        if files.gguf
        else files.operation(Files.listed_as).using(place=JSON_LIST, field="special")
    )
    claim(
        pair.check,
        f"still special{' in the GGUF' * files.gguf}",
        is_special,
        ["CONTROL", "UNKNOWN"] if files.gguf else [True],
        Sweep(lambda: sorted(controls, key=lambda text: base.vocabulary.ids[text] not in in_use)),
        lambda f: (
            f"{f.input} is special in the base, and not here. It will be printed in answers, and a user's "
            "text can hold it. Mark it as special again."
        ),
        relation=one_of,
        warn=lambda f: base.vocabulary.ids[f.input] not in {*files.prompt_ids, *files.stops},
    )


@base_rule("base.special")
def test_words(pair: Comparison) -> None:
    """No ordinary word has become special."""
    pair.require_tokenizer()
    files, base = pair.files, pair.base
    ours, theirs = files.vocabulary, base.vocabulary
    effect = "Wherever a text holds it, it is cut out of its word, and it is dropped from answers."

    def is_word(id: int) -> bool:
        text = ours.added[id].text
        return base.is_text(id) or (text not in theirs.ids and text.replace(" ", "").isalpha())

    words = sorted(filter(is_word, ours.added), key=lambda id: not ours.added[id].special)
    # A new word that is not special is what add_tokens is for.
    words = [id for id in words if ours.added[id].special or id in theirs.pieces]
    if files.gguf:
        listed, plain = files.token_id.then(files.operation(Files.token_type)), "NORMAL"
    else:
        place = JSON_LIST if files.has_json else "tokenizer_config.json: added_tokens_decoder"
        listed, plain = files.operation(Files.listed_as).using(place=place, field="special"), None
    claim(
        pair.check,
        f"ordinary words{' of the GGUF' * files.gguf}",
        listed,
        plain,
        Sweep(lambda: [ours.added[id].text for id in words]),
        lambda f: (
            f"{f.input!r} is ordinary text in the base, and an added token here. "
            + (effect if ours.added[ours.ids[f.input]].special else "Words that hold it are now cut at it.")
            + " Take it out of the added tokens, and use a marker that no text holds."
        ),
        warn=lambda f: not ours.added[ours.ids[f.input]].special,
    )
    # transformers makes a token special when a role names it.
    for role in GGUF_KEYS:
        if (id := files.role_id(role)) not in (None, base.role_id(role)) and id not in ours.added:
            claim(
                pair.check,
                f"{role} is no word by {_place(files, role)}",
                files.id_at.after(instead, value=_place(files, role)),
                [id] if base.is_text(id) else [],
                [role],
                lambda f: (
                    f"The {f.input} token is {base.name(f.actual)}. {effect} Name a token that no text holds."
                ),
                relation=is_.none_of,
            )
