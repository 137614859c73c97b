"""HTML in which a plain string is always text, so that nothing from a run can become markup."""

import html
from collections.abc import Iterable, Sequence

from hardy.text import printable


class Markup(str):
    """Already HTML."""


def escape(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(str(value)))


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(map(escape, children)))


def tag(name: str, *children: object, css: str = "", **attributes: str) -> Markup:
    attributes |= {"class": css} if css else {}
    opening = name + "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{opening}>{join(children)}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], css: str = "") -> Markup:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, css=css), css="scroll")


def folded(summary: str, *children: object) -> Markup:
    return tag("details", tag("summary", summary), *children)
