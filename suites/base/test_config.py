"""A model's config against its base's."""

import json
import re
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.formats.config import stated
from llm_conformance.fixtures.settings import wrong_setting
from llm_conformance.harness.api import Failure
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import fixes
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.steps import or_default
from llm_conformance.suites.shared.files.stored import is_adapter

# Settings that no forward pass reads, or that another property judges.
INERT = re.compile(
    r"_.*|.*(version|dtype|dropout|pdrop|_token_ids?|_token_index|_coef|jitter.*)|.*(quant|compression|initializ).*"
    r"|architectures|auto_map|use_cache|cache_implementation|vocab_size|pretraining_tp|output_.*|return_dict"
    r"|id2label|label2id|problem_type|gradient_checkpointing|tokenizer_class|use_sliding_window|max_window_layers"
    r"|model_type|summary_.*|unsloth.*"
)
# A difference in one of these changes the logits. In any other it may.
DECISIVE = re.compile(
    r"rope_.*|.*rotary.*|original_max_position_embeddings|sliding_window.*|layer_types|no_rope_.*|.*_chunk_size"
    r"|(num|n)_.*|.*_(size|dim|rank|eps|epsilon|act|activation|bias|softcapping|multiplier|scalar|scaling|factor)"
    r"|activation_function|norm_topk_prob|scoring_func|topk_.*|tie_word_embeddings"
)
# What runtimes take where a config is silent, unless the family's data has its own.
DEFAULTS = {"rope_theta": 10000, "partial_rotary_factor": 1, "rope_scaling.rope_type": "default"}
IN_A_GGUF = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
    *("rope_theta", "rope_local_base_freq", "rope_scaling.rope_type", "rope_scaling.factor"),
    *("max_position_embeddings", "original_max_position_embeddings", "sliding_window", "num_experts_per_tok"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
UNCHANGED = "the model was tuned with its base's value"
SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@base_rule("base.config")
def test_values(pair: Comparison) -> None:
    """The values that shape the computation are the base's, however each is spelled."""
    files, base = pair.files, pair.base
    if is_adapter(files) and not files.model.config:
        raise Unsupported("an adapter has no config, and so is used with its base's")
    if not (base.gguf or base.model.config):
        raise Unsupported("the base has no config.json")
    if wrong := wrong_setting(files.model) or wrong_setting(base.model):
        raise Unsupported(f"{wrong}; see agreement.config")
    if not (files.gguf or files.model.config):
        claim(
            pair.check,
            "a config",
            files.operation(Files.saved),
            "config.json",
            [["config.json"]],
            lambda _: "The base has a config.json, and this model has none. No runtime can load it.",
            relation=is_.present,
        )
        return
    ours, theirs = _values(files), _values(base)
    for name in _names(pair, ours, theirs):
        _claim_value(pair, name, ours, theirs)
    if (
        not (files.gguf or base.gguf)
        and ours.get("vocab_size") not in (None, theirs.get("vocab_size"))
        and "vocab_size" in theirs
    ):
        pair.say(f"vocab_size is {ours['vocab_size']}, and was {theirs['vocab_size']}.")


def _values(files: ModelFiles) -> dict[str, Any]:
    if not files.gguf:
        return stated(files.model.config)
    values = {name: files.read(files.operation(Files.stated), name) for name in IN_A_GGUF}
    return {
        name: value for name, value in values.items() if value is not None and not isinstance(value, list)
    }


def _default(pair: Comparison, name: str) -> Any:
    config = pair.base.model.text_config or pair.files.model.text_config
    own = architecture(config.get("model_type")).checkpoint.get(name, DEFAULTS.get(name))
    return None if own == "null" else own


def _names(pair: Comparison, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """A key that one side lacks may stand for a default, so it counts only where we know that default."""
    if ours.get("rope_scaling.rope_type") != theirs.get(
        "rope_scaling.rope_type"
    ):  # its factors then differ too
        theirs = {
            name: value
            for name, value in theirs.items()
            if not re.match(r"rope_scaling\.(?!rope_type)|original_", name)
        }
    if pair.files.gguf or pair.base.gguf:
        return _names_in_gguf(pair, ours, theirs)
    both = [name for name in theirs if name in ours and None not in (ours[name], theirs[name])]
    lost = [name for name in theirs if ours.get(name) is None and theirs[name] is not None]
    gained = [name for name in ours if theirs.get(name) is None and ours[name] is not None]
    switches = re.compile(r"sliding_window|.*softcapping")
    names = both + [name for name in lost if _default(pair, name) is not None or switches.fullmatch(name)]
    names += [name for name in lost if name.startswith("rope_scaling.")]
    names += [
        name
        for name in gained
        if name in architecture(theirs.get("model_type")).checkpoint
        and name not in ("original_max_position_embeddings",)
    ]
    names += [name for name in gained if name in theirs and switches.fullmatch(name)]
    return [
        name
        for name in dict.fromkeys(names)
        if not (INERT.fullmatch(name) or isinstance(theirs.get(name), dict))
    ]


def _names_in_gguf(pair: Comparison, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    names = [name for name in IN_A_GGUF if None not in (ours.get(name), theirs.get(name))]
    if pair.files.gguf and "rope_theta" in theirs and "rope_theta" not in ours:
        names.append("rope_theta")
    left = set[str]()
    gguf = pair.files if pair.files.gguf else pair.base
    kinds = {each.get("rope_scaling.rope_type") for each in (ours, theirs)}
    # The factors of these are tensors, which a bare vocabulary lacks. Other kinds have no key.
    if not kinds <= {"default", "linear", "yarn", *(("llama3", "longrope") if gguf.weights.tensors else ())}:
        left.add("rope_scaling.rope_type")
    if "kv_lora_rank" in ours | theirs:  # latent attention is stored as one key head
        left.add("num_key_value_heads")
    if "num_nextn_predict_layers" in ours | theirs:  # which some converters count as blocks
        left.add("num_hidden_layers")
    return [name for name in names if name not in left]


def _claim_value(pair: Comparison, name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    files, base, default = pair.files, pair.base, _default(pair, name)
    if files.gguf and name == "rope_theta":
        default = 10000  # llama.cpp's, for every architecture
    if (
        name == "tie_word_embeddings"
        and ours.get(name) is False
        and files.weights.head
        and theirs.get(name) is not False
    ):
        pair.say("the head is no longer tied to the embedding.")
        return
    # A null that is written out switches a feature off.
    read, expected = (
        side.operation(Files.stated)
        if name in values
        else side.operation(Files.stated).then(or_default, default=default)
        for side, values in ((files, ours), (base, theirs))
    )

    def explain(f: Failure) -> str:
        now, before = (json.dumps(value)[:80] for value in (f.actual, f.expected))
        where = files.model.gguf.path.name if files.gguf and files.model.gguf else "config.json"
        said = (
            f"{name} is {now if name in ours else f'absent, and so {now},'} in {where}, and {before} in the "
            "base."
        )
        if name == "max_position_embeddings":
            return f"{said} Runtimes size the context by it. Unless that is meant, restore the base's value."
        return (
            f"{said} The weights were trained with the base's value, and with another they give worse text "
            "and no error. Restore it, unless the model was tuned with this one."
        )

    label = f"{name}{' of the GGUF' * files.gguf}"
    claim(
        pair.check,
        label,
        read,
        expected,
        [name],
        explain,
        warn=not DECISIVE.fullmatch(name),
        relation=is_.same_value,
        fix=fixes.fix(files, lambda _: _restored(pair, name, ours, theirs), UNCHANGED),
    )


def _restored(pair: Comparison, name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> list[fixes.Edit]:
    """Only a value that is lost, or reset to the default. Any other may be meant."""
    config, value = pair.files.model.text_config, theirs.get(name)
    if pair.base.gguf or value is None or ours.get(name) not in (None, _default(pair, name)):
        return []
    keys, gathered = [name], config.get("rope_parameters") or {}
    if gathered and re.fullmatch(r"rope_theta|rope_scaling\..*|partial_rotary_factor", name):
        if "full_attention" in gathered:  # by the type of layer
            return []
        keys.append(f"rope_parameters.{name.rpartition('.')[2]}")
    elif not name.startswith("rope_") and name not in pair.base.model.text_config:  # it has another name
        return []
    return [{"place": fixes.in_config(pair.files, key), "set": value} for key in keys]


@base_rule("base.config")
def test_sampling(pair: Comparison) -> None:
    """The defaults for sampling are the base's."""
    files, base = pair.files, pair.base
    if files.gguf or is_adapter(files) or not base.model.generation_config.get("do_sample"):
        return

    def lost(_: Failure) -> list[fixes.Edit]:
        ours, theirs = files.model.generation_config, base.model.generation_config
        keys = [key for key in SAMPLING if key in theirs and key not in ours]
        # A new file would take the place of config.json's stop set.
        return [{"place": f"generation_config.json: {key}", "set": theirs[key]} for key in keys if ours]

    for key in SAMPLING:
        held = key not in base.model.generation_config or claim(
            pair.check,
            "sampling",
            files.setting,
            base.setting,
            [f"generation_config.json: {key}"],
            lambda f: (
                f"{files.where(f.input)} is {'absent' if f.actual is None else json.dumps(f.actual)}, and "
                f"{json.dumps(f.expected)} in the base. Runtimes that take their defaults from that file "
                "will sample otherwise. Unless that is meant, copy the base's values."
            ),
            warn=True,
            fix=fixes.fix(files, lost),
        )
        if not held:
            return
