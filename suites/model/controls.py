"""The controls that run before a cache is blamed. docs/caches.md gives the reason for each."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Role, Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import FIRST_ORDINARY_ID, WINDOW
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES
from llm_conformance.harness.api import Check, Failure, Loaded, Pipeline, Status
from llm_conformance.suites.model.histories import LONGEST, as_steps, is_history, split
from llm_conformance.suites.model.measure import TOLERANCE, agree, error
from llm_conformance.suites.model.recompute import recompute, some_columns

HEAD, TAIL = split(11, 9)
PROBE = HEAD + TAIL
STALE = [*HEAD[:-1], HEAD[0]]
[LONG_PROBE] = split(64)  # long enough for rounding to tip a choice among experts, if it can
OTHER_SEEDS = (1, 2)
ABOVE_NOISE = 3  # a tolerance is at least this many times the measured noise
BELOW_BUGS = 4  # and a bug must show at this many times the tolerance
WEAKEST_BUG = {"twin": 0.66, "real": 0.09}  # of the four in benchmarks/cache_margin.py
NOT_CAUSAL = 1e-2  # with real weights, or on an accelerator. A twin on a CPU has far less noise
BROKEN_CACHE = "the cache itself is wrong for this model"
POSITIONS = ("max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len")
PICKS_KEYS = re.compile(r'"(keep_window|index)')  # in the config of a model that attends to its top k keys


class NoOracle(CannotJudge):
    """The uncached pass fails a control."""


class NotCausal(NoOracle):
    pass


class NoUncachedPass(NoOracle):
    pass


def measure_noise(twin: Loaded, exact: Loaded) -> float:
    """The error between passes that use no cache. `exact` is the same twin in float32."""
    options = twin.runtime.options
    whole, head, stale = (_uncached(exact, tokens) for tokens in (PROBE, HEAD, STALE + TAIL))
    if error(whole, whole):
        raise NoOracle("the uncached pass gives NaN or equal logits")
    noise = error(head, whole[: len(HEAD)]) if len(whole) == len(PROBE) else 0.0
    if noise > (NOT_CAUSAL if options.real_weights or options.device != "cpu" else TOLERANCE / ABOVE_NOISE):
        raise NotCausal(
            f"the uncached pass is not causal: later tokens change earlier logits (e = {noise:.2g})"
        )
    # What one wrong entry in the cache does to the tokens after it.
    bug = error(stale[-len(TAIL) :], whole[-len(TAIL) :])
    if bug < BELOW_BUGS * TOLERANCE:
        raise NoOracle(
            f"the check has no power: another token in the prefix changes the logits by e = {bug:.2g}"
        )
    if twin is not exact:
        noise = max(noise, error(_uncached(twin, LONG_PROBE), _uncached(exact, LONG_PROBE)))
        if noise == math.inf:
            raise NoOracle(f"the uncached pass gives NaN in {options.dtype}")
    bug = min(bug, WEAKEST_BUG["real" if options.real_weights else "twin"])
    if bug < BELOW_BUGS * ABOVE_NOISE * noise:
        raise Unsupported(
            f"cannot be judged: noise in {options.dtype} (e = {noise:.2g}) could hide a bug (e = {bug:.2g})"
        )
    return noise


def _uncached(twin: Loaded, tokens: list[int]) -> Any:
    rows = twin.operation(Twin.uncached)(tokens)
    if isinstance(rows, Raised):
        raise NoUncachedPass(f"the uncached pass fails: {rows}")
    return rows


def _sound(twin: Loaded, model: Model) -> tuple[Loaded, float]:
    """A twin that passes the controls, and its noise. A wider one is tried, in case ours is too narrow."""
    runtime = twin.runtime

    def measured(**size: int) -> tuple[Loaded, float]:
        chosen = twin.variant(**size)
        exact = chosen if runtime.options.dtype == "float32" else twin.variant(dtype="float32", **size)
        return chosen, measure_noise(chosen, exact)

    try:
        return measured()
    except NoOracle as failed:
        runtime.release.raise_if_listed(str(failed))
        with contextlib.suppress(Unsupported, CannotJudge):
            return measured(scale=2)
        raise type(failed)(
            f"In {runtime.adapter.name}, with {model.name}, {failed}. So there is no oracle."
        ) from None


def config_of(twin: Loaded) -> dict[str, Any]:
    folder = twin.load.arguments.get("folder")
    return json.loads((folder.path / "config.json").read_bytes()) if folder else {}


@dataclass(frozen=True)
class Cache:
    """A cache class of a twin, as its adapter declares it, and what it is held against."""

    twin: Loaded
    model: Model
    name: str
    steps: tuple[str, ...] = ()
    batch_steps: tuple[str, ...] = ()
    tolerance: float = TOLERANCE
    max_tokens: int = LONGEST
    quantized: bool = False
    holds_first: Sequence[int] = ()  # the tokens that a fresh cache of this class is given before any case
    offered: bool = True  # by the runtime, for this model
    # Held against one pass on a fresh cache of this class, where the uncached pass differs from that.
    against_itself: bool = False
    crashes: bool = False  # even in one pass

    def operation(self, role: Role[Any, Any]) -> Pipeline:
        return self.trimmed(self.twin.operation(role).using(cache=self.name))

    def oracle(self, function: Function = recompute) -> Pipeline:
        role, options = (Twin.one_pass, {"cache": self.name}) if self.against_itself else (Twin.uncached, {})
        oracle = self.twin.operation(role).steps[0].function
        return self.trimmed(Pipeline(self.twin).then(function, oracle=oracle, **options))

    def trimmed(self, pipeline: Pipeline) -> Pipeline:
        return pipeline.then(some_columns) if self.twin.runtime.options.real_weights else pipeline

    @property
    def relation(self) -> Function:
        return partial(agree, tolerance=self.tolerance)

    def holds(self, chunks: list[list[int]]) -> bool:
        return bool(_outcome(self.relation, self.operation(Twin.cached)(chunks), self.oracle()(chunks)))

    def is_broken(self) -> bool:
        """Such a fault would come back in generation under every option, and hide any other."""
        try:
            return not self.holds(split(3, WINDOW + 1, 1, 1))
        except Unsupported:
            return False

    def grade(self, failure: Failure, note: Callable[[str], None] | None = None) -> Status:
        excuse = self._excuse(failure)
        if excuse and note:
            note(excuse)
        return Status.PASS if excuse else Status.FAIL

    def grade_generation(self, check: Check, failure: Failure) -> Status:
        """Only shrunk architectures have ties in their gates, or sizes at which they crash.

        Elsewhere a second opinion under other weights would lose the faults that depend on what is generated.
        """
        sure = self.model.model_type in MODEL_TYPES or check.triage.looks_known(failure)
        return Status.FAIL if sure else self.grade(failure)

    def is_known_broken(self, check: Check) -> bool:
        """Says so to `check`. A fault that is not listed may as well be found twice."""
        if broken := check.is_listed("cache.prefix") and self.is_broken():
            check.blocked_by("cache.prefix", BROKEN_CACHE)
        return broken

    def _excuse(self, failure: Failure) -> str | None:
        """Why a failure is the twin's and not the cache's, if the same input holds in another twin."""
        if failure.kind == "hang":
            return None
        if not failure.raised and any(map(self._repeats_tie, _chunks_by_row(failure))):
            return f"A difference in the {self.name} cache was set aside as a tie among repeated tokens."
        claim = failure.claim.stated
        oracle = claim.expected
        for change in [{"scale": 2}] if failure.raised else [{"seed": seed} for seed in OTHER_SEEDS]:
            try:
                other = self.twin.variant(**change)
                actual = replace(claim.pipeline, loaded=other)(failure.input)
                expected = (replace(oracle, loaded=other) if isinstance(oracle, Pipeline) else oracle)(
                    failure.input
                )
            except (
                Unsupported,
                CannotJudge,
            ):  # real weights have no other seed, and a checkpoint no other size
                return None
            if _outcome(claim.relation, actual, expected):
                if failure.raised:
                    return f"A crash of the {self.name} cache was set aside: a larger twin is right."
                return f"A difference in the {self.name} cache was set aside as a tie: other weights lack it."
        return None

    def _repeats_tie(self, chunks: list[list[int]]) -> bool:
        """Equal tokens can tie in a top-k under any weights. Then uncached passes differ among themselves."""
        chunks = [list(self.holds_first)] * bool(self.holds_first) + chunks
        distinct = len({token for chunk in chunks for token in chunk}) == sum(map(len, chunks))
        if distinct or not PICKS_KEYS.search(json.dumps(config_of(self.twin))):
            return False
        uncached = replace(self, against_itself=False).oracle()
        whole, *parts = (uncached(chunks[:end]) for end in range(len(chunks), 0, -1))
        if any(isinstance(each, Raised) for each in (whole, *parts)):
            return False
        return not all(self.relation(part, whole) for part in parts)


def _chunks_by_row(failure: Failure) -> list[list[list[int]]]:
    """What was fed to each row of a cache. Generation may have cut its tokens anywhere."""
    if isinstance(failure.input, dict):
        answers = [each for each in failure.actual if isinstance(each, dict) and "prompt" in each]
        return [[[token] for token in each["prompt"] + each["tokens"]] for each in answers]
    fed = [value for step, value in as_steps(failure.input) if step == "extend"]
    if is_history(failure.input):
        return [fed]
    return [[rows[at] for rows in fed if at < len(rows)] for at in range(max(map(len, fed), default=0))]


def _outcome(relation: Function, actual: Any, expected: Any) -> bool:
    return not isinstance(actual, Raised) and not isinstance(expected, Raised) and relation(actual, expected)


@lru_cache(maxsize=8)  # several properties ask, one after another
def cache_classes(twin: Loaded, model: Model) -> list[Cache]:
    """The classes that the adapter declares, the default first, with tolerances above the noise."""
    twin, noise = _sound(twin, model)
    return declared_classes(twin, model, float(f"{ABOVE_NOISE * noise:.2g}"))


def default_cache(twin: Loaded, model: Model, role: Role[Any, Any], lack: str) -> Cache:
    if not twin.operations(role):
        raise Unsupported(f"{twin.runtime.adapter.name} {lack}")
    return cache_classes(twin, model)[0]


def declared_classes(twin: Loaded, model: Model, floor: float = TOLERANCE) -> list[Cache]:
    if isinstance(declared := twin.operation(Twin.caches)(), Raised):
        raise CannotJudge(f"{twin.runtime.adapter.name} fails when asked for its caches: {declared}")
    room = min(_context(model), _positions(twin))
    return [
        replace(
            cache,
            tolerance=max(cache.tolerance, floor),
            max_tokens=min(cache.max_tokens, room - len(cache.holds_first)),
            against_itself=cache.quantized,
        )
        for cache in (Cache(twin, model, **each) for each in declared)
    ]


def _context(model: Model) -> int:
    """Past this length LongRoPE and dynamic RoPE change frequencies, and by design cached keys do not."""
    config = model.text_config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    lengths = [config.get("max_position_embeddings")]
    if "long_factor" in rope:
        lengths += [each.get("original_max_position_embeddings") for each in (config, rope)]
    return min([LONGEST, *(length for length in lengths if isinstance(length, int) and length > 0)])


def _positions(twin: Loaded) -> int:
    """A table of positions ends, and RoBERTa's starts after its pad id."""
    rows = (config_of(twin).get(key) for key in POSITIONS)
    return min(
        [LONGEST, *(count - FIRST_ORDINARY_ID for count in rows if isinstance(count, int) and count > 64)]
    )
