"""The controls that run before a cache is blamed. docs/caches.md gives the reason for each."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Lacks, Raised, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Role, Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import FIRST_ORDINARY_ID, WINDOW
from llm_conformance.harness.api import Check, Loaded, Pipeline
from llm_conformance.suites.model.histories import LONGEST, split
from llm_conformance.suites.model.measure import TOLERANCE, agree, error
from llm_conformance.suites.model.recompute import recompute, some_columns

HEAD, TAIL = split(11, 9)
PROBE = HEAD + TAIL
STALE = [*HEAD[:-1], HEAD[0]]
[LONG_PROBE] = split(64)  # long enough for rounding to tip a choice among experts, if it can
ABOVE_NOISE = 3  # a tolerance is at least this many times the measured noise
BELOW_BUGS = 4  # and a bug must show at this many times the tolerance
WEAKEST_BUG = {"twin": 0.66, "real": 0.09}  # of the four in benchmarks/cache_margin.py
NOT_CAUSAL = 1e-2  # with real weights, or on an accelerator. A twin on a CPU has far less noise
CAUSAL = "causal-attention"  # the capability that a model with no oracle lacks
POSITIONS = ("max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len")


class NotCausal(Lacks):
    pass


class NoUncachedPass(CannotJudge):
    pass


class NoPower(CannotJudge):
    """The twin's logits depend too little on its prefix to show a fault of a cache."""


def measure_noise(twin: Loaded, exact: Loaded) -> float:
    """The error between passes that use no cache. `exact` is the same twin in float32."""
    options = twin.runtime.options
    whole, head, stale = (_uncached(exact, tokens) for tokens in (PROBE, HEAD, STALE + TAIL))
    if error(whole, whole):
        raise CannotJudge("The uncached pass gives NaN or equal logits, so there is no oracle.")
    noise = error(head, whole[: len(HEAD)]) if len(whole) == len(PROBE) else 0.0
    if noise > (NOT_CAUSAL if options.real_weights or options.device != "cpu" else TOLERANCE / ABOVE_NOISE):
        raise NotCausal(CAUSAL, f"the uncached pass is not causal: it sees later tokens, e = {noise:.2g}")
    # What one wrong entry in the cache does to the tokens after it.
    bug = error(stale[-len(TAIL) :], whole[-len(TAIL) :])
    if bug < BELOW_BUGS * TOLERANCE:
        raise NoPower(f"The check has no power: another token in the prefix gives only e = {bug:.2g}.")
    if twin is not exact:
        noise = max(noise, error(_uncached(twin, LONG_PROBE), _uncached(exact, LONG_PROBE)))
        if noise == math.inf:
            raise CannotJudge(f"The uncached pass gives NaN in {options.dtype}, so there is no oracle.")
    bug = min(bug, WEAKEST_BUG["real" if options.real_weights else "twin"])
    if bug < BELOW_BUGS * ABOVE_NOISE * noise:
        raise Unsupported(
            f"cannot be judged: noise in {options.dtype} (e = {noise:.2g}) could hide a bug (e = {bug:.2g})"
        )
    return noise


def _uncached(twin: Loaded, tokens: list[int]) -> Any:
    rows = twin.operation(Twin.uncached)(tokens)
    if isinstance(rows, Raised):
        raise NoUncachedPass(f"The uncached pass fails, so there is no oracle: {rows}")
    return rows


def _noise(twin: Loaded, **size: int) -> float:
    chosen = twin.variant(**size)
    is_exact = twin.runtime.options.dtype == "float32"
    return measure_noise(chosen, chosen if is_exact else twin.variant(dtype="float32", **size))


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
    trims_past_window: bool = True
    twin_size: dict[str, int] = field(default_factory=dict)  # the provider's parameters, if it was widened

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
        return related(self.relation, self.operation(Twin.cached)(chunks), self.oracle()(chunks))

    def blocks_generation(self, check: Check) -> bool:
        """Whether it is wrong on a plain split, a fault that would come back under every option."""
        try:
            if self.holds(split(3, WINDOW + 1, 1, 1)):
                return False
        except Unsupported:  # a model that returns no cache can still generate
            return False
        check.blocked_by("cache.prefix", "the cache itself is wrong for this model")
        return True


def related(relation: Function, actual: Any, expected: Any) -> bool:
    return not isinstance(actual, Raised) and not isinstance(expected, Raised) and relation(actual, expected)


@lru_cache(maxsize=8)  # several properties ask, one after another
def cache_classes(twin: Loaded, model: Model) -> list[Cache]:
    """The classes that the adapter declares, the default first, with tolerances above the noise."""
    size: dict[str, int] = {}
    try:
        noise = _noise(twin)
    except NoPower as no_power:  # our twin may be too narrow
        try:
            noise = _noise(twin, **(size := {"scale": 2}))
        except Unsupported:  # a checkpoint has one size
            raise no_power from None
    classes = declared_classes(twin.variant(**size), model, float(f"{ABOVE_NOISE * noise:.2g}"))
    return [replace(cache, twin_size=size) for cache in classes]


def default_cache(twin: Loaded, model: Model, role: Role[Any, Any], lack: str) -> Cache:
    if not twin.operations(role):
        raise Unsupported(f"{twin.runtime.name} {lack}")
    return cache_classes(twin, model)[0]


def declared_classes(twin: Loaded, model: Model, floor: float = TOLERANCE) -> list[Cache]:
    if isinstance(declared := twin.operation(Twin.caches)(), Raised):
        raise CannotJudge(f"{twin.runtime.name} fails when asked for its caches: {declared}")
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
