"""A prompt cache that is never hit gives correct output, but saves no time."""

from functools import partial

from llm_conformance.adapters.errors import DeclaredAbsent, Lacks
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Loaded, NotJudged, Status, rule
from llm_conformance.suites.model import requests
from llm_conformance.suites.model.cache_selection import without_refused_steps
from llm_conformance.suites.model.controls import CacheUnderTest, default_cache
from llm_conformance.suites.model.histories import token_chunks
from llm_conformance.suites.model.prompt_store import check_prompt_store
from llm_conformance.suites.model.recompute import reused_token_counts
from llm_conformance.suites.model.wording import all_options, describe_call, pluralize
from llm_conformance.suites.shared.relations import each_at_least


@rule("cache.hit", {"reused tokens": "session", "store": "stored prompts"})
def test_hit(twin: Loaded, model: Model, check: Check) -> None:
    """A repeated prompt, a growing conversation and an edited last turn all reuse the prompt cache, under
    every request option. Reused tokens are counted, and nothing is timed. Recomputing is only a `warn` if
    the runtime documents it. A full store of prompt caches evicts the oldest.
    """
    cache = default_cache(twin, model, Twin.reuse, "does not reuse cached prompt prefixes between requests")
    if cache.block_if_broken(check):
        return
    if check.is_declared_gap("prompts-past-window"):
        raise Lacks("prompts-past-window")
    can_crop = _can_crop_past_window(cache, check)
    for operation in cache.twin.operations(Twin.reuse):
        traits = operation.traits
        documentation = "" if can_crop else traits["recomputes"]
        option_values = {"options": dict(traits["options"]), "sampling": traits["sampling"]}
        check.that(
            "reused tokens",
            operation.then(reused_token_counts),
            partial(_min_reused_counts, can_crop),
            *requests.conversation_sources(option_values),
            relation=each_at_least,
            excuse=partial(_excuse_failing_option, check),
            warn=partial(_is_documented_cache_miss, documentation),
            explain=partial(_explain_cache_miss, documentation),
        )
    if cache.is_plain:
        check_prompt_store(check, cache)


def _can_crop_past_window(cache: CacheUnderTest, check: Check) -> bool:
    """A server that cannot crop a full sliding window or a recurrent state recomputes the prompt instead."""
    if check.is_declared_gap("recurrent-state-rollback"):
        return False
    try:
        cache.operation(Twin.cached)(token_chunks(3, WINDOW + 1))
    except DeclaredAbsent as absent:
        if absent.capability != "short-prompt-reuse":
            raise
        return False
    if not cache.twin.operations(Twin.history):
        return True
    return without_refused_steps(cache, check, ("trim",)).can_trim_past_window


def _excuse_failing_option(check: Check, failure: Failure) -> NotJudged | None:
    if not (failure.raised and all_options(failure.input)):
        return None
    check.blocked_by("cache.reuse", "requests fail under one of the generation options")
    return NotJudged("option-fails", "requests fail under this generation option, which cache.reuse reports")


def _min_reused_counts(can_crop: bool, session: requests.Case) -> list[int]:
    """How many tokens each request must reuse: its common prefix with the previous request.

    The last token of either request may have to be run again. If the cache cannot be cropped, the runtime
    can still keep a copy of it from the end of an earlier prompt.
    """
    lengths, minimums, snapshots = requests.prompt_lengths(session), [0], list[int]()
    for index, request in enumerate(session["requests"][1:], start=1):
        cached = lengths[index - 1] + session["generate"]
        common = max(cached - request.get("drop", 0), 0) if request.get("after") == index - 1 else 0
        snapshots = [length for length in [*snapshots, lengths[index - 1]] if length <= common]
        reusable = min(common, cached - 1, lengths[index] - 1)
        if not can_crop and common != cached:
            reusable = min(reusable, max(snapshots, default=1) - 1)
        minimums.append(reusable)
    return [count if count > 1 else 0 for count in minimums]  # a single token is not worth caching


def _requests_with_cache_miss(failure: Failure) -> list[int]:
    counts = zip(failure.actual, failure.expected, strict=False)
    return [index for index, (reused, minimum) in enumerate(counts) if reused < minimum]


def _is_documented_cache_miss(documentation: str, failure: Failure) -> bool:
    if failure.raised or not documentation or len(failure.actual) != len(failure.expected):
        return False
    return all(
        failure.input["requests"][index].get("drop", 0) > 0 for index in _requests_with_cache_miss(failure)
    )


def _explain_cache_miss(documentation: str, failure: Failure) -> str:
    call = describe_call(failure)
    if failure.raised:
        return f"{call} fails on a sequence of requests that share a prefix: {failure.raised}"
    if len(failure.actual) != len(failure.expected):
        return f"{call} responds to {len(failure.actual)} of {pluralize(len(failure.expected), 'request')}."
    index = _requests_with_cache_miss(failure)[0]
    request = failure.input["requests"][index]
    if not request.get("drop"):
        when = "a prompt extends the previous prompt and its completion"
    elif request["drop"] > failure.input["generate"]:
        when = "the end of the previous prompt is edited"
    elif request["add"]:
        when = "a prompt extends the previous prompt with a different reply than the generated one"
    else:
        when = "the same prompt is sent twice"
    length = requests.prompt_lengths(failure.input)[index]
    summary = (
        f"{call} recomputes cached tokens when {when}. It reused {failure.actual[index]} of the prompt's "
        f"{length} tokens, and could have reused {failure.expected[index]}."
    )
    if failure.status is Status.WARN:
        summary += f" This model's cache cannot be cropped, and the runtime documents that: {documentation}."
    return summary
