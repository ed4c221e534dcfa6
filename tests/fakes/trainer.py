"""transformers' tokenizer as training code calls it, plus the faults under "planted" in config.json."""

import json

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, operation, provides
from llm_conformance.adapters.transformers import tokenizer as real
from llm_conformance.adapters.transformers import tokenizer_arguments as arguments
from llm_conformance.adapters.transformers import training

ADAPTER = Adapter("fake", "it is part of the tests", module="transformers", requirements=("transformers",))


@provides(roles.Tokenizer)
def tokenizer_of(model, context):
    return Load(load, {"folder": model.folder})


def load(folder):
    tokenizer = real.load_tokenizer(folder)
    tokenizer.faults = json.loads((folder / "config.json").read_text())["planted"]
    return tokenizer


encode, encode_by_default, decode, decode_skipping = (
    real.encode,
    real.encode_by_default,
    real.decode,
    real.decode_skipping,
)


@operation(roles.Tokenizer.decode_batch, skips=True)
def decode_batch(tokenizer, rows):
    return tokenizer.batch_decode(rows, skip_special_tokens="batch keeps special" not in tokenizer.faults)


@operation(roles.Tokenizer.encode_padded)
def padded(tokenizer, batch, pad):
    if "truncates one side" in tokenizer.faults and "truncate" in batch:
        batch = batch | {"truncate": "right"}
    rows = training.pad_and_truncate(tokenizer, batch, pad)
    if "masks the right" in tokenizer.faults:
        return [row | {"mask": sorted(row["mask"], reverse=True)} for row in rows]
    return rows


@operation(roles.Tokenizer.encode_padded, marks_special=True)
def collated(tokenizer, batch, pad):
    rows = training.collate_arrays(tokenizer, batch, pad)
    if "pads are not special" in tokenizer.faults:
        return [row | {"special": list(map(min, row["special"], row["mask"]))} for row in rows]
    return rows


encode_unparsed = real.encode_unparsed


@operation(roles.Tokenizer.encode_call, when=lambda tokenizer: "counts bytes" not in tokenizer.faults)
def encode_call(tokenizer, call, pad):
    if "ignores the stride" in tokenizer.faults:
        call = call | {"stride": 0}
    return arguments.call_tokenizer(tokenizer, call, pad)


@operation(roles.Tokenizer.chat_call)
def chat_call(tokenizer, call, template, pad):
    ignored = {
        "drops documents": "documents",
        "does not pad": "padding",
        "trusts text": "sanitize_control_tokens",
    }
    call = {name: call[name] for name in call if name not in map(ignored.get, tokenizer.faults)}
    if "does not pad" in tokenizer.faults:
        call.pop("return_tensors", None)
    return arguments.call_template(tokenizer, call, template, pad)


@operation(roles.Tokenizer.decode_tokens, skips=True)
def decode_tokens(tokenizer, ids):
    join = (
        arguments.join_tokens if "tokens keep special" in tokenizer.faults else arguments.join_tokens_skipping
    )
    return join(tokenizer, ids)


@operation(roles.Tokenizer.decode_cleaned)
def decode_cleaned(tokenizer, ids):
    return (real.decode if "does not clean up" in tokenizer.faults else arguments.decode_cleaning_up)(
        tokenizer, ids
    )


@operation(roles.Tokenizer.offsets)
def offsets(tokenizer, text):
    rows = training.offset_mapping(tokenizer, text)
    if "counts bytes" in tokenizer.faults:
        return [[id, *(len(text[:index].encode()) for index in span)] for id, *span in rows]
    return rows


@operation(roles.Tokenizer.conversation)
def conversation(tokenizer, chat):
    if "drops switches" in tokenizer.faults:
        chat = chat | {"switches": {}}
    text = real.render_with_tools(tokenizer, chat)
    return text.replace("é", "\\u00e9") if "escapes" in tokenizer.faults else text


@operation(roles.Tokenizer.prefill)
def prefill(tokenizer, messages):
    text = real.continue_final_message(tokenizer, messages)
    if "finds the first" in tokenizer.faults:
        return "".join(text.partition(messages[-1]["content"])[:2])
    return text.rstrip() if "trims" in tokenizer.faults else text


@operation(roles.Tokenizer.mask)
def mask(tokenizer, messages, template=None):
    out = training.assistant_mask(tokenizer, messages, template)
    if "misses the end" in tokenizer.faults:
        return out | {
            "mask": [
                flag and next_flag for flag, next_flag in zip(out["mask"], [*out["mask"][1:], 0], strict=True)
            ]
        }
    return out


@operation(roles.Tokenizer.truncated)
def truncated(tokenizer, chat, template=None):
    out, limit = mask(tokenizer, chat["messages"], template), chat["limit"]
    kept = slice(-limit, None) if "cuts the mask's start" in tokenizer.faults else slice(limit)
    return {"ids": out["ids"][:limit], "mask": out["mask"][kept]}


@operation(roles.Tokenizer.mask, own_format=True)
def loss_mask(tokenizer, messages, template=None):
    ids, mask = [], []
    for index, message in enumerate(messages):
        turn = real.encode(tokenizer, message["content"] + tokenizer.eos_token)
        trained = message["role"] == "assistant" or (
            "trains on later users" in tokenizer.faults and index > 1
        )
        ids, mask = ids + turn, mask + [int(trained)] * len(turn)
    return {"ids": ids, "mask": mask}


@operation(roles.Tokenizer.marked, markers={"user": 1})
def marked(tokenizer, messages):
    image = "" if "drops images" in tokenizer.faults else tokenizer.bos_token
    return loss_mask(
        tokenizer,
        [
            each | {"content": image + each["content"]} if each["role"] == "user" else each
            for each in messages
        ],
    )


@operation(roles.Tokenizer.chat, own_format=True)
def own_format(tokenizer, messages):
    """Llama 3's chat format."""
    body = "<|begin_of_text|>{}" if "begins each message" in tokenizer.faults else "{}"
    turn = "<|start_header_id|>{role}<|end_header_id|>\n\n" + body.format("{content}") + "<|eot_id|>"
    text = "".join(turn.format(**message) for message in messages)
    return real.encode(tokenizer, text.replace("\n\n ", " ") if "joins lines" in tokenizer.faults else text)
