"""Renders a table of strings, heading row first, as plain text, HTML or LaTeX."""

import html
import re

type Rows = list[list[str]]

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # options of the previous row's \\
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def format_text_table(rows: Rows, caption: str) -> str:
    """Align the first column left and the others right, under ``caption``."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths, strict=True)])
        for row in rows
    )
    return "\n".join([caption, *lines])


def format_html_table(rows: Rows, caption: str) -> str:
    """Render a ``<table>`` element with every cell escaped."""
    body = "".join(
        "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for index, row in enumerate(rows)
        for tag in ["td" if index else "th"]
    )
    # The classes stop a notebook from reading a label's dollar signs as mathematics.
    opening_tag = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening_tag}<caption>{html.escape(caption)}</caption>{body}</table>"


def format_latex_table(rows: Rows, caption: str) -> str:
    """Render a ``table`` environment, with the rules of the booktabs package."""
    heading, *body = ("  " + " & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        heading,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    """Escape special characters and line breaks, and typeset a leading minus sign as one."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"^-(?=\d)", "$-$", printable.translate(LATEX_ESCAPES))
