"""Acquisition: fits an equaliser and a carrier to one window, and tests whether they are a lock.

A blind or trained estimate of the symbols starts decision-directed least squares. The structure is
then enlarged for as long as the leave-one-out error falls.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tapwise.ops import Array, abs2
from tapwise.tasks.equalize.aliasing import estimate_band_center, select_carrier_alias
from tapwise.tasks.equalize.blind import compute_kurtosis, extract_sources
from tapwise.tasks.equalize.carrier import (
    Carrier,
    create_tone,
    estimate_aided_carrier,
    estimate_blind_carrier,
)
from tapwise.tasks.equalize.config import EqualizerConfig
from tapwise.tasks.equalize.constellation import resolve_constellation
from tapwise.tasks.equalize.layout import TapLayout
from tapwise.tasks.equalize.lock import score_symbols
from tapwise.tasks.equalize.training import fit_training
from tapwise.tasks.equalize.verification import (
    MIN_SIGNIFICANCE,
    Acquisition,
    OutputFit,
    create_no_signal_finding,
    find_fault,
    has_correlated_decisions,
    has_excess_phase_error,
)
from tapwise.tasks.equalize.window import LeastSquares, Window
from tapwise.tasks.results import Finding

SPANS = (3, 7, 11, 17, 27, 41, 63)  # the lengths that are tried, in symbols

_BLIND_SPAN_COUNTS = (3, 5)  # the first and the second blind attempt use this many of SPANS
_SYMBOLS_PER_WEIGHT = 8  # at least; with fewer, decisions and weights can confirm each other
_TRAINING_SYMBOLS_PER_WEIGHT = 3
_MAX_SEARCHED_WEIGHTS = 384
_MAX_ITERATIONS = 12
_MIN_ERROR_RATIO = 0.99  # a larger structure must reduce the error by 0.04 dB
_MIN_KURTOSIS_FRACTION = 0.3  # of the constellation's excess kurtosis; it is that at 1 dB SNR
_KURTOSIS_MARGIN = 0.1  # a third of the difference between 16-QAM and QPSK
_SPARSER_CONSTELLATIONS = ("bpsk", "pam4", "qpsk", "pam8", "16qam")


class Acquirer:
    """Fits ``window``, whose carrier is near ``frequency``, in radians per symbol.

    ``training`` holds the first symbols of each output; it has no columns for a blind fit.
    """

    def __init__(
        self, window: Window, config: EqualizerConfig, training: Array, frequency: float
    ) -> None:
        self._window, self._config, self._frequency = window, config, frequency
        self._training = training[:, : window.symbol_count]
        self._constellation = config.constellation
        self._allows_conjugate = not config.is_real and (
            config.widely_linear
            or (config.widely_linear is None and not self._constellation.is_real)
        )
        lengths = [span * window.oversampling | 1 for span in SPANS]
        if config.taps is not None:
            lengths = [*(taps for taps in lengths if taps < config.taps), config.taps]
        self._layouts = [window.create_layout(taps) for taps in lengths]

    def acquire(self) -> Acquisition | Finding:
        """Return a lock on the right constellation and carrier, or else the reason for failure."""
        best = self._find_best_fit()
        if isinstance(best, Finding) or self._training.size:
            return best
        if has_correlated_decisions(best) and (finding := self._find_sparser_constellation()):
            return finding
        has_aliases = self._config.has_carrier and self._window.oversampling > 1
        return self._resolve_carrier_alias(best) if has_aliases else best

    def _find_sparser_constellation(self) -> Finding | None:
        """Detect, for example, BPSK, which a filter can turn into QPSK: ``a[n] + j a[n - 1]``."""
        for name in _SPARSER_CONSTELLATIONS:
            other = resolve_constellation(name)
            is_possible = other.is_real or not self._constellation.is_real
            if is_possible and len(other.points) < len(self._constellation.points):
                config = replace(self._config, constellation=other, widely_linear=False)
                acquirer = Acquirer(self._window, config, self._training, self._frequency)
                fit = acquirer._find_best_fit()
                if isinstance(fit, Acquisition) and fit.error_power < other.open_eye_error:
                    message = f"The signal fits {name}, with fewer points. Check the constellation."
                    return Finding("wrong_constellation", message, point_count=len(other.points))
        return None

    def _resolve_carrier_alias(self, best: Acquisition) -> Acquisition | Finding:
        """Move each output's carrier to the alias at the band's centre. The weights still hold."""
        fits, symmetry = [], self._constellation.symmetry
        targets = np.array([fit.decisions * fit.carrier.phasors for fit in best.fits])
        center, deviation = estimate_band_center(self._window, targets)
        for fit in best.fits:
            phasors, frequency = fit.carrier
            alias = select_carrier_alias(frequency, symmetry, center, deviation)
            if alias is None:
                message = (
                    f"The carrier offset is known only modulo 1/{symmetry} of the symbol rate, so"
                    " the symbols could be wrong. Remove most of the offset, use a longer capture,"
                    " or give training symbols."
                )
                return Finding("ambiguous_carrier", message)
            if alias != frequency:
                tone = create_tone(alias - frequency, phasors)
                symbols, carrier = fit.symbols * tone.conj(), Carrier(phasors * tone, alias)
                decisions = self._constellation.decide(symbols)
                fit = fit._replace(symbols=symbols, decisions=decisions, carrier=carrier)
            fits.append(fit)
        symbols = np.array([fit.symbols for fit in fits], np.complex64)
        if np.array_equal(symbols, best.segments.symbols):
            return best
        resolved = Acquisition(best.layout, fits, best.segments._replace(symbols=symbols))
        # On another alias, a subset of the points, such as QPSK in 8-PSK, appears to use them all.
        return find_fault(resolved, self._constellation, self._training) or resolved

    def _find_best_fit(self) -> Acquisition | Finding:
        """Return the best fit that passes the tests of lock, or else the reason for failure."""
        best, failure = None, create_no_signal_finding(len(self._training))
        min_kurtosis = np.inf  # of the starts, each at its worst output
        for layout, fits in self._iter_starts():
            min_kurtosis = min(min_kurtosis, max(compute_kurtosis(fit.symbols) for fit in fits))
            if best is None and self._is_sparser(layout, fits):
                message = "The signal has fewer amplitudes than the constellation. Check its name."
                return Finding("wrong_constellation", message)
            candidate = self._fit_layout(layout, fits)
            if candidate.significance < -MIN_SIGNIFICANCE / 2:
                continue
            candidate = self._enlarge_layout(candidate)
            if not self._training.size and has_excess_phase_error(
                candidate, self._constellation, min_kurtosis
            ):
                continue
            if finding := find_fault(candidate, self._constellation, self._training):
                is_open = candidate.error_power < self._constellation.open_eye_error
                if best is None and is_open and finding.code == "wrong_constellation":
                    return finding  # a later start could reach the unused points only by mixing
                failure = finding if failure.code == "no_signal" else failure
            elif best is None or candidate.error_power < _MIN_ERROR_RATIO * best.error_power:
                best = candidate
            if best is not None and best.error_power < self._constellation.open_eye_error:
                break
        return best or failure

    def _is_sparser(self, layout: TapLayout, fits: list[OutputFit]) -> bool:
        """Detect, for example, QPSK, which a filter can turn into 16-QAM: ``2 a[n] + a[n - 1]``."""
        if self._training.size or self._constellation.is_real:
            return False
        margin = _KURTOSIS_MARGIN + 2 * layout.size / self._window.symbol_count
        lowest = min(compute_kurtosis(fit.symbols) for fit in fits)
        return lowest < self._constellation.kurtosis - margin

    def _is_estimable(self, layout: TapLayout) -> bool:
        return layout.size * _SYMBOLS_PER_WEIGHT <= self._window.symbol_count

    def _iter_starts(self) -> Iterator[tuple[TapLayout, list[OutputFit]]]:
        """Yield first estimates of the symbols, each with the layout that produced it."""
        if self._training.size:
            for is_widely_linear in (False, True)[: 1 + self._allows_conjugate]:
                yield self._start_from_training(is_widely_linear)
            return
        estimable = [*filter(self._is_estimable, self._layouts)] or self._layouts[:1]
        first_count, second_count = _BLIND_SPAN_COUNTS
        yield from self._start_blindly(estimable[:first_count])
        if self._allows_conjugate and self._constellation.is_separable and len(self._training) == 1:
            yield from self._start_from_rails(estimable[:first_count])
        if len(estimable) > first_count:
            count = second_count if self._config.taps is None else len(estimable)
            yield from self._start_blindly(estimable[first_count - 1 : count])

    def _start_blindly(
        self, layouts: Sequence[TapLayout]
    ) -> Iterator[tuple[TapLayout, list[OutputFit]]]:
        solvers = [*map(self._window.get_solver, layouts)]
        starts, count = self._window.get_symbol_spaced(), len(self._training)
        outputs = extract_sources(solvers, starts, count, layouts[-1].frame_count)
        gaussian = 3 if self._config.is_real else 2
        limit = gaussian - _MIN_KURTOSIS_FRACTION * (gaussian - self._constellation.kurtosis)
        if len(outputs) == count and max(map(compute_kurtosis, outputs)) < limit:
            yield layouts[-1], [self._remove_carrier(each, self._frequency) for each in outputs]
            if self._constellation.is_real and not self._config.is_real:
                yield layouts[-1], [*map(self._select_rail, outputs)]

    def _select_rail(self, output: Array) -> OutputFit:
        """Take one of two real symbols in quadrature, whose sum has the lowest kurtosis."""
        square = resolve_constellation("qpsk" if len(self._constellation.points) == 2 else "16qam")
        carrier = estimate_blind_carrier(output, square, self._frequency, self._config.has_carrier)
        rail = (output * carrier.phasors.conj()).real
        symbols = rail / np.sqrt(np.mean(rail**2) + 1e-30) + 0j
        return OutputFit(symbols, self._constellation.decide(symbols), carrier)

    def _start_from_rails(
        self, layouts: Sequence[TapLayout]
    ) -> Iterator[tuple[TapLayout, list[OutputFit]]]:
        """Extract I and Q as two real sources, which no strictly linear filter may separate."""
        solvers = [
            LeastSquares(self._window.build_regressors(layout).view(np.float32))
            for layout in layouts
        ]
        rows = self._window.get_symbol_spaced()
        rails = extract_sources(
            solvers, np.vstack([rows.real, rows.imag]), 2, layouts[-1].frame_count
        )
        limit = 3 - _MIN_KURTOSIS_FRACTION * (3 - compute_kurtosis(self._constellation.points.real))
        if len(rails) == 2 and max(map(compute_kurtosis, rails)) < limit:
            output = (rails[0] + 1j * rails[1]) / 2**0.5
            # Exchanging the rails conjugates the symbols: assume that the spectrum is not inverted.
            solver = self._window.get_solver(layouts[-1])
            output = max(output, output.conj(), key=lambda y: np.linalg.norm(solver.correlate(y)))
            yield layouts[-1]._replace(is_widely_linear=True), [self._remove_carrier(output, 0.0)]

    def _start_from_training(self, is_widely_linear: bool) -> tuple[TapLayout, list[OutputFit]]:
        layouts = [each._replace(is_widely_linear=is_widely_linear) for each in self._layouts]
        max_size = self._training.shape[1] / _TRAINING_SYMBOLS_PER_WEIGHT
        layout = [layouts[0], *(each for each in layouts[:4] if each.size <= max_size)][-1]
        regressors, fits = self._window.get_solver(layout).regressors, []
        for known in self._training:
            output, frequency = fit_training(
                regressors, known, self._frequency, self._config.has_carrier
            )
            symbols, _, carrier, *_ = self._remove_carrier(output, frequency)
            # The last training symbols select among the constellation's equivalent rotations.
            tail = slice(max(len(known) - 64, 0), len(known))
            angle = 2 * np.pi / self._constellation.symmetry
            turns = np.rint(np.angle(np.vdot(known[tail], symbols[tail])) / angle)
            rotation = np.exp(1j * angle * turns)
            symbols, carrier = (
                symbols / rotation,
                carrier._replace(phasors=carrier.phasors * rotation),
            )
            if len(known) == len(symbols) and self._config.has_carrier:
                carrier = estimate_aided_carrier(output, known, frequency)
            fits.append(OutputFit(symbols, self._decide(symbols, known), carrier))
        return layout, fits

    def _remove_carrier(self, output: Array, frequency: float) -> OutputFit:
        output = output / np.sqrt(np.mean(abs2(output)) + 1e-30)
        carrier = estimate_blind_carrier(
            output, self._constellation, frequency, self._config.has_carrier
        )
        symbols = output * carrier.phasors.conj()
        return OutputFit(symbols, self._constellation.decide(symbols), carrier)

    def _decide(self, symbols: Array, known: Array) -> Array:
        decisions = self._constellation.decide(symbols)
        decisions[: len(known)] = known
        return decisions

    def _fit_layout(self, layout: TapLayout, starts: list[OutputFit]) -> Acquisition:
        fits = [
            self._fit_output(layout, start, known)
            for start, known in zip(starts, self._training, strict=True)
        ]
        symbols = np.array([fit.symbols for fit in fits])
        is_real = self._config.is_one_dimensional(layout)
        return Acquisition(layout, fits, score_symbols(symbols, self._constellation, is_real))

    def _fit_output(self, layout: TapLayout, start: OutputFit, known: Array) -> OutputFit:
        """Alternate least squares, carrier estimation and decisions until the error converges."""
        symbols, decisions, carrier, *_ = start
        solver = self._window.get_solver(layout, decisions * carrier.phasors)
        leverage, previous_error = min(solver.leverage, 0.9), np.inf
        for _ in range(_MAX_ITERATIONS):
            targets = (decisions * carrier.phasors).astype(np.complex64)
            weights = solver.solve(targets)
            output = (solver.regressors @ weights - leverage * targets) * (1 / (1 - leverage))
            output += (bias := complex(np.mean(targets - output)))
            if self._config.has_carrier:
                carrier = estimate_aided_carrier(output, decisions, carrier.frequency)
            symbols = output * carrier.phasors.conj()
            previous, decisions = decisions, self._decide(symbols, known)
            error = np.linalg.norm(symbols - decisions) ** 2
            if error > 0.995 * previous_error or np.mean(decisions != previous) < 1e-3:
                break
            previous_error = error
        return OutputFit(symbols, decisions, carrier, weights, bias)

    def _enlarge_layout(self, best: Acquisition) -> Acquisition:
        """Apply the structure that the user set, and choose the remainder by the error."""
        config = self._config
        required = best.layout._replace(
            taps=config.taps or best.layout.taps,
            is_widely_linear=best.layout.is_widely_linear
            or bool(config.widely_linear and not config.is_real),
            has_feedback=config.decision_feedback,
        )
        # Convergence of the carrier estimate must not be credited to a larger structure.
        best = self._fit_layout(required, best.fits)

        def try_layout(layout: TapLayout) -> bool:
            nonlocal best
            if not self._is_estimable(layout) or layout.size > _MAX_SEARCHED_WEIGHTS:
                return False
            candidate = self._fit_layout(layout, best.fits)
            ratio = candidate.typical_error_energy / best.typical_error_energy
            is_better = ratio < _MIN_ERROR_RATIO and (
                candidate.significance > min(best.significance, 2 * MIN_SIGNIFICANCE)
            )
            best = candidate if is_better else best
            return is_better

        if self._allows_conjugate and not best.layout.is_widely_linear:
            try_layout(best.layout._replace(is_widely_linear=True))
        failure_count = 0  # a second length is tried, since an echo may follow a gap
        for layout in self._layouts:
            if layout.taps > best.layout.taps and failure_count < 2:
                is_better = try_layout(best.layout._replace(taps=layout.taps))
                failure_count = 0 if is_better else failure_count + 1
        return best
