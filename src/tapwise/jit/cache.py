"""The compile cache: one checksummed file per kernel, named after a digest of its code.

An entry depends on no source path or modification time, so installations can share it. The cache
is only an optimisation: an entry that cannot be read or written is compiled again.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

from numba.misc.appdirs import user_cache_dir

from tapwise.version import __version__

# `tapwise compile` fills this one, which every user of an installation can read.
PACKAGE_DIRECTORY = Path(__file__).with_name("__pycache__") / "kernels"
USER_DIRECTORY = Path(user_cache_dir("tapwise", appauthor=False), __version__)

_CHECKSUM_BYTES = 32


def get_cache_directories() -> list[Path]:
    """Return the directories to search, in order. New entries go to the first writable one."""
    override = os.environ.get("NUMBA_CACHE_DIR")
    return [Path(override, "tapwise")] if override else [USER_DIRECTORY, PACKAGE_DIRECTORY]


def read_entry(name: str) -> bytes | None:
    """Return the payload of the entry ``name``, or None if it is missing or corrupt."""
    for directory in get_cache_directories():
        with suppress(OSError):
            content = (directory / f"{name}.kernel").read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _compute_checksum(name, payload):
                return payload
    return None


def write_entry(name: str, payload: bytes, directories: list[Path]) -> Path | None:
    """Store ``payload`` atomically in the first writable directory, which is returned."""
    for directory in directories:
        temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(name, payload) + payload)
            temporary_path.replace(directory / f"{name}.kernel")
        except OSError:
            with suppress(OSError):
                temporary_path.unlink()
        else:
            return directory
    return None


def _compute_checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
