"""A fitted window, and the tests that tell a lock from a fit to noise or to another signal."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import fft

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.blind import is_narrowband
from tapwise.tasks.equalize.carrier import Carrier
from tapwise.tasks.equalize.constellation import Constellation, resolve_constellation
from tapwise.tasks.equalize.layout import TapLayout
from tapwise.tasks.equalize.lock import SCORE_DEVIATION, Segments, score_symbols
from tapwise.tasks.results import Finding

MIN_SIGNIFICANCE = 6.0  # standard deviations

_OVERFIT_FACTOR = 1.3  # Gaussian noise then stays below a significance of 0
_MAX_TRAINING_ERROR = 0.5  # in power; unrelated symbols give at least 1
_MAX_IMPROPRIETY_ERROR = 0.3
_MAX_BOUNDARY_DENSITY = 0.75  # QPSK has this at 3 dB SNR; a unimodal density has at least 1
_MIN_POINT_USAGE = 0.6  # a subset of the constellation, such as QPSK in 8-PSK, uses at most half
_MAX_CROSS_CORRELATION = 0.5
_MAX_CORRELATION_DEVIATIONS = 4.0  # white data exceeds it at one of 100 lags in under 1% of fits
_DENSER_CONSTELLATIONS = ("pam4", "pam8", "16qam", "32qam", "64qam", "256qam")
_MAX_PSK_ERROR_RATIO = 2.0  # to the noise that the amplitudes show; 1 without phase noise
_MIN_CLUSTERED_SCORE = 0.3
_DENSER_ERROR_RATIO = 0.25  # what four times as many points gain on any signal


class OutputFit(NamedTuple):
    """One output over the window. ``symbols`` are leave-one-out estimates, without the carrier."""

    symbols: Array
    decisions: Array
    carrier: Carrier
    weights: Array = np.zeros(0)
    bias: complex = 0j  # added to the filter's output


class Acquisition(NamedTuple):
    layout: TapLayout
    fits: list[OutputFit]
    segments: Segments

    @property
    def error_power(self) -> float:
        return float(self.segments.error_energies.sum() / self.segments.symbols.size)

    @property
    def typical_error_energy(self) -> float:
        """The geometric mean over the segments, which an interval of noise does not dominate."""
        return float(np.exp(np.log(self.segments.error_energies + 1e-15).mean()))

    @property
    def mean_scores(self) -> Array:
        return self.segments.scores.sum(axis=1) / self.segments.symbols.shape[1]

    @property
    def significance(self) -> float:
        """The lowest output's score, in standard deviations above what a fit to noise reaches.

        Maximising a mean over k real parameters raises it by about ``sqrt(k)`` deviations. The
        leave-one-out correction does not remove that, since the decisions depend on the weights.
        """
        deviations = (
            self.mean_scores.min() * self.segments.symbols.shape[1] ** 0.5 / SCORE_DEVIATION
        )
        return float(deviations - _OVERFIT_FACTOR * (2 * self.layout.size) ** 0.5)


def find_fault(
    candidate: Acquisition, constellation: Constellation, training: Array
) -> Finding | None:
    """Return the reason why ``candidate`` is not a lock, or None."""
    no_signal = create_no_signal_finding(len(candidate.fits))
    if candidate.significance < MIN_SIGNIFICANCE:
        return no_signal
    if training.size:
        errors = candidate.segments.symbols[:, : training.shape[1]] - training
        is_matched = abs2(errors).mean(axis=1).max() < _MAX_TRAINING_ERROR
        return None if is_matched else create_no_training_finding()
    if constellation.is_real:
        # Any real signal is nearer to PAM than to a rotated copy, so test the levels separately.
        # BPSK is usable at an SNR too low for a margin, and only has to exceed a fit to noise.
        min_significance = MIN_SIGNIFICANCE if len(constellation.points) > 2 else 0.0
        segments = score_symbols(candidate.segments.symbols, constellation, True)
        if candidate._replace(segments=segments).significance < min_significance:
            return no_signal
    if any(is_narrowband(fit.decisions) for fit in candidate.fits):
        return no_signal
    if finding := _find_denser_constellation(candidate, constellation):
        return finding
    for fit in candidate.fits:
        symbols = fit.symbols / np.sqrt(np.mean(abs2(fit.symbols)))
        # A widely linear filter can compress noise onto a line through two points.
        impropriety = abs(np.mean(symbols**2) - np.mean(constellation.points**2))
        is_compressed = candidate.layout.is_widely_linear and impropriety > _MAX_IMPROPRIETY_ERROR
        if is_compressed:
            return no_signal
        if finding := _find_unused_points(fit.decisions, len(constellation.points)):
            return finding
        # Uniform noise fills a square, as QAM does, but has no clusters.
        if constellation.measure_boundary_density(symbols) > _MAX_BOUNDARY_DENSITY:
            return no_signal
    if any(_is_same_source(*pair) for pair in combinations(candidate.segments.symbols, 2)):
        message = "Two outputs converged on one source. If there is only one, set outputs to 1."
        return Finding("single_source", message)
    return None


def has_correlated_decisions(candidate: Acquisition) -> bool:
    """Whether decisions are correlated within the filter's span, as sums of symbols would be."""
    decisions = np.array([fit.decisions for fit in candidate.fits])
    count, lags = decisions.shape[1], slice(1, candidate.layout.frame_count + 1)
    correlations = fft.ifft(abs2(fft.fft(decisions, fft.next_fast_len(count))))[:, lags]
    return bool(abs(correlations).max(initial=0) > _MAX_CORRELATION_DEVIATIONS * count**0.5)


