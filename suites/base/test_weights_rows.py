"""The rows of tokens that a base never trained, and that its fine-tune depends on."""

import re
from dataclasses import replace

from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Failure, Sweep
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.base.tensor_names import adapted, plain_name, require_both
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import claim
from llm_conformance.suites.shared.files.stored import is_adapter, reader
from llm_conformance.suites.shared.files.used_rows import (
    UsedRows,
    claim_trained,
    idle_ids,
    row_state,
    rows_in_use,
)

# SmolLM2's base has the tokens of its chat format 2 and 3 % from its unused ones, and the next token at 35 %.
ALIKE = 0.05
TRAIN = (
    "Train the embedding and the head too (with LoRA: modules_to_save), or use tokens that the base knows."
)


@base_rule("base.weights")
def test_rows(pair: Comparison) -> None:
    """The rows of tokens that the base never trained, and the template uses, have been trained."""
    files, base = pair.files, pair.base
    require_both(pair)
    tokens = files if pair.has_tokenizer else base
    for rows in rows_in_use(tokens, base if is_adapter(files) else files):
        is_head = rows.name not in (files.weights.embedding, base.weights.embedding)
        base_name = (base.weights.head if is_head else None) or base.weights.embedding
        if not (base_name and (count := base.weights.rows(base_name))):
            continue
        new, idle = {id for id in rows.used if id >= count}, _never_trained(pair, rows, base_name)
        if is_adapter(files):
            _claim_adapter(pair, rows, new, idle)
            continue
        claim_trained(files, pair.check, replace(rows, used=new, spare=set()))
        _claim_moved(pair, rows, rows.name, base_name, idle)


def _unused(pair: Comparison, rows: UsedRows, name: str) -> list[int]:
    """Tokens that no training text held end up alike, whatever their names."""
    base = pair.base
    count, known = base.weights.rows(name) or 0, {*base.prompt_ids, *base.stops}
    unused = [id for id in base.vocabulary.added if id not in known and id < count]
    return sorted({*idle_ids(base, name, rows.used), *unused[:16], *unused[-16:]})


def _never_trained(pair: Comparison, rows: UsedRows, name: str) -> dict[int, str]:
    """What each used row looks like in the base, unless it looks trained."""
    base = pair.base
    count, state = (
        base.weights.rows(name) or 0,
        row_state(base, name, _unused(pair, rows, name)).using(alike=ALIKE),
    )
    states = {id: base.read(state, id) for id in rows.in_order if 0 <= id < count}
    return {id: each for id, each in states.items() if each != "trained"}


def _claim_moved(pair: Comparison, rows: UsedRows, name: str, base_name: str, idle: dict[int, str]) -> None:
    files, base = pair.files, pair.base
    if files.weights.tensors[name]["shape"][0] <= max(idle, default=0):
        return  # see the claim on the number of rows
    named = files if pair.has_tokenizer else base
    moved = files.operation(Files.moved).using(
        name=name,
        read=reader(files, name),
        base=base.model.folder or base.model.gguf,
        base_name=base_name,
        read_base=reader(base, base_name),
    )

    def explain(f: Failure) -> str:
        return (
            f"The model depends on {named.name(f.input)}. In the base its row of {base_name} is "
            f"{idle[f.input]}, so it was never trained, and here it is still the same. {TRAIN}"
        )

    def is_uncertain(f: Failure) -> bool:
        return f.input not in rows.vital or idle[f.input] == "as random as a new row"

    if not claim(
        pair.check,
        f"moved rows of {name}",
        moved,
        True,
        Sweep(lambda: list(idle)),
        explain,
        warn=is_uncertain,
    ):
        return
    if idle and pair.has_tokenizer:
        count = files.weights.rows(name) or 0
        held = claim(
            pair.check,
            f"trained rows of {name}",
            row_state(files, name, [id for id in _unused(pair, rows, base_name) if id < count]),
            "trained",
            Sweep(lambda: list(idle)),
            lambda f: (
                f"The model depends on {named.name(f.input)}, which the base never trained. Its row of "
                f"{name} has changed, and is still {f.actual}, so hardly any training text held it. {TRAIN}"
            ),
            warn=True,
        )
        if held:
            pair.say(f"the rows of {', '.join(map(named.name, list(idle)[:5]))} in {name} have been trained.")


def _claim_adapter(pair: Comparison, rows: UsedRows, new: set[int], idle: dict[int, str]) -> None:
    files, base = pair.files, pair.base
    needed = [id for id in rows.in_order if id in new or id in idle]
    own = [name for name in files.weights.tensors if adapted(name) == plain_name(rows.name)]
    # PEFT saves a resized matrix whole, trained or not. A further tensor is one that training changes.
    if len(own) == 1 and own[0].endswith(".weight") and files.weights.rows(own[0]):
        _claim_moved(pair, rows, own[0], rows.name, idle)
        if pair.has_tokenizer:
            claim_trained(files, pair.check, replace(rows, name=own[0], used=new, spare=set()))
    elif needed:
        named, module = files if pair.has_tokenizer else base, plain_name(rows.name).removesuffix(".weight")
        state = (
            f"whose row in the base is {idle[needed[0]]}"
            if needed[0] in idle
            else "for which the base has no row"
        )
        claim(
            pair.check,
            f"adapted rows of {rows.name}",
            files.operation(Files.names),
            "a tensor that changes those rows",
            [re.escape(module)],
            lambda _: (
                f"The model depends on {named.name(needed[0])}, {state}, and the adapter leaves {module} as "
                f"it is. {TRAIN}"
            ),
            relation=is_.present,
            warn=not new and (needed[0] not in rows.vital or idle[needed[0]] == "as random as a new row"),
        )
