"""The part of a script that sends OpenAI-protocol requests, reads the responses and compares them."""

import inspect
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.http_protocols import PROTOCOLS, protocol_name_of, wire_body
from llm_conformance.adapters.values import Body
from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase
from llm_conformance.harness.repro.server.judging import LIST_READERS, READERS, comparison, printed
from llm_conformance.harness.repro.server.narrowing import NarrowCheck, narrow_check
from llm_conformance.harness.repro.server.reading import reading_for
from llm_conformance.harness.repro.server.start import Start, indented, source_of, wrapped
from llm_conformance.harness.repro.server.violations import first_check
from llm_conformance.harness.repro.trial_run import server_error_pattern

REPLY_FIELDS = (
    *("text", "reasoning", "calls", "finish_reason", "usage"),
    *("refused", "stop_string", "choices", "logprobs"),
)
ACCEPT_REFUSAL = """\
if 400 <= reply.status < 500:
    print("The server refuses the request, which is correct:", ascii(reply.read()))
    sys.exit(0)"""
READ_WITH_SDK = """\
client = {sdk}(base_url={url}, api_key={key}, max_retries=0,
               http_client=httpx2.Client(trust_env=False, timeout=120))
try:
    actual = {call}
except Exception as error:
    actual = repr(error)"""
# trial_run.py recognizes these messages.
CATCH_NO_RESPONSE = """\
except (OSError, http.client.HTTPException) as error:
    time.sleep(1)  # lets the server finish its log
    sys.exit(f"expected: a response\\nactual:   no response ({error!r})")"""
REQUIRE_SUCCESS = """\
if {failed}:
    sys.exit(f"expected: a complete response\\nactual:   HTTP {{reply.status}} {{{shown}!a}}")"""
STREAM_FAILED = (
    """reply.status != 200 or re.search('"error": ?[^n ]|event: error', text)"""
    """ or not re.search('{ending}', text)"""
)
STREAM_ENDINGS = {"responses": "response.(completed|incomplete)", "messages": "message_delta"}


class NoTemplate(Exception):
    """The generic writer must write this script."""


def path_of(start: Start, request: Body) -> str:
    return start.root + PROTOCOLS[protocol_name_of(request)].path


def _body(request: Body, model_name: Any) -> Body:
    return {"model": model_name} | wire_body(request)


def require_response(
    send: str, raised: Raised, stream: bool = False, protocol: str = "chat", may_refuse: bool = False
) -> str:
    """Lines that end the script if the request fails."""
    lines = [
        f"reply = {send}",
        *[ACCEPT_REFUSAL] * may_refuse,
        'text = reply.read().decode(errors="replace")',
    ]
    if "no response" in (server_error_pattern(raised) or ""):
        lines = ["try:", *indented(lines), CATCH_NO_RESPONSE]
    failed, shown = (
        (
            STREAM_FAILED.format(ending=STREAM_ENDINGS.get(protocol, '"finish_reason": ?"')),
            "text.splitlines()[-4:]",
        )
        if stream
        else ("reply.status != 200", "text")
    )
    return "\n".join([*lines, REQUIRE_SUCCESS.format(failed=failed, shown=shown)])


