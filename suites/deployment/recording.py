"""Records a model's greedy answers with their log probabilities.

reports/reference.schema.json has the form.
"""

from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.roles import Checkpoint, Server
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Loaded, Runtime
from llm_conformance.suites.shared.prompt_ids import Prompt, context_length, valid_prompt_ids
from llm_conformance.suites.shared.server import predictions
from llm_conformance.suites.shared.server.real_model import endpoint_of
from llm_conformance.suites.shared.stories import Story

Case = dict[str, Any]
STEPS = 12
RECORDED_TOKENS = 20  # at each step. Few of a healthy server's five best are then unknown
SHORT_STORIES = 4
# Wrong positions show mostly far from the start. These stories share their beginning, which a server may
# cache.
LONG_CHAT_TOKENS, LONG_TEXT_TOKENS = (250, 2600, 2600, 2600), (600, 600)
# RoPE has almost no effect at the first positions, whereas noise and damage do.
OPENINGS = ("The", "In", "Once upon", "We", "def", "It was")


def reference_prompts(model: Model, seed: int) -> list[Prompt]:
    longest, has_chat = (context_length(model) or 1024) * 3 // 4, bool(model.chat_template)
    prompts: list[Prompt] = list(OPENINGS)
    for chat, lengths in ((False, LONG_TEXT_TOKENS), (has_chat, LONG_CHAT_TOKENS)):
        prompts += [Story(f"{seed}:{lengths}:{number}", 30).prompt(chat) for number in range(SHORT_STORIES)]
        prompts += [
            Story(f"{seed}:reference", min(tokens, longest)).prompt(chat, question)
            for question, tokens in enumerate(lengths)
        ]
    return prompts


def step_count(prompt: Prompt) -> int:
    return 2 if prompt in OPENINGS else STEPS


def record(runtime: Runtime, files: Loaded, model: Model) -> list[Case]:
    """From a trusted server, or from the weights in a local runtime."""
    prompts = reference_prompts(model, runtime.options.seed)
    if runtime.is_external_server:
        return _from_server(runtime.open(model, Server), files, prompts)
    greedy, vocabulary = (
        runtime.open(model, Checkpoint, source="folder").operation(Checkpoint.greedy),
        vocabulary_of(model),
    )
    cases, seconds = [], 10 * runtime.options.timeout  # a large model on a CPU is slow, not hung
    for prompt in prompts:
        if not (valid := valid_prompt_ids(files, model, prompt)):
            raise Unsupported("the model's files do not determine the ids of a prompt")
        steps = []
        for pairs in _unless_failed(
            greedy.using(steps=step_count(prompt), top=RECORDED_TOKENS).within(seconds)(valid[0])
        ):
            top = {vocabulary.token_text(id): value for id, value in reversed(pairs)}
            steps.append(predictions.make_step(vocabulary.token_text(pairs[0][0]), top))
        cases.append({"prompt": prompt, "prompt_tokens": len(valid[0]), "steps": steps})
    return cases


def _from_server(server: Loaded, files: Loaded, prompts: list[Prompt]) -> list[Case]:
    if not server.load.deployment:
        raise Unsupported("the server runs the scripted model, not the real one")
    cases = []
    for prompt in prompts:
        endpoint = endpoint_of(server, files, "completions" if isinstance(prompt, str) else "chat")
        if endpoint.is_offered and endpoint.has_logprobs:
            request, ask = (
                endpoint.request_with_logprobs(prompt, step_count(prompt)),
                endpoint.operation.then(predictions.prediction),
            )
            output = ask(request | {"top_logprobs": RECORDED_TOKENS})
            output = _unless_failed(
                ask(request) if isinstance(output, Raised) else output
            )  # it may allow fewer
            if output["steps"]:
                cases.append(
                    {"prompt": prompt, "prompt_tokens": output["prompt_tokens"], "steps": output["steps"]}
                )
    if not cases:
        raise Unsupported("the server does not give log probabilities")
    return cases


def _unless_failed(output: Any) -> Any:
    if isinstance(output, Raised):
        raise CannotJudge(f"The reference could not be computed: {output}")
    return output
