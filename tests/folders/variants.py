"""Changes that leave a model healthy."""

import numpy

from folders.damage import (
    GENERATION,
    NAMED,
    older_pair,
    rows,
    setting,
    steps,
    store,
    template,
    tied,
)
from folders.writer import (
    CONFIG,
    EMBEDDING,
    HEAD,
    LAST,
    PAD,
    RESERVED,
    ROWS,
    STOP,
    TEMPLATE,
    WIDTH,
    random,
)

VARIANTS = {
    "as it is": lambda m: None,
    "tied": tied,
    "tied, with the head stored too": lambda m: [tied(m), m.store({HEAD: m.tensors[EMBEDDING]})],
    "sharded": lambda m: m.shard(),
    "quantized by MLX": lambda m: m.quantize_as_mlx(),
    "float16": lambda m: m.save({name: tensor.astype("float16") for name, tensor in m.tensors.items()}),
    "spare rows": steps(
        tied, store(EMBEDDING, random(ROWS + 56, WIDTH)), setting("config.json", vocab_size=ROWS + 56)
    ),
    "untrained pad and reserved rows": rows(EMBEDDING, [PAD, RESERVED, LAST], 0),
    "a mask of -inf": store("model.layers.0.masked_bias", numpy.float32([-numpy.inf])),
    "an adapter": lambda m: m.make_adapter(),
    "with vocab.json and merges.txt": older_pair,
    "template in its own file": steps(
        setting(NAMED, chat_template=...),
        lambda m: m.write("chat_template.jinja", TEMPLATE.replace("\n", "\r\n")),
    ),
    "template of a processor": steps(
        setting(NAMED, chat_template=...), setting("chat_template.json", chat_template=TEMPLATE)
    ),
    "named templates": setting(
        NAMED, chat_template=[{"name": "tools", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    ),
    "template marks generation": template(
        "{{ m.content }}<|stop|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|stop|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|stop|>{% endif %}",
    ),
    "template takes no system message": template(
        "<|turn|>{{", "{{ raise_exception('') if m.role == 'system' }}<|turn|>{{"
    ),
    "tokens as objects": setting(NAMED, eos_token={"__type": "AddedToken", "content": "<|stop|>"}),
    "the base model's EOS as pad": setting(NAMED, pad_token="<|eos|>"),
    "one stop id": setting(GENERATION, eos_token_id=STOP),
    "no generation config": lambda m: m.remove(GENERATION),
    "nested config": lambda m: [m.remove("config.json"), m.set("config.json", text_config=CONFIG)],
    "no limit of length": setting(NAMED, model_max_length=1e30),
    "sizes by layer, and settings left open": setting(
        "config.json", sliding_window=[8, 0], rope_scaling=None
    ),
}
