"""Templates for short repro scripts, which call torchtune directly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.port_scripts import COMPARISON, saved_checkpoint
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.roles import PORT_CLAIM_LABELS
from llm_conformance.adapters.shared import templates as shared
from llm_conformance.adapters.shared.templates import Lines, call, keywords
from llm_conformance.adapters.torchtune import cache, generation, model, port
from llm_conformance.adapters.torchtune.tiny_model import builder_arguments

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping


def _build(case: FailedCase, builder: Mapping[str, Any]) -> Lines:
    family, settings = builder["family"], builder["settings"]
    return [
        "import torch",
        f"from torchtune.models.{family} import {family}",
        f"model = {family}({keywords(case, settings)})",
        "model.eval().requires_grad_(False)",
    ]


@template(cache.cached, claims=["one pass", "split"])
def repro_script_for_forward_passes(case: FailedCase) -> Iterator[Lines]:
    if case.options["cache"] != "default":
        return
    [tokens], new = shared.last_pass(shared.cache_steps(case))
    capacity, start = len(tokens) + 3, 0
    lines = [f"ids = torch.tensor([{tokens}])"]
    if not case.raised:
        lines.append(f"expected = model(ids)[:, -{new}:]  # before the model has caches")
    lines += [
        f"model.setup_caches(1, torch.float32, decoder_max_seq_len={capacity})",
        f"mask = torch.ones(1, {capacity}, {capacity}, dtype=torch.bool).tril()",
    ]
    for chunk in case.input:
        end = start + len(chunk)
        arguments = f"mask=mask[:, {start}:{end}], input_pos=torch.arange({start}, {end})[None]"
        lines.append(f"{'actual = ' if end == len(tokens) else ''}model(ids[:, {start}:{end}], {arguments})")
        start = end
    noise = [
        f"for weight in model.parameters():  {shared.NOISE_COMMENT}",
        "    weight += 0.1 * torch.randn_like(weight)",
    ]
    for weights, seed in shared.weights_and_seeds(case, [noise]):
        yield [
            f"torch.manual_seed({seed})",
            *_build(case, case.load.arguments),
            *weights,
            "",
            *shared.compare_logits(case, "torch", lines, []),
        ]


def _load_checkpoint(case: FailedCase, builder: Mapping[str, Any], folder: str) -> Lines:
    module, converter = case.load.arguments["converter"].split(":")
    sizes = [
        case.literal(builder["settings"][name])
        for name in ("num_heads", "num_kv_heads", "embed_dim", "head_dim")
        if name in builder["settings"]
    ]
    saved = f'load_file({folder} / "model.safetensors")'
    return [
        "from safetensors.torch import load_file",
        f"from {module} import {converter}",
        *_build(case, builder),
        f"weights = {call(converter, saved, *sizes)}",
        'weights.setdefault("output.weight", weights["tok_embeddings.weight"])  # A tied head is not stored.',
        "model.load_state_dict({name: weights[name] for name in model.state_dict()})",
        "",
    ]


@template(model.uncached, claims=["next token"])
def repro_script_for_next_token_logits(case: FailedCase) -> Iterator[Lines]:
    yield [
        "from pathlib import Path",
        *_load_checkpoint(case, case.load.arguments, case.folder),
        *shared.compare_with_reference_model(
            case, f"model(torch.tensor([{case.input}]))[0, -1].log_softmax(-1)"
        ),
    ]


@template(port.ported_logits, claims=PORT_CLAIM_LABELS)
def repro_script_for_port(case: FailedCase) -> Iterator[Lines]:
    yield [
        *saved_checkpoint(case, reads_config=False),
        *_load_checkpoint(case, builder_arguments(case.load.arguments["config"]), "folder"),
        f"ids = {case.input['tokens']}",
        "actual = model(torch.tensor([ids]))[0].log_softmax(-1)",
        *COMPARISON,
    ]


@template(generation.sampled_generate, claims=["penalties"], try_in_worker=False)
def repro_script_for_input_only_id(case: FailedCase) -> Iterator[Lines]:
    embedding_rows, head_rows = case.load.arguments["embedding_rows"], case.load.arguments["head_rows"]
    sizes = "num_layers=1, num_heads=2, num_kv_heads=2, embed_dim=16, max_seq_len=64"
    options = [
        f"{name}=torch.Generator().manual_seed({seed})" for name, seed in case.input["options"].items()
    ]
    yield [
        "import torch",
        "from torchtune.generation import generate",
        "from torchtune.models.llama3 import llama3",
        "from torchtune.modules.model_fusion import FusionEmbedding",
        "torch.manual_seed(0)",
        f"model = llama3({head_rows}, {sizes})",
        f"model.tok_embeddings = FusionEmbedding({head_rows}, {embedding_rows - head_rows}, 16)",
        "model.eval()",
        "",
        f"ids = torch.tensor([{case.input['prompt']}])",
        f"tokens, logits = {call('generate', 'model, ids, max_generated_tokens=3', *options)}",
        "actual = (~torch.isclose(logits[0, -3], model(ids)[0, -1], atol=1e-4)).nonzero().flatten().tolist()",
        *shared.compare_changed_logits(case),
    ]
