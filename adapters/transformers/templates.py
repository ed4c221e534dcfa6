"""Templates for short repro scripts, which call transformers directly."""

from __future__ import annotations

import json
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.shared import templates as shared
from llm_conformance.adapters.shared.sessions import reusable_prefix_length
from llm_conformance.adapters.shared.templates import Lines, call, keywords
from llm_conformance.adapters.transformers import cache, decoding, generation, model, stopping

if TYPE_CHECKING:
    from collections.abc import Iterator

# The options that go to `generate` as they are, and leave its logits comparable with an uncached pass.
PLAIN_OPTIONS = {
    "cache_implementation",
    "num_beams",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "use_cache",
}
EACH_WEIGHT = f"for weight in model.parameters():  {shared.NOISE_COMMENT}"
# The second is longer, but it is what `load_random_model` does.
WEIGHT_CHANGES = [
    [EACH_WEIGHT, "    weight += 0.1 * torch.randn_like(weight)"],
    [
        EACH_WEIGHT,
        "    if weight.ndim > 1:",
        "        weight.normal_(0, weight.shape[-1] ** -0.5)",
        "    else:",
        "        weight += 0.1 * torch.randn_like(weight)",
    ],
]
ROW_METHODS = {
    "reorder": "cache.reorder_cache(torch.tensor({}))",
    "select": "cache.batch_select_indices(torch.tensor({}))",
    "repeat": "cache.batch_repeat_interleave({})",
    "reset": "cache.reset()",
}


def describe_model(folder: Path) -> dict[str, Any]:
    """Runs in the worker."""
    return _describe_config(Path(folder, "config.json").read_bytes())


@lru_cache(maxsize=1)
def _describe_config(saved: bytes) -> dict[str, Any]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.generation import GenerateDecoderOnlyOutput

    config = shared.without_defaults(
        json.loads(saved), lambda config: AutoConfig.for_model(**config).to_dict()
    )
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), trust_remote_code=False)
    return {
        "config": config,
        "cache_argument": cache.cache_argument_of(empty),
        "generate_argument": "cache"
        if "cache" in GenerateDecoderOnlyOutput.__annotations__
        else "past_key_values",
        "needs_position_ids": generation.needs_position_ids(empty),
        "pad_id": generation.pad_id_of(empty),
    }


def _model_description(case: FailedCase) -> dict[str, Any]:
    return case.call(describe_model, folder=case.load.arguments["folder"])


def _from_checkpoint(case: FailedCase, settings: str = "") -> Lines:
    load = call("AutoModelForCausalLM.from_pretrained", case.folder, settings)
    imports = ["from pathlib import Path", "import torch", "from transformers import AutoModelForCausalLM"]
    return [*imports, f"model = {load}.requires_grad_(False)", ""]


def _with_each_model(case: FailedCase, body: Lines, settings: str = "") -> Iterator[Lines]:
    config = dict(_model_description(case)["config"])
    model_type = case.literal(config.pop("model_type"))
    build = call("AutoModelForCausalLM.from_config", "config", settings)
    for weights, seed in shared.weights_and_seeds(case, WEIGHT_CHANGES):
        yield [
            "import torch",
            "from transformers import AutoConfig, AutoModelForCausalLM",
            f"torch.manual_seed({seed})",
            f"config = {call('AutoConfig.for_model', model_type, keywords(case, config))}",
            f"model = {build}.eval().requires_grad_(False)",
            *weights,
            "",
            *body,
        ]
    if case.load.function is model.load_model:
        yield _from_checkpoint(case, settings) + body


def _crop(count: int) -> Lines:
    refusal = ["except RuntimeError:  # A cache may refuse to be cropped.", "    sys.exit(0)"]
    return ["import sys", "try:", f"    cache.crop(-{count})", *refusal]


