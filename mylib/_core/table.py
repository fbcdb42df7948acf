"""Tables as text for terminals and as HTML for notebooks, and short lists of names."""

from collections.abc import Sequence

Rows = Sequence[Sequence[object]]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" * (len(names) > 3)
    return ", ".join(repr(name) for name in names[:3]) + more


def as_text(header: Sequence[str], rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(header: Sequence[str], rows: Rows) -> str:
    import html

    def line(tag: str, row: Sequence[object]) -> str:
        cells = "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in row)
        return f"<tr>{cells}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