@dataclass
class RequestWriter:
    case: ServerCase
    start: Start
    draft: ScriptDraft
    _defined: dict[str, str] = field(default_factory=dict)  # the template of each function in the script

    def lines(self) -> list[str]:
        case = self.case
        lines = [f"# {comment}" for comment in case.comments]
        if case.tested.reader_names == ["raw_response"] and not case.raised:
            return [*lines, *self._sdk_lines()]
        if case.raised:
            return [*lines, *self._exchange(case.tested, "", ""), 'print("The server responded correctly.")']
        if case.tested.reader_names in (["protocol_violations"], ["tool_call_violations"]):
            if not (check := first_check(case.actual, case.tested.requests[0])):
                raise NoTemplate
            label, expression, expected = check
            template = f"{{{literal(label)}: {expression}}}".replace("{", "{{").replace("}", "}}")
            return [*lines, *self._narrow_lines(NarrowCheck(template, {label: expected}))]
        if narrow := narrow_check(case):
            return [*lines, *self._narrow_lines(narrow)]
        if isinstance(case.expected, Exchange):
            lines += [*self._judged_exchange(case.expected, "expected"), ""]
        lines += self._judged_exchange(case.tested, "actual")
        return [*lines, *comparison(self.draft, case.relation, case.expected, case.actual)]

    def _narrow_lines(self, check: NarrowCheck) -> list[str]:
        lines = self._exchange(self.case.tested, "actual", check.template)
        return [*lines, self.draft.assign("expected", check.expected), *printed(check.condition, check.label)]

    def _sdk_lines(self) -> list[str]:
        """The same request through the protocol's official SDK."""
        [request] = self.case.tested.requests
        name, body = protocol_name_of(request), _body(request, self.start.model_name)
        stream, own_keys = (
            bool(body.pop("stream", False)),
            ("model", "messages", "input", "prompt", "max_tokens"),
        )
        arguments = {key: body.pop(key) for key in own_keys if key in body} | {"extra_body": body}
        reader = getattr(inspect.getmodule(self.case.relation), f"read_{name}")
        package, root = (
            ("anthropic.Anthropic", self.start.root.removesuffix("/v1"))
            if name == "messages"
            else ("openai.OpenAI", self.start.root)
        )
        for module in (package.partition(".")[0], "httpx2"):
            self.draft.namespace.add_import(f"import {module}", module)
        call = self.draft.call(reader, ["client", "request"], {"stream": stream})
        url = f"{self.start.origin} + {literal(root)}" if root else self.start.origin
        return [
            *wrapped(
                "request = {",
                [f"{literal(key)}: {source_of(value)}" for key, value in arguments.items()],
                "}",
            ),
            READ_WITH_SDK.format(sdk=package, url=url, key=self.start.api_key, call=call),
            self.draft.assign("expected", self.case.actual["message"]),
            *printed("actual == expected"),
        ]

    def _judged_exchange(self, exchange: Exchange, target: str) -> list[str]:
        names, table = exchange.reader_names, READERS if exchange.is_single else LIST_READERS
        if names and names[0] in table and names[1:] in ([], ["missing_as_zero"]):
            return self._exchange(exchange, target, table[names[0]])
        call = target
        for step in exchange.readers:
            call = self.draft.call(step.function, [call], step.options)
        source = self.draft.namespace.source("")
        if not names or re.search(r'\["(flaws|ids|events)"\]', source):
            raise NoTemplate
        reply = ",\n          ".join(
            f'"{name}": {{{name}}}' for name in REPLY_FIELDS if f'"{name}"' in source or f"'{name}'" in source
        )
        lines = self._exchange(exchange, target, "{{" + reply + "}}")
        if any("echo_words" in step.options for step in exchange.readers):
            lines.insert(0, "# The test model answers with rare words that encode the ids of its prompt.")
        return [*lines, f"{target} = {call}"]

    def _exchange(self, exchange: Exchange, target: str, template: str) -> list[str]:
        bodies = [_body(request, self.start.model_name) for request in exchange.requests]
        if exchange.is_single:
            *lines, value = self._read(exchange.requests[0], template)
            items = [f"{literal(name)}: {source_of(value)}" for name, value in bodies[0].items()]
            return [*wrapped("request = {", items, "}"), *lines, *([f"{target} = {value}"] if value else [])]
        lines, calls = [], []
        for request, body in zip(exchange.requests, bodies, strict=True):
            if self._defined.get(name := _function_name(request)) != template:
                self._defined[name] = template
                *steps, value = (
                    self._hang_up(request) if request.get("hangs_up") else self._read(request, template)
                )
                lines += [
                    f"def {name}(request):",
                    *indented([*steps, *([f"return {value}"] if value else [])]),
                    "",
                ]
            separator = ", " if exchange.operation == "at_once" else "("
            calls.append(f"{'pool.submit(' if separator == ', ' else ''}{name}{separator}{source_of(body)})")
        if exchange.operation == "at_once":
            lines.append(f"pool = concurrent.futures.ThreadPoolExecutor({len(calls)})")
            lines += ["futures = [", *indented([f"{call}," for call in calls]), "]"]
            lines.append(f"{target or 'responses'} = [future.result() for future in futures]")
        elif not target:
            return lines + calls
        else:
            lines += [f"{target} = [", *indented([f"{call}," for call in calls]), "]"]
        if target and any(request.get("hangs_up") for request in exchange.requests):
            lines.append(f"{target} = [result for result in {target} if result is not None]")
        return lines

    def _read(self, request: Body, template: str) -> list[str]:
        """Lines that send `request`, and last the expression for its result, if the script needs one."""
        send, stream = f"send({literal(path_of(self.start, request))}, request)", bool(request.get("stream"))
        protocol, may_refuse = protocol_name_of(request), bool(request.get("may_refuse"))
        if self.case.raised:
            return [require_response(send, self.case.raised, stream, protocol, may_refuse), ""]
        reading = reading_for(protocol, stream, self._arguments_are_json)
        value = template.format(**reading.fields)
        value = re.sub(r'(?<!join)\((choice\["message"\]\.get\("content"\) or "")\)(?!\.)', r"\1", value)
        if may_refuse:
            return [f"reply = {send}", ACCEPT_REFUSAL, *reading.lines_for(value, "reply"), value]
        return [*(reading.lines_for(value, send) or [send]), value]

    @property
    def _arguments_are_json(self) -> bool:
        """Whether a correct response has complete arguments, and the wrong one has too."""
        actual, name = self.case.actual, getattr(self.case.relation, "__name__", "")
        if name not in ("same_json", "same_calls", "has_no_call"):
            return False
        return all(isinstance(call["arguments"], dict) for call in actual["calls"])

    def _hang_up(self, request: Body) -> list[str]:
        lines = [f"path, body = {literal(path_of(self.start, request))}, request", *self.start.connect]
        if request.get("stream"):
            lines += ["with connection.getresponse() as response:", "    response.read(1)"]
        return [*lines, "connection.close()", ""]


