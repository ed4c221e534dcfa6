"""Greedy generation on the twin's reference pass. A test sets FLAW before it opens a session."""

import json

import numpy as np

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, operation, provides
from llm_conformance.adapters.shared.sessions import next_prompt, reusable
from llm_conformance.adapters.shared.speeches import next_id

FLAW = ""


def identify(program):
    return "1.0", ""


ADAPTER = Adapter("toy-generation", "", requirements=("numpy",), identify=identify)


@provides(roles.Twin)
def twin(model, context):
    from llm_conformance.fixtures.twins.checkpoint import numpy_twin

    return Load(load, {"folder": numpy_twin(model), "flaw": FLAW}, memoize=True)


def load(folder, flaw):
    from llm_conformance.fixtures.twins.reference import Reference

    config = json.loads((folder / "config.json").read_text())
    misread = {"no rope scaling": {"rope_scaling": None}, "window one too wide": {"sliding_window": 9}}
    model = Reference(folder, config | misread.get(flaw, {}))
    model.flaw = flaw
    return model


@operation(roles.Twin.uncached)
def uncached(model, tokens):
    return model.logits(tokens)


@operation(roles.Twin.caches)
def caches(model, _):
    return [{"name": "default"}]


def greedy(model, seen, count, penalised=(), penalty=0):
    """`seen` is what a flawed cache or mask lets the model see of the prompt."""
    tokens, logits, seen = [], [], seen[::-1] if model.flaw == "reads backwards" else seen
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
    return greedy(model, seen, 1)["logits"]


@operation(
    roles.Twin.reuse,
    options={"chunk": [2], "draft": [3]},
    sampling={"penalty": [1]},
    effects=["penalty"],
    refusals=["no drafts for this model"],
)
def serve(model, session, cold=False):
    answers, held, flaw = [], [], "" if cold else model.flaw
    options = {} if cold else session["options"]
    if "draft" in options and flaw == "refuses drafts":
        raise ValueError("no drafts for this model")
    if "draft" in options and flaw == "drafts raise":
        raise ValueError("shapes differ")
    if model.flaw == "always raises":
        raise ValueError("shapes differ")
    penalty = session["sampling"].get("penalty", 0) * (model.flaw != "ignores penalties")
    for request in session["requests"]:
        seen = prompt = next_prompt(answers, request)
        shared = 0 if cold or flaw == "never reuses" else reusable(held, prompt)
        if flaw == "no reuse under a penalty" and penalty:
            shared = 0
        if flaw == "reuses only whole answers" and shared < len(held) - 1:
            shared = 0
        if flaw == "never trims" and shared:
            seen = held + prompt[shared:]
        if flaw == "chunks restart" and "chunk" in options:
            seen = prompt[:shared] + prompt
        if flaw == "dies on a full hit" and prompt == held:
            raise IndexError("nothing to run")
        penalised = prompt[shared:] if flaw == "penalty forgets the cache" else prompt
        answer = greedy(model, seen, session["generate"], penalised, penalty)
        if flaw == "drafts go unchecked" and "draft" in options:
            answer = {"tokens": [*answer["tokens"][:-1], prompt[-1]], "logits": [[]] * session["generate"]}
        answers.append({"prompt": prompt, "reused": shared, **answer})
        held = prompt + answer["tokens"]
    return answers


@operation(roles.Twin.batch, options={"extra_padding": [2]})
def batch(model, batch, alone=False):
    prompts = batch["prompts"]
    width = max(map(len, prompts)) + batch["options"].get("extra_padding", 0)
    leaks = model.flaw == "sees padding" or (model.flaw == "no mask for one row" and len(prompts) == 1)
    rows = [[0] * (width - len(row)) + row for row in prompts] if leaks and not alone else prompts
    if model.flaw == "alone raises on one token" and alone and min(map(len, prompts)) == 1:
        raise IndexError("nothing to prefill")
    if model.flaw == "wrong on one token" and (alone or width == 1):
        rows = [row * 2 + [0] if len(row) == 1 else row for row in rows]
    return [greedy(model, row, batch["generate"]) for row in rows]


def log_softmax(row):
    return row - np.logaddexp.reduce(row)


@operation(roles.Twin.steps, options=[{"num_beams": 2}, {"draft": 1}], effects=["draft"])
def decode(model, batch):
    flaws, options, answers = model.flaw.split(" + "), batch["options"], []
    width = options.get("num_beams", 1)
    for prompt in batch["prompts"]:
        beams = [{"prompt": prompt, "tokens": [], "logits": [], "logprobs": [], "score": 0.0}]
        for step in range(batch["generate"] - ("ends a token early" in flaws and batch["generate"] > 1)):
            longer = []
            for beam in beams:
                past = (beams[0] if "beams share a cache" in flaws else beam)["tokens"]
                kept = "rejected drafts stay" in flaws and "draft" in options and step > 1
                logits = model.logits(prompt + [9] * kept + past)[-1]
                row = logits if "logprobs are logits" in flaws else log_softmax(logits)
                best = np.argsort(row)[::-1]["takes the second best" in flaws and width == 1 :]
                for id in best[: 1 if "beams never branch" in flaws and step else width]:
                    more = {"tokens": [int(id)], "logits": [logits], "logprobs": [row[id]], "score": row[id]}
                    longer.append(beam | {key: beam[key] + value for key, value in more.items()})
            beams = sorted(longer, key=lambda beam: -beam["score"])[:width]
        answers += [beam | {"passes": "draft" in options and "never drafts" not in flaws} for beam in beams]
    return answers


@operation(roles.Twin.continuous, arrivals=["joins", "cached", "leaves"])
def running(model, case):
    answers = []
    for row in case["rows"]:
        seen = (
            row["prompt"][row.get("cached", 0) :]
            if model.flaw == "a joining cache is lost"
            else row["prompt"]
        )
        count = (
            row["generate"] if model.flaw == "a cancelled row goes on" else row.get("leaves", row["generate"])
        )
        answers.append({"prompt": row["prompt"], **greedy(model, seen, count)})
    return answers


@operation(roles.Twin.stops, per_row=True, stops_on_runs=True)
def until(model, case):
    flaw, rows, endings = model.flaw, case["rows"], []
    for row in rows:
        limit = (rows[0] if flaw == "one limit for all" else row)["limit"]
        stops = row["stops"][: 1 if flaw == "only the first stop" else None]
        seen, said = list(row["prompt"]), []
        while len(said) < limit:
            said.append(next_id(rows, seen))
            seen.append(said[-1])
            ends = any(said[-len(stop) :] == stop for stop in stops)
            if ends and not (flaw == "finished rows go on" and len(rows) > 1):
                break
        stopped = ends and flaw != "always says length"
        endings.append({"tokens": said, "finish_reason": "stop" if stopped else "length"})
    return endings


@provides(roles.ShortHead)
def short_head(model, context, embedding_rows, head_rows):
    return Load(head, {"rows": head_rows, "flaw": FLAW})


def head(rows, flaw):
    return rows, flaw


@operation(roles.ShortHead.changed_logits, options=[{"penalty": 1}], effects=["penalty"])
def penalise(head, case):
    rows, flaw = head
    ids = np.array(case["prompt"])
    logits = np.zeros(rows)
    logits[{"wraps": ids % rows, "overruns": ids}.get(flaw, ids[ids < rows])] -= case["options"]["penalty"]
    return [] if flaw == "ignores penalties" else logits.nonzero()[0]
