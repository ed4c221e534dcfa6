"""Starts each server with a real model, configured as a careful user would, on one core."""

import json
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from llm_conformance.adapters import ollama
from llm_conformance.adapters.shared.launcher import NAME, running_server
from llm_conformance.adapters.shared.served import LOOPBACK

Server = AbstractContextManager[dict[str, Any]]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MLX_DISABLE_COMPILE": "1"}
# Ollama would otherwise leave out the default system prompt, force a penalty, and cut prompts at 4,096
# tokens.
CHATML_MODELFILE = '''\
FROM ./{name}.gguf
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
SYSTEM """{system}"""
PARAMETER repeat_penalty 1
PARAMETER num_ctx 8192
PARAMETER num_thread 1
PARAMETER num_gpu 0
'''


def llama_server(program: Path, gguf: Path, flags: str) -> Server:
    command = f"--model {NAME}.gguf --alias real --offline --jinja -t 1 --device none --log-disable {flags}"
    return running_server(gguf, [*command.split(), *LOOPBACK], program, ready="/health")


def ollama_server(program: Path, gguf: Path, folder: Path) -> Server:
    """For a ChatML model whose template has a default system prompt."""
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "a"}], tokenize=False
    )
    system = str(prompt).partition("\n")[2].partition("<|im_end|>")[0]
    side_files = {"Modelfile": CHATML_MODELFILE.format(name=NAME, system=system)}
    return running_server(gguf, ["serve"], program, ollama.ENVIRON, side_files, then=["create", NAME])


def python_server(name: str, folder: Path, scratch: Path) -> Server:
    """Serves a float32 copy, since 16-bit arithmetic is very slow on most CPUs."""
    from safetensors.torch import load_file, save_file

    (copy := scratch / "float32").mkdir()
    for file in [*folder.glob("*.json"), *folder.glob("*.txt")]:
        (copy / file.name).write_bytes(file.read_bytes())
    tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((copy / "config.json").read_bytes()) | {"torch_dtype": "float32"}
    (copy / "config.json").write_text(json.dumps(config))
    command = {
        "mlx-lm": ["-m", "mlx_lm", "server", "--model", NAME],
        "transformers": ["-m", "transformers.cli.transformers", "serve", NAME, "--device", "cpu"],
    }[name]
    return running_server(copy, [*command, *LOOPBACK], Path(sys.executable), ONE_THREAD)