def _function_name(request: Body) -> str:
    prefixes = ["cancelled_" if request.get("hangs_up") else "", "streamed_" if request.get("stream") else ""]
    names = {
        "chat": "chat",
        "completions": "completion",
        "responses": "create_response",
        "messages": "create_message",
    }
    return "".join(prefixes) + names[protocol_name_of(request)]


def curl_commands(case: ReproCase, server_case: ServerCase, start: Start) -> list[str]:
    """curl reads no .curlrc (-q) and uses no proxy, so a request and its key go only to this address."""
    key = server_case.server.get("key_variable")
    headers = '-H "Content-Type: application/json"' + (f' -H "Authorization: Bearer ${key}"' if key else "")
    concurrent, commands = server_case.tested.operation == "at_once", []
    for request in server_case.tested.requests:
        url = start.shell_url + path_of(start, request)
        url = f'"{url}"' if start.shell_command else shlex.quote(url)
        body = shlex.quote(json.dumps(_body(request, start.shell_model_name)))
        if path := script.served_model_path(case):  # it appears as a JSON string inside single quotes
            default = re.sub(r"[^\w.-]", "_", Path(path).name)
            variable = f'"${{{script.SERVED_MODEL_VARIABLE}:-{default}}}"'
            body = body.replace(shlex.quote(json.dumps(path))[1:-1], f"\"'{variable}'\"")
        own_headers = headers
        if key and protocol_name_of(request) == "messages":
            own_headers += f' -H "x-api-key: ${key}" -H "anthropic-version: 2023-06-01"'
        options = "-sSN --max-time 0.05" if request.get("hangs_up") else "-sSN"
        commands.append(
            f'curl -q --noproxy "*" {options} {url} {own_headers} -d {body}{" &" if concurrent else ""}'
        )
    return [*commands, "wait"] if concurrent else commands
