"""Chooses llama-server's tiny test model: a GGUF that we write, or one from llama.cpp's own converter."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.llama_cpp.model import TWIN_FLAGS, flags_for_build, start_twin_servers
from llm_conformance.adapters.llama_cpp.port import convert, port_of
from llm_conformance.adapters.llama_cpp.repro import script_lines
from llm_conformance.adapters.llama_cpp.server import COMMAND
from llm_conformance.adapters.ports import save_checkpoint
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.served import ServerLoad, server_command

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

GGUF_NOTE = "llama.cpp ran a float32 GGUF that llm-conformance wrote."


@provides(roles.Twin)
def twin_of(
    model: Model,
    context: Context,
    seed: int = 0,
    scale: int = 1,
    dtype: str | None = None,
    select_all: bool = False,
) -> Load:
    from llm_conformance.adapters.shared import twins
    from llm_conformance.fixtures.assets import BuiltFolder
    from llm_conformance.fixtures.twins import gguf_copy, rope
    from llm_conformance.fixtures.twins.checkpoint import read_twin_config

    if context.real_weights:
        raise Unsupported(
            "llama.cpp is tested only on tiny test models, since real weights would need converting"
        )
    if (context.device, dtype or context.dtype) != ("cpu", "float32"):
        raise Unsupported("llama.cpp is tested only on the CPU, with float32 weights")
    if context.checkout and model.architecture and not twins.has_checkpoint(model, context):
        if scale != 1:
            raise Unsupported("a converted test model is not rebuilt with another size")
        port = port_of(model, context, select_all)
        flags = context.call(flags_for_build, program=context.program)
        return replace(
            port, function=start_converted_twin, arguments={**port.arguments, **flags, "seed": seed}
        )
    if select_all:
        raise Unsupported("this model has no top-k selection of experts or attention keys")
    folder, notes = twins.checkpoint(model, context, seed, scale)
    config = read_twin_config(folder.path)
    if rope.scaling_type(config) not in rope.SCALING_TYPES:
        raise Unsupported(
            f"the tiny test model's GGUF cannot represent {rope.scaling_type(config)} RoPE scaling"
        )
    arguments: dict[str, Any] = {
        "program": context.program,
        "gguf": BuiltFolder(gguf_copy.write_twin_gguf, {"twin": folder}, copied_into_bundle=True)
        / gguf_copy.FILE_NAME,
        **context.call(flags_for_build, program=context.program),
        "uses_gelu": config["model_type"].startswith("gemma"),
    }
    command = [*COMMAND, *TWIN_FLAGS, *arguments["float32_flags"]]
    return ServerLoad(
        start_twin_servers,
        arguments,
        (*notes, GGUF_NOTE),
        memoize=True,
        server=server_command(arguments["gguf"], command, program=context.program),
        template=partial(script_lines, draft_flags=arguments["draft_flags"]),
    )


@contextlib.contextmanager
def start_converted_twin(
    checkout: Path, program: Path, float32_flags: list[str], draft_flags: list[str], **port: Any
) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        gguf, uses_gelu = Path(folder, "model.gguf"), bool(re.search("gelu|bloom", str(port["config"])))
        save_checkpoint(port, {"change": {}, "declared": {}, "tokens": []}, folder)
        try:
            convert(checkout, Path(folder), gguf, without_draft_layers=True)
            twin = servers.enter_context(
                start_twin_servers(program, gguf, float32_flags, draft_flags, uses_gelu)
            )
        except Exception as error:  # agreement.logits reports it
            raise NotImplementedError(f"loads-tiny-checkpoint: {error!r}") from error
        convert(
            checkout, Path(folder), gguf.with_name("rounded.gguf"), without_draft_layers=True, type="bf16"
        )
        yield twin
