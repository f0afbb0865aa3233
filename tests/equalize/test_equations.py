"""The tracking loop equals its equations, written plainly in double precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from links import create_noise, create_qam
from numpy.testing import assert_allclose

import tapwise as tw
from tapwise.tasks.equalize.carrier import Carrier
from tapwise.tasks.equalize.config import EqualizerConfig
from tapwise.tasks.equalize.constellation import resolve_constellation
from tapwise.tasks.equalize.layout import TapLayout
from tapwise.tasks.equalize.resampler import Resampler
from tapwise.tasks.equalize.tracker import Tracker
from tapwise.tasks.equalize.verification import OutputFit

POINTS, TAPS, COUNT, MARGIN, FREQUENCY, LOOP_GAIN = create_qam(16), 5, 200, 20, 0.02, 0.02


def compute_error(method, output, phasor, decision):
    symbol, radii = output / phasor, np.sqrt([0.2, 1, 1.8])
    return {
        "dd": decision * phasor - output,
        "cma": output * (1.32 - abs(output) ** 2),
        "rde": output * (radii[abs(radii - abs(output)).argmin()] ** 2 - abs(output) ** 2),
        "mma": phasor * (0.82 * symbol - symbol.real**3 - 1j * symbol.imag**3),
    }[method]


def track_plainly(rows, source, method, known, has_feedback, update):
    """Return the symbols, the feedforward weights and the feedback weights of one output."""
    weights, past = np.zeros(len(rows) * TAPS + 3, complex), np.zeros(3, complex)
    weights[source * TAPS + TAPS // 2] = 1
    phase, frequency, bias, records = 0.0, FREQUENCY, 0.0, []
    for n in range(COUNT):
        window = rows[:, MARGIN + 2 * n + TAPS // 2 - np.arange(TAPS)]
        regressor = np.r_[window.ravel(), past * has_feedback]
        output, phasor = weights @ regressor + bias, np.exp(1j * phase)
        symbol = output / phasor
        decision = known[n] if n < len(known) else POINTS[abs(POINTS - symbol).argmin()]
        error = compute_error("dd" if n < len(known) else method, output, phasor, decision)
        weights += update(error, regressor)
        bias += 1e-3 * error
        past = np.r_[decision * phasor, past[:-1]]
        records.append((symbol, decision, phase))
        phase_error = (symbol * np.conj(decision)).imag
        phase += frequency + LOOP_GAIN * phase_error
        frequency += LOOP_GAIN**2 / 8 * phase_error

    # The same first-order loop, run backwards on absolute phases, is averaged with the forward one.
    symbols, decisions, _ = np.array(records).T
    errors = (symbols * decisions.conj()).imag
    lead = 0.0
    for n in reversed(range(COUNT)):
        lead += LOOP_GAIN * errors[n]
        symbols[n] *= np.exp(-0.5j * lead)
        lead += LOOP_GAIN * (errors[n] - abs(decisions[n]) ** 2 * lead)
    return symbols, weights[:-3].reshape(-1, TAPS), weights[-3:]


def update_nlms(error, regressor):
    return 0.05 * error * regressor.conj() / (np.vdot(regressor, regressor).real + 0.5)


def update_mcc(error, regressor):
    return 0.004 * error * np.exp(-(abs(error) ** 2) / (2 * 0.2**2)) * regressor.conj()


NLMS = tw.nlms(step=0.05, eps=0.5), update_nlms
MCC = tw.mcc(step=0.004, width=0.2), update_mcc


@pytest.mark.parametrize(
    ("method", "is_widely_linear", "has_feedback", "known_count", "algorithm", "update"),
    [
        *((method, False, False, 0, *NLMS) for method in ("dd", "cma", "rde", "mma")),
        ("dd", True, False, 50, *NLMS),
        ("cma", False, False, 0, tw.lms(step=0.003), lambda error, u: 0.003 * error * u.conj()),
        ("dd", True, True, 0, *NLMS),
        ("cma", False, True, 50, *NLMS),
        ("dd", False, False, 0, *MCC),
    ],
)
def test_butterfly_follows_the_equations(
    method, is_widely_linear, has_feedback, known_count, algorithm, update
):
    rng = np.random.default_rng(3)
    sent = rng.choice(POINTS, (2, COUNT + MARGIN))
    samples = np.repeat(sent, 2, axis=1) + 0.05 * create_noise(rng, (2, 2 * (COUNT + MARGIN)))
    samples = samples + 0.06 * np.roll(samples[::-1], 1, axis=1)
    samples *= np.exp(0.5j * FREQUENCY * (np.arange(samples.shape[1]) - MARGIN))
    known = sent[:, MARGIN // 2 :][:, :known_count]
    rows = np.vstack([samples, samples.conj()]) if is_widely_linear else samples

    layout = TapLayout(TAPS, 2, 2, is_widely_linear, has_feedback)
    config = EqualizerConfig(
        constellation=resolve_constellation("16qam"), samples_per_symbol=2, taps=TAPS,
        training=None, method=method, algorithm=algorithm, widely_linear=is_widely_linear,
        decision_feedback=has_feedback, carrier_recovery=True, outputs=2,
    )  # fmt: skip
    carrier = Carrier(np.exp(1j * FREQUENCY * np.arange(64)), FREQUENCY)
    center_indices = layout.split_weights(np.arange(layout.size))[0][:2, TAPS // 2]
    fits = [OutputFit(None, None, carrier, np.eye(layout.size)[i]) for i in center_indices]
    tracker = Tracker(config, layout, fits)
    start, stop = layout.get_sample_range(COUNT)
    result = tracker.run_block(samples[:, MARGIN + start : MARGIN + stop], known, (0, 3))

    for source, weights in enumerate(result.state.weights):
        symbols, forward, feedback = track_plainly(
            rows, source, method, known[source], has_feedback, update
        )
        assert_allclose(result.segments.symbols[source], symbols, atol=1e-4)
        assert_allclose(layout.split_weights(weights)[0], forward, atol=1e-4)
        assert_allclose(layout.split_weights(weights)[1], feedback[: 3 * has_feedback], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "order", "symmetry", "kurtosis"),
    [
        ("BPSK", 2, 2, 1),
        ("qpsk", 4, 4, 1),
        ("8-PSK", 8, 8, 1),
        ("pam4", 4, 2, 1.64),
        ("16qam", 16, 4, 1.32),
        ("32qam", 32, 4, 1.31),
        ("qam64", 64, 4, 1.381),
    ],
)
def test_named_constellations_have_their_published_moments(name, order, symmetry, kurtosis):
    constellation = resolve_constellation(name)
    assert (len(constellation.points), constellation.symmetry) == (order, symmetry)
    assert constellation.kurtosis == pytest.approx(kurtosis, abs=1e-3)


@given(st.sampled_from(["qpsk", "8psk", "pam4", "32qam", "64qam"]), st.integers(0, 1000))
def test_slicer_returns_the_nearest_point(name, seed):
    constellation = resolve_constellation(name)
    symbols = np.random.default_rng(seed).uniform(-1.05, 1.05, 200).view(complex)
    nearest = abs(symbols[:, None] - constellation.points).min(axis=1)
    tolerance = 0.02 if name in ("8psk", "32qam") else 1e-6
    assert_allclose(abs(symbols - constellation.decide(symbols)), nearest, atol=tolerance)


@given(st.floats(0.6, 6), st.floats(-0.3, 0.3), st.sampled_from([0.0, 0.2]))
def test_resampler_evaluates_a_tone_in_its_passband(spacing, frequency, center):
    frequency = center + frequency / max(spacing, 1)
    resampler = Resampler(1, spacing)
    resampler.append(np.exp(2j * np.pi * frequency * np.arange(600))[None])
    resampler.position, resampler.center = 100.3, center
    expected = np.exp(2j * np.pi * frequency * (100.3 + spacing * np.arange(50)))
    assert_allclose(resampler.read(0, 50)[0], expected, atol=5e-3)
