"""Chooses between real weights and a tiny test model. Runs in the harness, never in a worker."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Context, Function, Load
from llm_conformance.adapters.shared.checkpoints import weights_folder
from llm_conformance.fixtures.assets import Asset, BuiltFolder
from llm_conformance.fixtures.families import FALLBACK_CONFIG
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.settings import raise_if_config_has_wrong_type
from llm_conformance.fixtures.twins import architectures
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES, numpy_twin

MAX_PARAMETERS = 20_000_000
GENERATIVE_CLASS_PATTERN = re.compile("CausalLM|LMHead|ConditionalGeneration")
TWIN_NOTE = "A tiny twin stood in for the model: the same architecture, scaled down, with random weights."


def has_checkpoint(model: Model, context: Context) -> bool:
    """Whether the weights are loaded from a file. Otherwise the runtime initializes them randomly."""
    return context.real_weights or model.model_type in MODEL_TYPES


def checkpoint(
    model: Model, context: Context, seed: int = 0, scale: int = 1
) -> tuple[Asset, tuple[str, ...]]:
    """The folder with the real weights or the numpy twin's weights, and the notes for the report."""
    if scale != 1 or (seed and context.real_weights):
        raise Unsupported("this checkpoint cannot be rebuilt with another size or other random weights")
    if context.real_weights:
        return weights_folder(model), ()
    return numpy_twin(model, seed), (TWIN_NOTE,)


def twin_source_config(model: Model) -> architectures.Config:
    """The config from which the model's twin is made, before defaults are added and it is scaled down."""
    if not re.fullmatch(r"[\w-]*", model.model_type or ""):  # mlx-lm imports the module of that name
        raise Unsupported(f"{model.model_type!r} is not the name of a model type")
    if model.architecture:
        return architectures.starting_config(model.architecture)
    if not model.model_type:
        raise Unsupported(
            "the tiny test model needs a config.json with a model_type, and this model has none"
        )
    # Any model type can be scaled down into a decoder, but that would no longer be the user's model.
    classes = str(model.config.get("architectures") or "CausalLM")
    if model.config.get("is_encoder_decoder") or not GENERATIVE_CLASS_PATTERN.search(classes):
        raise Unsupported("the model is not a decoder-only language model, so cache tests do not apply")
    raise_if_config_has_wrong_type(model)
    return architectures.without_code(model.config)


class TwinFunctions(NamedTuple):
    """The worker-side functions that build a twin, in a runtime that reads config.json itself."""

    load_model: Function
    load_random_model: Function
    fill_config_defaults: Function
    check_config_runs: Function


def load_twin(
    functions: TwinFunctions,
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
            raise Unsupported("a checkpoint's config cannot be changed to select all experts or keys")
        folder, notes = checkpoint(model, context, seed, scale)
        arguments = {"folder": folder, **placement}
        return Load(functions.load_model, arguments, notes, theirs=context.real_weights, memoize=True)
    errors = []
    for size in (scale, 2 * scale):  # the first size may be too narrow for the architecture
        try:
            full_config = context.call(
                functions.fill_config_defaults, given=twin_source_config(model), fallbacks=FALLBACK_CONFIG
            )
            config = architectures.shrink(full_config, size, select_all)
            folder = BuiltFolder(write_config, {"config": config}, copied_into_bundle=True)
            context.call(functions.check_config_runs, folder=folder, max_parameters=MAX_PARAMETERS)
        except CannotJudge as error:
            errors.append(error)
        else:
            arguments = {"folder": folder, "seed": seed, **placement}
            return Load(functions.load_random_model, arguments, (TWIN_NOTE,), memoize=True)
    raise CannotJudge(
        f"A tiny {model.model_type} test model does not run. The cause is either a bug in the runtime, "
        f"or the way that llm-conformance scaled down its config: {errors[0]}"
    )


def write_config(out: Path, config: dict[str, Any]) -> None:
    (out / "config.json").write_text(json.dumps(config, indent=2))
