"""Runs that the tests of the report page share."""

from report_support import finding, result

from llm_conformance.reports.results import Outcomes, Run, Severity, Status

UPSTREAM = "https://example.org/issues/1"


def known(entry_id, reason, severity=Severity.MEDIUM, upstream=None, **fields):
    entry = {"id": entry_id, "reason": reason, "upstream": upstream}
    return finding(Status.KNOWN, known=entry, severity=severity, **fields)


def unsupported(reason="it lacks the feature", left_out=("not-applicable",), **fields):
    return result("unsupported", reason=reason, cases=0, outcomes=Outcomes(left_out=list(left_out)), **fields)


def servers_run():
    """Three servers and a library. `thin` has no faults, but was hardly tested."""
    crash = known("crash", "The server dies.", Severity.HIGH, UPSTREAM)
    stop = known("stop", "Stop strings are ignored.")
    nul = known("nul", "A NUL byte is garbled.", Severity.LOW)
    tabs = finding(summary="Tabs are lost.", input="\t", expected="\t", actual="", severity=Severity.MEDIUM)
    findings = {
        ("shaky", "m", "serve.text"): [nul, crash],
        ("shaky", "n", "serve.text"): [crash],
        ("steady", "n", "serve.stop"): [stop],
        ("library", "m", "roundtrip.text"): [tabs],
    }
    cells = []
    for model in ("m", "n"):
        for runtime in ("library", "thin", "steady", "shaky"):
            for id in ("roundtrip.text", "serve.text", "serve.stop"):
                place = {"model": model, "runtime": runtime, "property": id}
                if found := findings.get((runtime, model, id)):
                    cells.append(result(found[0].status, findings=found, **place))
                elif runtime == "library" and id != "roundtrip.text":
                    cells.append(unsupported("library has no server", **place))
                elif runtime == "thin" and (model, id) != ("m", "serve.text"):
                    cells.append(unsupported("thin cannot load it", **place))
                else:
                    cells.append(result("pass", **place))
    return Run(cells, {"serve.stop": "Generation halts at a stop string."})


def many_faults_run(count=40):
    """Enough faults, with long enough text, that the page scrolls."""
    severities = list(Severity)
    cells = []
    for n in range(count):
        fault = known(f"fault-{n}", f"Headline number {n}. " + "More words. " * 30, severities[n % 3])
        cells.append(result("known", property=f"roundtrip.p{n}", findings=[fault]))
    return Run(cells)
