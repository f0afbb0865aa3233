"""Figures of a cancellation: the signal before and after, over time and over frequency.

Powers are averaged over the outputs, and waveforms show the first.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tapwise.dsp.spectra import compute_frequencies, compute_stft
from tapwise.metrics import decibels
from tapwise.ops import Array, abs2
from tapwise.plot.axes import add_legend, set_frequency_axis, set_time_axis
from tapwise.plot.style import BLUE, GRAY, GREEN, create_figure
from tapwise.tasks.cancel.result import Cancellation
from tapwise.tasks.results import CleaningResult

_RELATIVE_POWER_FLOOR = 1e-12  # anything further below the peak is drawn at the bottom
_WAVEFORM_LENGTH = 2500
_SPECTROGRAM_RANGE_DB = 80
_MAX_SPECTROGRAM_FRAME_SIZE = 1024


def overview(result: CleaningResult, *, sample_rate: float | None = None) -> Figure:
    """One figure with the levels of ``result`` and, if it has them, its waveforms and spectra."""
    sample_rate = getattr(result, "sample_rate", sample_rate)
    if not isinstance(result, Cancellation):
        figure, (upper, lower) = create_figure(2, height=5.5, sharex=True)
        _draw_levels(upper, result, sample_rate)
        upper.set_xlabel("")
        _draw_reduction(lower, result, sample_rate)
        return figure
    figure, (before, after, levels, spectra) = create_figure(4, height=9.5)
    excerpt = result.excerpt
    middle = slice(max(len(excerpt.axis) - _WAVEFORM_LENGTH, 0) // 2, None)
    for ax, signal, title, color in (
        (before, excerpt.before + np.reshape(result.offset, (-1, 1)), "Before", GRAY),
        (after, excerpt.after, "After", BLUE),
    ):
        times = set_time_axis(ax, excerpt.axis[middle][:_WAVEFORM_LENGTH], sample_rate)
        ax.plot(times, np.atleast_2d(signal)[0, middle][: len(times)].real, color=color, lw=0.8)
        ax.set_title(title, loc="left")
        ax.set_ylabel("Real part" if np.iscomplexobj(signal) else "Amplitude")
    before.set_xlabel("")
    _draw_levels(levels, result, sample_rate)
    _draw_spectra(spectra, result, sample_rate)
    return figure


def spectrograms(result: CleaningResult, *, sample_rate: float | None = None) -> Figure:
    """Spectrograms of the first output's excerpt before and after, on one colour scale."""
    sample_rate, excerpt = getattr(result, "sample_rate", sample_rate), result.excerpt
    signals = np.array([np.atleast_2d(each)[0] for each in (excerpt.before, excerpt.after)])
    length, rate = signals.shape[-1], sample_rate or 1.0
    size = min(1 << (4 * length).bit_length() // 2, _MAX_SPECTROGRAM_FRAME_SIZE, length)
    powers = abs2(compute_stft(signals - signals.mean(axis=-1, keepdims=True), size)) / rate
    peak = powers.max() or 1.0
    levels_db = decibels(powers, floor=peak * 10 ** (-_SPECTROGRAM_RANGE_DB / 10))
    frequencies = compute_frequencies(size, is_complex=np.iscomplexobj(signals)) * rate
    figure, axes = create_figure(2, height=5.5, sharex=True)
    for ax, level_db, title in zip(axes, levels_db, ("Before", "After"), strict=True):
        start, stop = set_time_axis(ax, excerpt.axis[0] + np.array([0, length]), sample_rate)
        image = ax.imshow(
            level_db.T, origin="lower", aspect="auto", cmap="magma", vmin=levels_db.min(),
            vmax=decibels(peak), extent=(start, stop, frequencies[0], frequencies[-1] or 0.5),
        )  # fmt: skip
        ax.grid(visible=False)
        ax.set_title(title, loc="left")
        ax.set_ylabel("Frequency (Hz)" if sample_rate else "Cycles per sample")
        if sample_rate:
            ax.yaxis.set_major_formatter(EngFormatter())
    axes[0].set_xlabel("")
    figure.colorbar(image, ax=axes, label="Power density (dB)")
    return figure


def _draw_levels(ax: Axes, result: CleaningResult, sample_rate: float | None) -> None:
    levels = result.levels
    times = set_time_axis(ax, levels.sample, sample_rate)
    if (far_power := getattr(result, "far_power", None)) is not None:
        far_db = _convert_to_decibels(far_power, far_power)[0]
        ax.plot(times, far_db, color=GREEN, linewidth=0.8, alpha=0.7, label="Far end")
    _draw_comparison(ax, times, levels.desired, levels.residual)
    ax.set_title("Level over time", loc="left")
    ax.set_ylabel("Power (dB)")


def _draw_reduction(ax: Axes, result: CleaningResult, sample_rate: float | None) -> None:
    before_db, after_db = _convert_to_decibels(result.levels.desired, result.levels.residual)
    times = set_time_axis(ax, result.levels.sample, sample_rate)
    ax.fill_between(times, before_db - after_db, color=BLUE, alpha=0.6, linewidth=0)
    ax.set_title("Reduction over time", loc="left")
    ax.set_ylabel("Reduction (dB)")


def _draw_spectra(ax: Axes, result: Cancellation, sample_rate: float | None) -> None:
    spectra, rate = result.spectra, sample_rate or 1.0
    _draw_comparison(ax, spectra.axis * rate, spectra.before / rate, spectra.after / rate)
    hum = result.hum_frequency if sample_rate else None
    lowest = hum / 5 if hum else spectra.axis[0] * rate
    set_frequency_axis(
        ax, sample_rate, (lowest, rate / 2), is_logarithmic=bool(hum) and rate > 2000
    )
    ax.set_title("Spectrum", loc="left")
    ax.set_ylabel("Power density (dB)")


def _draw_comparison(ax: Axes, axis: Array, before: Array, after: Array) -> None:
    before_db, after_db = _convert_to_decibels(before, after)
    ax.plot(axis, before_db, color=GRAY, linewidth=1, label="Before")
    ax.plot(axis, after_db, color=BLUE, linewidth=1, label="After")
    add_legend(ax)


def _convert_to_decibels(before: Array, after: Array) -> Array:
    """Two powers, averaged over outputs, in dB with a floor relative to the peak of ``before``."""
    powers = np.array([np.atleast_2d(each).mean(axis=0) for each in (before, after)])
    return decibels(powers, floor=_RELATIVE_POWER_FLOOR * (powers[0].max() or 1.0))
