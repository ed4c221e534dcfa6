"""Servers whose parser works on the simplest call, for the properties that build on tools.parse."""

from collections.abc import Iterator

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Loaded, Runtime
from llm_conformance.suites.shared.server.endpoints import offered_chat_protocols
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of
from llm_conformance.suites.tools.driver import ToolCallDriver, open_server_with_parser
from llm_conformance.suites.tools.tool_template import CALL_TURN, require_tool_template
from llm_conformance.suites.tools.turn_scripts import TurnScriptBuilder


def all_drivers(runtime: Runtime, files: Loaded, model: Model, check: Check) -> list[ToolCallDriver]:
    """One for each protocol that the server offers."""
    if not runtime.provides(Server):
        raise Unsupported(f"tool calls are parsed only in servers, and no {runtime.name} server is tested")
    template = require_tool_template(files, model)
    server = open_server_with_parser(runtime, files, template)
    builder = TurnScriptBuilder(template, scripted_model_of(server.served), template.switch_settings)
    return [ToolCallDriver(server, builder, protocol) for protocol in offered_chat_protocols(server, check)]


def drivers_that_parse_calls(
    runtime: Runtime, files: Loaded, model: Model, check: Check
) -> Iterator[ToolCallDriver]:
    for driver in all_drivers(runtime, files, model, check):
        if working := next((each for each in _variants(driver) if each.parses_correctly(CALL_TURN)), None):
            yield working
        elif driver.output_is_constrained(CALL_TURN):
            check.lacks("template-call-format")
        else:
            check.blocked_by("tools.parse", f"the simplest tool call is not parsed through {driver.protocol}")


def _variants(driver: ToolCallDriver) -> Iterator[ToolCallDriver]:
    """With each setting of the template's switches, and then for a server that has its own template."""
    yield from driver.for_each_setting()
    if (suffix := driver.echoed_suffix_ids({})) is not None:
        yield driver.with_builder(switch_settings=[{}], suffix_length=len(suffix))
