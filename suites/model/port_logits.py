"""Compares a port's logits with those of transformers. Repro scripts include this code."""

from typing import Any

from llm_conformance.suites.model.measure import logit_error

# Right ports agree to about 5e-6, or to 4e-3 if they approximate an activation. Wrong ones start at 0.1.
PORT_TOLERANCE = 5e-3


def port_error(actual: Any, expected: Any) -> float:
    """Each row is centred, since a server gives log probabilities instead of logits."""
    return logit_error(actual - actual.mean(-1, keepdims=True), expected - expected.mean(-1, keepdims=True))


def port_matches(actual: Any, expected: Any) -> bool:
    return port_error(actual, expected) <= PORT_TOLERANCE


def format_port_result(actual: Any, expected: Any) -> str:
    return (
        f"expected: the most likely ids {expected.argmax(-1).tolist()}, as in transformers\n"
        f"actual:   the most likely ids {actual.argmax(-1).tolist()}\n"
        f"The logits differ by up to {port_error(actual, expected):.2g} standard deviations."
    )
