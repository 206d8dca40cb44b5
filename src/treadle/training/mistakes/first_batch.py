"""Warning of known mistakes at a run's first forward pass."""

from torch import nn

from treadle.core.seeds import preserved_generators
from treadle.data.sources.windows import Batch
from treadle.training.config import FitConfig
from treadle.training.mistakes.finding import Finding, warn_of
from treadle.training.mistakes.inspector import StepInspector
from treadle.training.mistakes.loaders import loader_findings
from treadle.training.mistakes.rates import rate_findings
from treadle.training.position import RunLength
from treadle.training.state import TrainState
from treadle.training.step.forward import Forward, Output


class InspectFirstBatch:
    """Wraps a forward pass. Its first call is inspected, and later ones go straight through."""

    def __init__(self, forward: Forward, state: TrainState, config: FitConfig, length: RunLength) -> None:
        self._forward, self._state, self._config, self._length = forward, state, config, length
        self._is_done = False

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        return self._forward(model, batch) if self._is_done else self._inspected(model, batch)

    def _inspected(self, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        self._is_done = True
        with preserved_generators():  # looking ahead in a schedule runs the user's code, and this batch is seeded
            self._warn_of_settings()
        findings: list[Finding] = []
        inspector = StepInspector(self._state, findings.append)
        try:
            result = inspector.run(self._forward, model, batch)
            inspector.look_for_unoptimized()
            return result
        finally:  # also after an error, which they may explain
            is_expected = {"nonfinite-input"} if self._state.skips_nonfinite else set()
            warn_of(finding for finding in findings if finding.code not in is_expected)

    def _warn_of_settings(self) -> None:
        warn_of(loader_findings(self._config.train, self._config.valid.values(), self._state.model))
        for phase in self._state.phases:
            warn_of(rate_findings(phase, self._length))
