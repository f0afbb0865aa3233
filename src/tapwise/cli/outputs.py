"""Output files of commands: validated before the task starts, and committed when it ends."""

import errno
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tapwise.errors import ParameterError
from tapwise.io.atomic import write_all_atomically

_DISK_FULL = (errno.ENOSPC, errno.EFBIG)

Force = Annotated[bool, Parameter(help="Replace output files that exist already.")]


@contextmanager
def stage_outputs(
    paths: Sequence[Path], *, force: bool, inputs: Iterable[Path] = ()
) -> Iterator[list[Path]]:
    """Yield a staging path for each of `paths`; the block must write all of them.

    Missing directories are created. An exception or interrupt leaves the disk unchanged.
    """
    _check_output_paths(paths, force, list(inputs))
    missing_directories = sorted(
        {directory for path in paths for directory in path.parents if not directory.exists()}
    )
    try:
        for directory in missing_directories:
            directory.mkdir(exist_ok=True)
        with _interrupt_on_hangup(), write_all_atomically(paths) as staged_paths:
            yield staged_paths
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in _DISK_FULL and paths:
            error.filename = str(paths[0])  # a failed write names no file
        for directory in reversed(missing_directories):
            with suppress(OSError):  # not created, or no longer empty
                directory.rmdir()
        raise


@contextmanager
def _interrupt_on_hangup() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGHUP, so that closing the terminal removes staged files."""

    def interrupt(signal_number: int, frame: object) -> None:
        signal.signal(signal_number, signal.SIG_IGN)  # the shell sends it again, during cleanup
        raise KeyboardInterrupt

    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if not hasattr(signal, "SIGHUP") or signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGHUP, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _check_output_paths(paths: Sequence[Path], force: bool, inputs: list[Path]) -> None:
    """Refuse `paths` that are `inputs`, are duplicates, or exist without `force`."""
    existing = [path for path in paths if path.is_file()]
    for path in existing:
        if any(path.samefile(source) for source in inputs):
            raise ParameterError(f"{path} is an input and is never replaced; choose another --out")
    if existing and not force:
        raise ParameterError(
            f"{existing[0]} exists already; add --force to replace it, or choose another --out"
        )
    if len({path.absolute() for path in paths}) < len(paths):
        raise ParameterError("two outputs have the same name; give each its own")
