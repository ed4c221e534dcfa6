"""Chooses what stands in for a model's weights. Providers call this in the harness, never in a worker."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Context, Function, Load
from llm_conformance.fixtures.assets import Asset, Built
from llm_conformance.fixtures.families import STOCK
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.settings import require_sound_config
from llm_conformance.fixtures.twins import architectures
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES, numpy_twin

MOST_PARAMETERS = 20_000_000
HUB_KERNEL = re.compile(r'_implementation\w*": ("[^"]*|\{[^}]*)/')  # a repository to fetch and run
GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration")
TWIN_NOTE = "A tiny twin stood in for the model: its config shrunk, with seeded weights."


def has_checkpoint(model: Model, context: Context) -> bool:
    """Whether the weights come from a file. Other twins draw theirs inside the runtime."""
    return context.real_weights or model.model_type in MODEL_TYPES


def checkpoint(
    model: Model, context: Context, seed: int = 0, scale: int = 1
) -> tuple[Asset, tuple[str, ...]]:
    """The folder with the real weights or the numpy twin's, and the notes that go with it."""
    if scale != 1 or (seed and context.real_weights):
        raise Unsupported("this checkpoint comes in one size and with one set of weights")
    if context.real_weights:
        if model.folder is None or not any(model.folder.path.glob("*.safetensors")):
            raise Unsupported(f"--real-weights needs *.safetensors files, and {model.name} has none")
        if "model_file" in model.config or HUB_KERNEL.search(json.dumps(model.config)):
            raise Unsupported("this checkpoint names code of its own, which is never run")
        return model.folder, ()
    return numpy_twin(model, seed), (TWIN_NOTE,)


def given_config(model: Model) -> architectures.Config:
    if not re.fullmatch(r"[\w-]*", model.model_type or ""):  # mlx-lm imports the module of that name
        raise Unsupported(f"{model.model_type!r} is not the name of a model type")
    if model.architecture:
        return architectures.starting_config(model.architecture)
    if not model.model_type:
        raise Unsupported("a twin is made from config.json, and this model has none with a model_type")
    # Shrinking makes a decoder of any type, and that would be another model than the user's.
    classes = str(model.config.get("architectures") or "CausalLM")
    if model.config.get("is_encoder_decoder") or not GENERATES.search(classes):
        raise Unsupported("this is no decoder-only language model, so it has no cache of the kind judged")
    require_sound_config(model)
    return architectures.without_code(model.config)


class Loaders(NamedTuple):
    """The worker's functions of a runtime that reads config.json itself."""

    load_model: Function
    load_seeded: Function
    complete: Function
    try_out: Function


def load_twin(
    loaders: Loaders,
    model: Model,
    context: Context,
    seed: int,
    scale: int,
    dtype: str | None,
    select_all: bool,
) -> Load:
    placement = {"device": context.device, "dtype": dtype or context.dtype}
    if has_checkpoint(model, context):
        if select_all:
            raise Unsupported("a checkpoint is run with its own config")
        folder, notes = checkpoint(model, context, seed, scale)
        arguments = {"folder": folder, **placement}
        return Load(loaders.load_model, arguments, notes, theirs=context.real_weights, memoize=True)
    errors = []
    for size in (scale, 2 * scale):  # the first may be too narrow for the architecture
        try:
            full = context.call(loaders.complete, given=given_config(model), stock=STOCK)
            config = architectures.shrink(full, size, select_all)
            folder = Built(write_config, {"config": config}, rides_along=True)
            context.call(loaders.try_out, folder=folder, most_parameters=MOST_PARAMETERS)
        except CannotJudge as error:
            errors.append(error)
        else:
            arguments = {"folder": folder, "seed": seed, **placement}
            return Load(loaders.load_seeded, arguments, (TWIN_NOTE,), memoize=True)
    raise CannotJudge(
        f"A tiny {model.model_type} does not run, by the runtime's fault or our shrinker's: {errors[0]}"
    )


def write_config(out: Path, config: dict[str, Any]) -> None:
    (out / "config.json").write_text(json.dumps(config, indent=2))
