"""The controller against filtered-x recursions in plain NumPy, and live against simulated."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tapwise as tw
from tapwise.tasks.noise_control.arguments import ControllerSettings
from tapwise.tasks.noise_control.loop import ControlLoop

STEP, EPS = 0.2, 1e-3
NLMS = tw.nlms(step=STEP, eps=EPS)


class PythonNlms(tw.Algorithm):
    def update(self, weights, regressor, error):
        return weights + STEP * error * regressor / (np.sum(regressor**2) + EPS)


def draw_problem(mics=1, speakers=1, references=1, length=700):
    rng = np.random.default_rng(1)
    path = rng.standard_normal((mics, speakers, 40)) * 0.6 ** np.arange(40)
    model = path + 0.02 * rng.standard_normal(path.shape)
    return (
        rng.standard_normal((references, length)),
        rng.standard_normal((mics, length)),
        path,
        model,
    )


def get_recent(signal, n, count):
    """Samples n, n - 1, ... of the last axis, with zeros before the start."""
    indices = n - np.arange(count)
    return signal[..., np.maximum(indices, 0)] * (indices >= 0)


def run_plain_loop(x, d, path, model, taps, *, modified, interval, score=lambda error: error):
    mics, speakers, lags = path.shape
    adapted = weights = np.zeros((speakers, len(x), taps))
    output, residual = np.zeros((speakers, d.shape[1])), np.zeros(d.shape)
    filtered = np.zeros((mics, speakers, *x.shape))
    for n in range(d.shape[1]):
        output[:, n] = np.einsum("kjl,jl->k", weights, get_recent(x, n, taps))
        played = get_recent(output, n, lags)
        residual[:, n] = d[:, n] - np.einsum("mkl,kl->m", path, played)
        filtered[..., n] = np.einsum("mkl,jl->mkj", model, get_recent(x, n, lags))
        for mic, u in enumerate(get_recent(filtered, n, taps)):
            anti_noise = np.sum(model[mic] * played) if modified else np.sum(weights * u)
            error = residual[mic, n] + anti_noise - np.sum(adapted * u)
            adapted = adapted + STEP * score(error) * u / (np.sum(u * u) + EPS)
        if (n + 1) % interval == 0:
            weights = adapted
    return residual, output, weights


@pytest.mark.parametrize("modified", [False, True])
@pytest.mark.parametrize(
    ("channels", "taps", "interval", "algorithm"),
    [
        ((1, 1, 1), 37, 1, NLMS),
        ((1, 1, 1), 6, 11, NLMS),
        ((1, 2, 2), 5, 20, PythonNlms()),
        ((3, 2, 2), 5, 3, NLMS),
        ((2, 1, 1), 5, 1, PythonNlms()),
    ],
)
def test_nlms_follows_the_filtered_x_equations(channels, taps, interval, algorithm, modified):
    x, d, path, model = draw_problem(*channels)
    expected = run_plain_loop(x, d, path, model, taps, modified=modified, interval=interval)

    result = tw.simulate_noise_control(
        x, d, path, model=model, taps=taps, algorithm=algorithm, modified=modified,
        update_interval=interval, back_off=False,
    )  # fmt: skip

    for actual, values in zip(
        (result.residual, result.output, result.weights), expected, strict=True
    ):
        assert_allclose(np.squeeze(actual), np.squeeze(values), atol=1e-10)


def test_a_loss_maps_the_measured_error():
    x, d, path, model = draw_problem()
    expected, _, _ = run_plain_loop(
        x, d, path, model, 8, modified=False, interval=1, score=lambda e: e * np.exp(-(e**2) / 2)
    )

    result = tw.simulate_noise_control(
        x, d, path, model=model, taps=8, algorithm=tw.nmcc(step=STEP, width=1.0, eps=EPS),
        modified=False, update_interval=1, back_off=False,
    )  # fmt: skip

    assert_allclose(result.residual, expected, atol=1e-10)


def test_default_accumulates_the_normal_equations_of_explicit_regressors():
    x, d, path, _ = draw_problem(3, 2, 2, length=200)
    settings = ControllerSettings(
        taps=9, references=2, algorithm=None, modified=True, output_limit=None,
        update_interval=200, back_off=False,
    )  # fmt: skip
    filtered = np.zeros((3, 2, 2, 200))
    for m, k, j in product(range(3), range(2), range(2)):
        filtered[m, k, j] = np.convolve(path[m, k], x[j])[:200]
    rows = range(9 + 40, 200)  # those with a complete history
    u = np.array([get_recent(filtered, n, 9).transpose(0, 3, 1, 2).reshape(3, -1) for n in rows])
    v = np.array([np.einsum("ks,jl->klsj", np.eye(2), get_recent(x, n, 9)) for n in rows])
    expected = [each.reshape(-1, 36).T @ each.reshape(-1, 36) for each in (u, v)]

    loop = ControlLoop(path, settings)
    loop.run(x, d)

    assert_allclose(np.triu(loop._adaptation._matrices), np.triu(expected), atol=1e-9)
    assert_allclose(loop._adaptation._vector, np.einsum("nmi,mn->i", u, d[:, rows]), atol=1e-9)


@given(st.lists(st.integers(0, 2000), max_size=6), st.sampled_from([None, 0.3]))
def test_process_reproduces_the_simulation_in_any_blocks(edges, output_limit):
    x, _, path, model = draw_problem(2, 2, 1, length=2000)
    options = {"taps": 8, "output_limit": output_limit}
    d = np.array([np.convolve(x[0], row)[:2000] for row in path[:, 0]])
    expected = tw.simulate_noise_control(x, d, path, model=model, **options)

    controller = tw.NoiseController(model, **options)
    blocks = [
        controller.process(x[:, a:b], expected.residual[:, a:b])
        for a, b in pairwise([0, *sorted(edges), 2000])
    ]

    assert np.abs(expected.output).max() > 0.2
    assert_allclose(np.concatenate(blocks, axis=1), expected.output, atol=1e-9)
    assert_allclose(controller.weights, expected.weights, atol=1e-9)


@pytest.mark.parametrize("block_length", [1, 64])
def test_predict_and_update_close_the_loop_as_the_simulation_does(block_length):
    x, path = np.random.default_rng(2).standard_normal(1536), np.array([1.0, 0.5])
    d = np.convolve(x, [0, 0.7, -0.2])[:1536]
    expected = tw.simulate_noise_control(x, d, path, taps=8)

    controller, output = tw.NoiseController(path, taps=8), np.zeros(1536)
    for start in range(0, 1536, block_length):
        block = start if block_length == 1 else slice(start, start + block_length)
        output[block] = controller.predict(x[block])
        controller.update(d[block] - np.convolve(output, path)[block])

    assert expected.final_reduction_db > 15
    assert_allclose(output, expected.output, atol=1e-9)
