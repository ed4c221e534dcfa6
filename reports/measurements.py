"""The figures that a run measured, and what it cost."""

from collections import Counter

from llm_conformance.reports.results import Result


def measurement_lines(results: list[Result]) -> list[str]:
    has_several_models = len({result.model for result in results}) > 1
    lines = [
        f"{result.model}: {text}" if has_several_models else text
        for result in results
        for text in result.measurements
    ]
    if usage := sum((Counter(result.usage) for result in results), Counter[str]()):
        line = f"Used {usage['requests']:,} requests and {usage['tokens']:,} tokens"
        if usage["context_requests"]:
            line += (
                f", and {usage['context_requests']:,} requests and {usage['context_tokens']:,} tokens "
                "to find the context limit"
            )
        lines.append(f"{line}.")
    return list(dict.fromkeys(lines))
