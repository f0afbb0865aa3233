"""Versioned NPZ archives: named arrays, and a JSON ``header`` with the format and its version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapwise.errors import DataError, ParameterError, TapwiseError
from tapwise.io.atomic import write_atomically
from tapwise.io.decoding import check_archive, translate_decode_errors
from tapwise.ops import Array


class ArchiveFormat(NamedTuple):
    name: str  # stored in the header
    version: int  # the version written; every earlier one is readable
    description: str  # for messages, such as "a saved filter"
    writer: str  # for messages: the public function that writes it


def write_archive(
    path: str | os.PathLike[str],
    archive_format: ArchiveFormat,
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
) -> None:
    """Atomically write ``arrays``, and ``header`` as JSON with the format's name and version."""
    identity = {"format": archive_format.name, "version": archive_format.version}
    text = json.dumps({**identity, **header}, default=_reject_value)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, header=text.encode(), **arrays)


@contextmanager
def open_archive(
    path: str | os.PathLike[str], *formats: ArchiveFormat
) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """Yield the header and arrays of an archive in one of ``formats``, without unpickling.

    An exception raised in the ``with`` block becomes a `DataError` that names ``path``.
    """
    path, expected = Path(path), formats[0]
    with translate_decode_errors(path, expected.description):
        check_archive(path)
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").item()) if "header" in arrays else {}
        versions = {item.name: item.version for item in formats}
        latest_version = versions.get(header.get("format", ""))
        if latest_version is None:
            raise DataError(f"{path} is not {expected.description} written by {expected.writer}")
        if header["version"] not in range(1, latest_version + 1):
            raise DataError(
                f"{path} has format version {header['version']!r:.20}; upgrade tapwise to read it"
            )
        try:
            yield header, arrays
        except TapwiseError as error:
            raise DataError(f"{path} cannot be loaded: {error}") from None


def _reject_value(value: object) -> None:
    raise ParameterError(f"{value!r:.60} cannot be saved; use numbers, text or dataclasses")
