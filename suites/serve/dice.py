"""Requests that make the scripted model sample letters from a known distribution, and what they must give."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Lacks, Raised, Unsupported
from llm_conformance.adapters.protocol import GREEDY_ONLY
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.scripted.control_words import DIE
from llm_conformance.fixtures.scripted.weights import DIE_LOGIT_STEP
from llm_conformance.suites.shared.server import samples
from llm_conformance.suites.shared.server.endpoints import Endpoint
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of

ROLLS_BETWEEN_SPACES = 16  # Ollama ends a response that repeats one token 31 times
# For each end of each letter's range. A nightly run of all servers checks fewer than 100,000 of them.
FALSE_ALARM_PROBABILITY = 1e-11


class Die:
    """The model picks each letter independently. Their logits fall by DIE_LOGIT_STEP from one to the next."""

    def __init__(self, endpoint: Endpoint) -> None:
        if endpoint.server.limit(GREEDY_ONLY):
            raise Lacks("sampling")
        self.endpoint, self.ids = endpoint, endpoint.control_words.die_ids
        if not self.ids:
            raise Unsupported("the tiny test model needs eight letters with consecutive ids to test sampling")
        self._scripted = scripted_model_of(endpoint.server.served)
        self.letters = [self._scripted.vocabulary.token_text(id) for id in self.ids]
        self.logits = {letter: -DIE_LOGIT_STEP * rank for rank, letter in enumerate(self.letters)}
        output = endpoint.operation.then(samples.letters_or_refused)(self.request({"temperature": 0}, 16))
        if not isinstance(output, Raised) and not set(output) <= set(self.letters):
            raise CannotJudge(
                f"The served test model does not sample letters: it returned {output[:40]!r}. If an earlier "
                "release wrote it, run `llm-conformance scripted` again."
            )

    def request(self, fields: dict[str, Any], rolls: int = 0) -> Body:
        """Servers have their own default for top_p, so it is always set."""
        ids: list[int] = []
        for roll in range(rolls or rolls_for(fields)):
            if roll and roll % ROLLS_BETWEEN_SPACES == 0:
                ids += self._scripted.encode_as_bytes(b" ")
            ids.append(DIE)
        request = self.endpoint.request_to_generate(ids, len(ids))
        return request | {"temperature": 1, "top_p": 1, "may_refuse": True} | fields

    @cached_property
    def logprobs(self) -> dict[str, float]:
        return {letter: round(math.log(p), 3) for letter, p in self.probabilities({}).items()}

    def probabilities(self, fields: dict[str, Any]) -> dict[str, float]:
        """For one field. Servers apply several in different orders."""
        weights = [math.exp(logit / fields.get("temperature", 1)) for logit in self.logits.values()]
        kept = [
            weight
            for rank, weight in enumerate(weights)
            if rank < fields.get("top_k", len(weights))
            and sum(weights[:rank]) < fields.get("top_p", 1) * sum(weights)
            and weight >= fields.get("min_p", 0) * weights[0]
        ]
        return {letter: weight / sum(kept) for letter, weight in zip(self.letters, kept, strict=False)}

    def count_ranges(self, fields: dict[str, Any]) -> dict[str, list[int]]:
        """For each letter, and for the rarest letters together, since a forced sampler removes those."""
        probabilities = self.probabilities(fields)
        letters = "".join(probabilities)
        groups = [*letters, *(letters[start:] for start in range(2, len(letters) - 1))]
        return {
            group: binomial_range(rolls_for(fields), sum(probabilities[letter] for letter in group))
            for group in groups
        }

    def greedy_letters(self, fields: dict[str, Any], rolls: int) -> str | None:
        """With penalties and a bias, as OpenAI defines them. None if two letters nearly tie at some step."""
        text = ""
        for _ in range(rolls):
            scores = {
                letter: logit
                + fields.get("bias", {}).get(str(rank), 0)
                - fields.get("frequency_penalty", 0) * text.count(letter)
                - fields.get("presence_penalty", 0) * (letter in text)
                for rank, (letter, logit) in enumerate(self.logits.items())
            }
            best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
            if scores[best] - scores[second] < 0.03:
                return None
            text += best
        return text


def rolls_for(fields: dict[str, Any]) -> int:
    """Plain sampling needs the most, to show that the rare letters occur."""
    return 112 if fields else 224


def binomial_range(trials: int, probability: float) -> list[int]:
    """The least and the greatest count that are not less likely than FALSE_ALARM_PROBABILITY."""
    masses = [
        math.comb(trials, k) * probability**k * (1 - probability) ** (trials - k) for k in range(trials + 1)
    ]
    return [_tail_length(masses), trials - _tail_length(masses[::-1])]


def _tail_length(masses: Sequence[float]) -> int:
    return next(count for count in range(len(masses)) if sum(masses[: count + 1]) > FALSE_ALARM_PROBABILITY)
