"""The repro script for a difference between llama.cpp's port of an architecture and transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters.llama_cpp import port
from llm_conformance.adapters.port_scripts import COMPARISON, saved_checkpoint
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.roles import PORT_CLAIM_LABELS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from llm_conformance.adapters.shared.templates import Lines

CONVERSION = """\
import importlib
import logging
import sys
def write_with_any_vocabulary(self):  # The converter accepts only published tokenizers.
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_token_list([f"t{id}" for id in range(config.vocab_size)])
    self.gguf_writer.add_token_merges(["t 0"])
    self.set_vocab = lambda: None
    write(self)

sys.path.insert(0, sys.argv[1])
converter = importlib.import_module("convert_hf_to_gguf")
write, converter.ModelBase.write = converter.ModelBase.write, write_with_any_vocabulary
logging.disable(logging.WARNING)
sys.argv = ["convert", str(folder), "--outtype", "f32", "--outfile", f"{folder}/model.gguf"]"""
WITHOUT_DRAFT_LAYERS = (
    "converter.ModelBase.no_mtp = True  # transformers builds no multi-token prediction layers."
)
SERVER = """\
import atexit
import json
import os
import socket
import subprocess
import time
from urllib.request import ProxyHandler, build_opener
with socket.create_server(("127.0.0.1", 0)) as free:
    port = str(free.getsockname()[1])
program = os.environ.get("LLAMA_SERVER", "llama-server")
server = subprocess.Popen([program, "-m", "model.gguf", "--port", port, *flags], cwd=folder)
atexit.register(server.kill)
opener = build_opener(ProxyHandler({}))

def logprobs_after(prompt):
    request = {"prompt": prompt, "n_predict": 1, "n_probs": 1000, "ignore_eos": True, "cache_prompt": False}
    while server.poll() is None:
        try:
            reply = opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(request).encode())
            [step] = json.load(reply)["completion_probabilities"]
            return [each["logprob"] for each in sorted(step["top_logprobs"], key=lambda each: each["id"])]
        except OSError as error:
            if getattr(error, "code", 503) != 503:  # 503: still loading
                raise
            time.sleep(0.1)
    sys.exit(f"expected: log probabilities\\nactual:   the server exited with status {server.returncode}")
"""


@template(port.ported_logits, claims=PORT_CLAIM_LABELS, try_in_worker=False)
def port_script(case: FailedCase) -> Iterator[Lines]:
    flags = ["--host", "127.0.0.1", "--device", "none", "--log-verbosity", "1", *case.load.arguments["flags"]]
    yield [
        *saved_checkpoint(case),
        *CONVERSION.split("\n"),
        *([] if case.input["declared"] is None else [WITHOUT_DRAFT_LAYERS]),
        "converter.main()",
        "",
        f"flags = {case.literal(' '.join(flags))}.split()",
        *SERVER.split("\n"),
        f"ids = {case.input['tokens']}",
        "actual = torch.tensor([logprobs_after(ids[: length + 1]) for length in range(len(ids))])",
        *COMPARISON,
    ]
