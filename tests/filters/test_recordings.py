"""Default settings on recorded signals and standard echo paths."""

import numpy as np
import pytest
import soundfile
from signals import through, white

import tapwise as tw
from tapwise.metrics import misalignment_db, reduction_db


def make_g168_response(number):
    scenario = tw.Scenario(
        system=tw.systems.G168(f"D.{number}", delay=100, taps=512),
        input=tw.signals.Gaussian(),
        noise=tw.signals.Gaussian(),
        samples=1,
    )
    return scenario.draw(seed=0).response.ravel()


def measure_final_misalignment_db(algorithm, x, system, seed=0):
    echo, impulses = through(system, x), np.random.default_rng(seed).random(len(x)) < 0.05
    noise = white(len(x), seed=seed + 1) * np.where(impulses, 20**0.5, 0.1)
    f = tw.Filter(algorithm, len(system))
    history = f.record(x, echo + 0.3 * echo.std() * noise, every=len(x) // 100).weights
    return np.mean([misalignment_db(weights, system) for weights in history.T[-20:]])


def measure_attractor_gain_db(system):
    x = white(20_000, seed=9)
    return np.subtract(
        *(measure_final_misalignment_db(a, x, system) for a in (tw.pnmcc(), tw.cim_pnmcc()))
    )


def test_default_attractor_costs_under_1_db_on_line_echoes_and_a_dense_path():
    assert (
        min(map(measure_attractor_gain_db, [*map(make_g168_response, range(2, 10)), white(64)]))
        > -1
    )


def test_default_attractor_gains_2_db_on_isolated_taps():
    system = np.zeros(64)
    system[[3, 20, 51]] = 1, -0.6, 0.4
    assert measure_attractor_gain_db(system) > 2


def test_cim_pnmcc_outperforms_nlms_by_10_db_on_speech_with_impulses(recordings):
    x, _ = soundfile.read(recordings / "speech/codec2_vk5qi.wav")
    nlms_db, cim_pnmcc_db = (
        np.mean(
            [
                measure_final_misalignment_db(algorithm, x, make_g168_response(n), seed=n)
                for n in range(2, 10)
            ]
        )
        for algorithm in (tw.nlms(), tw.cim_pnmcc())
    )
    assert cim_pnmcc_db < nlms_db - 10


@pytest.mark.parametrize("eps", [None, 1e-4])
@pytest.mark.parametrize(
    ("order", "conjugate", "min_reduction_db"), [(1, False, 37.8), (7, True, 45.5)]
)
def test_rls_cancels_radio_self_interference(recordings, eps, order, conjugate, min_reduction_db):
    transmitted, received = (
        np.load(recordings / f"fullduplex/{name}.npy") for name in ("tx", "rx")
    )
    x, d = transmitted[:-7], received[7:] - received[7:].mean()
    algorithm = tw.memory_polynomial(
        tw.rls(forgetting=0.9995, eps=eps), order=order, conjugate=conjugate
    )
    error = tw.Filter(algorithm, 13, dtype=complex).process(x, d).error
    test_samples = slice(int(0.9 * len(d)) + 13, None)
    assert reduction_db(d[test_samples], error[test_samples]) > min_reduction_db
