"""The columns that Treadle itself writes to the log, as opposed to losses, metrics and what callbacks log."""

_BOOKKEEPING = frozenset(
    {"epoch", "step", "lr", "skipped", "grad_norm", "count", "spike_step", "spike_size"}
    | {"examples_per_s", "count_per_s", "data_wait"}
    | {"cpu_cores", "memory_mib", "accelerator_busy", "accelerator_memory_mib"}
)


def is_result(column: str) -> bool:
    """Returns True for a loss, a metric or a callback's number, and False for the run's position, speed and such."""
    return column not in _BOOKKEEPING and not column.startswith("grad_norm.")
