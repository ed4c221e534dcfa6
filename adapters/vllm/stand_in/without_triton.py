"""Runs the `vllm` command without triton-cpu. vLLM requires that on x86, for kernels that we never run."""

from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)

if __name__ == "__main__":
    main()
