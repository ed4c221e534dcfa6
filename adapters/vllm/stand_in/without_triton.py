"""Runs the `vllm` command without triton-cpu. vLLM requires that on x86, for kernels that we never run."""

from vllm import envs
from vllm.entrypoints.cli.main import main
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
# Otherwise three more processes would each import vLLM, which takes most of the time to start.
envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
registry._run_in_subprocess = lambda function: function()

if __name__ == "__main__":
    main()
