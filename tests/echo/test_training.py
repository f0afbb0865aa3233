import importlib
from pathlib import Path

import numpy as np
import pytest
from echo_signals import generate_speech


@pytest.mark.slow
def test_the_training_gradient_equals_finite_differences(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    dataset, train = (importlib.import_module(f"training.{name}") for name in ("dataset", "train"))
    monkeypatch.setattr(train, "BATCH_SIZE", 1)
    utterances = [20 * generate_speech(seed, 2) for seed in range(3)]
    calls = [[array[512:] for array in dataset.create_example(0, utterances)]]
    weights, kernels = train.initialize_weights(np.random.default_rng(0)), [None, None]

    def evaluate(weights):
        estimator = train.GradientEstimator(np.random.default_rng(0), calls)
        estimator.forward, estimator.backward = kernels
        gradients, (terms,) = estimator.estimate_gradient(weights)
        kernels[:] = estimator.forward, estimator.backward
        return gradients, np.dot(terms, list(train.LOSS_WEIGHTS.values()))

    for (name, array), gradient in zip(
        weights._asdict().items(), evaluate(weights)[0], strict=True
    ):
        step = np.float32(2e-3 * gradient / np.linalg.norm(gradient))
        high, low = (evaluate(weights._replace(**{name: array + x}))[1] for x in (step, -step))
        assert (high - low) / 4e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.05)
