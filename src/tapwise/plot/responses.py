"""Figures of an identified system."""

from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tapwise.dsp.decay import compute_energy_decay_db
from tapwise.metrics import decibels
from tapwise.ops import Array, abs2
from tapwise.plot import style
from tapwise.plot.axes import add_legend, is_audio, set_frequency_axis, set_time_axis
from tapwise.tasks.identify.result import Identification

_MAX_STEM_COUNT = 96  # a longer response is drawn as a line
_MAX_PATH_COUNT = 8  # of the pairs of input and output, only the first are drawn
_MIN_FREQUENCY_COUNT, _MAX_FREQUENCY_COUNT = 1024, 4096
_DYNAMIC_RANGE_DB = 90
_MIN_AUDIO_FREQUENCY = 20.0


def response(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """The impulse response, or its magnitude if it is complex, with two-sigma error bars."""
    ax, sample_rate = style.resolve_axes(ax), sample_rate or fit.sample_rate
    is_complex = np.iscomplexobj(fit.response)
    for output, row, line in _iter_paths(fit):
        taps = np.atleast_2d(abs(output.response) if is_complex else output.response)[row]
        error = 0 * taps if output.std is None else 2 * np.atleast_2d(output.std)[row]
        if len(taps) <= _MAX_STEM_COUNT:
            ax.vlines(fit.lags, 0, taps, color=line["color"], linewidth=1, alpha=0.35)
            ax.errorbar(fit.lags, taps, error, fmt="o", markersize=3.5, **line)  # type: ignore[arg-type]
        else:
            ax.plot(fit.lags, taps, linewidth=0.9, **line)  # type: ignore[arg-type]
            ax.fill_between(fit.lags, taps - error, taps + error, fc=line["color"], alpha=0.3)
    ax.axhline(0, color=style.GRAY, linewidth=0.8, zorder=1)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="Lag (samples)", ylabel="Tap magnitude" if is_complex else "Tap")
    ax.set_title("Impulse response" + ("" if fit.std is None else ", ± 2σ"), loc="left")
    if sample_rate:
        top = ax.secondary_xaxis("top", (lambda lag: lag / sample_rate, lambda s: s * sample_rate))  # type: ignore[operator]
        top.xaxis.set_major_formatter(EngFormatter(unit="s"))
    _label_paths(ax, fit)
    return ax


