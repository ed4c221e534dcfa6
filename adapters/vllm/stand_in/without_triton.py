"""The `vllm` command. On x86 it asks for triton-cpu, for kernels that the stand-in worker does not run."""

from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)

if __name__ == "__main__":
    main()
