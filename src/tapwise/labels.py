"""Convert pandas and xarray inputs to arrays, and restore their labels on outputs.

Neither library is imported: an instance of one of their classes implies that it is loaded.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def unwrap_labels(values: Any) -> Any:
    """The samples of a Series, DataFrame or DataArray, with time last. Other `values` unchanged.

    Time is the index of a pandas object, and the dimension ``time`` of a DataArray if it has
    one, else its last dimension. pandas' missing values become NaN.
    """
    if _is_instance(values, "xarray", "DataArray"):
        return _move_time_last(values).to_numpy()
    if not _is_instance(values, "pandas", "Series", "DataFrame"):
        return values
    samples = values.to_numpy()
    if samples.dtype == object:  # nullable or mixed column types
        kinds = {dtype.kind for dtype in (values.dtypes if values.ndim == 2 else [values.dtype])}
        if kinds <= set("biufc"):
            samples = values.to_numpy(complex if "c" in kinds else float, na_value=np.nan)
    return samples.T


def copy_labels(output: NDArray[Any], source: Any) -> Any:
    """Give `output`, whose last axis is time, the type and labels of the input `source`.

    `output` is returned unchanged if `source` has no labels or has another number of samples.
    If only the number of channels differs, only the time labels are copied.
    """
    if _is_instance(source, "xarray", "DataArray") and source.ndim:
        template = _move_time_last(source)
        if output.shape == template.shape:
            return template.copy(data=output).transpose(*source.dims)
        if output.ndim not in (1, 2) or output.shape[-1] != template.shape[-1]:
            return output
        time = template.dims[-1]
        coordinates = {name: c for name, c in template.coords.items() if c.dims == (time,)}
        return type(source)(output, coordinates, ("channel", time)[-output.ndim :])
    if not _is_instance(source, "pandas", "Series", "DataFrame"):
        return output
    if output.ndim not in (1, 2) or output.shape[-1] != len(source):
        return output
    pandas = sys.modules["pandas"]
    names = [source.name] if source.ndim == 1 else source.columns
    has_same_channels = len(names) == len(np.atleast_2d(output))
    if output.ndim == 1:
        return pandas.Series(output, source.index, name=names[0] if has_same_channels else None)
    return pandas.DataFrame(output.T, source.index, names if has_same_channels else None)


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, n) for n in class_names))


def _move_time_last(array: Any) -> Any:
    return array.transpose(..., "time") if "time" in array.dims else array
