"""The length of the prompt that a real model receives."""

from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Loaded, rule
from llm_conformance.suites.deployment.lengths import LENGTH_CLAIMS, check_prompt_lengths
from llm_conformance.suites.shared.prompt_ids import Prompt
from llm_conformance.suites.shared.server.real_model import offered_endpoints
from llm_conformance.suites.shared.stories import Story

THINKING_CLAIMS = {"with thinking": True, "without thinking": False}
NON_ASCII_TEXT = "Café: 語 (yes)"
HISTORY_TURNS = 6


@rule("serve.prompt", LENGTH_CLAIMS | dict.fromkeys(THINKING_CLAIMS, "messages"), real_model=True)
def test_prompt_length(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """With a real model, `prompt_tokens` is the number of those ids."""
    story = Story(f"{check.options.seed}:prompt", 30)
    for endpoint in offered_endpoints(server, files, check):
        if not check_prompt_lengths(check, endpoint, [story.prompt(endpoint.chat)]):
            check.skip(
                f"longer prompts were not tested through {endpoint.protocol}, as the simplest is wrong"
            )
            continue
        prompts: list[Prompt] = [f"{story.text} {NON_ASCII_TEXT}"]
        if endpoint.chat:
            prompts = list(_chats(story, check.options.seed))
        check_prompt_lengths(check, endpoint, prompts)
        if endpoint.protocol == "chat" and "enable_thinking" in str(model.chat_template):
            for label, value in THINKING_CLAIMS.items():
                check_prompt_lengths(check, endpoint, [story.prompt(True)], label, enable_thinking=value)


def _chats(story: Story, seed: int) -> list[Messages]:
    system = {"role": "system", "content": story.text}
    question = {"role": "user", "content": f"{story.question()} {NON_ASCII_TEXT}"}
    history = [
        {"role": role, "content": Story(f"{seed}:{role}:{turn}", 30).text}
        for turn in range(HISTORY_TURNS)
        for role in ("user", "assistant")
    ]
    return [[question], [system, question], [system, *history, question]]
