"""Generation on the numpy reference model. A test sets FLAW to inject a bug, before it opens a session."""

import json

import numpy as np

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, operation, provides
from llm_conformance.adapters.shared.forced_ids import next_forced_id
from llm_conformance.adapters.shared.sessions import next_prompt, reusable_prefix_length

FLAW = ""


def identify(program):
    return "1.0", ""


ADAPTER = Adapter("toy-generation", "", requirements=("numpy",), identify=identify)


@provides(roles.Twin)
def twin(model, context):
    from llm_conformance.fixtures.twins.checkpoint import numpy_twin

    return Load(load, {"folder": numpy_twin(model), "flaw": FLAW}, memoize=True)


def load(folder, flaw):
    from llm_conformance.fixtures.twins.reference import ReferenceModel

    config = json.loads((folder / "config.json").read_text())
    misread = {"no rope scaling": {"rope_scaling": None}, "window one too wide": {"sliding_window": 9}}
    model = ReferenceModel(folder, config | misread.get(flaw, {}))
    model.flaw = flaw
    return model


@operation(roles.Twin.uncached)
def uncached(model, tokens):
    return model.logits(tokens)


@operation(roles.Twin.caches)
def caches(model, _):
    return [{"name": "default"}]


def greedy_decode(model, seen, count, penalised=(), penalty=0):
    """`seen` is the prompt as the model sees it, which a buggy cache or mask may have changed."""
    if model.flaw == "reverses the prompt":
        seen = seen[::-1]
    tokens, logits = [], []
    for _ in range(count):
        logits.append(model.logits(seen + tokens)[-1])
        logits[-1][[*penalised, *tokens]] -= penalty
        tokens.append(int(logits[-1].argmax()))
    return {"tokens": tokens, "logits": logits}


@operation(roles.Twin.cached)
def cached(model, chunks, cache):
    tokens = [token for chunk in chunks for token in chunk]
    return np.split(model.logits(tokens), np.cumsum([len(chunk) for chunk in chunks[:-1]]))


@operation(roles.Twin.next_logits)
def generate(model, prompt):
    seen = [id for id in prompt if not (model.flaw == "pads with id 2" and id == 2)]
    return greedy_decode(model, seen, 1)["logits"]


@operation(
    roles.Twin.reuse,
    options={"chunk": [2], "draft": [3]},
    sampling={"penalty": [1]},
    effects=["penalty"],
    refusals=["no drafts for this model"],
)
def serve(model, session, cold=False):
    outputs, cached_ids, flaw = [], [], "" if cold else model.flaw
    options = {} if cold else session["options"]
    if "draft" in options and flaw == "refuses drafts":
        raise ValueError("no drafts for this model")
    if "draft" in options and flaw == "drafts raise":
        raise ValueError("shapes differ")
    if model.flaw == "always raises":
        raise ValueError("shapes differ")
    penalty = 0 if model.flaw == "ignores penalties" else session["sampling"].get("penalty", 0)
    for request in session["requests"]:
        seen = prompt = next_prompt(outputs, request)
        shared = 0 if cold or flaw == "never reuses" else reusable_prefix_length(cached_ids, prompt)
        if flaw == "no reuse under a penalty" and penalty:
            shared = 0
        if flaw == "reuses only whole completions" and shared < len(cached_ids) - 1:
            shared = 0
        if flaw == "never trims" and shared:
            seen = cached_ids + prompt[shared:]
        if flaw == "chunked prefill repeats the prefix" and "chunk" in options:
            seen = prompt[:shared] + prompt
        if flaw == "raises on a fully cached prompt" and prompt == cached_ids:
            raise IndexError("nothing to run")
        penalised = prompt[shared:] if flaw == "penalty skips cached tokens" else prompt
        output = greedy_decode(model, seen, session["generate"], penalised, penalty)
        if flaw == "drafts are not verified" and "draft" in options:
            output = {"tokens": [*output["tokens"][:-1], prompt[-1]], "logits": [[]] * session["generate"]}
        outputs.append({"prompt": prompt, "reused": shared, **output})
        cached_ids = prompt + output["tokens"]
    return outputs


