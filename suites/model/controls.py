"""Sanity checks that run before a cache is tested: the uncached pass must be a usable reference."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from llm_conformance.adapters.errors import CannotJudge, Lacks, Raised, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Role, Twin
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import FIRST_ORDINARY_ID, WINDOW
from llm_conformance.fixtures.twins.checkpoint import MODEL_TYPES, numpy_twin, read_twin_config
from llm_conformance.harness.api import Check, Effort, Loaded, Pipeline
from llm_conformance.suites.model.histories import MAX_CASE_TOKENS, token_chunks
from llm_conformance.suites.model.measure import FLOAT32_TOLERANCE, logit_error, logits_match
from llm_conformance.suites.model.recompute import recompute, truncate_vocabulary

PROBE_PREFIX, PROBE_SUFFIX = token_chunks(11, 9)
PROBE_PROMPT = PROBE_PREFIX + PROBE_SUFFIX
PREFIX_WITH_ONE_WRONG_TOKEN = [*PROBE_PREFIX[:-1], PROBE_PREFIX[0]]
[LONG_PROBE_PROMPT] = token_chunks(64)  # long enough for rounding to change the routing to experts, if it can
MIN_TOLERANCE_TO_NOISE_RATIO = 3
MIN_BUG_TO_TOLERANCE_RATIO = 4
# The smallest logit error of the four bugs that benchmarks/cache_margin.py injects, by kind of weights.
SMALLEST_BUG_ERROR = {"twin": 0.66, "real": 0.09}
# How much later tokens may change earlier logits with real weights or on an accelerator. A twin on a CPU has
# far less noise.
MAX_CAUSALITY_NOISE = 1e-2
CAUSAL_CAPABILITY = "causal-attention"
MAX_POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len")
QUICK_STRIDE = 4

Item = TypeVar("Item")


class NotCausal(Lacks):
    pass


class UncachedPassFailed(CannotJudge):
    pass


class InsensitiveToPrefix(CannotJudge):
    """The twin's logits depend too little on earlier tokens to reveal a cache bug."""


def measure_noise(twin: Loaded, float32_twin: Loaded) -> float:
    """The logit error between passes that use no cache. Raises if a cache bug could not be detected."""
    options = twin.runtime.options
    whole, prefix, altered = (
        _uncached_logits(float32_twin, tokens)
        for tokens in (PROBE_PROMPT, PROBE_PREFIX, PREFIX_WITH_ONE_WRONG_TOKEN + PROBE_SUFFIX)
    )
    if logit_error(whole, whole):
        raise CannotJudge(
            "A forward pass without a cache gives NaN or constant logits, so there is no reference to "
            "compare the cache with."
        )
    noise = logit_error(prefix, whole[: len(PROBE_PREFIX)]) if len(whole) == len(PROBE_PROMPT) else 0.0
    if options.real_weights or options.device != "cpu":
        max_noise = MAX_CAUSALITY_NOISE
    else:
        max_noise = FLOAT32_TOLERANCE / MIN_TOLERANCE_TO_NOISE_RATIO
    if noise > max_noise:
        raise NotCausal(
            CAUSAL_CAPABILITY,
            f"the forward pass is not causal: later tokens change earlier logits (logit error {noise:.2g})",
        )
    # The effect of one wrong cache entry on the tokens after it.
    bug_error = logit_error(altered[-len(PROBE_SUFFIX) :], whole[-len(PROBE_SUFFIX) :])
    if bug_error < MIN_BUG_TO_TOLERANCE_RATIO * FLOAT32_TOLERANCE:
        raise InsensitiveToPrefix(
            "A cache bug could not be detected in this model, because changing an earlier token barely "
            f"changes later logits (logit error {bug_error:.2g})."
        )
    if twin is not float32_twin:
        rounded, exact = (_uncached_logits(loaded, LONG_PROBE_PROMPT) for loaded in (twin, float32_twin))
        noise = max(noise, logit_error(rounded, exact))
        if noise == math.inf:
            raise CannotJudge(
                f"A forward pass without a cache gives NaN in {options.dtype}, so there is no reference to "
                "compare the cache with. Try --dtype float32."
            )
    bug_error = min(bug_error, SMALLEST_BUG_ERROR["real" if options.real_weights else "twin"])
    if bug_error < MIN_BUG_TO_TOLERANCE_RATIO * MIN_TOLERANCE_TO_NOISE_RATIO * noise:
        raise Unsupported(
            f"rounding noise in {options.dtype} (logit error {noise:.2g}) could hide a cache bug "
            f"(logit error {bug_error:.2g}), so the cache cannot be tested at this precision"
        )
    return noise


