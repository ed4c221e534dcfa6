"""Compares a model's special tokens with its base model's."""

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import LLAMA_CPP_STOP_TOKENS
from llm_conformance.harness.api import Failure
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.steps import default_if_none
from llm_conformance.suites.shared.files.weights import is_peft_adapter
from llm_conformance.suites.shared.relations import one_of

RESTORE_BOS_EOS_ADVICE = (
    "Prompts will not start or end as they did in the base model's training. Restore the base model's "
    "setting."
)


def _fix_restoring_base_special_token(
    files: ModelFiles, role: str, id: int | None, base: ModelFiles
) -> fixes.FixBuilder:
    """There is no fix if that id is now a different token than in the base model."""
    reassigned = (
        id is not None
        and base.is_token(id)
        and files.is_token(id)
        and base.describe_token(id) != files.describe_token(id)
    )
    places = files.model.special_token_locations(role) or [files.special_token_setting_location(role)]
    return fixes.fix_from_edits(
        files, lambda _: [] if reassigned else fixes.edits_setting_special_token(files, places, id)
    )


def _describe_token_or_missing(files: ModelFiles, id: object) -> str:
    return "missing" if id is None else files.describe_token(id)


def _declared_and_implicit_stop_ids(files: ModelFiles) -> set[int]:
    """The declared stop ids, and for a GGUF also the tokens that llama.cpp recognizes by name."""
    by_name = {
        id for text, id in files.vocabulary.ids.items() if files.is_gguf and text in LLAMA_CPP_STOP_TOKENS
    }
    return {*files.stop_ids, *by_name}


@base_rule("base.special")
def test_eos_matches_base(pair: Comparison) -> None:
    """The BOS, EOS, pad and stop tokens mean what they do in the base model. EOS is either the base model's
    or the chat template's end-of-turn token.
    """
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    eos, base_eos = files.special_token_id("eos"), base.special_token_id("eos")
    end_ids, place = files.turn_end_ids, files.special_token_setting_location("eos")
    if base_eos is None:
        return
    # A new template with its own end token needs a new EOS. Merging or saving often resets it to the base's.
    needs_new_eos = bool(end_ids) and base_eos not in end_ids and end_ids[:1] != base.turn_end_ids[:1]
    allowed = end_ids if needs_new_eos else list(dict.fromkeys([base_eos, *end_ids]))
    if files.is_gguf and not needs_new_eos and base_eos not in end_ids:
        allowed += [id for id in base.stop_ids if id not in allowed]  # converters may take EOS from a config
    right_eos = end_ids[0] if needs_new_eos else base_eos

    def explain(failure: Failure) -> str:
        problem = (
            f"{files.describe_setting_location(place)} is {_describe_token_or_missing(files, failure.actual)}"
        )
        if eos == base_eos:
            problem += (
                ", as in the base model, but assistant turns now end with "
                f"{files.describe_token(end_ids[0])}."
            )
        else:
            problem += f", but the base model's EOS is {base.describe_token(base_eos)}."
            if end_ids:
                problem += f" Assistant turns end with {files.describe_token(end_ids[0])}."
        return (
            f"{problem} Converters, trainers and servers that take EOS from the tokenizer will not stop at "
            f"the end of an answer. Set it to {files.describe_token(right_eos)}."
        )

    def turn_end_is_a_stop_id(_: Failure) -> bool:
        """Gemma's instruct models keep the base model's EOS, and list the end-of-turn token as a stop id."""
        return eos == base_eos and bool(set(end_ids) & _declared_and_implicit_stop_ids(files))

    fix = _fix_restoring_base_special_token(files, "eos", right_eos, base)
    passed = claim(
        pair.check,
        f"EOS by {place}",
        files.read_token_id_setting,
        allowed,
        [place],
        explain,
        warn=turn_end_is_a_stop_id,
        relation=one_of,
        fix=fix,
    )
    if passed and eos != base_eos:
        pair.note_difference_from_base(f"EOS is now {files.describe_token(eos)}.")


@base_rule("base.special")
def test_stop_ids_match_base(pair: Comparison) -> None:
    """Generation stops on the base model's stop tokens, and on the end-of-turn token of a new template."""
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    if not (base.is_generative and base.stop_id_setting_locations):
        return
    uses_base_config = is_peft_adapter(files) and not files.stop_id_setting_locations
    config_owner = base if uses_base_config else files
    places = config_owner.stop_id_setting_locations or ["generation_config.json: eos_token_id"]
    stop_ids, end_ids = (
        _declared_and_implicit_stop_ids(config_owner),
        {*files.turn_end_ids, *files.tool_call_end_ids},
    )
    # A GGUF has keys for only three stop ids, so it needs only those that the template uses.
    required = [] if uses_base_config else [id for id in base.stop_ids if id in end_ids or not files.is_gguf]
    if (
        files.turn_end_ids and files.turn_end_ids[:1] != base.turn_end_ids[:1]
    ):  # a new chat format has its own end tokens
        if dropped := [id for id in required if id not in {*stop_ids, *end_ids}]:
            pair.note_difference_from_base(f"generation no longer stops on {base.describe_tokens(dropped)}.")
        required = [id for id in required if id not in dropped]
        if stop_ids.isdisjoint(files.turn_end_ids):
            required.append(files.turn_end_ids[0])

    def explain(failure: Failure) -> str:
        [id] = failure.expected
        reason = "The base model stops on" if id in base.stop_ids else "The new chat template ends turns with"
        return (
            f"{reason} {files.describe_token(id)}, but this model does not stop on it. Generation will run "
            f"on whenever the model writes that token. Add {id} to "
            f"{files.describe_setting_location(places[0])}."
        )

    for id in dict.fromkeys(required):
        if id in stop_ids and id not in config_owner.stop_ids:
            continue  # llama.cpp stops on it by name
        claim(
            pair.check,
            f"stop on {id} by {places[0]}",
            config_owner.read_token_id_settings,
            [id],
            [places],
            explain,
            warn=uses_base_config or (id not in end_ids and bool(stop_ids & end_ids)),
            relation=relations.contains_any,
            fix=None if uses_base_config else fixes.fix_by_adding_stop_id(files, places, [id]),
        )
    new_stop_ids = [id for id in files.stop_ids if id not in base.stop_ids]
    if new_stop_ids and not uses_base_config:
        pair.note_difference_from_base(f"generation now also stops on {files.describe_tokens(new_stop_ids)}.")