@operation(roles.Twin.batch, options={"extra_padding": [2]})
def batch(model, batch, alone=False):
    prompts = batch["prompts"]
    width = max(map(len, prompts)) + batch["options"].get("extra_padding", 0)
    attends_to_padding = model.flaw == "attends to padding" or (
        model.flaw == "no mask for one row" and len(prompts) == 1
    )
    rows = (
        [[0] * (width - len(row)) + row for row in prompts] if attends_to_padding and not alone else prompts
    )
    if model.flaw == "alone raises on one token" and alone and min(map(len, prompts)) == 1:
        raise IndexError("nothing to prefill")
    if model.flaw == "wrong on one token" and (alone or width == 1):
        rows = [row * 2 + [0] if len(row) == 1 else row for row in rows]
    return [greedy_decode(model, row, batch["generate"]) for row in rows]


def log_softmax(row):
    return row - np.logaddexp.reduce(row)


@operation(
    roles.Twin.steps,
    options=[{"num_beams": 2}, {"draft": 1}, {"top_k": 2}, {"top_k": 2, "rng": 0}],
    effects=["draft"],
)
def decode(model, batch):
    flaws, options, outputs = model.flaw.split(" + "), batch["options"], []
    width, steps = options.get("num_beams", 1), batch["generate"]
    random = np.random.default_rng(None if "ignores the seed" in flaws else 0)
    if "ends a token early" in flaws and steps > 1:
        steps -= 1
    for prompt in batch["prompts"]:
        beams = [{"prompt": prompt, "tokens": [], "logits": [], "logprobs": [], "score": 0.0}]
        for step in range(steps):
            longer = []
            for beam in beams:
                past = (beams[0] if "beams share a cache" in flaws else beam)["tokens"]
                if "rejected drafts stay" in flaws and "draft" in options and step > 1:
                    past = [9, *past]
                logits = model.logits(prompt + past)[-1]
                row = logits if "logprobs are logits" in flaws else log_softmax(logits)
                best = np.argsort(row)[::-1]
                if "takes the second best" in flaws and width == 1:
                    best = best[1:]
                if "top_k" in options and "never samples" not in flaws:
                    best = random.permutation(best[:2])
                for id in best[: 1 if "beams never branch" in flaws and step else width]:
                    more = {"tokens": [int(id)], "logits": [logits], "logprobs": [row[id]], "score": row[id]}
                    longer.append(beam | {key: beam[key] + value for key, value in more.items()})
            beams = sorted(longer, key=lambda beam: -beam["score"])[:width]
        outputs += [beam | {"passes": "draft" in options and "never drafts" not in flaws} for beam in beams]
    return outputs


@operation(
    roles.Twin.steps,
    options=[
        {"prefill_chunk_size": 4},
        {"prompt_lookup_num_tokens": 3},
        {"draft_model": 1, "num_draft_tokens": 2},
    ],
    plain_only=True,
)
def traced(model, batch):
    [prompt], options, flaw = batch["prompts"], batch["options"], model.flaw
    output = greedy_decode(model, prompt, batch["generate"])
    ids, known, fed = prompt + output["tokens"], len(prompt), []
    chunk = known if flaw == "ignores the chunk size" else options.get("prefill_chunk_size", known)
    fed += [prompt[:-1][start : start + chunk] for start in range(0, known - 1, chunk)]
    while known < len(ids):
        draft = []
        if "prompt_lookup_num_tokens" in options:
            widths = [1] if flaw == "looks up one token" else [2, 1]
            ends = [
                end for n in widths for end in range(n, known) if ids[end - n : end] == ids[known - n : known]
            ]
            draft = ids[ends[0] : known][:3] if ends else []
        if "draft_model" in options:
            steps = list(zip(ids[known - 1 :], ids[known : known + 2], strict=False))
            draft = [id if last % 3 and flaw != "drafts badly" else id + 1 for last, id in steps]
        fed.append([ids[known - 1], *draft])
        known += 1 + max(n for n in range(len(draft) + 1) if draft[:n] == ids[known : known + n])
    counts = {"prompt_tokens": len(prompt) - (flaw == "miscounts the prompt")}
    return [{"prompt": prompt, "fed": fed, "prompt_counts": counts, **output}]