def frequency_response(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """The magnitude response with a two-sigma band. Bands that x does not excite are grey."""
    ax, sample_rate = style.resolve_axes(ax), sample_rate or fit.sample_rate
    frequencies = _choose_frequencies(fit, sample_rate)
    axis, levels_db = frequencies * (sample_rate or 1), []
    for output, row, line in _iter_paths(fit):
        gain, std = _evaluate_response(output, row, frequencies)
        floor = (abs2(gain).max() or 1) * 10 ** (-2 * _DYNAMIC_RANGE_DB / 10)
        bounds = (np.maximum(abs(gain) + sigmas * std, 0) for sigmas in (0, -2, 2))
        gain_db, lower_db, upper_db = (decibels(each**2, floor=floor) for each in bounds)
        ax.plot(axis, gain_db, linewidth=1.1, **line)  # type: ignore[arg-type]
        ax.fill_between(axis, lower_db, upper_db, fc=line["color"], alpha=0.25)
        levels_db.append(gain_db)
    top_db, bottom_db = np.max(levels_db), np.min(levels_db)
    margin_db = 0.05 * min(top_db - bottom_db, _DYNAMIC_RANGE_DB) + 1
    ax.set_ylim(max(bottom_db, top_db - _DYNAMIC_RANGE_DB) - margin_db, top_db + margin_db)
    title = "Magnitude response" + ("" if fit.std is None else ", ± 2σ")
    return _finish_spectrum(ax, fit, sample_rate, title, "Gain (dB)")


def phase_response(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """The phase response. A delay before the first tap is removed, so that it does not wrap."""
    ax, sample_rate = style.resolve_axes(ax), sample_rate or fit.sample_rate
    frequencies, delay = _choose_frequencies(fit, sample_rate), max(fit.delay, 0)
    for output, row, line in _iter_paths(fit):
        gain = _evaluate_response(output, row, frequencies)[0]
        degrees = np.angle(gain * np.exp(2j * np.pi * frequencies * delay), deg=True)
        ax.plot(frequencies * (sample_rate or 1), degrees, ".", markersize=1.5, **line)  # type: ignore[arg-type]
    ax.set(ylim=(-185, 185), yticks=range(-180, 181, 90))
    title = "Phase response" + f", without a delay of {delay} samples" * (delay > 0)
    return _finish_spectrum(ax, fit, sample_rate, title, "Phase (degrees)")


def coherence(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """The fraction of the power of d that the fit explains, at each frequency."""
    ax, sample_rate = style.resolve_axes(ax), sample_rate or fit.sample_rate
    for output, row, line in _iter_paths(fit):
        if row == 0:
            axis = output.spectra.frequencies * (sample_rate or 1)
            ax.plot(axis, output.spectra.coherence, linewidth=1, color=line["color"])
    ax.set_ylim(-0.03, 1.03)
    return _finish_spectrum(ax, fit, sample_rate, "Coherence", "Explained fraction")


def energy_decay(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """Schroeder's energy decay curve, whose slope gives a room's reverberation time."""
    ax, sample_rate = style.resolve_axes(ax), sample_rate or fit.sample_rate
    times = set_time_axis(ax, fit.lags, sample_rate)
    for output, row, line in _iter_paths(fit):
        ax.plot(times, compute_energy_decay_db(np.atleast_2d(output.response)[row]), **line)  # type: ignore[arg-type]
    ax.set(ylim=(-70, 3), ylabel="Remaining energy (dB)")
    ax.set_title("Energy decay", loc="left")
    _label_paths(ax, fit)
    return ax


def residual(
    fit: Identification, *, sample_rate: float | None = None, ax: Axes | None = None
) -> Axes:
    """The level of d and of the residual over time, outliers included, averaged over outputs."""
    ax, outputs = style.resolve_axes(ax), fit.outputs
    sample_rate = sample_rate or fit.sample_rate
    times = set_time_axis(ax, outputs[0].levels.sample, sample_rate)
    powers = np.mean([[each.levels.desired, each.levels.residual] for each in outputs], axis=0)
    floor = (powers.max() or 1) * 10 ** (-_DYNAMIC_RANGE_DB / 10)
    desired_db, residual_db = decibels(powers, floor=floor)
    ax.plot(times, desired_db, color=style.GRAY, linewidth=1, label="d")
    ax.plot(times, residual_db, color=style.BLUE, linewidth=1, label="Residual")
    changes = [each.changed_at for each in outputs if each.changed_at is not None]
    if changes:
        ax.axvline(max(changes) / (sample_rate or 1), color=style.RED, ls="--", label="Change")
    ax.set_ylabel("Level (dB)")
    ax.set_title("Residual over time", loc="left")
    add_legend(ax)
    return ax


def draw_panels(
    fit: Identification, *plots: Callable[..., Axes], sample_rate: float | None = None
) -> Figure:
    """A figure with one of ``plots`` in each row."""
    figure, axes = style.create_figure(len(plots), height=0.6 + 2.6 * len(plots))
    for plot, ax in zip(plots, axes, strict=True):
        plot(fit, sample_rate=sample_rate, ax=ax)
    return figure


def _iter_paths(fit: Identification) -> Iterator[tuple[Identification, int, dict[str, str]]]:
    """Yield each output's result, the row of one input, and that path's colour and label."""
    input_count = len(np.atleast_2d(fit.outputs[0].response))
    for index in range(min(len(fit.outputs) * input_count, _MAX_PATH_COUNT)):
        output, row = divmod(index, input_count)
        names = [f"input {row + 1}"] * (input_count > 1)
        names += [f"output {output + 1}"] * (len(fit.outputs) > 1)
        color = style.COLORS[index % len(style.COLORS)]
        yield fit.outputs[output], row, {"color": color, "label": ", ".join(names).capitalize()}


def _label_paths(ax: Axes, fit: Identification) -> None:
    if fit.response.size > len(fit.lags) and ax.get_legend_handles_labels()[1]:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=2)


def _choose_frequencies(fit: Identification, sample_rate: float | None) -> Array:
    """A grid in cycles per sample: logarithmic for audio, and two-sided for a complex system."""
    count = int(np.clip(2 * len(fit.lags), _MIN_FREQUENCY_COUNT, _MAX_FREQUENCY_COUNT))
    if np.iscomplexobj(fit.response):
        return np.linspace(-0.5, 0.5, count)
    if sample_rate and is_audio(sample_rate):
        return np.geomspace(_MIN_AUDIO_FREQUENCY / sample_rate, 0.5, count)
    return np.linspace(0, 0.5, count)


def _evaluate_response(fit: Identification, row: int, frequencies: Array) -> tuple[Array, Array]:
    gain, std = fit.frequency_response(frequencies * (fit.sample_rate or 1))
    return np.atleast_2d(gain)[row], np.zeros(()) if std is None else np.atleast_2d(std)[row]


def _finish_spectrum(
    ax: Axes, fit: Identification, sample_rate: float | None, title: str, ylabel: str
) -> Axes:
    """Label a frequency plot, and grey the bands that no input excites."""
    spectra, rate = fit.outputs[0].spectra, sample_rate or 1
    is_unexcited = ~np.atleast_2d(spectra.is_excited).any(axis=0)
    ax.fill_between(
        spectra.frequencies * rate, 0, is_unexcited, step="mid", fc="#c9ced4", alpha=0.6,
        transform=ax.get_xaxis_transform(), zorder=3,
    )  # fmt: skip
    lowest, highest = _choose_frequencies(fit, sample_rate)[[0, -1]] * rate
    set_frequency_axis(ax, sample_rate, (lowest, highest), is_logarithmic=lowest > 0)
    ax.set_ylabel(ylabel)
    ax.set_title(title + " (grey: not excited)" * bool(is_unexcited.any()), loc="left")
    _label_paths(ax, fit)
    return ax
