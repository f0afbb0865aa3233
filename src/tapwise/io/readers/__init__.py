"""One reader for each family of formats, selected by the file's extension and imported on use."""

from collections.abc import Callable
from pathlib import Path

from tapwise import limits
from tapwise.errors import DataError, ParameterError
from tapwise.io.channels import SignalFile
from tapwise.io.options import ReadOptions
from tapwise.io.readers import radio
from tapwise.validation import require_in_range, require_integer
lazy from tapwise.io.readers import arrays, audio, matlab, measurements, tables, text

_AUDIO_EXTENSIONS = (
    "wav wave bwf rf64 w64 flac aif aiff aifc au snd caf ogg oga opus mp3 voc sph nist"
)
_TEXT_EXTENSIONS = ("csv", "tsv", "txt", "lvm")
_RAW_EXTENSIONS = ("iq", "bin", "raw")
_UNSUPPORTED_FORMATS = frozendict(
    (extension, description)
    for extensions, description in {
        "m4a aac mp4 mov mkv webm wma amr ape wv ac3": "audio or video; convert it to WAV",
        "wfm isf trc dho wdf psdata": "an oscilloscope's binary waveform; export it as CSV",
        "h5 hdf5 hdf nc nwb": "HDF5 or NetCDF; save its signals as NPZ or MAT",
        "mf4 mdf": "ASAM MDF; export it as CSV, MAT or Parquet",
        "tdm tdx tdms_index": "a part of an NI measurement; open or export a TDMS file",
        "uff unv": "Universal File Format; export it as CSV or MAT",
        "feather arrow": "Arrow IPC; save it as Parquet",
        "fif vhdr vmrk eeg gdf xdf cnt hea": "a biosignal recording; export it as EDF",
        "fdt": "the samples of an EEGLAB dataset; open its .set file",
        "pkl pickle pt pth joblib": "a pickle, which can run code when loaded; save it as NPZ",
        "json xml": "a structured document; save its signals as CSV",
        "rds rdata sav dta sas7bdat numbers": "a statistics or spreadsheet file; export it as CSV",
        "zip gz bz2 xz zst 7z rar tar tgz": "a compressed file or an archive; unpack it first",
        "sigmf-collection": "a SigMF collection; open one of its recordings",
    }.items()
    for extension in extensions.split()
)


def open_signal_file(path: Path, options: ReadOptions) -> SignalFile:
    """Open `path` by its extension. An unknown one is a text table, or raw I/Q with `raw`."""
    require_integer(0, limits.MAX_LOADED_BYTES, skip=options.skip)
    if options.rate is not None:
        require_in_range(1e-12, 1e15, rate=options.rate)
    for name, choices in ("decimal", ("point", "comma")), ("fill", ("linear", "zero")):
        if (value := getattr(options, name)) not in (None, *choices):
            raise ParameterError(f"{name} must be one of {choices}, not {value!r}")
    if path.is_dir():
        raise DataError(f"{path} is a directory; name a file in it")
    path.stat()  # a missing file raises the same error for every format
    return _select_reader(path, options)(path, options)


def _select_reader(path: Path, options: ReadOptions) -> Callable[[Path, ReadOptions], SignalFile]:
    if path.name.lower().endswith(radio.SIGMF_SUFFIXES):
        return radio.read_sigmf
    match extension := path.suffix[1:].lower():
        case "xlsx" | "xlsm" | "xlsb" | "xls" | "ods":
            return tables.read_workbook
        case "npy":
            return arrays.read_npy
        case "npz":
            return arrays.read_npz
        case "mat" | "set":
            return matlab.read_mat
        case "parquet" | "pq":
            return measurements.read_parquet
        case "tdms":
            return measurements.read_tdms
        case "edf" | "bdf":
            return measurements.read_edf
    if extension in _AUDIO_EXTENSIONS.split():
        return audio.read_audio
    is_stated_raw = options.raw and extension not in _TEXT_EXTENSIONS
    if is_stated_raw or extension in _RAW_EXTENSIONS or radio.parse_sample_type(extension):
        return radio.read_raw
    if extension in _UNSUPPORTED_FORMATS:
        raise DataError(
            f"{path} has an unsupported format: it is {_UNSUPPORTED_FORMATS[extension]}"
        )
    return text.read_text
