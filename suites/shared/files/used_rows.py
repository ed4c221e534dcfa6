"""Which rows of its embedding and its head a model depends on, and whether training has touched them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Check, Failure, Pipeline, Sweep
from llm_conformance.suites.shared.files.model_files import MEDIA_KEYS, ModelFiles, claim
from llm_conformance.suites.shared.files.stored import reader, rounding


@dataclass(frozen=True)
class UsedRows:
    name: str  # of the matrix
    used: set[int]
    vital: set[int]  # every plain chat depends on these
    spare: set[int]  # they have a name, and no use that we know of

    @property
    def in_order(self) -> list[int]:
        return sorted(self.used, key=lambda id: (id not in self.vital, id))


def rows_in_use(files: ModelFiles, stored: ModelFiles) -> list[UsedRows]:
    """Of the matrices in `stored`, by the tokenizer and the template of `files`."""
    weights = stored.weights
    if not (weights.embedding and weights.rows(weights.embedding)):
        return []
    vocabulary, stops = files.vocabulary, files.stops if stored.generates else []
    ends = files.turn_ends[:1] or stops[:1]
    read = {*files.prompt_ids, *files.added_ids(files.model.chat_template or "")}
    # Most architectures put an image in place of its token's row. Those that attend to it read the row.
    media = set(files.read(files.ids_at, [place for key in MEDIA_KEYS for place in files.config_places(key)]))
    if files.gguf:  # which does not name them
        media = {id for text, id in vocabulary.ids.items() if re.search("image|video|audio|vision", text)}
    if "cross_attention_layers" in files.model.text_config:
        read, media = read | {id for text, id in vocabulary.ids.items() if "image" in text}, set()
    pads = {files.role_id("pad"), *files.read(files.ids_at, files.config_places("pad_token_id"))}
    pads |= {id for text, id in vocabulary.ids.items() if "pad" in text.lower()}
    named = {id for id, token in vocabulary.added.items() if not token.reserved and token.text.strip()}
    spare = named - read - set(stops) - pads - media - {vocabulary.unknown_id}
    if not weights.head:
        return [
            UsedRows(weights.embedding, (read - media) | {*stops, *ends}, {*files.prompt_ids, *ends}, spare)
        ]
    # Training leaves the pad's own row of an embedding alone, and the model learns to live with that.
    embedding = UsedRows(weights.embedding, read - media - pads, set(files.prompt_ids), spare)
    head = UsedRows(weights.head, {*stops, *ends}, set(ends), set())
    return [embedding, head] if weights.rows(weights.head) else [embedding]


def ordinary_rows(files: ModelFiles, name: str) -> int:
    return min(max(files.vocabulary.pieces) + 1, files.weights.rows(name) or 0)


def idle_ids(files: ModelFiles, name: str, used: Collection[int]) -> list[int]:
    """A few that no text holds."""
    rows, added = files.weights.rows(name) or 0, files.vocabulary.added
    idle = [id for id, token in added.items() if token.reserved and id not in used and id < rows]
    idle += [id for id in range(rows)[-2:] if not files.is_token(id)]
    return sorted({*idle[:2], *idle[-4:]})


def row_state(files: ModelFiles, name: str, unused: list[int]) -> Pipeline:
    noise = files.model.text_config.get("initializer_range")
    return files.operation(Files.row_state).using(
        name=name,
        read=reader(files, name),
        tokens=ordinary_rows(files, name),
        unused=unused,
        noise=noise if isinstance(noise, float) else 0.02,
        rounding=rounding(files, name),
    )


def claim_trained(files: ModelFiles, check: Check, of: UsedRows) -> None:
    name, used, vital, spare = of.name, of.used, of.vital, of.spare
    rows, pipeline = files.weights.rows(name) or 0, row_state(files, name, idle_ids(files, name, used))

    def explain(f: Failure) -> str:
        training = "little or no" if f.actual == "as random as a new row" else "no"
        if f.input not in used:
            use, effect = "Nothing in these files uses it", "Before you use it, train"
        elif name == files.weights.head or f.input in files.stops:
            use, effect = "Generation is to stop on it", "The model cannot emit it, and will run on. Train"
        else:
            use, effect = (
                "Prompts hold it",
                "The model cannot read it. Use the id that it was trained with, or train",
            )
        return (
            f"The row of {files.name(f.input)} in {name} is {f.actual}, so it has had {training} training. "
            f"{use}. {effect} the embedding and the head too (with LoRA: modules_to_save)."
        )

    def uncertain(f: Failure) -> bool:
        return f.actual == "as random as a new row" or (f.actual != "near zero" and f.input not in vital)

    ids = [id for id in of.in_order if 0 <= id < rows]
    claim(check, f"used rows of {name}", pipeline, "trained", Sweep(ids.copy), explain, warn=uncertain)
    ids = sorted(id for id in spare if id < rows)[-256:]
    claim(check, f"other rows of {name}", pipeline, "trained", Sweep(ids.copy), explain, warn=True)