@operation(
    roles.Twin.continuous,
    arrivals=["joins", "cached", "leaves"],
    row_options={"rank": [2], "stop_below": [64]},
)
def continuous_batch(model, case):
    outputs, flaw = [], model.flaw
    for row in case["rows"]:
        seen = row["prompt"][row.get("cached", 0) if flaw == "loses the cache of a joining row" else 0 :]
        count = row["generate"] if flaw == "a cancelled row continues" else row.get("leaves", row["generate"])
        rank, stop_below = (
            case["rows"][0] if flaw == f"shares {name}" else row for name in ("rank", "stop_below")
        )
        tokens, logits = [], []
        while len(tokens) < count and min(tokens, default=128) >= stop_below.get("options", {}).get(
            "stop_below", 0
        ):
            logits.append(model.logits(seen + tokens)[-1])
            tokens.append(int(np.argsort(logits[-1])[-rank.get("options", {}).get("rank", 1)]))
        outputs.append({"prompt": row["prompt"], "tokens": tokens, "logits": logits})
    return outputs


@operation(roles.Twin.attention, options=[{"window": 4, "batched": True}])
def attention(model, case):
    rows, results = [[], []], []
    window = case["options"].get("window", 99) + (model.flaw == "mask one too wide")
    for step, value in case["steps"]:
        if step == "reorder":
            rows = [rows[index] for index in value]
            continue
        rows = [row + new for row, new in zip(rows, value, strict=True)]
        hidden = set() if model.flaw == "mask shows padding" else {0}
        for row in rows:
            ends = range(len(row) - len(value[0]) + 1, len(row) + 1)
            results.append([sorted(set(row[:end][-window:]) - hidden) for end in ends])
    return results


@operation(roles.Twin.prompt_store, options=[{"recurrent": True}])
def prompt_store(model, case):
    newest_first = list(dict.fromkeys(map(tuple, reversed(case["stored"]))))
    kept = newest_first[:: -1 if model.flaw == "evicts the newest" else 1][: case["limit"]]
    found = []
    for prompt in case["prompts"]:
        cached = max((list(ids) for ids in kept if prompt[: len(ids)] == list(ids)), key=len, default=[])
        found.append([cached, prompt[len(cached) :]])
    return {"sizes": [len(kept)], "found": found}


@operation(roles.Twin.beams, options=[{"num_beams": 1, "length_penalty": 2.0, "early_stopping": True}])
def one_beam(model, case, score):
    beams, penalty = (
        [],
        1 if model.flaw == "ignores the length penalty" else case["options"]["length_penalty"],
    )
    for prompt in case["prompts"]:
        tokens, total = [], 0.0
        while len(tokens) < case["generate"] and not set(tokens) & set(case["stops"]):
            id, logprob = max(score(prompt + tokens).items(), key=lambda item: item[1])
            tokens, total = [*tokens, id], total + logprob
        beams.append({"tokens": tokens, "score": total / len(tokens) ** penalty, "logprob": total})
    return beams


@operation(roles.Twin.stops, per_row=True, stops_on_runs=True)
def generate_until_stop(model, case):
    flaw, rows, completions = model.flaw, case["rows"], []
    for row in rows:
        limit = (rows[0] if flaw == "one limit for all" else row)["limit"]
        stops = row["stops"][: 1 if flaw == "only the first stop" else None]
        seen, generated = list(row["prompt"]), []
        while len(generated) < limit:
            generated.append(next_forced_id(rows, seen))
            seen.append(generated[-1])
            at_stop = any(generated[-len(stop) :] == stop for stop in stops)
            if at_stop and not (flaw == "finished rows continue" and len(rows) > 1):
                break
        stopped = at_stop and flaw != "always reports length"
        completions.append({"tokens": generated, "finish_reason": "stop" if stopped else "length"})
    return completions


@provides(roles.ShortHead)
def short_head(model, context, embedding_rows, head_rows):
    return Load(load_head, {"rows": head_rows, "flaw": FLAW})


def load_head(rows, flaw):
    return rows, flaw


@operation(roles.ShortHead.changed_logits, options=[{"penalty": 1}], effects=["penalty"])
def penalise(head, case):
    rows, flaw = head
    ids = np.array(case["prompt"])
    logits = np.zeros(rows)
    logits[{"wraps": ids % rows, "overruns": ids}.get(flaw, ids[ids < rows])] -= case["options"]["penalty"]
    return [] if flaw == "ignores penalties" else logits.nonzero()[0]