def has_excess_phase_error(
    candidate: Acquisition, constellation: Constellation, kurtosis: float
) -> bool:
    """Whether a fit to PSK has a closed eye although the signal's amplitude is nearly constant.

    Such a signal has other phases, as 8-PSK has when QPSK is expected. The carrier estimate, or a
    widely linear filter, can still cluster them weakly. ``kurtosis`` is that of the equalised
    signal: ``2 - p²``, where p is the fraction of its power that is not noise.
    """
    if np.ptp(constellation.radii) > 0.01 or candidate.error_power < constellation.open_eye_error:
        return False
    noise_power = 1 - max(2 - kurtosis, 0) ** 0.5
    return bool(candidate.error_power > _MAX_PSK_ERROR_RATIO * noise_power)


def _find_unused_points(decisions: Array, order: int) -> Finding | None:
    """Compare the perplexity of ``decisions`` with the constellation's ``order``."""
    frequencies = np.unique_counts(decisions).counts / len(decisions)
    used_count = float(np.exp(-frequencies @ np.log(frequencies)))
    if used_count >= _MIN_POINT_USAGE * min(order, len(decisions) / 2):
        return None
    message = (
        f"The signal uses only about {used_count:.0f} of the constellation's {order} points."
        " Check the constellation."
    )
    return Finding("wrong_constellation", message, point_count=round(used_count))


def _find_denser_constellation(
    candidate: Acquisition, constellation: Constellation
) -> Finding | None:
    """Detect, for example, 16-QAM, which also passes as noisy QPSK."""
    symbols = candidate.segments.symbols
    symbols = symbols / np.sqrt(np.mean(abs2(symbols)))
    for name in _DENSER_CONSTELLATIONS:
        other = resolve_constellation(name)
        if len(other.points) > len(constellation.points) and other.is_real == constellation.is_real:
            rescored = candidate._replace(segments=score_symbols(symbols, other, other.is_real))
            is_closer = rescored.error_power < _DENSER_ERROR_RATIO * candidate.error_power
            if is_closer and rescored.mean_scores.min() > _MIN_CLUSTERED_SCORE:
                message = f"The signal fits {name} far better. Check the constellation."
                return Finding("wrong_constellation", message, point_count=len(other.points))
    return None


def _is_same_source(first: Array, second: Array) -> bool:
    """Whether ``second``, or its conjugate, is correlated with ``first`` at some lag."""
    spectra = fft.fft([first, second, second.conj()])
    peak = abs(fft.ifft(spectra[0].conj() * spectra[1:])).max()
    return bool(peak > _MAX_CROSS_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def create_no_signal_finding(output_count: int) -> Finding:
    message = (
        "No signal with this constellation was found. Check the constellation and the samples per"
        " symbol; on a severe channel, or at a low SNR, give training symbols."
    )
    if output_count > 1:
        message += f" If the channels carry fewer than {output_count} streams, set outputs."
    return Finding("no_signal", message)


def create_no_training_finding() -> Finding:
    return Finding(
        "no_training",
        "The training symbols were not found. Check them and the samples per symbol, or omit them.",
    )
