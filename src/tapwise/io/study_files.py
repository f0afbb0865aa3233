"""Study files: a scenario, and the algorithms or the sweep to run on it, in TOML."""

import inspect
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tapwise import limits
from tapwise.algorithms import Algorithm
from tapwise.errors import DataError, TapwiseError
from tapwise.io.algorithm_text import parse_algorithm
from tapwise.io.decoding import read_text_file
from tapwise.scenarios import Scenario, signals, systems
from tapwise.studies import Study, simulate, sweep
from tapwise.validation import require_in_range, require_integer, suggest_name
lazy from tapwise.io.signals import read_signal

type _Table = dict[str, Any]


@dataclass(frozen=True)
class StudyFile:
    """A study that is ready to run, and the files that it was read from."""

    run: Callable[..., Study]  # takes the options of `simulate`
    level_db: float | None
    files: tuple[Path, ...]
    notes: tuple[str, ...]


def read_study(path: Path) -> StudyFile:
    """Parse the TOML study file at ``path``."""
    if not path.is_file() or path.stat().st_size > limits.MAX_STUDY_FILE_BYTES:
        raise DataError(
            f"{path} is no file of at most {limits.MAX_STUDY_FILE_BYTES >> 20} MiB; give a study "
            "in TOML, with long responses and recordings in files of their own"
        )
    text = read_text_file(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a study in TOML: {error}") from None
    with _prefix_errors(str(path)):
        return _StudyParser([path]).parse_study(document)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of any tapwise error with its ``location`` in the file."""
    try:
        yield
    except TapwiseError as error:
        raise DataError(f"{location}: {error}") from None


def _validate_keys(table: object, known: Collection[str], required: Collection[str] = ()) -> _Table:
    """Return ``table`` if all its keys are ``known`` and the ``required`` ones are present."""
    if not isinstance(table, dict):
        raise DataError(f"expected a table with keys from {', '.join(known)}, not {table!r:.60}")
    for key in table:
        if key not in known:
            raise DataError(f"there is no key {key!r} here; {suggest_name(key, known)}")
    for key in required:
        if key not in table:
            raise DataError(f"the key {key!r} is missing; add it")
    return table


def _convert_count(value: object) -> Any:
    """Convert an integral float to int, because TOML parses a count such as ``1e4`` as float."""
    is_count = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_count else value  # type: ignore[call-overload]


def _convert_to_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _build_algorithm(recipe: object, /, **settings: object) -> Algorithm:
    """Build the algorithm that the text ``recipe`` describes, with additional ``settings``."""
    if not isinstance(recipe, str):
        raise DataError('name an algorithm, as in "nlms:step=0.5" or {recipe = "nlms", step = 0.5}')
    if not settings:
        return parse_algorithm(recipe)
    name, _, given = recipe.partition(":")
    added = (f"{key}={_convert_count(value)!r}" for key, value in settings.items())
    return parse_algorithm(f"{name}:{','.join(filter(None, [given.strip(), *added]))}")


def _split_recipe(entry: object) -> tuple[object, _Table]:
    """Split an entry into its recipe text and its other settings."""
    if not isinstance(entry, dict):
        return entry, {}
    if "recipe" not in entry:
        raise DataError(f"the key 'recipe' is missing among {[*entry]}; quote a label with a dot")
    return entry["recipe"], {key: value for key, value in entry.items() if key != "recipe"}


def _build_algorithms(table: object) -> dict[str, Algorithm]:
    if not isinstance(table, dict) or not table:
        raise DataError('give each a line under [algorithms], such as NLMS = "nlms:step=0.5"')
    require_integer(1, limits.MAX_STUDY_ALGORITHMS, **{"the number of algorithms": len(table)})
    algorithms = {}
    for label, entry in table.items():
        with _prefix_errors(repr(label)):
            recipe, settings = _split_recipe(entry)
            algorithms[label] = _build_algorithm(recipe, **settings)
    return algorithms


@dataclass
class _StudyParser:
    """Builds objects from TOML tables, and records the files that they reference."""

    files: list[Path]
    notes: list[str] = field(default_factory=list)
    depth: int = 0

    def parse_study(self, document: _Table) -> StudyFile:
        known = "trials", "seed", "level_db", "scenario", "algorithms", "sweep"
        _validate_keys(document, known, required=["scenario"])
        if ("algorithms" in document) == ("sweep" in document):
            raise DataError("a study needs either [algorithms] or [sweep], and not both")
        if "level_db" in document:
            require_in_range(-3000, 3000, level_db=document["level_db"])
        with _prefix_errors("scenario"):
            scenario = self._build_object(Scenario, document["scenario"])
        options = {
            key: _convert_count(document[key]) for key in ("trials", "seed") if key in document
        }
        run: Callable[..., Study]
        if "sweep" in document:
            with _prefix_errors("sweep"):
                recipe, grid = _split_recipe(document["sweep"])
            grid = {
                name: list(map(_convert_count, _convert_to_list(values)))
                for name, values in grid.items()
            }
            run = partial(sweep, partial(_build_algorithm, recipe), grid, scenario, **options)
        else:
            with _prefix_errors("algorithms"):
                run = partial(
                    simulate, _build_algorithms(document["algorithms"]), scenario, **options
                )
        return StudyFile(run, document.get("level_db"), tuple(self.files), tuple(self.notes))

    def _build_object(self, kind: type, table: object) -> Any:
        """Instantiate the class ``kind`` with the keyword arguments in ``table``."""
        parameters = inspect.signature(kind).parameters
        required = [name for name, item in parameters.items() if item.default is item.empty]
        arguments = {}
        for key, value in _validate_keys(table, parameters, required).items():
            with _prefix_errors(key):
                arguments[key] = self._parse_value(kind, key, value)
        return kind(**arguments)

    def _parse_value(self, kind: type, key: str, value: object) -> object:
        match key:
            case "system":
                return self._parse_system(value)
            case "systems":
                return [self._parse_system(item) for item in _convert_to_list(value)]
            case "input" | "noise" | "input_noise" | "signal":
                return self._parse_kind_table(value, signals.KINDS)
            case "response" | "h" | "g" | "samples" if kind is not Scenario:
                return self._parse_vector(value)
            case "at":
                return [_convert_count(item) for item in _convert_to_list(value)]
            case "random_start" | "is_complex" if not isinstance(value, bool):
                raise DataError(f"write true or false, without quotes, not {value!r}")
        return _convert_count(value)

    def _parse_system(self, value: object) -> object:
        is_described = isinstance(value, dict) and "file" not in value
        return (
            self._parse_kind_table(value, systems.KINDS)
            if is_described
            else self._parse_vector(value)
        )

    def _parse_kind_table(self, table: object, kinds: dict[str, Any]) -> object:
        """Instantiate the class that the table's ``kind`` key selects from ``kinds``."""
        if not isinstance(table, dict) or "kind" not in table:
            raise DataError(f"give a table whose key 'kind' is one of {', '.join(kinds)}")
        name = str(table["kind"]).strip().lower().replace("-", "_")
        if name not in kinds:
            raise DataError(f"there is no kind {table['kind']!r}; {suggest_name(name, kinds)}")
        self.depth += 1
        require_integer(1, limits.MAX_NESTING_DEPTH, **{"the depth of nesting": self.depth})
        built = self._build_object(kinds[name], {key: table[key] for key in table if key != "kind"})
        self.depth -= 1
        return built

    def _parse_vector(self, value: object) -> object:
        """Parse a list of numbers (complex ones quoted), a file name, or ``{file, column}``."""
        if isinstance(value, str | dict):
            table = {"file": value} if isinstance(value, str) else value
            return self._read_samples(
                **_validate_keys(table, ["file", "column"], required=["file"])
            )
        return [
            _parse_complex(item) if isinstance(item, str) else item
            for item in _convert_to_list(value)
        ]

    def _read_samples(self, file: object, column: object = None) -> object:
        path = self.files[0].parent / str(file)
        if not path.is_file():
            raise DataError(f"there is no file {str(path)!r}; paths are relative to the study file")
        try:
            signal = read_signal(path, None if column is None else str(column))
        except DataError as error:
            raise DataError(f"{error} (a study file chooses with {{file, column}})") from None
        if signal.channels > 1:
            raise DataError(
                f"{path} has {signal.channels} signals ({', '.join(signal.names)}); "
                "choose one with {file, column}"
            )
        require_integer(1, limits.MAX_STUDY_SAMPLES, **{f"the length of {path}": signal.length})
        self.files += signal.files
        self.notes += [f"Read {signal.description}", *signal.notes]
        return signal[..., :]


def _parse_complex(text: str) -> complex | float:
    try:
        number = complex(text.replace(" ", "").replace("i", "j"))
    except ValueError:
        raise DataError(f'{text!r} is not a number; write it as 0.5 or "1+2j"') from None
    return number if number.imag else number.real
