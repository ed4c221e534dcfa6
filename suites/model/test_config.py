"""A runtime reads a model's config as it is written."""

from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.roles import ModelConfig
from llm_conformance.fixtures.formats.config import only_in_rope_parameters, stated
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.settings import wrong_setting
from llm_conformance.harness.api import Check, Failure, Given, NotJudged, Runtime, plain_summary, rule
from llm_conformance.suites.shared.relations import same_setting

SETTINGS = (
    *("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "original_max_position_embeddings"),
    *("sliding_window", "sliding_window_pattern", "layer_types"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
NOT_HELD = NotJudged("setting-not-held", "the config or the runtime has no such setting")


@rule("agreement.config", {"settings": "text"}, reports_loading=ModelConfig)
def test_settings(runtime: Runtime, model: Model, check: Check) -> None:
    """A runtime reads from the config the values that it states. They are those of RoPE, windows, layer
    types and special ids.
    """
    if wrong := wrong_setting(model):
        check.skip(f"{wrong}; see the files runtime")
        return
    read, values = runtime.open(model, ModelConfig).operation(ModelConfig.read), stated(model.config)
    names = [name for name in values if name in SETTINGS or name.startswith("rope_scaling.")]
    names = [name for name in names if values[name] is not None]
    held = [name for name in names if read(name) is not None]
    if dropped := [name for name in names if name not in held]:
        with check.part(f"The runtime holds no value for {', '.join(dropped)}"):
            raise Lacks("all-config-settings")

    def explain(f: Failure) -> str:
        if f.raised:
            return plain_summary(f)
        said = f"config.json gives {f.input} as {f.expected}, and this runtime reads {f.actual}."
        if f.input in only_in_rope_parameters(model.config):
            return f"{said} It does not look in rope_parameters. State the value under the older key too."
        return f"{said} The model will not compute what it was trained to."

    check.that(
        "settings",
        read,
        lambda name: values[name] if name in held else NOT_HELD,
        Given(held),
        relation=same_setting,
        explain=explain,
    )
