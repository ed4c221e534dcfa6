"""The repro script for a difference between mlx-lm's port of an architecture and transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters.mlx_lm import port
from llm_conformance.adapters.mlx_lm.templates import START
from llm_conformance.adapters.port_scripts import COMPARISON, saved_checkpoint
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.roles import PORT_CLAIM_LABELS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from llm_conformance.adapters.shared.templates import Lines


@template(port.ported_logits, claims=PORT_CLAIM_LABELS)
def port_script(case: FailedCase) -> Iterator[Lines]:
    lines = ["from mlx_lm.utils import load_model", *START, *saved_checkpoint(case)]
    yield [
        *lines,
        "ported, _ = load_model(folder)",
        f"ids = {case.input['tokens']}",
        "actual = torch.tensor(ported(mx.array([ids]))[0].tolist()).log_softmax(-1)",
        *COMPARISON,
    ]