def _uncached_logits(twin: Loaded, tokens: list[int]) -> Any:
    rows = twin.operation(Twin.uncached)(tokens)
    if isinstance(rows, Raised):
        raise UncachedPassFailed(
            "A forward pass without a cache fails, so there is no reference to compare the cache with: "
            f"{rows}"
        )
    return rows


def _measure_noise_at_size(twin: Loaded, **size: int) -> float:
    resized = twin.variant(**size)
    is_float32 = twin.runtime.options.dtype == "float32"
    return measure_noise(resized, resized if is_float32 else twin.variant(dtype="float32", **size))


def read_loaded_config(twin: Loaded) -> dict[str, Any]:
    folder = twin.load.arguments.get("folder")
    return json.loads((folder.path / "config.json").read_bytes()) if folder else {}


@dataclass(frozen=True)
class CacheUnderTest:
    """One of a runtime's cache classes for a twin, and how its logits are compared."""

    twin: Loaded
    model: Model
    # The adapter declares these fields under the same names.
    name: str
    steps: tuple[str, ...] = ()  # the history steps that it supports besides "extend"
    batch_steps: tuple[str, ...] = ()
    tolerance: float = FLOAT32_TOLERANCE
    max_tokens: int = MAX_CASE_TOKENS
    quantized: bool = False
    holds_first: Sequence[int] = ()  # the tokens that a new cache of this class is fed before any case
    offered: bool = True  # false if the runtime has this class, but not for this model

    # The reference is one pass on an empty cache of this class, because the uncached pass differs from that.
    reference_uses_cache: bool = False
    single_pass_fails: bool = False
    can_trim_past_window: bool = True
    twin_size: dict[str, int] = field(default_factory=dict)  # the provider's parameters, for a widened twin

    @cached_property
    def is_plain(self) -> bool:
        """Whether this is a float32 Llama or Phi-3 twin with only full attention.

        Its cache has no window edge or recurrent state, so it gets fewer generated cases. In return it hosts
        the claims about code that does not depend on the model, which other architectures would only repeat.
        """
        options, model_type = self.twin.runtime.options, self.model.model_type
        if options.real_weights or options.dtype != "float32" or model_type not in MODEL_TYPES:
            return False
        window = read_twin_config(numpy_twin(self.model).path).get("sliding_window")
        return window != WINDOW and not architecture(model_type).has_gemma_layer_layout

    def examples(self, count: int) -> int:
        """How many cases to generate, if a model that is not plain gets `count`."""
        is_nightly = self.twin.runtime.options.effort is Effort.NIGHTLY
        return count // 3 if self.is_plain and not is_nightly else count

    def sample(self, items: Collection[Item], few: int = QUICK_STRIDE) -> list[Item]:
        """All items. At quick effort a plain model gets only some, chosen by the seed, if over `few`."""
        options = self.twin.runtime.options
        if options.effort is Effort.QUICK and self.is_plain and len(items) > few:
            return list(items)[options.seed % min(QUICK_STRIDE, len(items)) :: QUICK_STRIDE]
        return list(items)

    def operation(self, role: Role[Any, Any]) -> Pipeline:
        return self.limit_vocabulary(self.twin.operation(role).using(cache=self.name))

    def oracle(self, function: Function = recompute) -> Pipeline:
        if self.reference_uses_cache:
            reference, options = self.twin.operation(Twin.one_pass), {"cache": self.name}
        else:
            reference, options = self.twin.operation(Twin.uncached), {}
        oracle = reference.steps[0].function
        return self.limit_vocabulary(Pipeline(self.twin).then(function, oracle=oracle, **options))

    def limit_vocabulary(self, pipeline: Pipeline) -> Pipeline:
        return pipeline.then(truncate_vocabulary) if self.twin.runtime.options.real_weights else pipeline

    @property
    def relation(self) -> Function:
        return partial(logits_match, tolerance=self.tolerance)

    def is_correct_on(self, chunks: list[list[int]]) -> bool:
        return relation_holds(self.relation, self.operation(Twin.cached)(chunks), self.oracle()(chunks))

    def block_if_broken(self, check: Check) -> bool:
        """Whether the cache is wrong on a simple split, in which case the property is recorded as blocked.

        That fault would otherwise be reported again under every generation option.
        """
        try:
            if self.is_correct_on(token_chunks(3, WINDOW + 1, 1, 1)):
                return False
        except Unsupported:  # a model that returns no cache can still generate
            return False
        check.blocked_by(
            "cache.prefix", "the KV cache is already wrong for this model in plain forward passes"
        )
        return True