@base_rule("base.special")
def test_added_bos_and_eos_match_base(pair: Comparison) -> None:
    """The tokenizer adds the same tokens before and after a text as the base model's does."""
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    base_bos, place = base.special_token_id("bos"), files.special_token_setting_location("bos")
    if base_bos in base.added_token_ids_in_prompts:
        template_writes_bos = base_bos in files.added_token_ids_in(" ".join(files.sample_prompts))
        claim(
            pair.check,
            f"BOS by {place}",
            files.read_token_id_setting,
            base_bos,
            [place],
            lambda failure: (
                f"{files.describe_setting_location(place)} is "
                f"{_describe_token_or_missing(files, failure.actual)}, but the base model's BOS is "
                f"{base.describe_token(base_bos)}. {RESTORE_BOS_EOS_ADVICE}"
            ),
            warn=template_writes_bos
            and files.ids_prepended_to_every_text == base.ids_prepended_to_every_text,
            fix=_fix_restoring_base_special_token(files, "bos", base_bos, base),
        )
    elif (bos := files.special_token_id("bos")) not in (base_bos, None):
        pair.note_difference_from_base(f"BOS is now {files.describe_token(bos)}.")

    def bos_is_left_to_template(failure: Failure) -> bool:
        """A template that writes BOS itself is often saved with a tokenizer that does not add it."""
        return (
            failure.input == "before"
            and not failure.actual
            and set(failure.expected) <= set(files.added_token_ids_in_prompts)
        )

    if files.has_tokenizer_json and base.has_tokenizer_json:
        claim(
            pair.check,
            "frame",
            files.operation(Files.added_bos_eos),
            base.operation(Files.added_bos_eos),
            ["before", "after"],
            lambda failure: (
                "The post_processor in tokenizer.json adds "
                f"{files.describe_tokens(failure.actual) or 'nothing'} {failure.input} each text, but the "
                f"base model's adds {base.describe_tokens(failure.expected) or 'nothing'}. "
                f"{RESTORE_BOS_EOS_ADVICE}"
            ),
            warn=bos_is_left_to_template,
        )
    for role in ("bos", "eos"):
        _claim_add_bos_or_eos_matches_base(pair, role)


def _claim_add_bos_or_eos_matches_base(pair: Comparison, role: str) -> None:
    """Compares add_bos_token or add_eos_token with what the base model does."""
    files, base = pair.files, pair.base
    place, base_flag = (
        files.add_bos_or_eos_setting_location(role),
        base.model.setting(base.add_bos_or_eos_setting_location(role)),
    )
    base_adds = bool(base.ids_prepended_to_every_text) if role == "bos" else bool(base_flag)
    default = bool(files.ids_prepended_to_every_text) and role == "bos"
    if files.has_tokenizer_json and not files.is_gguf and files.model.setting(place) is None:
        return  # the post_processor decides, and it has been compared already

    def explain(failure: Failure) -> str:
        if failure.actual:
            difference = f"This model adds {role.upper()} to each text, but the base model does not"
        else:
            difference = f"The base model adds {role.upper()} to each text, but this model does not"
        return f"{difference} (see {files.describe_setting_location(place)}). {RESTORE_BOS_EOS_ADVICE}"

    template_starts_with_bos = (
        role == "bos"
        and base.special_token_id("bos") in files.added_token_ids_in(" ".join(files.sample_prompts))[:1]
    )
    claim(
        pair.check,
        f"{role.upper()} added by {place}",
        files.setting.then(default_if_none, default=default),
        # If the base model's own files disagree with each other, either value is accepted.
        [base_adds, base_adds if base_flag is None else bool(base_flag)],
        [place] if base.has_tokenizer_json or base.is_gguf or base_flag is not None else [],
        explain,
        warn=template_starts_with_bos,
        relation=one_of,
        fix=fixes.fix_by_setting_value(files, place, base_adds),
    )


@base_rule("base.special")
def test_pad_token_is_kept(pair: Comparison) -> None:
    """If the base model has a dedicated pad token, it is not removed or replaced with an end token."""
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    pad, base_pad = files.special_token_id("pad"), base.special_token_id("pad")
    place = files.special_token_setting_location("pad")
    if pad not in (base_pad, None):
        pair.note_difference_from_base(f"the pad token is now {files.describe_token(pad)}.")
    if base_pad is not None and base_pad != base.special_token_id("eos") and not files.is_gguf:
        end_ids = {files.special_token_id("eos"), *files.turn_end_ids[:1]} - {None, base_pad}
        claim(
            pair.check,
            "pad",
            files.read_token_id_setting,
            [None, *end_ids],
            [place],
            lambda failure: (
                f"The base model pads with {base.describe_token(base_pad)}, but "
                f"{files.describe_setting_location(place)} is "
                f"{_describe_token_or_missing(files, failure.actual)}. Training then pads with an end token, "
                "so a trainer that masks padding never teaches the model to stop. Restore the base model's "
                "pad token."
            ),
            relation=relations.is_none_of,
            warn=True,
            fix=_fix_restoring_base_special_token(files, "pad", base_pad, base),
        )
