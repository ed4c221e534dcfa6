"""Loads a tiny checkpoint that transformers saved, through torchtune's weight converters."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.ports import describe_port, port_arguments, save_checkpoint
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.torchtune.model import load_model, uncached
from llm_conformance.adapters.torchtune.tiny_model import builder_arguments, converter_for, require_builder

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Logits, PortCase
    from llm_conformance.fixtures.model import Model


@provides(roles.Port)
def port_of(model: Model, context: Context) -> Load:
    from llm_conformance.adapters.shared.twins import TWIN_NOTE

    arguments: dict[str, Any] = {"converter": converter_for(model)} | port_arguments(model, context)
    context.call(require_builder, family=builder_arguments(arguments["config"])["family"])
    return Load(describe_port, arguments, (TWIN_NOTE,), memoize=True, requirements=("transformers",))


@operation(roles.Port.logits, calls="the model builder and its weight converter")
def ported_logits(port: dict[str, Any], case: PortCase) -> Logits:
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(port, case, folder)
        config = json.loads(Path(folder, "config.json").read_text())
        model = load_model(
            folder, **builder_arguments(config), converter=port["converter"], device="cpu", dtype="float32"
        )
    return uncached(model, case["tokens"])
