"""Generates the prompts for a real model: short stories whose end refers back to their beginning."""

import random

from llm_conformance.adapters.values import Messages

PEOPLE = ["baker", "pilot", "teacher", "farmer", "doctor", "painter", "sailor", "miner", "tailor", "judge"]
QUALITIES = ["red", "heavy", "small", "wooden", "broken", "silver", "old", "round", "green", "empty"]
THINGS = ["basket", "ladder", "clock", "drum", "lamp", "kettle", "map", "hammer", "blanket", "bottle"]
PLACES = ["market", "river", "station", "school", "garden", "bridge", "tower", "library", "beach", "forest"]
TIMES = ["In the morning", "At noon", "After lunch", "In the evening", "At night", "The next day", "Later"]
FACTS = 3
TOKENS_PER_SENTENCE = 14  # roughly, in common vocabularies


class Story:
    """It starts with a few facts, which even a small model can recall if it attends to them correctly."""

    def __init__(self, seed: object, tokens: int) -> None:
        """A story starts with the sentences of every shorter one that has the same seed."""
        generator = random.Random(str(seed))
        self._keys = generator.sample(QUALITIES, FACTS)
        sentences = [f"The {key} key opens box {generator.randrange(1000, 10_000)}." for key in self._keys]
        while len(sentences) < max(FACTS + 1, tokens // TOKENS_PER_SENTENCE):
            words = [generator.choice(each) for each in (TIMES, PEOPLE, QUALITIES, THINGS, PLACES)]
            sentences.append("{}, the {} took the {} {} to the {}.".format(*words))
        self.text = " ".join(sentences)

    def question(self, number: int = 0) -> str:
        return f"Which box does the {self._keys[number % FACTS]} key open?"

    def prompt(self, chat: bool, number: int = 0) -> str | Messages:
        """Asks for one of the facts. For a text completion, it starts to repeat that fact."""
        if chat:
            return [{"role": "user", "content": f"{self.text} {self.question(number)}"}]
        return f"{self.text} Remember: The {self._keys[number % FACTS]} key opens box"
