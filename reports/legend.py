"""What each status and severity means, for the legend of the page."""

from llm_conformance.reports.results import Severity, Status

STATUS_MEANINGS = {
    Status.FAIL: "A new fault: it is in neither the list of known faults nor the baseline.",
    Status.ERROR: "The test could not finish, so the result is unknown.",
    Status.KNOWN: "A real fault that is already in the list of known faults or in the baseline.",
    Status.FIXED: "A known fault no longer occurs.",
    Status.WARN: "Risky behaviour that may be intended.",
    Status.PASS: "Correct on every input that was tried.",
    Status.MISSING: "Not tested: the runtime is not installed, or the model could not be downloaded.",
    Status.UNSUPPORTED: "Not tested: the runtime or the model lacks the feature.",
}
SEVERITY_MEANINGS = {
    Severity.HIGH: "A crash, a hang or silently wrong output on ordinary input.",
    Severity.MEDIUM: "A crash, a hang or wrong output on unusual input, or an error on an ordinary request.",
    Severity.LOW: "Cosmetic, or needs a contrived input.",
}
