"""The controls that run before a cache is blamed. docs/caches.md gives the reason for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from llm_conformance.adapters.protocol import Function, Unsupported
from llm_conformance.adapters.recompute import recompute, some_columns
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.wire import Raised
from llm_conformance.reports.results import Status
from llm_conformance.suites.histories import LONGEST, as_steps, split
from llm_conformance.suites.measure import TOLERANCE, agree, error

HEAD, TAIL = split(11, 9)
PROBE = HEAD + TAIL
STALE = [*HEAD[:-1], HEAD[0]]
[LONG_PROBE] = split(64)  # long enough for rounding to tip a choice among experts, if it can
OTHER_SEEDS = (1, 2)
ABOVE_NOISE = 3  # a tolerance is at least this many times the measured noise
BELOW_BUGS = 4  # and a bug must show at this many times the tolerance
WEAKEST_BUG = {"twin": 0.66, "real": 0.09}  # of the four in benchmarks/cache_margin.py
NOT_CAUSAL = 1e-2


def measure_noise(twin: Subject, model: Model) -> float:
    """The error between passes that use no cache. Raises Unsupported if the oracle is of no use."""
    whole, head, stale = (_uncached(twin, tokens) for tokens in (PROBE, HEAD, STALE + TAIL))
    if error(whole, whole):
        raise Unsupported("the uncached pass gives NaN or equal scores, so there is no oracle")
    noise = error(head, whole[: len(HEAD)]) if len(whole) == len(PROBE) else 0.0
    dtype = twin.runtime.options.dtype
    if dtype != "float32":
        exact = twin.runtime.open(model, "twin", dtype="float32")
        noise = max(noise, error(_uncached(twin, LONG_PROBE), _uncached(exact, LONG_PROBE)))
    elif noise > NOT_CAUSAL:
        raise Unsupported(
            f"the uncached pass is not causal: later tokens change earlier scores (e = {noise:.2g})"
        )
    # What one wrong entry in the cache does to the tokens after it.
    bug = error(stale[-len(TAIL) :], whole[-len(TAIL) :])
    if bug < BELOW_BUGS * TOLERANCE:
        raise Unsupported(
            f"the check has no power: another token in the prefix changes the scores by e = {bug:.2g}"
        )
    bug = min(bug, WEAKEST_BUG["real" if twin.runtime.options.real_weights else "twin"])
    if bug < BELOW_BUGS * ABOVE_NOISE * noise:
        raise Unsupported(
            f"cannot be judged: noise in {dtype} (e = {noise:.2g}) could hide a bug (e = {bug:.2g})"
        )
    return noise


def _uncached(twin: Subject, tokens: list[int]) -> Any:
    rows = twin.way("uncached")(tokens)
    if isinstance(rows, Raised):
        raise Unsupported(f"the uncached pass fails, so there is no oracle: {rows}")
    return rows


@dataclass(frozen=True)
class Cache:
    """A cache class of a twin, as its adapter declares it, and what it is held against."""

    twin: Subject
    model: Model
    name: str
    steps: tuple[str, ...] = ()
    tolerance: float = TOLERANCE
    max_tokens: int = LONGEST
    quantized: bool = False
    # Held against one pass on a fresh cache of this class, where the uncached pass differs from that.
    against_itself: bool = False
    crashes: bool = False  # even in one pass

    def way(self, role: str) -> Route:
        return self._trimmed(self.twin.way(role).using(cache=self.name))

    def oracle(self, function: Function = recompute) -> Route:
        role, options = ("one_pass", {"cache": self.name}) if self.against_itself else ("uncached", {})
        oracle = self.twin.way(role).steps[0].function
        return self._trimmed(Route(self.twin).then(function, oracle=oracle, **options))

    def _trimmed(self, route: Route) -> Route:
        return route.then(some_columns) if self.twin.runtime.options.real_weights else route

    @property
    def relation(self) -> Function:
        return partial(agree, tolerance=self.tolerance)

    def holds(self, chunks: list[list[int]]) -> bool:
        return bool(_outcome(self.relation, self.way("cached")(chunks), self.oracle()(chunks)))

    def grade(self, failure: Failure, note: Callable[[str], None] | None = None) -> Status:
        excuse = self._excuse(failure)
        if excuse and note:
            note(excuse)
        return Status.PASS if excuse else Status.FAIL

    def _excuse(self, failure: Failure) -> str | None:
        """Why a failure is the twin's and not the cache's, if the same input holds in another twin."""
        if failure.kind == "hang":
            return None
        if (
            not failure.raised
            and isinstance(failure.input, list)
            and self._repeats_tie(as_steps(failure.input))
        ):
            return f"A difference in the {self.name} cache was set aside as a tie among repeated tokens."
        claim = failure.claim
        assert isinstance(claim.expected, Route)
        for change in [{"scale": 2}] if failure.raised else [{"seed": seed} for seed in OTHER_SEEDS]:
            try:
                other = self.twin.runtime.open(self.model, "twin", **change)
                actual = replace(claim.route, subject=other)(failure.input)
                expected = replace(claim.expected, subject=other)(failure.input)
            except Unsupported:  # real weights have no other seed, and a checkpoint no other size
                return None
            if _outcome(claim.relation, actual, expected):
                if failure.raised:
                    return f"A crash of the {self.name} cache was set aside: a larger twin is right."
                return f"A difference in the {self.name} cache was set aside as a tie: other weights lack it."
        return None

    def _repeats_tie(self, steps: list[Any]) -> bool:
        """Equal tokens can tie in a top-k under any weights. Then uncached passes differ among themselves."""
        chunks = [value for step, value in steps if step == "extend"]
        if len({token for chunk in chunks for token in chunk}) == sum(map(len, chunks)):
            return False
        uncached = replace(self, against_itself=False).oracle()
        whole, *parts = (uncached(chunks[:end]) for end in range(len(chunks), 0, -1))
        if any(isinstance(each, Raised) for each in (whole, *parts)):
            return False
        return not all(self.relation(part, whole) for part in parts)


def _outcome(relation: Function, actual: Any, expected: Any) -> bool:
    return not isinstance(actual, Raised) and not isinstance(expected, Raised) and relation(actual, expected)


@lru_cache(maxsize=8)  # several properties ask, one after another
def cache_classes(twin: Subject, model: Model) -> list[Cache]:
    """The classes that the adapter declares, the default first, with tolerances above the noise."""
    floor = float(f"{ABOVE_NOISE * measure_noise(twin, model):.2g}")
    return [
        replace(
            cache,
            tolerance=max(cache.tolerance, floor),
            max_tokens=min(cache.max_tokens, _context(model)),
            against_itself=cache.quantized,
        )
        for cache in (Cache(twin, model, **declared) for declared in twin.way("caches")())
    ]


def _context(model: Model) -> int:
    """Past this length LongRoPE and dynamic RoPE change frequencies, and by design cached keys do not."""
    config = model.text_config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    lengths = [config.get("max_position_embeddings")]
    if "long_factor" in rope:
        lengths += [each.get("original_max_position_embeddings") for each in (config, rope)]
    return min([LONGEST, *(length for length in lengths if isinstance(length, int) and length > 0)])
