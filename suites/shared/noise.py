"""How much quantization changes a model's predictions, as the `gap` of `server/predictions.py`.

The figures are SmolLM2-135M's, which is about the most sensitive model in use: see docs/deployments.md.
"""

# (bits per weight, the largest gap that is typical of them, the largest that they can explain)
NOISE_BY_PRECISION = [(16, 0.05, 0.2), (8, 0.18, 0.35), (4, 0.8, 1.1), (0, 1.3, 1.6)]
ASSUMED_BITS = 4  # if the precision is unknown
UNRELATED_GAP = 2.0


def allowed_gap(bits: float | None) -> float:
    return next(allowed for least, _, allowed in NOISE_BY_PRECISION if (bits or ASSUMED_BITS) >= least)


def describe_noise(gap: float) -> str:
    for bits, typical, _ in NOISE_BY_PRECISION:
        if gap <= typical:
            return f"like {bits or 3}-bit weights"
    return "more than any usable quantization causes"
