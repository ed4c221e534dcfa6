"""Generation in llama-server. A session gets a new server, since some server state cannot be erased."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.model import count_cached_tokens, logprob_rows, request_completion
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.sessions import next_prompt
from llm_conformance.fixtures.twins.tokenizer import EOS

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        Batch,
        Session,
    )


def start_server_with_options(twin: dict[str, Any], options: dict[str, Any]) -> Any:
    draft_models = {"itself": twin["gguf"], "rounded": twin["gguf"].with_name("rounded.gguf")}
    flags = []
    for flag, value in options.items():
        flags.append(flag)
        if value is not True:
            flags.append(str(draft_models.get(str(value), value)))
    if "--model-draft" in options:
        flags += twin["draft_flags"]
    return twin["start"](*twin["float32_flags"], *flags)


def server_without_reuse(twin: dict[str, Any], options: dict[str, Any]) -> Any:
    """Requests that use neither flags nor the prompt cache can share the server that is always running."""
    return start_server_with_options(twin, options) if options else nullcontext(twin["ports"]["uncached"])


@operation(
    roles.Twin.reuse,
    calls="POST /completion with cache_prompt",
    options={"--ubatch-size": [3, 1], "--parallel": [1, 2], "--model-draft": ["rounded", "itself"]},
    sampling={"repeat_penalty": [1.5]},
    effects=["--model-draft"],
    recomputes="its README offers --swa-full to avoid this, and it logs when it reprocesses a prompt",
)
def cache_prompt(twin: dict[str, Any], session: Session, cold: bool = False) -> list[Answer]:
    answers: list[Answer] = []
    server = server_without_reuse(twin, {}) if cold else start_server_with_options(twin, session["options"])
    with server as port:
        for request in session["requests"]:
            prompt = next_prompt(answers, request)
            reply = request_completion(
                port, prompt, session["generate"], cache_prompt=not cold, **session["sampling"]
            )
            answer: Answer = {
                "tokens": reply["tokens"],
                "logits": logprob_rows(reply),
                "reused": count_cached_tokens(reply),
                "barred": [EOS],
            }
            draft_counts = [reply["timings"].get(key, 0) for key in ("draft_n", "draft_n_accepted")]
            answers.append({"prompt": prompt, "passes": draft_counts, **answer})
    return answers


# There is no padding here: the prompts of all slots share one batch, and a mask separates them.
@operation(
    roles.Twin.batch,
    calls="POST /completion on parallel slots",
    options={"--ubatch-size": [3, 1], "--parallel": [2]},
)
def parallel_slots(twin: dict[str, Any], batch: Batch, alone: bool = False) -> list[Answer]:
    prompts, count = batch["prompts"], batch["generate"]
    if alone:
        replies = [
            request_completion(twin["ports"]["uncached"], row, count, cache_prompt=False) for row in prompts
        ]
    else:
        with server_without_reuse(twin, batch["options"]) as port:
            replies = request_completion(port, prompts, count, cache_prompt=False)
        replies = replies if len(prompts) > 1 else [replies]
    return [{"tokens": reply["tokens"], "logits": logprob_rows(reply), "barred": [EOS]} for reply in replies]


@operation(
    roles.Twin.steps,
    calls="POST /completion",
    options=[{"--ubatch-size": 3}, {"--model-draft": "rounded"}, {"top_k": 4}, {"--cache-type-k": "q8_0"}],
    effects=["--model-draft", "--cache-type-k"],
    quantizes={"--cache-type-k": 0.2},
)
def completion(twin: dict[str, Any], batch: Batch) -> list[Answer]:
    flags, answers = dict(batch["options"]), list[Any]()
    sampling = {"top_k": flags.pop("top_k"), "temperature": 1, "seed": 0} if "top_k" in flags else {}
    with server_without_reuse(twin, flags) as port:
        for prompt in batch["prompts"]:
            reply = request_completion(port, prompt, batch["generate"], cache_prompt=False, **sampling)
            answer = {
                "tokens": reply["tokens"],
                "logits": logprob_rows(reply),
                "logprobs": [step["logprob"] for step in reply["completion_probabilities"]],
                "barred": [EOS],
            }
            answers.append({"prompt": prompt, "passes": reply["timings"].get("draft_n", 0), **answer})
    return answers