def _new_cache(kind: str, argument: str, rows: int, length: int) -> Lines:
    """No lines for the default cache, which the model creates."""
    if kind == "static":
        return [
            "from transformers import StaticCache",
            f"cache = StaticCache(model.config, max_cache_len={length})",
        ]
    if kind == "fp8":
        ids = cache.FP8_WARM_UP_IDS
        warm_up = f"torch.arange({ids[0]}, {ids[-1] + 1}).repeat({rows}, 1)"
        return [
            "from transformers import QuantizedCache",
            'cache = QuantizedCache("fp8", model.config)',
            f"model({warm_up}, {argument}=cache)  # The first pass sets the scale.",
        ]
    return []


@template(
    cache.cached,
    cache.history,
    cache.rollback,
    cache.batch_history,
    claims=["one pass", "quantized pass", "split", "history", "rollback", "rows"],
)
def repro_script_for_forward_passes(case: FailedCase) -> Iterator[Lines]:
    if not shared.ends_with_comparable_pass(case, steps := shared.cache_steps(case)):
        return
    kind, argument = case.options.get("cache", "default"), _model_description(case)["cache_argument"]
    records = case.operation is cache.rollback
    length = sum(len(value[0]) for step, value in steps if step == "extend")
    capacity = length + 3 if case.operation is cache.cached else length

    def forward(rows: list[list[int]], has_cache: bool, positions: str = "") -> str:
        given = f"{argument}=cache" if has_cache else ""
        return call("model", f"torch.tensor({rows})", given, positions, "use_cache=True")

    lines, start = _new_cache(kind, argument, len(steps[0][1]), capacity), 0
    for index, (step, value) in enumerate(steps):
        if step == "extend":
            end = start + len(value[0])
            positions = f"position_ids=torch.arange({start}, {end})[None]" if kind == "positioned" else ""
            output, start = forward(value, bool(lines), positions), end
            if records and index:
                lines.append(f"cache.activate_past_recording(recurrent_states_to_keep={len(value[0]) - 1})")
            lines.append(
                f"cache = {output}.{argument}" if steps[index + 1 :] else f"actual = {output}.logits"
            )
            if records and index and steps[index + 1 :] and steps[index + 1][0] != "trim":
                lines.append("cache.crop(0)")
        elif step == "trim":
            lines += [f"cache.crop(-{value})"] if records else _crop(value)
        elif step in ("fork", "switch"):
            lines += shared.fork_lines(step, value)
        else:
            lines.append(ROW_METHODS[step].format(value))

    rows, new = shared.last_pass(steps)
    if "cache" in case.oracle_options:
        reference = _new_cache(kind, argument, len(rows), len(rows[0]) + 3)
        reference.append(f"expected = {forward(rows, bool(reference))}.logits[:, -{new}:]")
    else:
        reference = [f"expected = model(torch.tensor({rows}), use_cache=False).logits[:, -{new}:]"]
    yield from _with_each_model(case, shared.compare_logits(case, "torch", lines, reference))


