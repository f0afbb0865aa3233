"""The scenario of a study, and the generation of its random trials."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import SFC64, Generator, SeedSequence
from numpy.typing import NDArray
lazy from scipy.linalg import matmul_toeplitz

from tapwise import limits
from tapwise.errors import ParameterError
from tapwise.scenarios.kernels import add_convolution
from tapwise.scenarios.signals import Gaussian, Signal, SignalLike, convert_signal
from tapwise.scenarios.systems import (
    CallableSystem,
    DeterministicSystem,
    Switching,
    System,
    SystemLike,
    convert_system,
)
from tapwise.validation import require_in_range, require_integer

BLOCK_SAMPLES = 4096  # small enough for a batch's signals to stay in cache
POWER_ESTIMATE_TAPS = 1 << 18  # taps drawn to estimate the mean output power of a random system
MAX_POWER_ESTIMATE_CALLS = 1 << 12  # of a user's function, which is slow
DEFAULT_INPUT = Gaussian()
DEFAULT_NOISE = Gaussian(variance=0.01)
DEFAULT_COMPLEX_NOISE = Gaussian(variance=0.01, noncircularity=0)


@dataclass(frozen=True, eq=False)
class TrialBlock:
    """A block of consecutive samples of a batch of trials. Each array has one row per trial."""

    indices: slice
    x: NDArray[Any]  # the filter's input, from `taps - 1` samples before the block
    clean: NDArray[Any]  # the system's output
    noise: NDArray[Any]
    response: NDArray[Any]  # (trials, rows, taps, 1), or (trials, rows, taps, samples) if drifting


@dataclass(frozen=True, eq=False)
class Trial:
    """One trial: ``d`` is the system's output for ``x``, plus ``noise``.

    ``history`` is the ``taps - 1`` input samples before ``x``, which contribute to ``d``.
    ``response`` is the system at the last sample, shaped like ``Filter.weights`` unless the
    filter is shorter. ``x`` and ``history`` include any input noise.
    """

    x: NDArray[Any]
    d: NDArray[Any]
    noise: NDArray[Any]
    history: NDArray[Any]
    response: NDArray[Any]


@dataclass(frozen=True, init=False)
class Scenario:
    """An identification experiment: ``d = system * input + noise``, for ``samples`` samples.

    Filters start from zero weights, and their delay line is full at the first sample.

    Parameters
    ----------
    system
        One of ``tw.systems``, an impulse response, or a function ``(rng)`` that returns one.
    input, noise
        Each is one of ``tw.signals``, or a function ``(rng, length)`` that returns samples. By
        default both are white and Gaussian, of variance 1 and 0.01; the noise is circular if the
        input or the system is complex.
    snr_db
        Scales the noise to this far below the system's mean output at the start.
        ``scenario.noise`` is then the scaled signal.
    input_noise
        A signal added to the input that the filter observes, but not to that of the system.
    filter_taps
        The length of the filters; by default that of the system. The MSD of a shorter filter
        includes the energy of the system's remaining taps.
    """

    system: System
    input: Signal
    noise: Signal
    samples: int
    snr_db: float | None
    input_noise: Signal | None
    filter_taps: int | None

    def __init__(
        self,
        system: SystemLike,
        *,
        input: SignalLike = DEFAULT_INPUT,
        noise: SignalLike = DEFAULT_NOISE,
        samples: int,
        snr_db: float | None = None,
        input_noise: SignalLike | None = None,
        filter_taps: int | None = None,
    ) -> None:
        require_integer(1, limits.MAX_STUDY_SAMPLES, samples=samples)
        if filter_taps is not None:
            require_integer(1, limits.MAX_TAPS, filter_taps=filter_taps)
        system, input = convert_system(system), convert_signal("input", input)
        # By identity: noise that was given or loaded is kept, even if it equals a default.
        if noise is DEFAULT_NOISE or noise is DEFAULT_COMPLEX_NOISE:
            is_complex = system.is_complex or input.is_complex
            noise = DEFAULT_COMPLEX_NOISE if is_complex else DEFAULT_NOISE
        vars(self).update(
            system=system,
            input=input,
            noise=convert_signal("noise", noise),
            samples=int(samples),
            snr_db=snr_db,
            input_noise=None if input_noise is None else convert_signal("input_noise", input_noise),
            filter_taps=None if filter_taps is None else int(filter_taps),
        )
        if self.segments[-1].start >= samples:
            raise ParameterError(
                f"the system switches at sample {self.segments[-1].start}, after the last of "
                f"{samples}; switch earlier or run for more samples"
            )
        if snr_db is not None:
            vars(self).update(noise=self._scale_noise_to_snr(snr_db))

    @property
    def taps(self) -> int:
        """The length of the filters."""
        return self.filter_taps or self.system.shape[1]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        sources = self.system, self.input, self.noise, self.input_noise or self.input
        return np.dtype(complex if any(source.is_complex for source in sources) else float)

    @property
    def segments(self) -> tuple[slice, ...]:
        """The sample ranges between the system's switches."""
        switches = self.system.at if isinstance(self.system, Switching) else ()
        return tuple(map(slice, (0, *switches), (*switches, self.samples), strict=False))

    def draw(self, seed: int = 0) -> Trial:
        """Draw the trial that ``simulate(..., trials=1, seed=seed)`` runs."""
        require_integer(0, seed=seed)
        x, d, noise = np.empty((3, self.samples), self.dtype)
        for block in self.draw_blocks(seed):
            if block.indices.start == 0:
                history = block.x[0, : self.taps - 1].copy()
            x[block.indices] = block.x[0, self.taps - 1 :]
            noise[block.indices] = block.noise[0]
            d[block.indices] = block.clean[0] + block.noise[0]
        rows = block.response[0, ..., -1]
        return Trial(x, d, noise, history, rows[0] if len(rows) == 1 else rows)

    def draw_blocks(self, seed: int, batch_index: int = 0, trials: int = 1) -> Iterator[TrialBlock]:
        """Draw a batch of ``trials``, block by block. Each ``batch_index`` is independent."""

        def create_rng(stream: int) -> Generator:
            # Separate streams, so that changing the noise does not change the system or the input.
            return Generator(SFC64(SeedSequence(seed, spawn_key=(batch_index, stream))))

        system_taps = self.system.shape[1]
        history_length = max(self.taps, system_taps) - 1
        x = self.input.draw(create_rng(1), trials, range(-history_length, self.samples))
        noise = self.noise.draw(create_rng(2), trials, range(self.samples))
        system_input, filter_input = (
            x[:, history_length + 1 - n :] for n in (system_taps, self.taps)
        )
        if self.input_noise is not None:
            indices = range(1 - self.taps, self.samples)
            filter_input = filter_input + self.input_noise.draw(create_rng(3), trials, indices)
        offset = 0
        for length, response in self.system.iter_responses(create_rng(0), trials, self.samples):
            for start in range(offset, offset + length, BLOCK_SAMPLES):
                stop = min(start + BLOCK_SAMPLES, offset + length)
                is_constant = response.shape[-1] == 1
                yield self._build_block(
                    slice(start, stop),
                    system_input[:, start : stop + system_taps - 1],
                    filter_input[:, start : stop + self.taps - 1],
                    noise[:, start:stop],
                    response if is_constant else response[..., start - offset : stop - offset],
                )
            offset += length

    def _build_block(self, indices: slice, *arrays: NDArray[Any]) -> TrialBlock:
        """Compute the system's output, and zero-pad its response to the length of the filter."""
        x, filter_input, noise, response = (
            np.ascontiguousarray(each, self.dtype) for each in arrays
        )
        clean = np.zeros(noise.shape, noise.dtype)
        for row in range(response.shape[1]):
            add_convolution(np.ascontiguousarray(response[:, row]), x.conj() if row else x, clean)
        if (padding := self.taps - response.shape[2]) > 0:
            response = np.pad(response, [(0, 0), (0, 0), (0, padding), (0, 0)])
        return TrialBlock(indices, filter_input, clean, noise, response)

    def _scale_noise_to_snr(self, snr_db: float) -> Signal:
        """Return the noise, scaled to ``snr_db`` below the system's initial output power."""
        require_in_range(-300, 300, snr_db=snr_db)
        output_power = (
            self._compute_output_power()
            if self.input.compute_autocorrelation(1).real < math.inf
            else 0.0
        )
        if not (output_power > 0 and self.noise.nominal_power > 0):
            raise ParameterError(
                "snr_db needs an output and a noise whose powers are finite and above zero; "
                "omit snr_db and set the noise variance"
            )
        power_ratio = output_power / 10 ** (snr_db / 10) / self.noise.nominal_power
        return self.noise if math.isclose(power_ratio, 1) else self.noise.scale_power(power_ratio)

    def _compute_output_power(self) -> float:
        """Compute the mean output power from the initial response and the input's correlations."""
        taps = self.system.shape[1]
        trials = (
            1
            if isinstance(self.system, DeterministicSystem)
            else max(1, POWER_ESTIMATE_TAPS // taps)
        )
        if isinstance(self.system, CallableSystem):
            trials = min(trials, MAX_POWER_ESTIMATE_CALLS)
        responses = self.system.draw(np.random.default_rng(0), trials)
        direct, conjugate = responses[:, 0].T, responses[:, 1:].sum(axis=1).T
        correlation = self.input.compute_autocorrelation(taps)
        pseudo_correlation = self.input.compute_pseudo_autocorrelation(taps)
        power = (
            np.vdot(direct, matmul_toeplitz(correlation, direct))
            + np.vdot(conjugate, matmul_toeplitz(correlation.conj(), conjugate))
            + 2
            * np.vdot(conjugate, matmul_toeplitz((pseudo_correlation, pseudo_correlation), direct))
        )
        return float(power.real) / trials
