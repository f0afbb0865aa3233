"""Decode a file's content: text encodings, archive size limits and decoder errors."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from zipfile import ZipFile

lazy from charset_normalizer import from_bytes

from tapwise.errors import DataError, ParameterError, TapwiseError
from tapwise.io.channels import check_loaded_size

# Shift JIS is absent because the detector prefers it for Western headers with µ, ° or ².
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


class TemporaryStore:
    """An anonymous temporary `file` of decoded samples, deleted with the last reference to it."""

    def __init__(self) -> None:
        self.file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


def read_text_file(path: Path, encoding: str | None = None) -> str:
    """Decode `path` with `encoding`, or the detected one, and end its lines in line feeds."""
    check_loaded_size(path, path.stat().st_size)
    if encoding is None:
        # Columns of digits score as noise, so the detector's rejection threshold is disabled.
        decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf).best()
        text = "\0" if decoded is None else str(decoded)
    else:
        try:
            text = path.read_bytes().decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
        except (LookupError, UnicodeError) as error:
            raise ParameterError(f"{path} cannot be decoded: {error}; check --encoding") from None
    if "\0" in text:
        raise DataError(f"{path} is not text; if it is raw I/Q, give its type, as in --raw cf32")
    if "\r" not in text:
        return text
    if text.startswith("\r\r\n", text.index("\r")):  # CSV written in text mode on Windows
        text = text.replace("\r\r\n", "\n")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_extra(path: Path, module_name: str, extra: str) -> None:
    """Refuse `path` unless `module_name`, from the optional `extra`, is installed."""
    if find_spec(module_name) is None:
        raise DataError(f"{path} is read with {module_name}; run: pip install 'tapwise[{extra}]'")


@contextmanager
def translate_decode_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert any decoder exception to `DataError`; libraries raise many undocumented types."""
    try:
        yield
    except TapwiseError:
        raise
    except KeyError as error:
        raise DataError(f"{path} cannot be read as {format_name}: {error} is missing") from error
    except Exception as error:
        reason = " ".join(str(getattr(error, "error_string", error)).split())[:200]
        raise DataError(f"{path} cannot be read as {format_name}: {reason}") from error


def check_archive(path: Path) -> None:
    """Refuse a ZIP archive whose uncompressed size exceeds the limit."""
    with ZipFile(path) as archive:
        check_loaded_size(path, sum(member.file_size for member in archive.infolist()))