def _generation_config(case: FailedCase, **options: Any) -> Lines:
    """Replaces the model's own, so decoding is greedy and has no stop token."""
    settings = {
        "max_new_tokens": case.input["generate"],
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    return [
        "from transformers import GenerationConfig",
        f"model.generation_config = GenerationConfig({keywords(case, settings | options)})",
    ]


def _generate(ids: object, *arguments: str) -> str:
    return call("model.generate", f"torch.tensor({ids})", *arguments)


@template(generation.left_padded_generate, decoding.generate, claims=["one prompt", "steps"])
def repro_script_for_generation_steps(case: FailedCase) -> Iterator[Lines]:
    prompts, options = case.input["prompts"], case.input["options"]
    if options.keys() - PLAIN_OPTIONS or options.get("cache_implementation") == "quantized":
        return
    if beams := options.get("num_beams"):
        lines = _generation_config(case, output_logits=True, num_return_sequences=beams, **options)
        steps = (
            f"[output.beam_indices, torch.arange({case.input['generate']})]  # from each step's parent beam"
        )
        lines += [f"output = {_generate(prompts)}", f"actual = torch.stack(output.logits, 1){steps}"]
    else:
        lines = _generation_config(case)
        lines += [
            f"output = {_generate(prompts, keywords(case, options))}",
            "actual = torch.stack(output.scores, 1)",
        ]
    reference = f"model(output.sequences[:, :-1], use_cache=False).logits[:, -{case.input['generate']}:]"
    yield from _with_each_model(
        case, shared.compare_logits(case, "torch", lines, [f"expected = {reference}"])
    )


@template(generation.left_padded_generate, claims=["batch"])
def repro_script_for_padded_generation(case: FailedCase) -> Iterator[Lines]:
    pad_id, row = _model_description(case)["pad_id"], shared.wrong_output(case)
    ids, mask = generation.pad_batch(pad_id, case.input)
    options = {name: value for name, value in case.input["options"].items() if name in PLAIN_OPTIONS}
    given_mask = "" if "attention_mask" in case.input["options"] else f"attention_mask=torch.tensor({mask})"
    lines = _generation_config(case, pad_token_id=pad_id)
    if not case.raised:  # it runs first, as in the property, because a call may leave state in the model
        lines.append(f"alone = {_generate([case.input['prompts'][row]], keywords(case, options))}")
    lines += [
        f"batch = {_generate(ids, given_mask, keywords(case, options))}",
        f"actual = torch.stack(batch.scores, 1)[{row}]",
    ]
    reference = ["expected = torch.stack(alone.scores, 1)[0]"]
    yield from _with_each_model(case, shared.compare_logits(case, "torch", lines, reference))


@template(generation.padded_forward, claims=["batch"])
def repro_script_for_padded_pass(case: FailedCase) -> Iterator[Lines]:
    described, row, options = _model_description(case), shared.wrong_output(case), case.input["options"]
    ids, mask = generation.pad_batch(described["pad_id"], case.input, left="padding_side" in options)
    positions = "position_ids=(mask.cumsum(1) - 1).clamp(min=0)" if described["needs_position_ids"] else ""
    lines = [
        f"ids = torch.tensor({ids})",
        f"mask = torch.tensor({mask})",
        f"logits = {call('model', 'ids', 'attention_mask=mask', positions, 'use_cache=False')}.logits",
        f"actual = logits[{row}, mask[{row}] == 1]",
    ]
    alone = f"expected = model(torch.tensor([{case.input['prompts'][row]}]), use_cache=False).logits[0]"
    attention = 'attn_implementation="eager"' if "attn_implementation" in options else ""
    yield from _with_each_model(case, shared.compare_logits(case, "torch", lines, [alone]), attention)


@template(generation.warm_generate, claims=["reuse", "reused tokens", "hit", "option applies"])
def repro_script_for_reused_cache(case: FailedCase) -> Iterator[Lines]:
    if case.claim in ("hit", "option applies") and not case.raised:
        return
    counts_tokens = case.claim == "reused tokens" and not case.raised
    options = keywords(case, case.input["options"]).replace('"itself"', "model")
    argument, outputs = _model_description(case)["generate_argument"], shared.session_outputs(case)
    lines, cached = _generation_config(case, **case.input["sampling"]), list[Any]()
    for output in outputs:
        prompt = shared.ids_source(output["prompt"], outputs)
        if reused := reusable_prefix_length(cached, output["prompt"]):
            lines.append(f"cache = output.{argument}")
            lines += _crop(len(cached) - reused) if reused < len(cached) else []
        if counts_tokens and output is outputs[-1]:
            hook = "lambda module, inputs, output: fed.append(inputs[0].numel())"
            lines += ["fed = []", f"model.get_input_embeddings().register_forward_hook({hook})"]
        lines.append(f"output = {_generate(f'[{prompt}]', f'{argument}=cache' if reused else '', options)}")
        if shared.is_used_in_a_later_prompt(output, outputs):
            lines.append(f"{output['name']} = output.sequences[0, {len(output['prompt'])}:].tolist()")
        cached = output["prompt"] + output["tokens"][:-1]
    if counts_tokens:
        lines += [f"actual = max({len(cached)} - sum(fed), 0)", ""]
        lines += shared.compare_reused_tokens(case, len(outputs[-1]["prompt"]))
    else:
        cold = f"expected = torch.cat({_generate(f'[{prompt}]')}.scores)"
        lines = shared.compare_logits(case, "torch", [*lines, "actual = torch.cat(output.scores)"], [cold])
    yield from _with_each_model(case, lines)


@template(decoding.continuous_batching, claims=["running batch"])
def repro_script_for_continuous_batch(case: FailedCase) -> Iterator[Lines]:
    rows = case.input["rows"]
    if not case.raised or any(row.get("joins") for row in rows):
        return
    sizes = decoding.CONTINUOUS_BATCH_SIZES | case.input["options"] | {"auto_switch_to_flash": False}
    count = max(row["generate"] for row in rows)
    lines = [
        "from transformers import ContinuousBatchingConfig, GenerationConfig",
        f"greedy = GenerationConfig(max_new_tokens={count}, do_sample=False, eos_token_id=-1)",
        f"batching = ContinuousBatchingConfig({keywords(case, sizes)})",
        f"results = model.generate_batch({[row['prompt'] for row in rows]}, greedy, batching, warmup=False)",
        "for result in results.values():",
        "    if result.error:",
        "        raise RuntimeError(result.error)",
        '    print("tokens:", result.generated_tokens)',
        f"assert len(results) == {len(rows)}",
    ]
    yield from _with_each_model(case, lines)


@template(stopping.forced_generate, claims=["stop tokens"])
def repro_script_for_stop_tokens(case: FailedCase) -> Iterator[Lines]:
    [row, *others], options = case.input["rows"], case.input["options"]
    if others or options.keys() - PLAIN_OPTIONS:
        return
    start, stops = len(row["prompt"]), [id for [id] in row["stops"]]
    settings = {"max_new_tokens": row["limit"], "eos_token_id": stops, **options}
    lines = [
        "from transformers import GenerationConfig",
        f"model.generation_config = GenerationConfig({keywords(case, settings)})",
        f"forced = torch.tensor({row['prompt'] + row['says']})  # The last id repeats.",
        "def force(ids, scores):",
        "    return torch.full_like(scores, -100).index_fill(1, forced[: ids.shape[1] + 1][-1], 0)",
        f"actual = {_generate([row['prompt']], 'logits_processor=[force]')}[0, {start}:].tolist()",
        "",
        f"expected = {case.expected[0]['tokens']}",
        'print("expected:", expected)',
        'print("actual:  ", actual)',
        "import sys",
        "sys.exit(0 if actual == expected else 1)",
    ]
    yield from _with_each_model(case, lines)


@template(model.uncached, model.uncached_eager, claims=["next token"])
def repro_script_for_next_token_logits(case: FailedCase) -> Iterator[Lines]:
    attention = 'attn_implementation="eager"' if case.operation is model.uncached_eager else ""
    logprobs = f"model(torch.tensor([{case.input}]), use_cache=False).logits[0, -1].log_softmax(-1)"
    yield _from_checkpoint(case, attention) + shared.compare_with_reference_model(case, logprobs)


@template(generation.penalised_generate, claims=["penalties"], try_in_worker=False)
def repro_script_for_input_only_id(case: FailedCase) -> Iterator[Lines]:
    embedding_rows, head_rows = case.load.arguments["embedding_rows"], case.load.arguments["head_rows"]
    config = {"vocab_size": head_rows, **generation.SHORT_HEAD_CONFIG}
    flags = "max_new_tokens=3, output_logits=True, output_scores=True, return_dict_in_generate=True"
    yield [
        "import torch",
        "from transformers.models.mllama.modeling_mllama import MllamaForCausalLM, MllamaTextConfig",
        "torch.manual_seed(0)",
        f"config = MllamaTextConfig({keywords(case, config)})",
        "model = MllamaForCausalLM(config)",
        f"model.set_input_embeddings(torch.nn.Embedding({embedding_rows}, config.hidden_size))",
        "model.eval()",
        "",
        f"output = {_generate([case.input['prompt']], keywords(case, case.input['options']), flags)}",
        "actual = (output.scores[0][0] != output.logits[0][0]).nonzero().flatten().tolist()",
        *shared.compare_changed_logits(case),
    ]
