"""``tapwise algorithms``."""

import inspect
from collections.abc import Callable

import tapwise as tw
from tapwise.cli import terminal
from tapwise.errors import ParameterError
lazy from tapwise.validation import suggest_name


def algorithms(name: str | None = None, /) -> None:
    """List the algorithms and their settings.

    Parameters
    ----------
    name
        One algorithm, to describe in full.
    """
    if name is not None:
        _print_recipe(name.lower())
        return
    terminal.print_summary((key, _summarize_recipe(recipe)) for key, recipe in tw.RECIPES.items())
    terminal.print_line()
    terminal.print_line("Use one as in --algorithm nlms:step=0.5 or --algorithm 'convex:nlms,rls'.")
    terminal.print_line("'tapwise algorithms NAME' gives its settings.")


def _print_recipe(name: str) -> None:
    if name not in tw.RECIPES:
        raise ParameterError(f"there is no algorithm {name!r}; {suggest_name(name, tw.RECIPES)}")
    recipe = tw.RECIPES[name]
    parameters = inspect.signature(recipe).parameters.values()
    arguments = (p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)
    terminal.print_line(f"{name}({', '.join(arguments)})", style="bold")
    for line in ["", *_get_docstring_lines(recipe)]:
        terminal.print_line(line)


def _get_docstring_lines(recipe: Callable[..., object]) -> list[str]:
    return (inspect.getdoc(recipe) or " ").replace("``", "").splitlines()


def _summarize_recipe(recipe: Callable[..., object]) -> str:
    parameters = inspect.signature(recipe).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.KEYWORD_ONLY]
    return _get_docstring_lines(recipe)[0] + (f" Needs {', '.join(required)}." if required else "")
