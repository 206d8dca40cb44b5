"""HTML in which whatever is not already markup is text."""

import html
from collections.abc import Iterable
from typing import Any


class Markup(str):
    """Made by `tag`, and so safe as it is."""


def tag(name: str, /, *content: Any, **attributes: Any) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, or at its end for nothing."""
    opening = "".join(f' {k.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for k, v in attributes.items())
    inside = "".join(
        part if isinstance(part, Markup) else html.escape(str(part)) for part in content if part is not None
    )
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def table(head: Iterable[Any] | None, rows: Iterable[Iterable[Any]]) -> Markup:
    top = None if head is None else tag("tr", *(tag("th", cell) for cell in head))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", top, *body), class_="wide")
