"""Has the runtimes that come next import and load on another core, while the present one is judged."""

import contextlib
from collections.abc import Iterable

from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session

DEPTH = 2  # runtimes, since one may be judged in less time than the next takes to load


class Prefetcher:
    def __init__(self, session: Session, cells: Iterable[Cell]) -> None:
        self._session = session
        self._cells: dict[str, list[Cell]] = {}
        for cell in cells:
            self._cells.setdefault(cell.runtime, []).append(cell)
        self._importing: set[str] = set()
        self._loading: set[str] = set()

    def following(self, spec: str) -> list[str]:
        """Those that may be started now. A runtime with a version may need installing, which can wait."""
        order = list(self._cells)
        later = order[order.index(spec) + 1 :] if spec in order else []
        return [each for each in later[:DEPTH] if "==" not in each]

    def advance(self, spec: str) -> None:
        """Give the next step to each runtime after this one that has finished its last. Waits for none."""
        for following in self.following(spec):
            if not self._has_model(following):
                continue
            runtime = self._session.runtime(following)
            if following not in self._importing:
                self._importing.add(following)
                runtime.preload()
            elif following not in self._loading and runtime.idle:
                self._loading.add(following)
                self._load(following)

    def _has_model(self, spec: str) -> bool:
        """No runtime is started for a model that is refused."""
        try:
            self._session.model(self._cells[spec][0].model)
        except Exception:  # the cells will meet it again, and report it
            return False
        return True

    def _load(self, spec: str) -> None:
        if self._session.options.real_weights:  # two checkpoints may not fit in memory
            return
        cells = self._cells[spec]
        rules = [rule for cell in cells if cell.model == cells[0].model for rule in cell.rules()]
        with contextlib.suppress(Exception):  # the cells will meet it again, and report it
            model = self._session.model(cells[0].model)
            self._session.runtime(spec).prefetch(model, [each for rule in rules for each in rule.loads])
