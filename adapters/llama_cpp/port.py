"""Converts a tiny checkpoint that transformers saved with llama.cpp's own converter, and serves it."""

from __future__ import annotations

import importlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.llama_cpp.model import (
    TWIN_FLAGS,
    flags_for_build,
    logprob_rows,
    request_completion,
)
from llm_conformance.adapters.llama_cpp.server import serve
from llm_conformance.adapters.ports import describe_port, port_arguments, save_checkpoint
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.fixtures.twins.tokenizer import VOCAB_SIZE, add_to_gguf, write_tokenizer

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Logits, PortCase
    from llm_conformance.fixtures.model import Model


@provides(roles.Port)
def port_of(model: Model, context: Context, select_all: bool = False) -> Load:
    from llm_conformance.adapters.shared.twins import TWIN_NOTE
    from llm_conformance.fixtures.assets import UserFiles

    if not context.checkout:
        raise Unsupported("llama.cpp's converter is tested only with --llama-cpp-source")
    if not context.call(converter_knows, checkout=context.checkout, model_type=model.model_type):
        raise Unsupported(f"llama.cpp's converter does not support {model.model_type}")
    arguments = port_arguments(model, context, select_all) | {
        "checkout": UserFiles(context.checkout, option="llama_cpp"),
        "program": context.program,
        "flags": TWIN_FLAGS + context.call(flags_for_build, program=context.program)["float32_flags"],
    }
    requirements = ("torch", "transformers", "sentencepiece")
    return Load(describe_port, arguments, (TWIN_NOTE,), memoize=True, requirements=requirements)


def import_converter(checkout: Path) -> Any:
    """It puts the checkout's own `gguf` package on the path."""
    sys.dont_write_bytecode = True  # into the user's checkout
    if str(checkout) not in sys.path:
        sys.path.insert(0, str(checkout))
    return importlib.import_module("convert_hf_to_gguf")


def converter_knows(checkout: Path, model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    converter = import_converter(checkout)
    find = getattr(converter, "get_model_class", converter.ModelBase.from_model_architecture)
    try:
        return bool(find(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)))
    except NotImplementedError:
        return False


def convert(checkout: Path, folder: Path, gguf: Path, without_draft_layers: bool, type: str = "f32") -> None:
    """The converter accepts only published tokenizers, so that one step is replaced.

    Published checkpoints may have layers for multi-token prediction, which transformers does not build.
    `without_draft_layers` acts like --no-mtp, which only some architectures accept.
    """
    converter = import_converter(checkout)
    write = converter.ModelBase.write
    vocab_size = json.loads((folder / "config.json").read_text()).get("vocab_size", VOCAB_SIZE)

    def write_with_tiny_vocabulary(model: Any) -> None:
        model.set_vocab = lambda: add_to_gguf(model.gguf_writer, vocab_size)
        write(model)

    write_tokenizer(folder, vocab_size)
    logging.disable(logging.WARNING)
    command = ["convert_hf_to_gguf.py", str(folder), "--outtype", type, "--outfile", str(gguf)]
    with (
        mock.patch.object(converter.ModelBase, "write", write_with_tiny_vocabulary),
        mock.patch.object(converter.ModelBase, "no_mtp", without_draft_layers, create=True),
        mock.patch("sys.argv", command),
    ):
        converter.main()


@operation(roles.Port.logits, calls="convert_hf_to_gguf.py and llama-server", reads_config=True)
def ported_logits(port: dict[str, Any], case: PortCase) -> Logits:
    """The server gives only the last position, so each prefix is one request."""
    import numpy as np

    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(port, case, folder)
        convert(
            port["checkout"], Path(folder), gguf := Path(folder, "model.gguf"), case["declared"] is not None
        )
        with serve(port["program"], gguf, [*port["flags"], "-np", "1"]) as server:
            prompts = [case["tokens"][: length + 1] for length in range(len(case["tokens"]))]
            replies = [request_completion(server, prompt, 1, cache_prompt=False) for prompt in prompts]
    return np.array([logprob_rows(reply)[0] for reply in replies], np.float32)