def relation_holds(relation: Function, actual: Any, expected: Any) -> bool:
    return not isinstance(actual, Raised) and not isinstance(expected, Raised) and relation(actual, expected)


@lru_cache(maxsize=8)  # several properties call this in a row
def cache_classes(twin: Loaded, model: Model) -> list[CacheUnderTest]:
    """The adapter's cache classes, default first, with tolerances above the measured noise."""
    size: dict[str, int] = {}
    try:
        noise = _measure_noise_at_size(twin)
    except InsensitiveToPrefix as insensitive:  # the twin may be too narrow
        size = {"scale": 2}
        try:
            noise = _measure_noise_at_size(twin, **size)
        except Unsupported:  # a checkpoint cannot be widened
            raise insensitive from None
    min_tolerance = float(f"{MIN_TOLERANCE_TO_NOISE_RATIO * noise:.2g}")
    caches = declared_cache_classes(twin.variant(**size), model, min_tolerance)
    return [replace(cache, twin_size=size) for cache in caches]


def default_cache(twin: Loaded, model: Model, role: Role[Any, Any], missing_feature: str) -> CacheUnderTest:
    """Raises Unsupported if the runtime has no operation for `role`. `missing_feature` follows its name."""
    if not twin.operations(role):
        raise Unsupported(f"{twin.runtime.name} {missing_feature}")
    return cache_classes(twin, model)[0]


def declared_cache_classes(
    twin: Loaded, model: Model, min_tolerance: float = FLOAT32_TOLERANCE
) -> list[CacheUnderTest]:
    if isinstance(declared := twin.operation(Twin.caches)(), Raised):
        raise CannotJudge(f"Listing the cache classes of {twin.runtime.name} failed: {declared}")
    max_length = min(_max_length_with_fixed_rope(model), _max_length_in_position_table(twin))
    return [
        replace(
            cache,
            tolerance=max(cache.tolerance, min_tolerance),
            max_tokens=min(cache.max_tokens, max_length - len(cache.holds_first)),
            reference_uses_cache=cache.quantized,
        )
        for cache in (CacheUnderTest(twin, model, **fields) for fields in declared)
    ]


def _max_length_with_fixed_rope(model: Model) -> int:
    """Past this length LongRoPE and dynamic RoPE change frequencies. By design, cached keys do not follow."""
    config = model.text_config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    lengths = [config.get("max_position_embeddings")]
    if "long_factor" in rope:
        lengths += [settings.get("original_max_position_embeddings") for settings in (config, rope)]
    return min([MAX_CASE_TOKENS, *(length for length in lengths if isinstance(length, int) and length > 0)])


def _max_length_in_position_table(twin: Loaded) -> int:
    """Leaves a margin, because RoBERTa's positions start after its pad id."""
    config = read_loaded_config(twin)
    sizes = [config.get(key) for key in MAX_POSITION_KEYS]
    lengths = [size - FIRST_ORDINARY_ID for size in sizes if isinstance(size, int) and size > 64]
    return min([MAX_CASE_TOKENS, *lengths])
