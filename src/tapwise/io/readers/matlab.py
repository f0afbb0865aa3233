"""MAT files of every version, including Simulink logs and EEGLAB datasets."""

import math
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple

import numpy as np
lazy import pyfive
lazy from scipy.io import matlab

from tapwise import limits
from tapwise.errors import DataError
from tapwise.io.channels import (
    Channel,
    SignalFile,
    TimeAxis,
    check_channel_count,
    check_loaded_size,
    make_array_reader,
)
from tapwise.io.decoding import require_extra, translate_decode_errors
from tapwise.io.options import ReadOptions
from tapwise.io.readers.arrays import (
    build_signal_file,
    describe_size_limit,
    find_shape_problem,
    wrap_array,
)
from tapwise.validation import require_positive

HDF5_MAT_VERSION = 2  # the major version that SciPy reports for MATLAB's -v7.3
HDF5_USER_BLOCK_BYTES = 512  # MATLAB's header, which precedes the HDF5 content
_NUMERIC_CLASSES = frozenset(
    (
        "double",
        "single",
        "logical",
        *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
    )
)
_OBJECT_REASON = "a MATLAB object; save its samples as a numeric array"


class _SkippedValue(NamedTuple):
    reason: str


def read_mat(path: Path, options: ReadOptions) -> SignalFile:
    with translate_decode_errors(path, "MAT"):
        workspace = _load_in_subprocess(path)
        for struct in workspace, *workspace.values():
            if isinstance(struct, dict) and struct.keys() >= {"data", "srate", "nbchan"}:
                return _read_eeglab(path, struct)
    values = {name: value for key in workspace for name, value in _flatten(key, workspace[key], 0)}
    variables = {n: wrap_array(v) for n, v in values.items() if isinstance(v, np.ndarray)}
    skipped = {n: v.reason for n, v in values.items() if isinstance(v, _SkippedValue)}
    return build_signal_file(path, variables, skipped, "variable")


def _load_in_subprocess(path: Path) -> dict[str, Any]:
    """Run `_load_workspace` in a child process, because SciPy can crash on a damaged file.

    `multiprocessing` would run the caller's script again unless it had a ``__main__`` guard.
    """
    script = f"import {__name__} as reader; reader._send_workspace()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", script, os.fspath(path)]
    child = subprocess.run(command, capture_output=True, env=environment, check=False)
    if child.returncode:
        raise DataError(f"{path} is damaged: it crashed the MAT reader")
    result = pickle.loads(child.stdout)  # written by the child; nothing in the file is unpickled
    if isinstance(result, DataError):
        raise result
    return result


def _send_workspace() -> None:
    """In the child process: write the workspace of ``sys.argv[1]``, or its error, to stdout."""
    path = Path(sys.argv[1])
    try:
        with translate_decode_errors(path, "MAT"):
            result: object = _load_workspace(path)
    except DataError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


def _load_workspace(path: Path) -> dict[str, Any]:
    """The variables of `path`: structs as dicts, and cell and struct arrays as lists.

    They are loaded from the smallest up, and those beyond the size limit are skipped.
    """
    with path.open("rb") as file:
        if matlab.matfile_version(file)[0] == HDF5_MAT_VERSION:
            require_extra(path, "pyfive", "mat73")
            return _load_hdf5_workspace(file)
        shapes = {name: shape for name, shape, _ in matlab.whosmat(file) if name[:2] != "__"}
        workspace: dict[str, Any] = dict.fromkeys(shapes)
        loaded_bytes = 0
        for name, shape in sorted(shapes.items(), key=lambda item: math.prod(item[1])):
            loaded_bytes += 8 * math.prod(shape)
            if loaded_bytes > limits.MAX_LOADED_BYTES:
                workspace[name] = _SkippedValue(describe_size_limit())
            elif name != "data" and (problem := find_shape_problem(shape)):  # EEGLAB's has epochs
                workspace[name] = _SkippedValue(problem)
        names = [name for name, value in workspace.items() if value is None]
        loaded = matlab.loadmat(file, variable_names=names, simplify_cells=True) if names else {}
    return workspace | {name: _simplify(loaded.get(name)) for name in names}


