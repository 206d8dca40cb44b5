"""One likely mistake."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.core.errors import warn


@dataclass(frozen=True)
class Finding:
    """A likely mistake: `code` names its kind, and `message` gives the cause and the remedy."""

    code: str
    message: str


def warn_of(findings: Iterable[Finding]) -> None:
    for finding in findings:
        warn(finding.code, finding.message)


def some(names: list[str]) -> str:
    """As in `"a", "b", "c" and 4 more`."""
    listed = ", ".join(f'"{name}"' for name in names[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed
