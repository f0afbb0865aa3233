"""Algorithms written as text, on the command line and in study files.

The text is a call of a recipe, ``convex(nlms(step=0.1), rls)``, whose outermost brackets may be
a colon, ``cim_pnmcc:step=0.3,width=1``. It is parsed as Python but never run.
"""

import ast
import inspect
import warnings

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.algorithms.recipes import RECIPES
from tapwise.errors import ParameterError
from tapwise.validation import suggest_name

MAX_TEXT_LENGTH = 2000
_LITERALS = {"true": True, "false": False, "none": None}
_SYNTAX_HINT = "write it as in 'nlms:step=0.5,eps=1e-6' or 'convex:nlms(step=0.1),rls'"


def parse_algorithm(text: str) -> Algorithm:
    """Build the algorithm that `text` names, such as ``"cim_pnmcc:step=0.3,width=1"``."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ParameterError(f"an algorithm is written in at most {MAX_TEXT_LENGTH} characters")
    name, colon, arguments = " ".join(text.lower().split()).partition(":")
    call = name.replace("-", "_") + f"({arguments})" if colon else name
    try:
        with warnings.catch_warnings(action="error"):
            tree = ast.parse(call, mode="eval").body
        return _evaluate_node(tree, depth=0)
    except SyntaxError, RecursionError, MemoryError, UnicodeError:  # how Python's parser fails
        raise ParameterError(f"cannot read the algorithm {text!r}; {_SYNTAX_HINT}") from None


def _evaluate_node(node: ast.expr, depth: int) -> Algorithm:
    """Build the algorithm of a recipe name or call `node`, nested `depth` calls deep."""
    if depth > limits.MAX_NESTING_DEPTH:
        raise ParameterError(f"algorithms may be nested at most {limits.MAX_NESTING_DEPTH} deep")
    match node:
        case ast.Name(name):
            return _call_recipe(name, [], [])
        case ast.Call(ast.Name(name), wrapped, settings):
            return _call_recipe(
                name, [_evaluate_node(inner, depth + 1) for inner in wrapped], settings
            )
    raise SyntaxError


def _call_recipe(name: str, wrapped: list[Algorithm], keywords: list[ast.keyword]) -> Algorithm:
    """Validate `wrapped` and `keywords` against the recipe `name`, and call it."""
    if name not in RECIPES:
        raise ParameterError(f"there is no algorithm {name!r}; {suggest_name(name, RECIPES)}")
    parameters = inspect.signature(RECIPES[name]).parameters
    defaults = {key: p.default for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    expected_count = len(parameters) - len(defaults)
    if len(wrapped) != expected_count:
        example = f"{name}({', '.join(['nlms', 'rls'][:expected_count])})"
        raise ParameterError(
            f"{name} wraps {expected_count or 'no'} other algorithms, as in '{example}'"
        )
    settings = _parse_settings(name, keywords, defaults)
    for key, default in defaults.items():
        if default is inspect.Parameter.empty and key not in settings:
            raise ParameterError(f"{name} has no default {key}; give one, as in '{name}:{key}=...'")
    return RECIPES[name](*wrapped, **settings)


def _parse_settings(
    name: str, keywords: list[ast.keyword], defaults: dict[str, object]
) -> dict[str, object]:
    """Convert `keywords` to values, refusing unknown and duplicate names."""
    settings: dict[str, object] = {}
    for keyword in keywords:
        key = keyword.arg or "**"
        if key not in defaults:
            suggestion = suggest_name(key, defaults) if defaults else "it takes none"
            raise ParameterError(f"{name} has no setting {key!r}; {suggestion}")
        if key in settings:
            raise ParameterError(f"{key} is given twice for {name}; keep one")
        settings[key] = _parse_literal(key, keyword.value)
        if isinstance(defaults[key], bool) and not isinstance(settings[key], bool):
            raise ParameterError(f"{key} must be true or false, not {settings[key]}")
    return settings


def _parse_literal(key: str, node: ast.expr) -> object:
    match node:
        case ast.Name(word) if word in _LITERALS:
            return _LITERALS[word]
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ParameterError(f"{key} must be a number, true or false, not {ast.unparse(node)}")
