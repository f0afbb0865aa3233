"""Time and frequency axes, which the figures of recordings share."""

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from tapwise.ops import Array

_AUDIO_RATES = {8, 11.025, 12, 16, 22.05, 24, 32, 44.1, 48, 88.2, 96, 176.4, 192}  # kHz


def is_audio(sample_rate: float) -> bool:
    """Whether ``sample_rate`` is one of the standard audio rates."""
    return round(sample_rate) / 1000 in _AUDIO_RATES


def set_time_axis(ax: Axes, indices: Array, sample_rate: float | None) -> Array:
    """Label the x axis, and return ``indices`` in its unit."""
    ax.set(xlabel="Time (s)" if sample_rate else "Sample", xmargin=0)
    return indices / (sample_rate or 1.0)


def set_frequency_axis(
    ax: Axes, sample_rate: float | None, limits: tuple[float, float], *, is_logarithmic: bool
) -> None:
    unit = "Hz" if sample_rate else "cycles per sample"
    ax.set(xscale="log" if is_logarithmic else "linear", xlim=limits, xlabel=f"Frequency ({unit})")
    if sample_rate:
        ax.xaxis.set_major_formatter(EngFormatter())


def add_legend(ax: Axes) -> None:
    """Put the legend in one row above the axes, where it covers no data."""
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
