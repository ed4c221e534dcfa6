"""Apple's mlx-lm. On Linux it runs on mlx's CPU backend."""

from pathlib import Path

from llm_conformance.adapters import ports
from llm_conformance.adapters.protocol import STREAM_TRIMS, Adapter, Limit
from llm_conformance.adapters.shared import client

ADAPTER = Adapter(
    "mlx-lm",
    "pip install mlx-lm  (on Linux also 'mlx[cpu]')",
    module="mlx_lm",
    requirements=("mlx-lm", "mlx", "transformers", "tokenizers"),
    environ={"MLX_DISABLE_COMPILE": "1"},  # on a CPU, compiling needs a C++ compiler and takes seconds
    borrows=(client, ports),
    gaps=Path(__file__).with_name("gaps.toml"),
    limits=(
        Limit(
            STREAM_TRIMS,
            True,
            "mlx-lm's streaming detokenizers drop a leading space",
            "mlx_lm/tokenizer_utils.py",
        ),
    ),
)
