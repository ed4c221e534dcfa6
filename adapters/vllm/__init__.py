"""vLLM's server, from its makers' wheel. That has no CPU worker, so `stand_in/` holds one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Context, Load, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched
from llm_conformance.adapters.vllm.parsers import parser_flags

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model

# Its folder is no package, since every module of an adapter is imported, and these import vLLM.
STAND_IN = Path(__file__).parent / "stand_in"
ENVIRON = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": "$STATE",
}

ADAPTER = Adapter(
    "vllm",
    "llm-conformance install vllm  (or give --runtime vllm==VERSION)",
    module="vllm",
    requirements=("vllm", "torch", "transformers"),
    borrows=(client,),
    notes=(
        "vLLM's model worker was a stand-in, which runs the model in transformers on the CPU and picks "
        "greedily. Its routes, templates, tokenizer, scheduler, prefix cache and stop rules were its own.",
    ),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
    # What only its own worker needs: GPU kernels, and codecs that are built for one torch.
    without=(
        *("fastsafetensors", "flashinfer-cubin", "flashinfer-python", "humming-kernels", "instanttensor"),
        *("nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "nvtx", "pynvvideocodec", "quack-kernels"),
        *("tilelang", "tokenspeed-mla", "torchaudio", "torchcodec"),
    ),
)


@provides(roles.Server)
def server_of(model: Model, context: Context, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_folder

    worker = ["--worker-cls", "cpu_worker.Worker", "--no-async-scheduling", "--dtype", "float32"]
    command = ["-m", "without_triton", "serve", NAME, *LOOPBACK, *worker]
    command.append("--enable-prompt-tokens-details")  # or it does not say what came from its cache
    command += ["--block-size", "16"]  # as on a GPU
    side_files = {file.name: file.read_text(encoding="utf-8") for file in sorted(STAND_IN.glob("*.py"))}
    flags, notes = parser_flags(model, context, parsing) if parsing else ([], [])
    return launched(scripted_folder(model), command + flags, *notes, environ=ENVIRON, side_files=side_files)
