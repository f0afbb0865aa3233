"""Write files atomically."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tapwise.errors import ParameterError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a staging path that replaces `path` if the block exits normally."""
    with write_all_atomically([path]) as (staged_path,):
        yield staged_path


@contextmanager
def write_all_atomically(paths: Iterable[str | os.PathLike[str]]) -> Iterator[list[Path]]:
    """Like `write_atomically`, for a set of files: none is replaced until all are on disk."""
    requested_paths = [Path(path) for path in paths]
    targets = [_resolve_target(path) for path in requested_paths]
    with ExitStack() as stack:
        # In a directory beside its target, a staged file keeps its name, from which libraries
        # infer the format, and gets the default permissions.
        staged_paths = [
            Path(stack.enter_context(_make_staging_directory(target))) / path.name
            for path, target in zip(requested_paths, targets, strict=True)
        ]
        yield staged_paths
        for staged_path, target in zip(staged_paths, targets, strict=True):
            with staged_path.open("rb+") as file:
                os.fsync(file.fileno())  # a full disk may be reported only here
            if target.exists():
                shutil.copymode(target, staged_path)
        for staged_path, target in zip(staged_paths, targets, strict=True):
            staged_path.replace(target)


def _resolve_target(path: Path) -> Path:
    """Resolve symbolic links in `path`; refuse a directory or a device."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ParameterError(f"{path} is a directory or a device; give the name of a file to write")
    return target


def _make_staging_directory(target: Path) -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix=".tapwise-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