def _simplify(value: Any) -> Any:
    """Convert SciPy's containers in `value` to dicts and lists, and mark unsupported types."""
    if isinstance(value, matlab.mat_struct):
        value = {name: getattr(value, name) for name in value._fieldnames}
    if isinstance(value, dict):
        return {name: _simplify(field) for name, field in value.items()}
    if isinstance(value, list) or (type(value) is np.ndarray and value.dtype == object):
        return list(map(_simplify, value if isinstance(value, list) else value.ravel("F")))
    if type(value) is np.ndarray or isinstance(value, Number | str):
        return value
    return _SkippedValue("a sparse matrix" if hasattr(value, "nnz") else _OBJECT_REASON)


def _load_hdf5_workspace(file: BinaryIO) -> dict[str, Any]:
    """Like `_load_workspace`, for version 7.3."""
    # pyfive reads contiguous data at the wrong offset if there is a user block, so it gets a copy
    # without one. Addresses are relative to the base address in the superblock.
    with TemporaryDirectory() as directory:
        with (copy_path := Path(directory, "content.h5")).open("w+b") as copy:
            file.seek(HDF5_USER_BLOCK_BYTES)
            shutil.copyfileobj(file, copy)
            copy.seek(8)
            copy.seek({0: 24, 1: 28}.get(copy.read(1)[0], 12))  # by the superblock's version
            copy.write(bytes(8))
        with pyfive.File(str(copy_path)) as root:
            converter = _Hdf5Converter(root)
            return {name: converter.convert(root[name], 0) for name in root if name[0] != "#"}


class _Hdf5Converter:
    """Converts the nodes of a version 7.3 file, up to the size limit."""

    def __init__(self, root: Any) -> None:
        self._references = root.get("#refs#")
        # pyfive's own lookup of a reference does not search this group.
        links = {} if self._references is None else self._references._links
        self._names = {address: name for name, address in links.items()}
        self._remaining_bytes = limits.MAX_LOADED_BYTES

    def convert(self, node: Any, depth: int) -> Any:
        """The value of `node`, which is nested `depth` levels deep."""
        matlab_class = bytes(node.attrs.get("MATLAB_class", b"")).decode()
        self._remaining_bytes -= 1024  # bounds the number of nodes, which may be shared
        if depth > limits.MAX_NESTING_DEPTH or self._remaining_bytes < 0:
            return _SkippedValue("nested too deeply, or " + describe_size_limit())
        if isinstance(node, pyfive.Group):
            if matlab_class != "struct":
                return _SkippedValue(
                    "a sparse matrix" if "MATLAB_sparse" in node.attrs else _OBJECT_REASON
                )
            fields = {name: self.convert(node[name], depth + 1) for name in _list_fields(node)}
            # In a struct array, each field is a list of references with no class of its own.
            if fields and all("MATLAB_class" not in node[name].attrs for name in fields):
                return [
                    dict(zip(fields, row, strict=True))
                    for row in zip(*fields.values(), strict=True)
                ]
            return fields
        if node.attrs.get("MATLAB_empty"):
            return np.empty(0)
        if matlab_class not in {"", "cell", "char", *_NUMERIC_CLASSES}:
            return _SkippedValue(_OBJECT_REASON)
        byte_count = math.prod(node.shape) * node.dtype.itemsize
        if byte_count > self._remaining_bytes:
            return _SkippedValue(describe_size_limit())
        self._remaining_bytes -= byte_count
        array = np.array(node[...])
        if array.dtype == object:
            addresses = (np.ravel(reference.address_of_reference)[0] for reference in array.flat)
            return [self.convert(self._references[self._names[a]], depth + 1) for a in addresses]
        if matlab_class == "char":
            return "".join(map(chr, array.flat))
        if array.dtype.names:
            array = array["real"] + 1j * array["imag"]
        return array.item() if array.size == 1 else array.T.squeeze()  # HDF5 reverses the axes


