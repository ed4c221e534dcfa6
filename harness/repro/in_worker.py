"""Runs a script inside a worker, which is quick because the runtime is already imported there."""

import contextlib
import io
import runpy
import traceback


def run_file(path: str) -> tuple[int, str]:
    """The exit status and the output that `python PATH` would give."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(path)
            status = 0
        except SystemExit as exit:
            status = 1 if exit.code else 0
        except Exception:
            traceback.print_exc(file=output)
            status = 1
    return status, output.getvalue()
