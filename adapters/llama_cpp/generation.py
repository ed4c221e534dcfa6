"""Generation in llama-server. Each input gets a fresh server, since not all that it keeps can be erased."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.model import complete, logprobs, reused
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.sessions import next_prompt
from llm_conformance.fixtures.twins.tokenizer import EOS

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        Batch,
        Session,
    )


def start_with(twin: dict[str, Any], options: dict[str, Any]) -> Any:
    flags = [str(word) for pair in options.items() for word in pair if word is not True]
    drafts = {"itself": twin["gguf"], "rounded": twin["gguf"].with_name("rounded.gguf")}
    flags = [str(drafts.get(word, word)) for word in flags] + twin["drafting"] * ("--model-draft" in options)
    return twin["start"](*twin["exact"], *flags)


@operation(
    roles.Twin.reuse,
    calls="POST /completion with cache_prompt",
    options={"--ubatch-size": [3, 1], "--parallel": [1, 2], "--model-draft": ["rounded", "itself"]},
    sampling={"repeat_penalty": [1.5]},
    effects=["--model-draft"],
    recomputes="its README offers --swa-full for that, and its log says when it starts again",
)
def cache_prompt(twin: dict[str, Any], session: Session, cold: bool = False) -> list[Answer]:
    answers: list[Answer] = []
    with start_with(twin, {} if cold else session["options"]) as port:
        for request in session["requests"]:
            prompt = next_prompt(answers, request)
            reply = complete(port, prompt, session["generate"], cache_prompt=not cold, **session["sampling"])
            answer: Answer = {"tokens": reply["tokens"], "logits": logprobs(reply), "reused": reused(reply)}
            drafted = [reply["timings"].get(key, 0) for key in ("draft_n", "draft_n_accepted")]
            answers.append({"prompt": prompt, "passes": drafted, **answer})
    return answers


# Nothing is padded here: the prompts of all slots share one batch, and a mask keeps them apart.
@operation(
    roles.Twin.batch,
    calls="POST /completion on parallel slots",
    options={"--ubatch-size": [3, 1], "--parallel": [2]},
)
def parallel_slots(twin: dict[str, Any], batch: Batch, alone: bool = False) -> list[Answer]:
    prompts, count = batch["prompts"], batch["generate"]
    if alone:
        replies = [complete(twin["ports"]["cold"], row, count, cache_prompt=False) for row in prompts]
    else:
        with start_with(twin, batch["options"]) as port:
            replies = complete(port, prompts, count, cache_prompt=False)
        replies = replies if len(prompts) > 1 else [replies]
    return [{"tokens": reply["tokens"], "logits": logprobs(reply)} for reply in replies]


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
    with start_with(twin, flags) as port:
        for prompt in batch["prompts"]:
            reply = complete(port, prompt, batch["generate"], cache_prompt=False, **sampling)
            answer = {
                "tokens": reply["tokens"],
                "logits": logprobs(reply),
                "logprobs": [step["logprob"] for step in reply["completion_probabilities"]],
                "barred": [EOS],
            }
            answers.append({"prompt": prompt, "passes": reply["timings"].get("draft_n", 0), **answer})
    return answers