def _list_fields(group: Any) -> list[str]:
    """The field names of a struct, in MATLAB's order if the file records it."""
    stored = group.attrs.get("MATLAB_fields")
    return list(group) if stored is None else [b"".join(name).decode() for name in stored]


def _flatten(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and skipped values in `value`, named like ``run.input`` or ``trials(2)``."""
    if depth > limits.MAX_NESTING_DEPTH:
        yield name, _SkippedValue("nested too deeply")
    elif isinstance(value, dict):
        for field, inner in value.items():
            yield from _flatten(f"{name}.{field}", inner, depth + 1)
    elif isinstance(value, list):
        yield from _flatten_list(name, value, depth)
    elif isinstance(value, _SkippedValue):
        yield name, value
    elif not isinstance(value, str):  # text is a label, and would only clutter the note
        yield name, np.asarray(value)


def _flatten_list(name: str, items: list[Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Flatten a cell or struct array. One whose elements are scalars holds samples."""
    if all(isinstance(item, Number) for item in items):
        yield name, np.array(items)
        return
    are_structs = all(isinstance(item, dict) for item in items)
    if are_structs and all(isinstance(v, Number | str) for item in items for v in item.values()):
        for field in items[0]:
            yield from _flatten(
                f"{name}.{field}", [item.get(field, "") for item in items], depth + 1
            )
        return
    labels = [item.get("label") if isinstance(item, dict) else None for item in items]
    for number, (item, label) in enumerate(zip(items, labels, strict=True), 1):
        if isinstance(label, str) and label and labels.count(label) == 1 and "values" in item:
            yield from _flatten(f"{name}.{label}", item["values"], depth + 1)  # a Simulink signal
        else:
            yield from _flatten(f"{name}({number})", item, depth + 1)


def _read_eeglab(path: Path, eeg: Mapping[str, Any]) -> SignalFile:
    """The labelled channels of an EEGLAB dataset, with a gap at each epoch and boundary event."""
    channel_count, data = int(eeg["nbchan"]), eeg["data"]
    check_channel_count(path, channel_count)
    require_positive(**{f"{path}: srate": eeg["srate"]})
    companion_files: tuple[Path, ...] = ()
    if isinstance(data, _SkippedValue):
        raise DataError(f"{path}: its data is {data.reason}; export it as EDF")
    if isinstance(data, str):
        names = path.with_name(Path(data).name), path.with_suffix(".fdt")  # it may be renamed
        data_path = next((name for name in names if name.is_file()), None)
        if data_path is None:
            raise DataError(f"{path} has no samples; put {names[0].name} beside it")
        check_loaded_size(data_path, data_path.stat().st_size)
        data, companion_files = np.fromfile(data_path, "<f4"), (data_path,)
    samples = np.reshape(data, (channel_count, -1), order="F")
    length = samples.shape[1]

    def list_structs(field: str) -> list[dict[str, Any]]:
        value = eeg.get(field)
        return [
            item
            for item in (value if isinstance(value, list) else [value])
            if isinstance(item, dict)
        ]

    labels = [str(location.get("labels", "")) for location in list_structs("chanlocs")]
    epoch_length = int(eeg.get("pnts", length)) or length
    # A boundary's latency is halfway between two samples, counted from 1.
    boundaries = (e["latency"] for e in list_structs("event") if str(e.get("type")) == "boundary")
    gaps = {*range(0, length, epoch_length), *(math.ceil(latency) - 1 for latency in boundaries)}
    axis = TimeAxis(rate=float(eeg["srate"]), gaps=tuple(sorted(g for g in gaps if 0 < g < length)))
    signals = tuple(
        Channel(
            numbers=(index + 1,),
            name=labels[index] if len(labels) == channel_count else "",
            length=length,
            fetch=make_array_reader(row),
            time_axis=axis,
        )
        for index, row in enumerate(samples)
    )
    return SignalFile(
        path=path,
        signals=signals,
        channel_noun="channel",
        is_multichannel_signal=True,
        companion_files=companion_files,
    )
