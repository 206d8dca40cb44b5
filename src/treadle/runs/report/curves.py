"""Which charts the report has, and what is marked on them."""

from collections.abc import Iterator, Sequence

from treadle.runs.history import panels_of
from treadle.runs.report.chart import Chart, Curve, Mark, Point, colour, log_chart
from treadle.runs.stored import Line, StoredRun

_MAX_CHARTS = 60  # of losses and metrics
_MAX_MARKED = 6  # charts of losses, or of gradient norms, that have marks
_SPEED = {"lr": "learning rate", "examples_per_s": "examples a second", "data_wait": "waiting for data"}
_SPEED |= {"count_per_s": "count a second"}
_USAGE = {"cpu_cores": "cores in use", "memory_mib": "memory, MiB", "accelerator_busy": "accelerator busy"}


def charts_of(runs: Sequence[StoredRun], logs: list[list[Line]], marks: list[Mark]) -> dict[str, list[Chart]]:
    """Returns the charts under each heading. The first losses are drawn on a log scale too."""
    learning = list(_learning_curves(runs, logs).items())
    heading = "Learning" if len(learning) <= _MAX_CHARTS else f"Learning: {_MAX_CHARTS} of {len(learning):,} charts"
    if len(learning) > _MAX_CHARTS:  # the monitored column is among those shown
        learning.sort(key=lambda panel: not any(curve.best for curve in panel[1]))
    losses = [quantity for quantity, _ in learning if quantity.endswith("loss")][:_MAX_MARKED]
    charts: list[Chart | None] = []
    for quantity, curves in learning[:_MAX_CHARTS]:
        if quantity in losses:
            charts += [Chart(quantity, curves, marks), log_chart(quantity, curves, marks)]
        else:
            charts.append(Chart(quantity, curves))
    charts += _gradient_charts(runs, logs, marks)
    return {heading: list(filter(None, charts)), "Rate and speed": list(_speed_charts(runs, logs))}


def _learning_curves(runs: Sequence[StoredRun], logs: list[list[Line]]) -> dict[str, list[Curve]]:
    """Returns the curves of each loss and metric. One run has a colour for each data set; several have one each."""
    curves: dict[str, list[Curve]] = {}
    for run_number, (run, lines) in enumerate(zip(runs, logs, strict=True)):
        for quantity, columns in panels_of(_columns(lines)).items():
            first_colour = 0 if "train" in columns else 1
            for set_number, (label, column) in enumerate(columns.items(), first_colour):
                best = (run.best["step"], run.best["score"]) if run.best.get("monitor") == column else None
                if len(runs) == 1:
                    curve = Curve(label, _points(lines, column), colour(set_number), best=best)
                else:
                    opacity = 0.4 if label == "train" and len(columns) > 1 else 1
                    curve = Curve(f"{run.name} {label}", _points(lines, column), colour(run_number), opacity, best)
                curves.setdefault(quantity, []).append(curve)
    return curves


def _gradient_charts(runs: Sequence[StoredRun], logs: list[list[Line]], marks: list[Mark]) -> Iterator[Chart]:
    """Yields a chart for each phase. The scale is a log one, since a spike may be a thousand times the usual norm."""
    columns = _columns([line for lines in logs for line in lines])
    for column in [name for name in columns if name.partition(".")[0] == "grad_norm"][:_MAX_MARKED]:
        phase = column.partition(".")[2]
        title, curves = f"gradient norm of {phase}" if phase else "gradient norm", _of_each_run(runs, logs, column)
        yield log_chart(title, curves, marks) or Chart(title, curves, marks, from_zero=True)


def _speed_charts(runs: Sequence[StoredRun], logs: list[list[Line]]) -> Iterator[Chart]:
    for column, title in (_SPEED | _USAGE).items():
        if curves := _of_each_run(runs, logs, column):
            yield Chart(title, curves, from_zero=True, is_share=column in ("data_wait", "accelerator_busy"))


def _of_each_run(runs: Sequence[StoredRun], logs: list[list[Line]], column: str) -> list[Curve]:
    labels = [run.name for run in runs] if len(runs) > 1 else [""]
    curves = [Curve(labels[k], _points(lines, column), colour(k)) for k, lines in enumerate(logs)]
    return [curve for curve in curves if curve.points]


def _columns(lines: list[Line]) -> dict[str, None]:
    return {name: None for line in lines for name in line}


def _points(lines: list[Line], column: str) -> list[Point]:
    return [(line["step"], line[column]) for line in lines if column in line]
