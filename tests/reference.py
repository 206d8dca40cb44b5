"""Writes docs/reference.md from the source: python -m tests.reference"""

import inspect
import re

import treadle
from tests.helpers import ROOT

PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """# Reference

Every public name, with its arguments. The other pages explain them, and [Recipes](recipes.md#the-command) has the
command. `python -m tests.reference` writes this page from the docstrings.
"""


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    shown = [p for p in parameters if p.name not in ("self", "cls")]
    return f"`{name}{inspect.Signature(shown)}`"


def described(thing):
    """Returns the docstring as Markdown, with each argument as an item of a list."""
    text = inspect.cleandoc(vars(thing).get("__doc__") or thing.__doc__ or "")
    text = re.sub(r"\n {8}", " ", re.sub(r"(?m)^(Args|Attributes):\n", "", text))
    return re.sub(r"(?m)^ {4}([\w, ]+):", lambda found: f"- `{found[1].replace(', ', '`, `')}`:", text)


def entry(name, thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception | dict)
    yield f"### {name}"
    if not is_error:
        yield signature(name, thing)
    yield described(thing)
    members = []
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        if not key.startswith("_") and (isinstance(member, property) or inspect.isroutine(member)):
            title = f"`.{key}`" if isinstance(member, property) else signature(f".{key}", getattr(thing, key))
            is_own = not isinstance(member, property) or inspect.isfunction(member.fget)
            summary = (inspect.getdoc(member) or "").partition("\n")[0] if is_own else ""
            members.append(f"| {title} | {summary} |")
    if members:
        yield "\n".join(["| Member | |", "|---|---|", *members])
    if thing is treadle.Trainer:
        yield from ("### Trainer.fit", described(thing.fit))


def page():
    parts = [INTRODUCTION.rstrip()]
    for package in (treadle, treadle.data, treadle.metrics):
        parts.append(f"## {package.__name__}")
        for name in sorted(package.__all__, key=str.lower):
            if callable(thing := getattr(package, name)) and (package, name) != (treadle.data, "Loader"):
                parts += entry(name, thing)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
