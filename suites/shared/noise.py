"""How much quantization changes a model's predictions. The `gap` is that of `server/predictions.py`.

The figures are those of SmolLM2-135M, which is about the most sensitive model in use: see docs/benchmarks.md.
"""

from typing import NamedTuple


class Precision(NamedTuple):
    bits: int
    typical_gap: float  # these three are the worst that is still typical
    typical_kl: float
    typical_agreement: float
    allowed_gap: float


RUINED_GAP = 1.6
UNRELATED_GAP = 2.0
PRECISIONS = [
    Precision(16, 0.05, 0.002, 0.95, 0.2),
    Precision(8, 0.18, 0.01, 0.9, 0.35),
    Precision(4, 0.9, 0.3, 0.7, 1.2),
]
ASSUMED_BITS = 4  # if the precision is unknown


def precision_of(bits: float | None) -> Precision:
    """With fewer than 4 bits, any model that is not ruined passes."""
    fitting = (each for each in PRECISIONS if (bits or ASSUMED_BITS) >= each.bits)
    return next(fitting, PRECISIONS[-1]._replace(allowed_gap=RUINED_GAP))


def allowed_gap_far_from_start(gap_after_short_prompts: float) -> float:
    """4-bit noise doubles over 2,600 tokens. A wrong RoPE base makes the gap 3 to 6 times as large."""
    return round(2 * gap_after_short_prompts + 0.3, 2)


def describe_noise(gap: float) -> str:
    fitting = (f"like {each.bits}-bit weights" for each in PRECISIONS if gap <= each.typical_gap)
    return next(fitting, "more than 4-bit weights cause")
