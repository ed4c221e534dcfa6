"""Texts for comparing two tokenizer files."""

import itertools

SAMPLE_SENTENCES = [
    "Hello world",
    "The quick brown fox jumps over the lazy dog",
    "In 1969 there were 3 of them",
]
# One example from each class of characters that pre-tokenizers treat differently.
CHARACTER_CLASS_EXAMPLES = ["a", "1", " ", ".", "\n", "B", "'s", "'S"]


def character_class_combinations() -> list[str]:
    """Every sequence of up to four of the examples."""
    return [
        "".join(parts)
        for length in range(1, 5)
        for parts in itertools.product(CHARACTER_CLASS_EXAMPLES, repeat=length)
    ]
