"""Templates for short repro scripts, which call mlx-lm directly."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.mlx_lm import cache, decoding, generation, model
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.shared import templates as shared
from llm_conformance.adapters.shared.sessions import reusable_prefix_length
from llm_conformance.adapters.shared.templates import Lines, call, keywords

if TYPE_CHECKING:
    from collections.abc import Iterator

START = [
    "import mlx.core as mx",
    "mx.set_default_device(mx.cpu)",
    "mx.disable_compile()  # On a CPU, compiling needs a C++ compiler.",
]
NEW_CACHE = "from mlx_lm.models.cache import make_prompt_cache"
GENERATE_STEP = "from mlx_lm.generate import generate_step"


def describe_model(folder: Path) -> dict[str, Any]:
    """Runs in the worker."""
    from mlx_lm.utils import _get_classes

    saved = json.loads(Path(folder, "config.json").read_bytes())
    model_class, arguments_class = _get_classes(saved)
    return {
        "module": model_class.__module__,
        "config": shared.without_defaults(saved, arguments_class.from_dict),
    }


def _from_checkpoint(case: FailedCase) -> Lines:
    imports = ["from pathlib import Path", "from mlx_lm.utils import load_model"]
    return [*imports, *START, f"model, _ = load_model({case.folder})", ""]


def _with_each_model(case: FailedCase, body: Lines) -> Iterator[Lines]:
    described = case.call(describe_model, folder=case.load.arguments["folder"])
    noise = f"model.apply(lambda w: w + 0.1 * mx.random.normal(w.shape))  {shared.NOISE_COMMENT}"
    for weights, seed in shared.weights_and_seeds(case, [[noise]]):
        yield [
            f"from {described['module']} import Model, ModelArgs",
            *START,
            f"mx.random.seed({seed})",
            f"config = dict({keywords(case, described['config'])})",
            "model = Model(ModelArgs.from_dict(config))",
            *weights,
            "model.eval()",
            "",
            *body,
        ]
    if case.load.function is model.load_model:
        yield _from_checkpoint(case) + body


def _trim(count: int) -> Lines:
    return [
        "import sys",
        "from mlx_lm.models.cache import trim_prompt_cache",
        f"if trim_prompt_cache(cache, {count}) != {count}:  # A cache may refuse to be trimmed.",
        "    sys.exit(0)",
    ]


def _new_cache(name: str, kind: str) -> Lines:
    size = f"max_kv_size={cache.MAX_KV_SIZE}" if kind == "max_kv_size" else ""
    lines = [NEW_CACHE, f"{name} = {call('make_prompt_cache', 'model', size)}"]
    if kind == "8-bit":
        quantized = 'layer.to_quantized(group_size=32, bits=8) if hasattr(layer, "to_quantized") else layer'
        lines.append(f"{name} = [{quantized} for layer in {name}]")
    return lines


def _merge(rows: list[list[list[int]]], kind: str, into_batch: bool) -> Lines:
    """Prefills a cache with the chunks of each row, and merges these."""
    lines, names = [], [f"row{index}" for index in range(len(rows))]
    for name, chunks in zip(names, rows, strict=True):
        lines += _new_cache(name, kind) + [f"model(mx.array([{chunk}]), cache={name})" for chunk in chunks]
    merged = f"[layers[0].merge(list(layers)) for layers in zip({', '.join(names)})]"
    if into_batch:
        return [*lines, f"for layer, new in zip(cache, {merged}):", "    layer.extend(new)"]
    return [*lines, f"cache = {merged}"]


@template(
    cache.cached,
    cache.history,
    cache.batch_history,
    claims=["one pass", "quantized pass", "split", "history", "rows"],
)
def repro_script_for_forward_passes(case: FailedCase) -> Iterator[Lines]:
    if not shared.ends_with_comparable_pass(case, steps := shared.cache_steps(case)):
        return
    kind, lines, saves = case.options["cache"], [], 0
    if case.operation is not cache.batch_history:
        lines += _new_cache("cache", kind)
    elif steps[0][0] == "extend":
        lines += _merge([[] for _ in steps[0][1]], kind, into_batch=False)
    for index, (step, value) in enumerate(steps):
        target = "" if steps[index + 1 :] else "actual = "
        if step == "extend":
            lines.append(f"{target}model(mx.array({value}), cache=cache)")
        elif step == "extract":
            lines.append(
                f"{target}model(mx.array([{value[1]}]), cache=[layer.extract({value[0]}) for layer in cache])"
            )
        elif step == "merge":
            lines += _merge(value, kind, into_batch=index > 0)
        elif step == "select":
            lines += ["for layer in cache:", f"    layer.filter({value})"]
        elif step == "trim":
            lines += _trim(value)
        elif step == "save":
            lines += [] if saves else ["import tempfile", "folder = tempfile.TemporaryDirectory()"]
            saves += 1
            lines.append("from mlx_lm.models.cache import save_prompt_cache")
            lines.append(f'save_prompt_cache(f"{{folder.name}}/{saves}.safetensors", cache)')
        elif step == "load":
            lines.append("from mlx_lm.models.cache import load_prompt_cache")
            lines.append(f'cache = load_prompt_cache(f"{{folder.name}}/{saves}.safetensors")')
        else:
            lines += shared.fork_lines(step, value)

    rows, new = shared.last_pass(steps)
    reference, passes = [], []
    for index, row in enumerate(rows):
        empty = f"empty{index}" if "cache" in case.oracle_options else ""
        reference += _new_cache(empty, kind) if empty else []
        passes.append(call("model", f"mx.array([{row}])", empty and f"cache={empty}") + f"[:, -{new}:]")
    reference.append(
        f"expected = mx.concatenate([{', '.join(passes)}])" if passes[1:] else f"expected = {passes[0]}"
    )
    yield from _with_each_model(case, shared.compare_logits(case, "mx", lines, reference))


def _generate(case: FailedCase, ids: object, *arguments: str) -> str:
    return call(
        "generate_step", f"mx.array({ids})", "model", f"max_tokens={case.input['generate']}", *arguments
    )


def _logprobs(steps: str) -> str:
    return f"mx.stack([logprobs for token, logprobs in {steps}])"


@template(generation.batch_generator, claims=["batch"])
def repro_script_for_padded_generation(case: FailedCase) -> Iterator[Lines]:
    row, options = shared.wrong_output(case), case.input["options"]
    settings = keywords(case, {"max_tokens": case.input["generate"], **options})
    lines = [
        "from mlx_lm.generate import BatchGenerator",
        f"generator = BatchGenerator(model, {settings})",
        f"uids = generator.insert({case.input['prompts']})",
        "responses = sum(iter(generator.next_generated, []), [])",
        f"actual = mx.stack([response.logprobs for response in responses if response.uid == uids[{row}]])",
    ]
    step_size = keywords(case, {name: options[name] for name in options if name == "prefill_step_size"})
    alone = [GENERATE_STEP, f"expected = {_logprobs(_generate(case, case.input['prompts'][row], step_size))}"]
    yield from _with_each_model(case, shared.compare_logits(case, "mx", lines, alone))


@template(generation.prompt_cache, claims=["reuse"])
def repro_script_for_reused_cache(case: FailedCase) -> Iterator[Lines]:
    outputs, lines, cached = shared.session_outputs(case), [GENERATE_STEP], list[Any]()
    for output in outputs:
        if not (reused := reusable_prefix_length(cached, output["prompt"])):
            lines += _new_cache("cache", "default")
        elif reused < len(cached):
            lines += _trim(len(cached) - reused)
        rest = shared.ids_source(output["prompt"][reused:], outputs)
        steps = _generate(case, rest, "prompt_cache=cache", keywords(case, case.input["options"]))
        if output is outputs[-1]:
            lines.append(f"actual = {_logprobs(steps)}")
        else:
            lines.append(f"{output['name']} = [token for token, logprobs in {steps}]")
        cached = output["prompt"] + output["tokens"]
    cold = f"expected = {_logprobs(_generate(case, shared.ids_source(outputs[-1]['prompt'], outputs)))}"
    yield from _with_each_model(case, shared.compare_logits(case, "mx", lines, [cold]))


@template(decoding.stream_generate, claims=["steps"])
def repro_script_for_generation_steps(case: FailedCase) -> Iterator[Lines]:
    options, prompt = dict(case.input["options"]), case.input["prompts"][shared.wrong_output(case)]
    drafts, penalty = options.pop("draft_model", None), options.pop("repetition_penalty", None)
    if "top_k" in options or (penalty and not drafts) or ("kv_bits" in options and not case.raised):
        return
    settings, lines, processors = keywords(case, decoding.with_quantization_defaults(options)), [], ""
    if penalty:
        processors = "logits_processors=penalty"
        lines.append("from mlx_lm.sample_utils import make_logits_processors")
        lines.append(
            f"penalty = make_logits_processors(repetition_penalty={penalty}, repetition_context_size=4096)"
        )
    if drafts:
        limit = f"max_tokens={case.input['generate']}"
        steps = call(
            "speculative_generate_step", f"mx.array({prompt})", "model, draft", limit, processors, settings
        )
        lines += [
            "import copy",
            "from mlx_lm.generate import speculative_generate_step",
            "draft = copy.deepcopy(model).apply(lambda weight: mx.round(weight * 8) / 8)  # often wrong",
            f"steps = {steps}",
            "actual = mx.stack([logprobs for token, logprobs, from_draft in steps])",
        ]
        reference = [GENERATE_STEP, f"expected = {_logprobs(_generate(case, prompt, processors))}"]
    else:
        lines += [GENERATE_STEP, f"actual = {_logprobs(_generate(case, prompt, settings))}"]
        reference = [
            f"logits = model(mx.array([{prompt} + actual.argmax(-1).tolist()[:-1]]))[0, {len(prompt) - 1}:]",
            "expected = logits - mx.logsumexp(logits, -1, keepdims=True)",
        ]
    yield from _with_each_model(case, shared.compare_logits(case, "mx", lines, reference))


@template(decoding.stream_generate, claims=["option applies"])
def repro_script_for_ignored_cache_option(case: FailedCase) -> Iterator[Lines]:
    options = decoding.with_quantization_defaults(case.input["options"])
    prompt = case.input["prompts"][0]
    if case.raised or "draft_model" in options:
        return
    if "kv_bits" in options:
        lines = [
            GENERATE_STEP,
            f"plain = {_generate(case, prompt)}",
            f"quantized = {_generate(case, prompt, keywords(case, options))}",
            "actual = [mx.abs(a - b).max().item() for (_, a), (_, b) in zip(list(plain), quantized)]",
            'print("expected: quantizing the cache changes the log probabilities a little")',
            'print("actual:   the largest change at each step is", actual)',
            "sys.exit(0 if any(actual) else 1)",
        ]
    elif size := options.get("max_kv_size"):
        lines = [
            NEW_CACHE,
            f"cache = make_prompt_cache(model, max_kv_size={size})  # as generate_step does",
            'actual = [getattr(layer, "max_size", None) for layer in cache]',
            f'print("expected: a cache layer whose max_size is {size}")',
            'print("actual:  ", actual, "in", [type(layer).__name__ for layer in cache])',
            f"sys.exit(0 if {size} in actual else 1)",
        ]
    else:
        return
    yield from _with_each_model(case, ["import sys", *lines])


@template(model.uncached, claims=["next token"])
def repro_script_for_next_token_logits(case: FailedCase) -> Iterator[Lines]:
    logits = f"logits = model(mx.array([{case.input}]))[0, -1]"
    yield [
        *_from_checkpoint(case),
        logits,
        *shared.compare_with_reference_model(case, "nn.log_softmax(logits)"),
        "import mlx.nn as nn",
    ]


@template(generation.logits_processors, claims=["penalties"], try_in_worker=False)
def repro_script_for_input_only_id(case: FailedCase) -> Iterator[Lines]:
    yield [
        "import numpy as np",
        "from mlx_lm.sample_utils import make_logits_processors",
        *START,
        "# A write past the end of a row shows in the next row. This many rows get their own memory pages.",
        f"logits = np.ones((80, {case.load.arguments['head_rows']}), np.float32)",
        f"[processor] = make_logits_processors({keywords(case, case.input['options'])})",
        f"changed = processor(mx.array({case.input['prompt']}), mx.array(logits))",
        "actual = (np.array(changed) != logits).any(axis=0).nonzero()[0].tolist()",
        "",
        *shared.compare_changed_logits(case),
    ]
