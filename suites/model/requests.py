"""Inputs of `cache.reuse`, `cache.hit` and `pad.batch`: sessions of related requests, and batches of prompts.

Every option is tried on fixed cases that contain each way in which two prompts can overlap, so what those
cases find is found under any seed. Hypothesis then generates other shapes and combinations of options.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import (
    Effort,
    FindFirstFailingInput,
    Generated,
    Given,
    Settings,
    Source,
    without_duplicates,
)
from llm_conformance.suites.model.histories import ORDINARY_IDS, SIZES_NEAR_GROWTH_STEP, varied_token_ids

Case = dict[str, Any]
Request = dict[str, Any]
# (after, drop, size): take the prompt and completion of request `after`, remove the last `drop` tokens, and
# append `size` new ones. With None for `after`, the prompt is new.
RequestPlan = tuple[int | None, int, int]
# Maps a group ("options" or "sampling") to its options, and each option to the values to try.
OptionValues = Mapping[str, Mapping[str, Sequence[Any]]]

MAX_SHRINK_CALLS = 60
NEW_TOKENS = 3  # enough for speculative decoding to draft a token, verify it and continue from it

TOKEN_OFFSETS = st.integers(0, len(ORDINARY_IDS) - 1)
PROMPT_LENGTHS = st.integers(1, 4) | st.integers(1, 2 * WINDOW + 2)


@dataclass(frozen=True, eq=False)
class GenerationCases(Source):
    """Cases that shrink by shape and options. Token ids stay varied, since repeated ids hide faults.

    Hypothesis's shrinker needs more generation calls to reach about the same size (benchmarks/shrinkers.py),
    and it cannot start from a fixed case.
    """

    source: Source
    smaller_cases: Callable[[Case], Iterator[Case]]
    option_values: OptionValues
    # Pairs of a case and what it shrank to. The sources of one claim share this list, since they often find
    # the same fault.
    shrink_results: list[tuple[Case, Case]]

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        return self.source.input_batches(options)

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        def shrink_candidates(case: Case) -> Iterator[Case]:
            earlier_results = [result for start, result in self.shrink_results if start == case]
            if case in earlier_results:
                return iter(())
            simpler = _cases_with_simpler_options(case, self.option_values)
            return chain(earlier_results, simpler, self.smaller_cases(case))

        path = shrink_greedily(value, shrink_candidates, first_failing, MAX_SHRINK_CALLS)
        self.shrink_results.extend((start, path[-1]) for start in path)
        return path[-1]


def shrink_greedily(
    value: Any,
    smaller_values: Callable[[Any], Iterable[Any]],
    first_failing: FindFirstFailingInput,
    max_calls: int,
) -> list[Any]:
    """Tries candidates one at a time. Returns each failing value that it reached, with the smallest last."""
    tried, path = [value], [value]
    while True:
        for candidate in smaller_values(path[-1]):
            if candidate not in tried and len(tried) <= max_calls:
                tried.append(candidate)
                if first_failing([candidate]) is not None:
                    path.append(candidate)
                    break
        else:
            return path


def session_sources(option_values: OptionValues, effort: Effort, examples: int = 8) -> list[Source]:
    strategy = partial(_session_strategy, effort)
    return _sources_with_options(
        _fixed_sessions(), strategy, _smaller_sessions, option_values, effort, examples
    )


def batch_sources(option_values: OptionValues, effort: Effort, examples: int) -> list[Source]:
    def batch_strategy(long_prompt: bool) -> st.SearchStrategy[Case]:
        lengths = st.lists(PROMPT_LENGTHS, min_size=1, max_size=effort.pick(4, 5, 10))
        if long_prompt:
            lengths = st.tuples(SIZES_NEAR_GROWTH_STEP, PROMPT_LENGTHS, PROMPT_LENGTHS).flatmap(
                st.permutations
            )
        return st.builds(make_batch, lengths, st.integers(1, NEW_TOKENS + 1), TOKEN_OFFSETS)

    # Runtimes take shortcuts on a batch of one row, padded or not.
    fixed = [make_batch([WINDOW + 5, 1, 4, WINDOW, 4], NEW_TOKENS), make_batch([3], 1)]
    return _sources_with_options(fixed, batch_strategy, _smaller_batches, option_values, effort, examples)


def conversation_sources(option_values: OptionValues) -> list[Source]:
    """A typical client's conversation, with no option and with each option alone.

    Each request generates one token, so that speculative decoding cannot change the counts of reused tokens.
    """
    plan = [
        (None, 0, WINDOW + 4),
        (0, 1, 0),  # the same prompt again
        (1, 1, 4),  # the next turn, with a different reply in its history than the one generated
        (2, 0, 5),  # the next turn
        (3, 4, 2),  # that turn, edited
    ]
    shrink_results: list[tuple[Case, Case]] = []
    cases = [_session_from_plan(plan, 1) | setting for setting in [{}, *_each_option_alone(option_values)]]
    return [
        GenerationCases(Given([case]), _smaller_sessions, option_values, shrink_results) for case in cases
    ]


def continuation_session(first_length: int = 4, **groups: Any) -> Case:
    """A prompt, then that prompt with its completion and more tokens. Every cache can reuse this prefix."""
    first, more = make_batch([first_length, 2], 1)["prompts"]
    return _make_session([{"add": first}, {"after": 0, "add": more}], 2) | groups


def single_request_session(**groups: Any) -> Case:
    return _make_session(continuation_session()["requests"][:1], 2) | groups


def repeated_token_session(**groups: Any) -> Case:
    """One request on which repetition penalties, prompt lookup and chunked prefill all have an effect."""
    return _session_from_plan([(None, 0, WINDOW - 2)], NEW_TOKENS) | groups


def single_row_batch(**groups: Any) -> Case:
    return make_batch([WINDOW + 3], 2) | groups


def prompt_lengths(session: Case) -> list[int]:
    lengths: list[int] = []
    for request in session["requests"]:
        earlier = lengths[request["after"]] + session["generate"] if "after" in request else 0
        lengths.append(max(earlier - request.get("drop", 0), 0) + len(request["add"]))
    return lengths


def _sources_with_options(
    fixed: list[Case],
    case_strategy: Callable[[bool], st.SearchStrategy[Case]],
    smaller_cases: Callable[[Case], Iterator[Case]],
    option_values: OptionValues,
    effort: Effort,
    examples: int,
) -> list[Source]:
    """Each setting gets its own source, so that a fault under one option does not hide one under another.

    The argument of `case_strategy` asks for one long prompt. Such a case costs as much as dozens of others,
    so few are generated.
    """
    all_enabled = _enable_all_options(option_values)
    if effort is Effort.QUICK:
        settings = [{}, all_enabled]
    else:
        combined = {"sampling": all_enabled["sampling"]} if "sampling" in option_values else all_enabled
        settings = [{}, *_each_option_alone(option_values), combined]
    fixed_by_setting = without_duplicates([case | setting for case in fixed] for setting in settings)
    sources: list[Source] = list(map(Given, fixed_by_setting))
    combinations = st.fixed_dictionaries(
        {group: option_subset_strategy(options) for group, options in option_values.items()}
    )
    for long_prompt, count in effort.pick([], [(False, examples)], [(False, examples), (True, 1)]):
        sources.append(Generated(st.builds(operator.or_, case_strategy(long_prompt), combinations), count))
    shrink_results: list[tuple[Case, Case]] = []
    return [GenerationCases(source, smaller_cases, option_values, shrink_results) for source in sources]


def option_subset_strategy(options: Mapping[str, Sequence[Any]]) -> st.SearchStrategy[Case]:
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(options[name]) for name in options})


def _each_option_alone(option_values: OptionValues) -> list[Case]:
    return [
        {group: {name: values[0]}}
        for group, options in option_values.items()
        for name, values in options.items()
    ]


def _enable_all_options(option_values: OptionValues) -> Case:
    return {
        group: {name: values[0] for name, values in options.items()}
        for group, options in option_values.items()
    }


def _cases_with_simpler_options(case: Case, option_values: OptionValues) -> Iterator[Case]:
    """Yields the case with one option removed, or reset to its first listed value."""
    for group in option_values:
        for name, current in case[group].items():
            yield case | {group: {key: value for key, value in case[group].items() if key != name}}
            first_value = option_values[group].get(name, [current])[0]
            yield case | {group: case[group] | {name: first_value}}


def make_batch(lengths: Sequence[int], new_tokens: int, offset: int = 0) -> Case:
    ids = varied_token_ids(offset)
    return {"prompts": [list(islice(ids, size)) for size in lengths], "generate": new_tokens, "options": {}}


def _smaller_batches(batch: Case) -> Iterator[Case]:
    lengths = [len(prompt) for prompt in batch["prompts"]]
    shapes = [lengths[:index] + lengths[index + 1 :] for index in reversed(range(len(lengths)))]
    for index, size in enumerate(lengths):
        shapes += [
            [*lengths[:index], shorter, *lengths[index + 1 :]] for shorter in smaller_sizes(size) if shorter
        ]
    yield from (batch | {"generate": count} for count in range(1, batch["generate"]))
    # The last two shapes normalize the row order and the ids, so that one fault shrinks to one input.
    for shape in [*shapes, sorted(lengths), lengths]:
        if shape:
            yield batch | {"prompts": make_batch(shape, 1)["prompts"]}


def smaller_sizes(size: int) -> list[int]:
    return sorted({0, 1, size // 2, size - 1} & set(range(size)))


def _make_session(requests: list[Request], new_tokens: int) -> Case:
    return {"requests": requests, "generate": new_tokens, "options": {}, "sampling": {}}


def _session_from_plan(plan: Sequence[RequestPlan], new_tokens: int, offset: int = 0) -> Case:
    """The ids repeat after five tokens, so that repetition penalties and prompt lookup have an effect."""
    pool, used = list(islice(varied_token_ids(offset), 5)), 0
    requests: list[Request] = []
    for after, drop, size in plan:
        request: Request = {}
        if after is not None:
            request["after"] = after
            if drop:
                request["drop"] = drop
        request["add"] = [pool[(used + index) % len(pool)] for index in range(size)]
        requests.append(request)
        used += size
    return _make_session(requests, new_tokens)


def _fixed_sessions() -> list[Case]:
    plan = [
        (None, 0, 3),
        (0, NEW_TOKENS, 0),  # the same prompt
        (1, NEW_TOKENS, 1),  # a longer prompt
        (2, NEW_TOKENS + 2, 0),  # a shorter prompt
        (3, 0, WINDOW - 2),  # the next turn of a chat, past the sliding window
        (4, NEW_TOKENS + 1, 2),  # a prompt that diverges from the previous one
        (2, 1, 2),  # a return to an earlier prompt
    ]
    # An earlier prompt plus only its completion is fully cached, which leaves no token to run. That gets its
    # own session, so that a crash there does not hide the other cases.
    fully_cached = [(None, 0, 2), (0, 0, 0)]
    return [_session_from_plan(plan, NEW_TOKENS), _session_from_plan(fully_cached, 1)]


def _session_strategy(effort: Effort, long_prompt: bool) -> st.SearchStrategy[Case]:
    @st.composite
    def draw_session(draw: st.DrawFn) -> Case:
        new_tokens = draw(st.integers(1, NEW_TOKENS + 2))
        first_length = draw(SIZES_NEAR_GROWTH_STEP if long_prompt else PROMPT_LENGTHS)
        plan: list[RequestPlan] = [(None, 0, first_length)]
        for index in range(1, draw(st.integers(2, effort.pick(3, 5, 8)))):
            after = draw(st.just(index - 1) | st.integers(0, index - 1))
            drop = draw(st.sampled_from([0, new_tokens]) | st.integers(1, 2 * WINDOW))
            plan.append((after, drop, draw(st.just(0) | PROMPT_LENGTHS)))
            if not prompt_lengths(_session_from_plan(plan, new_tokens))[-1]:
                plan[-1] = (None, 0, 1)
        return _session_from_plan(plan, new_tokens, draw(TOKEN_OFFSETS))

    return draw_session()


def _smaller_sessions(session: Case) -> Iterator[Case]:
    new_tokens, lengths = session["generate"], prompt_lengths(session)
    plan = [
        (request.get("after"), request.get("drop", 0), len(request["add"])) for request in session["requests"]
    ]
    candidates = []  # each is a plan and the number of tokens to generate
    for after, drop, size in plan[1:]:  # keep only one request and the request that it follows
        if after is not None:
            candidates.append(([(None, 0, lengths[after]), (0, drop, size)], new_tokens))
    candidates += [
        (_remove_request(plan, index, lengths), new_tokens) for index in reversed(range(len(plan)))
    ]
    for count in range(1, new_tokens):
        adjusted = [(after, max(drop - new_tokens + count, 0), size) for after, drop, size in plan]
        candidates.append((adjusted, count))
    for index, (after, drop, size) in enumerate(plan):
        variants = [(after, drop, smaller) for smaller in smaller_sizes(size)]
        variants += [(after, smaller, size) for smaller in smaller_sizes(drop)]
        candidates += [([*plan[:index], variant, *plan[index + 1 :]], new_tokens) for variant in variants]
    for candidate, count in [*candidates, (plan, new_tokens)]:
        rebuilt = _session_from_plan(candidate, count)
        if candidate and all(prompt_lengths(rebuilt)):
            yield session | {"requests": rebuilt["requests"], "generate": count}


def _remove_request(plan: list[Any], removed: int, lengths: list[int]) -> list[Any]:
    """Requests that followed the removed one follow its predecessor instead, or become new prompts."""
    remaining = []
    for index, (after, drop, size) in enumerate(plan):
        if index == removed:
            continue
        if after == removed:
            after = plan[removed][0]
            if after is None:
                drop, size = 0, lengths[index]
        if after is not None and after > removed:
            after -= 1
        remaining.append((after, drop, size))
    return remaining
