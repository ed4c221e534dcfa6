"""vLLM's server, from the official wheel. That wheel has no CPU worker, so `stand_in/` provides one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import GREEDY_ONLY, Adapter, Context, Limit, Load, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched
from llm_conformance.adapters.vllm.parsers import parser_flags

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model

# It is not a package, because every module of an adapter gets imported, and these modules import vLLM.
CPU_WORKER_FOLDER = Path(__file__).parent / "stand_in"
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
    "llm-conformance install vllm  (or pass --runtime vllm==VERSION)",
    module="vllm",
    requirements=("vllm", "torch", "transformers"),
    borrows=(client,),
    notes=(
        "vLLM's model worker was replaced by one that runs the model greedily in transformers on the CPU. "
        "The endpoints, templates, tokenizer, scheduler, prefix cache and stop handling were vLLM's own.",
    ),
    limits=(Limit(GREEDY_ONLY, True, "The replacement worker cannot sample", "adapters/vllm/stand_in"),),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
    # Only vLLM's real worker needs these: GPU kernels, and codecs that are tied to one torch version.
    without=(
        *("fastsafetensors", "flashinfer-cubin", "flashinfer-python", "humming-kernels", "instanttensor"),
        *("nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "nvtx", "pynvvideocodec", "quack-kernels"),
        *("tilelang", "tokenspeed-mla", "torchaudio", "torchcodec"),
    ),
)


@provides(roles.Server)
def provide_server(model: Model, context: Context, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_folder

    worker = ["--worker-cls", "cpu_worker.Worker", "--no-async-scheduling", "--dtype", "float32"]
    command = ["-m", "without_triton", "serve", NAME, *LOOPBACK, *worker]
    command.append("--enable-prompt-tokens-details")  # or it does not report cached_tokens
    command += ["--block-size", "16"]  # as on a GPU
    side_files = {
        file.name: file.read_text(encoding="utf-8") for file in sorted(CPU_WORKER_FOLDER.glob("*.py"))
    }
    flags, notes = parser_flags(model, context, parsing) if parsing else ([], [])
    return launched(
        scripted_folder(model), command + flags, *notes, concurrency=8, environ=ENVIRON, side_files=side_files
    )
