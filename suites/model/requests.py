"""Inputs of `cache.reuse` and `pad.batch`: sessions of related requests, and batches of prompts.

Every option is tried on one fixed shape that holds each relation between prompts, so what that
shape finds is found under any seed. Hypothesis then draws other shapes and mixes of options.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Effort, FirstFailing, Generated, Given, Settings, Source, unique
from llm_conformance.suites.model.histories import NEAR_ALLOCATION, ORDINARY_IDS, tokens

Case = dict[str, Any]
Request = dict[str, Any]
Choices = Mapping[str, Mapping[str, Sequence[Any]]]  # for each group of options, the values of each

SHRINK_CALLS = 60
GENERATE = 3  # enough for a draft to be made, checked and built on


@dataclass(frozen=True, eq=False)
class Cases(Source):
    """Cases that shrink by shape and options. Tokens stay varied, since repeats hide faults.

    Hypothesis's shrinker ends at about the same size after more generations (benchmarks/shrinkers.py),
    and it cannot start from a fixed shape, as many of a claim's cases are.
    """

    source: Source
    smaller: Callable[[Case], Iterator[Case]]
    choices: Choices
    # Where earlier shrinks led. The sources of one claim share it, since they often meet one fault.
    ends: list[tuple[Case, Case]]

    def batches(self, options: Settings) -> Iterator[list[Any]]:
        return self.source.batches(options)

    def shrink(self, value: Any, first_failing: FirstFailing, options: Settings) -> Any:
        def candidates(case: Case) -> Iterator[Case]:
            known = [end for start, end in self.ends if start == case]
            if case in known:
                return iter(())
            return chain(known, _plainer_options(case, self.choices), self.smaller(case))

        path = smallest(value, candidates, first_failing, SHRINK_CALLS)
        self.ends.extend((start, path[-1]) for start in path)
        return path[-1]


def smallest(
    value: Any, smaller: Callable[[Any], Iterable[Any]], first_failing: FirstFailing, calls: int
) -> list[Any]:
    """The path from a failing value to one of which nothing smaller fails. Candidates are tried singly."""
    tried, path = [value], [value]
    while True:
        for candidate in smaller(path[-1]):
            if candidate not in tried and len(tried) <= calls:
                tried.append(candidate)
                if first_failing([candidate]) is not None:
                    path.append(candidate)
                    break
        else:
            return path


def sessions(choices: Choices, effort: Effort) -> list[Source]:
    return _sources(_every_relation(), partial(_sessions, effort), _smaller_sessions, choices, effort, 8)


def batches(choices: Choices, effort: Effort) -> list[Source]:
    def drawn(long: bool) -> st.SearchStrategy[Case]:
        lengths = st.lists(LENGTHS, min_size=1, max_size=effort.pick(4, 5, 10))
        if long:
            lengths = st.tuples(NEAR_ALLOCATION, LENGTHS, LENGTHS).flatmap(st.permutations)
        return st.builds(batch_of, lengths, st.integers(1, GENERATE + 1), STARTS)

    # Runtimes take short cuts when there is only one row, padded or not.
    fixed = [batch_of([WINDOW + 5, 1, 4, WINDOW, 4], GENERATE), batch_of([3], 1)]
    return _sources(fixed, drawn, _smaller_batches, choices, effort, 12)


def conversations(choices: Choices) -> list[Source]:
    """What clients send, with each option alone. With one token to generate, no draft blurs the counts."""
    plan = [
        (None, 0, WINDOW + 4),
        (0, 1, 0),  # the same prompt
        (1, 1, 4),  # the next turn, whose history has another answer than the one generated
        (2, 0, 5),  # the next turn
        (3, 4, 2),  # that turn, edited
    ]
    each = [{group: {name: values[0]}} for group in choices for name, values in choices[group].items()]
    ends: list[tuple[Case, Case]] = []
    cases = [_dealt(plan, 1) | setting for setting in [{}, *each]]
    return [Cases(Given([case]), _smaller_sessions, choices, ends) for case in cases]


def continuation(**groups: Any) -> Case:
    """A prompt, then that prompt with its completion and more: what every cache can reuse."""
    first, more = batch_of([4, 2], 1)["prompts"]
    return _session([{"add": first}, {"after": 0, "add": more}], 2) | groups


def one_request(**groups: Any) -> Case:
    return _session(continuation()["requests"][:1], 2) | groups


def repetitive(**groups: Any) -> Case:
    """One request on which penalties, prompt lookup and chunks all have something to do."""
    return _dealt([(None, 0, WINDOW - 2)], GENERATE) | groups


def one_row(**groups: Any) -> Case:
    return batch_of([WINDOW + 3], 2) | groups


def prompt_lengths(session: Case) -> list[int]:
    lengths: list[int] = []
    for request in session["requests"]:
        earlier = lengths[request["after"]] + session["generate"] if "after" in request else 0
        lengths.append(max(earlier - request.get("drop", 0), 0) + len(request["add"]))
    return lengths


def _sources(
    fixed: list[Case],
    shapes: Callable[[bool], st.SearchStrategy[Case]],
    smaller: Callable[[Case], Iterator[Case]],
    choices: Choices,
    effort: Effort,
    examples: int,
) -> list[Source]:
    """A source for each setting, so that a fault under one option does not stand for another's.

    `shapes` is told whether one prompt is long. That costs as much as tens of others, so few such are drawn.
    """
    each = [{group: {name: values[0]}} for group in choices for name, values in choices[group].items()]
    together = [{"sampling": _all_on(choices)["sampling"]}] if "sampling" in choices else [_all_on(choices)]
    settings = [{}, _all_on(choices)] if effort is Effort.QUICK else [{}, *each, *together]
    sources: list[Source] = list(map(Given, unique([case | each for case in fixed] for each in settings)))
    mixes = st.fixed_dictionaries({group: _some_of(named) for group, named in choices.items()})
    for long, count in effort.pick([], [(False, examples)], [(False, examples), (True, 1)]):
        sources.append(Generated(st.builds(operator.or_, shapes(long), mixes), count))
    ends: list[tuple[Case, Case]] = []
    return [Cases(source, smaller, choices, ends) for source in sources]


def _some_of(named: Mapping[str, Sequence[Any]]) -> st.SearchStrategy[Case]:
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(named[name]) for name in named})


def _all_on(choices: Choices) -> Case:
    return {group: {name: values[0] for name, values in named.items()} for group, named in choices.items()}


def _plainer_options(case: Case, choices: Choices) -> Iterator[Case]:
    for group in choices:
        for name in case[group]:
            yield case | {group: {key: value for key, value in case[group].items() if key != name}}
            yield case | {group: case[group] | {name: choices[group].get(name, [case[group][name]])[0]}}


STARTS = st.integers(0, len(ORDINARY_IDS) - 1)
LENGTHS = st.integers(1, 4) | st.integers(1, 2 * WINDOW + 2)


def batch_of(lengths: Sequence[int], generate: int, start: int = 0) -> Case:
    supply = tokens(start)
    return {"prompts": [list(islice(supply, size)) for size in lengths], "generate": generate, "options": {}}


def _smaller_batches(batch: Case) -> Iterator[Case]:
    lengths = [len(prompt) for prompt in batch["prompts"]]
    shapes = [lengths[:index] + lengths[index + 1 :] for index in reversed(range(len(lengths)))]
    for index, size in enumerate(lengths):
        shapes += [[*lengths[:index], less, *lengths[index + 1 :]] for less in fewer(size) if less]
    yield from (batch | {"generate": less} for less in range(1, batch["generate"]))
    # The last shapes deal the same lengths again in one way, so that one fault ends as one input.
    for shape in [*shapes, sorted(lengths), lengths]:
        if shape:
            yield batch | {"prompts": batch_of(shape, 1)["prompts"]}


def fewer(size: int) -> list[int]:
    return sorted({0, 1, size // 2, size - 1} & set(range(size)))


def _session(requests: list[Request], generate: int) -> Case:
    return {"requests": requests, "generate": generate, "options": {}, "sampling": {}}


def _dealt(plan: Sequence[tuple[int | None, int, int]], generate: int, start: int = 0) -> Case:
    """The session for a plan of (after, drop, how many tokens to add).

    Tokens come round again, which gives penalties and prompt lookup something to work on.
    """
    pool, dealt = list(islice(tokens(start), 5)), 0
    requests: list[Request] = []
    for after, drop, size in plan:
        request: Request = {} if after is None else {"after": after} | ({"drop": drop} if drop else {})
        requests.append(request | {"add": [pool[(dealt + index) % len(pool)] for index in range(size)]})
        dealt += size
    return _session(requests, generate)


def _every_relation() -> list[Case]:
    plan = [
        (None, 0, 3),
        (0, GENERATE, 0),  # the same prompt
        (1, GENERATE, 1),  # a longer one
        (2, GENERATE + 2, 0),  # a shorter one
        (3, 0, WINDOW - 2),  # the next turn of a chat, past the window
        (4, GENERATE + 1, 2),  # one that diverges
        (2, 1, 2),  # back to an earlier one
    ]
    # A prompt with just its completion leaves nothing to run. It goes apart, lest a crash hide the rest.
    return [_dealt(plan, GENERATE), _dealt([(None, 0, 2), (0, 0, 0)], 1)]


def _sessions(effort: Effort, long: bool) -> st.SearchStrategy[Case]:
    @st.composite
    def session(draw: st.DrawFn) -> Case:
        generate = draw(st.integers(1, GENERATE + 2))
        plan: list[tuple[int | None, int, int]] = [(None, 0, draw(NEAR_ALLOCATION if long else LENGTHS))]
        for index in range(1, draw(st.integers(2, effort.pick(3, 5, 8)))):
            after = draw(st.just(index - 1) | st.integers(0, index - 1))
            drop = draw(st.sampled_from([0, generate]) | st.integers(1, 2 * WINDOW))
            plan.append((after, drop, draw(st.just(0) | LENGTHS)))
            if not prompt_lengths(_dealt(plan, generate))[-1]:
                plan[-1] = (None, 0, 1)
        return _dealt(plan, generate, draw(STARTS))

    return session()


def _smaller_sessions(session: Case) -> Iterator[Case]:
    generate, lengths = session["generate"], prompt_lengths(session)
    plan = [(each.get("after"), each.get("drop", 0), len(each["add"])) for each in session["requests"]]
    plans = []
    for index in range(1, len(plan)):  # one request with the one that it follows, all else left out
        if (after := plan[index][0]) is not None:
            plans.append(([(None, 0, lengths[after]), (0, *plan[index][1:])], generate))
    plans += [(_without(plan, index, lengths), generate) for index in reversed(range(len(plan)))]
    for less in range(1, generate):
        plans.append(([(after, max(drop - generate + less, 0), size) for after, drop, size in plan], less))
    for index, (after, drop, size) in enumerate(plan):
        steps = [(after, drop, less) for less in fewer(size)] + [(after, less, size) for less in fewer(drop)]
        plans += [([*plan[:index], step, *plan[index + 1 :]], generate) for step in steps]
    for each, count in [*plans, (plan, generate)]:
        smaller = _dealt(each, count)
        if each and all(prompt_lengths(smaller)):
            yield session | {"requests": smaller["requests"], "generate": count}


def _without(plan: list[Any], gone: int, lengths: list[int]) -> list[Any]:
    """The plan less one request. Those that followed it follow its forerunner, or start afresh."""
    rest = []
    for index, (after, drop, size) in enumerate(plan):
        if after == gone:
            after, drop, size = (
                (None, 0, lengths[index]) if plan[gone][0] is None else (plan[gone][0], drop, size)
            )
        if index != gone:
            rest.append((after - 1 if after is not None and after > gone else after, drop, size))
    return rest
