"""`equalize` and `Equalizer` on simulated links, on noise and on bad input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from links import compute_trained_snr, create_noise, create_qam, measure_snr, simulate_link
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat
from scipy.signal import lfilter

import tapwise as tw
from tapwise.tasks.equalize.aliasing import select_carrier_alias

QPSK, QAM16, PAM4 = create_qam(4), create_qam(16), np.array([-3, -1, 1, 3]) / 5**0.5
APSK = np.r_[QPSK, 2.7 * np.exp(1j * np.pi * (np.arange(12) + 0.5) / 6)]
BPSK, PSK8 = np.array([-1, 1]), np.exp(0.25j * np.pi * np.arange(8))
LINK = simulate_link(QAM16, 9000)  # least squares reaches 23.7 dB
RECEIVED, TIME = LINK.received[0], np.arange(18000)


def get_codes(result):
    return [finding.code for finding in result.findings]


def assert_recovered(result, sent, min_snr_db):
    assert result.locked_ranges == ((0, result.symbol_count),)
    assert measure_snr(result.symbols, sent)[0] > min_snr_db


@pytest.mark.parametrize(("order", "snr_db"), [(4, 12), (16, 18)])
@pytest.mark.parametrize("seed", range(3))
def test_butterfly_is_within_a_fifth_of_a_decibel_of_trained_least_squares(order, snr_db, seed):
    link = simulate_link(
        create_qam(order), 12000, seed=seed, snr_db=snr_db, channels=2, rolloff=0.1,
        paths=[(0, 1)], dgd=0.5 * seed, linewidth=6e-6,
    )  # fmt: skip
    result = tw.equalize(link.received, f"{order}qam", 2)
    ratios, sources = zip(*(measure_snr(y, link.symbols) for y in result.symbols), strict=True)
    assert sorted(sources) == [0, 1]
    assert np.mean(ratios) > compute_trained_snr(link, 31) - 0.2
    assert_allclose(np.mean(abs(result.symbols) ** 2, axis=1), 1, atol=0.07)


@pytest.mark.parametrize(
    ("constellation", "points"),
    [
        ("bpsk", [-1, 1]),
        ("8psk", PSK8),
        ("pam4", PAM4),
        ("64qam", create_qam(64)),
        (APSK, APSK),
    ],
    ids=["bpsk", "8psk", "pam4", "64qam", "apsk"],
)
def test_each_constellation_is_recovered_blindly(constellation, points):
    link = simulate_link(points, 6000, snr_db=28)
    result = tw.equalize(link.received[0], constellation, 2)
    assert_recovered(result, link.symbols, compute_trained_snr(link) - 0.4)


def test_real_input_gives_real_symbols():
    link = simulate_link(PAM4, 5000, offset=0, linewidth=0, paths=[(0, 1), (1.2, 0.4)])
    result = tw.equalize(np.rint(3000 * link.received[0].real).astype(np.int16), "pam4", 2)
    assert result.symbols.dtype == np.float32
    assert_recovered(result, link.symbols, 26)


@pytest.mark.parametrize(
    ("samples_per_symbol", "nominal", "offset"),
    [(2, 2, 0.2), (1.25, 1.25, 0), (5.3, 5.3, -1.3), (2.002, 2, 0), (2.00004, 2, 0), (1, 1, 0.05)],
)
def test_clock_and_carrier_offsets_are_measured_and_removed(samples_per_symbol, nominal, offset):
    link = simulate_link(
        QAM16,
        25000,
        samples_per_symbol=samples_per_symbol,
        offset=offset,
        paths=[(0, 1), (1, 0.3j)],
    )
    result = tw.equalize(link.received[0], "16qam", nominal)
    assert_recovered(result, link.symbols, 24)
    assert result.status.frequency_offset * nominal == pytest.approx(offset, abs=1e-3)
    assert (result.status.drift_ppm or 0) == pytest.approx(
        1e6 * (samples_per_symbol / nominal - 1), abs=8
    )


@pytest.mark.parametrize(
    ("received", "min_snr_db"),
    [
        pytest.param(1e-200 * RECEIVED, 23.3, id="tiny"),
        pytest.param((1e30 * RECEIVED).astype(np.complex64), 23.3, id="huge"),
        pytest.param(RECEIVED + 40 - 7j, 23.3, id="dc"),
        pytest.param(RECEIVED + 0.25 * RECEIVED.conj(), 23.3, id="imbalance"),
        pytest.param(RECEIVED * np.exp(5e-7j * TIME**2), 23.2, id="doppler"),
        pytest.param(RECEIVED + 30 * (TIME % 3001 == 500), 22.5, id="impulses"),
        pytest.param(RECEIVED[:1200], 22.5, id="short"),
    ],
)
def test_impairments_need_no_settings(received, min_snr_db):
    assert_recovered(tw.equalize(received, "16qam", 2), LINK.symbols, min_snr_db)


@pytest.mark.parametrize(("level", "length"), [(0, 700), (0.05, 2500), (1, 1500)])
def test_noise_around_a_burst_is_erased(level, length):
    noise = level * create_noise(np.random.default_rng(1), (2, 2 * length))
    result = tw.equalize(np.r_[noise[0], RECEIVED, noise[1]], "16qam", 2)
    assert_allclose(result.locked_ranges, [(length, length + 9000)], atol=32)
    assert_array_equal(result.symbols != 0, result.valid)
    assert measure_snr(result.symbols, LINK.symbols)[0] > 23
    assert get_codes(result) == ["erased"]


def test_lock_is_reacquired_after_a_dropout():
    result = tw.equalize(RECEIVED * (abs(TIME - 10000) > 500), "16qam", 2)
    assert_allclose(result.locked_ranges, [(0, 4750), (5250, 9000)], atol=32)
    assert get_codes(result) == ["erased", "reacquired"]


def test_each_burst_of_a_train_is_recovered_and_no_gap_is():
    rng = np.random.default_rng(0)
    sent = rng.choice(QPSK, 4000) * (np.arange(4000) % 1000 < 400)
    result = tw.equalize(np.repeat(sent, 4) + 0.1 * create_noise(rng, 16000), "qpsk", 4)
    assert_allclose(result.locked_ranges, [(n, n + 400) for n in range(0, 4000, 1000)], atol=32)


def test_stronger_adjacent_channel_is_rejected():
    link = simulate_link(QAM16, 5000, samples_per_symbol=5)
    adjacent = simulate_link(QPSK, 5000, samples_per_symbol=5, offset=1.8, snr_db=99, seed=1)
    result = tw.equalize(link.received[0] + 3 * adjacent.received[0], "16qam", 5)
    assert_recovered(result, link.symbols, 23)


def create_non_signals():
    rng = np.random.default_rng(2)
    return {
        "gaussian": create_noise(rng, 2000),
        "uniform": rng.uniform(-1, 1, 4000).view(complex),
        "narrowband": lfilter([1], [1, -0.9], create_noise(rng, 2000)),
        "tone": np.exp(0.3j * TIME[:2000]) + 0.01 * create_noise(rng, 2000),
        "fm": np.exp(0.3j * rng.standard_normal(2000).cumsum()),
        "constant": np.ones(2000, complex),
        "short": create_noise(rng, (2, 256)),
    }


@pytest.mark.parametrize(
    "constellation",
    ["qpsk", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bpsk", "16qam"))],
)
@pytest.mark.parametrize("name", create_non_signals())
def test_noise_is_never_presented_as_symbols(name, constellation):
    result = tw.equalize(create_non_signals()[name], constellation, 2)
    assert not result.locked
    assert not result.symbols.any()
    assert len(result.findings) == 1


@pytest.mark.parametrize(("order", "constellation"), [(16, "qpsk"), (4, "16qam"), (64, "16qam")])
def test_wrong_constellation_does_not_lock(order, constellation):
    link = simulate_link(create_qam(order), 3000, snr_db=28)
    result = tw.equalize(link.received[0], constellation, 2)
    assert (result.locked, get_codes(result)) == (False, ["wrong_constellation"])


@pytest.mark.parametrize(
    ("points", "constellation"),
    [(BPSK, "qpsk"), (BPSK, "pam4"), (PAM4, "16qam"), (QPSK, "8psk")],
)
def test_sparser_signal_is_not_filtered_into_the_constellation(points, constellation):
    link = simulate_link(points, 1200, snr_db=28, offset=0.13)
    result = tw.equalize(link.received[0], constellation, 2)
    assert (result.locked, get_codes(result)) == (False, ["wrong_constellation"])


@pytest.mark.parametrize("seed", range(2))
def test_denser_psk_does_not_lock_as_qpsk(seed):
    link = simulate_link(np.exp(1j * np.pi * np.arange(16) / 8), 4000, seed=seed, offset=0.12)
    assert not tw.equalize(link.received[0], "qpsk", 2).locked


@pytest.mark.parametrize(("constellation", "points"), [("8psk", PSK8), ("qpsk", QPSK)])
def test_short_capture_locks_on_the_true_carrier_alias(constellation, points):
    for seed, offset in enumerate(np.linspace(-0.25, 0.25, 9)):
        link = simulate_link(points, 300, seed=seed, offset=offset, rolloff=0.05)
        result = tw.equalize(link.received[0], constellation, 2)
        assert 2 * result.status.frequency_offset == pytest.approx(offset, abs=2e-3)
        assert_recovered(result, link.symbols, 20)


@pytest.mark.parametrize(
    ("center", "expected"), [(0.13, 0.125), (-0.24, -0.25), (0.064, 0), (0.188, None)]
)
def test_alias_is_the_nearest_or_else_zero_or_else_ambiguous(center, expected):
    alias = select_carrier_alias(0.0, 8, 2 * np.pi * center, 2 * np.pi * 0.01)
    assert alias == (None if expected is None else pytest.approx(2 * np.pi * expected))


def test_ambiguous_carrier_does_not_lock():
    rng = np.random.default_rng(0)
    sent = np.exp(2j * np.pi * rng.integers(16, size=300) / 16)
    received = np.repeat(sent, 2) * np.exp(0.9j * TIME[:600]) + 0.02 * create_noise(rng, 600)
    result = tw.equalize(received, "16psk", 2)
    assert (result.locked, get_codes(result)) == (False, ["ambiguous_carrier"])
    trained = tw.equalize(received, "16psk", 2, training=sent[:100])
    assert_allclose(trained.decisions[:290], sent[:290], atol=1e-6)


def test_short_pam_capture_is_correct_or_does_not_lock():
    locked_count = 0
    for seed in range(20):
        link = simulate_link(PAM4, 300, seed=seed)
        if (result := tw.equalize(link.received[0], "pam4", 2)).locked:
            locked_count += 1
            assert measure_snr(result.symbols, link.symbols, edge=8)[0] > 18
    assert locked_count >= 15


def test_real_symbols_with_an_echo_in_quadrature_lock_from_the_start():
    link = simulate_link(BPSK, 3000, samples_per_symbol=1, snr_db=12, paths=[(0, 1), (1, 0.5j)])
    assert_recovered(tw.equalize(link.received[0], "bpsk", 1), link.symbols, 9.5)


def test_one_source_on_two_channels_needs_one_output():
    received = [RECEIVED[:3000], 1j * np.roll(RECEIVED, 1)[:3000]]
    assert not tw.equalize(received, "16qam", 2).locked
    assert_recovered(tw.equalize(received, "16qam", 2, outputs=1), LINK.symbols, 23)


@pytest.mark.parametrize(("channels", "training_count"), [(1, 64), (2, 300), (2, 6000)])
def test_training_resolves_delay_phase_and_order(channels, training_count):
    link = simulate_link(QAM16, 6000, channels=channels, snr_db=28, offset=0.04)
    noise = 0.05 * create_noise(np.random.default_rng(0), (channels, 1001))
    training = 7 * link.symbols[:, :training_count]
    result = tw.equalize(np.hstack([noise, link.received]), "16qam", 2, training=training)
    decisions = np.atleast_2d(result.decisions)
    assert_allclose(decisions[:, 8:5990], link.symbols[:, 8:5990], atol=1e-6)


def test_absent_training_is_reported():
    training = np.random.default_rng(9).choice(QAM16, 100)
    result = tw.equalize(RECEIVED[:3000], "16qam", 2, training=training)
    assert (result.locked, result.symbols.size, get_codes(result)) == (False, 0, ["no_training"])


def test_decision_feedback_beats_a_linear_filter_on_a_spectral_null():
    link = simulate_link(QPSK, 9000, samples_per_symbol=1, paths=[(0, 1), (1, 0.9)])
    result = tw.equalize(link.received[0], "qpsk", 1, decision_feedback=True)
    assert_recovered(result, link.symbols, compute_trained_snr(link, 41, 1) + 5)


@pytest.mark.parametrize("method", ["cma", "rde", "mma"])
def test_blind_errors_track(method):
    result = tw.equalize(RECEIVED, "16qam", 2, method=method, taps=30)
    assert result.status.weights.shape == (1, 1, 30)
    assert_recovered(result, LINK.symbols, 23)


def test_without_carrier_recovery_the_phase_is_constant():
    link = simulate_link(QAM16, 5000, offset=0, linewidth=0)
    result = tw.equalize(1j**0.3 * link.received[0], "16qam", 2, carrier_recovery=False)
    assert result.status.frequency_offset == 0
    assert_recovered(result, link.symbols, 23.3)


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(tw.pnmcc(step=0.02), id="pnmcc"),
        pytest.param(
            tw.cim_pnmcc(step=0.02, refresh_interval=4), id="multipass", marks=pytest.mark.slow
        ),
    ],
)
def test_gains_and_losses_track_a_changing_channel(algorithm):
    received = RECEIVED + 0.2 * np.clip(TIME / 10000 - 0.8, 0, 1) * np.roll(RECEIVED, 2)
    result = tw.equalize(received, "16qam", 2, algorithm=algorithm)
    assert measure_snr(result.symbols[-2000:], LINK.symbols)[0] > 20


def test_divergence_is_reported_and_erased():
    result = tw.equalize(RECEIVED[:3000], "16qam", 2, algorithm=tw.mcc(step=1.0, width=1e30))
    assert (result.locked, get_codes(result)) == (False, ["diverged"])


def test_skewed_rails_of_a_real_link_are_recovered(recordings):
    received, sent = loadmat(recordings / "equalizer" / "arof_16qam.mat")["dataToSave"].T
    symbols = tw.equalize(received, "16qam", 1).symbols
    rails = [measure_snr(rail, [sent.real, sent.imag]) for rail in (symbols.real, symbols.imag)]
    assert sorted(source for _, source in rails) == [0, 1]
    assert min(ratio for ratio, _ in rails) > 21
    assert_recovered(tw.equalize(received, "16qam", 1, training=sent[:1000]), sent, 21)


@settings(max_examples=5)
@given(st.lists(st.integers(0, 30000), min_size=1, max_size=12))
def test_stream_is_independent_of_block_boundaries(boundaries):
    link = simulate_link(QPSK, 14000, samples_per_symbol=2.001)
    received = np.r_[np.zeros(900), link.received[0]]
    equalizer = tw.Equalizer("qpsk", 2)
    blocks = [*map(equalizer.process, np.split(received, sorted(boundaries))), equalizer.flush()]
    assert_array_equal(np.concatenate(blocks), tw.equalize(received, "qpsk", 2).symbols)


def test_rejected_block_leaves_the_stream_unchanged():
    equalizer = tw.Equalizer("16qam", 2)
    first = equalizer.process(RECEIVED[:10000])
    with pytest.raises(tw.DataError, match=r"received is \(nan\+0j\) at sample 10001"):
        equalizer.process([1j, np.nan])
    with pytest.raises(tw.DataError, match="keep the same channels"):
        equalizer.process(np.ones((2, 5), complex))
    symbols = np.r_[first, equalizer.process(RECEIVED[10000:]), equalizer.flush()]
    assert_array_equal(symbols, tw.equalize(RECEIVED, "16qam", 2).symbols)
    with pytest.raises(tw.ParameterError, match="ended this stream"):
        equalizer.process(RECEIVED)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"constellation": "gmsk"}, "unknown constellation 'gmsk'"),
        ({"constellation": "12qam"}, "no standard layout"),
        ({"constellation": "99999psk"}, "2 to 4096 points"),
        ({"constellation": [0, 1]}, "subtract it"),
        ({"constellation": [1, 1, -2]}, "duplicate"),
        ({"samples_per_symbol": 0.5}, "samples_per_symbol must be"),
        ({"taps": 10**6}, "taps must be at most 512"),
        ({"method": "cmaa"}, "did you mean 'cma'"),
        ({"algorithm": tw.rls()}, "a gradient algorithm"),
        ({"outputs": 2}, "2 outputs need as many channels"),
        ({"training": [1, -1]}, "at least 32 symbols"),
        ({"training": np.exp(1j * np.arange(50))}, "not points of the constellation"),
        ({"received": RECEIVED.real}, "received is real"),
        ({"received": RECEIVED[:100]}, "at least 128 are needed"),
        ({"received": np.c_[RECEIVED, RECEIVED]}, "pass received.T"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message):
    with pytest.raises(tw.TapwiseError, match=message):
        tw.equalize(**{"received": RECEIVED, **arguments})
