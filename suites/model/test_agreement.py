"""The logits that a runtime computes from a checkpoint."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import ModelConfig, Port, Twin
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.config import only_in_rope_parameters
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES, WINDOW, numpy_twin, read_twin_config
from llm_conformance.fixtures.twins.reference import ReferenceModel, unimplemented_feature
from llm_conformance.harness.api import (
    Check,
    Failure,
    Generated,
    Runtime,
    Sweep,
    rule,
)
from llm_conformance.suites.model.controls import cache_classes
from llm_conformance.suites.model.histories import ORDINARY_IDS, varied_token_ids
from llm_conformance.suites.model.measure import FLOAT32_TOLERANCE
from llm_conformance.suites.model.outputs import next_token_logits_match, report_next_token_mismatch
from llm_conformance.suites.model.ports import PORT_CLAIMS, compare_with_transformers
from llm_conformance.suites.model.wording import describe_logit_error, pluralize

# Runtimes round Gemma's embedding scale and its GELU differently.
GEMMA_TOLERANCE = 5e-3
# Every length up to twice the sliding window, and two at which RoPE's lowest frequencies matter.
PROMPTS_OF_EACH_LENGTH = Sweep(
    lambda: (list(islice(varied_token_ids(), size)) for size in (*range(1, 2 * WINDOW + 2), 50, 200))
)
RANDOM_PROMPTS = Generated(st.lists(st.sampled_from(ORDINARY_IDS), min_size=1, max_size=3 * WINDOW), 8)


@rule("agreement.logits", {"next token": "prompt"} | PORT_CLAIMS, opens=Port)
def test_logits(runtime: Runtime, model: Model, check: Check, open_runtime: Callable[[str], Runtime]) -> None:
    """Every runtime computes the same logits from the same checkpoint. The reference is transformers, and for
    some architectures a float64 forward pass in numpy.
    """
    has_reference = model.model_type in MODEL_TYPES
    has_port = bool(model.architecture) and runtime.provides(Port)
    if check.options.real_weights:
        raise Unsupported("this check uses tiny test models; source.logits compares real weights")
    if not (has_reference or has_port):
        raise Unsupported(
            f"the numpy reference covers only {', '.join(MODEL_TYPES)}"
            + (f"; tiny:{model.model_type} is compared with transformers" if runtime.provides(Port) else "")
        )
    if has_reference:
        with check.part():
            _compare_with_numpy(runtime, model, check)
    if has_port:
        compare_with_transformers(runtime.open(model, Port), check, open_runtime)


def _compare_with_numpy(runtime: Runtime, model: Model, check: Check) -> None:
    if _misreads_rope_parameters(runtime, model):
        check.blocked_by("agreement.config", "the runtime does not read rope_parameters from config.json")
        return
    twin, folder = runtime.open(model, Twin), numpy_twin(model).path
    if feature := unimplemented_feature(read_twin_config(folder)):
        raise Unsupported(f"the numpy reference model does not implement {feature}")
    # The reference is independent of the runtime, so in float32 on a CPU no noise has to be measured.
    is_exact = (check.options.dtype, check.options.device) == ("float32", "cpu")
    tolerance = FLOAT32_TOLERANCE if is_exact else cache_classes(twin, model)[0].tolerance
    if architecture(model.model_type).has_gemma_layer_layout:
        tolerance = max(tolerance, GEMMA_TOLERANCE)
    check.that(
        "next token",
        twin.operations(Twin.uncached),
        _reference_next_logits(folder),
        PROMPTS_OF_EACH_LENGTH,
        RANDOM_PROMPTS,
        relation=partial(next_token_logits_match, tolerance=tolerance),
        show=report_next_token_mismatch,
        explain=_explain_reference_mismatch,
    )


def _misreads_rope_parameters(runtime: Runtime, model: Model) -> bool:
    settings = only_in_rope_parameters(model.config)
    if not (settings and runtime.provides(ModelConfig)):
        return False
    read_setting = runtime.open(model, ModelConfig).operation(ModelConfig.read)
    return any(read_setting(name) not in (None, value) for name, value in settings.items())


@lru_cache(maxsize=16)  # returning the same function lets all runtimes share its cached results
def _reference_next_logits(folder: Path) -> Callable[[list[int]], Any]:
    reference = ReferenceModel(folder)
    return lambda prompt: reference.logits(prompt)[-1:].round(5).tolist()


def _explain_reference_mismatch(failure: Failure) -> str:
    prompt = f"a prompt of {pluralize(len(failure.input), 'token')}"
    if failure.raised:
        return f"A forward pass on {prompt} fails: {failure.raised}"
    return (
        f"On {prompt}, the next-token logits differ from a float64 reference implementation of the same "
        f"checkpoint ({describe_logit_error(failure.reported_values[1]['e'])})."
    )
