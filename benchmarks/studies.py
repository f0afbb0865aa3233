"""Monte Carlo studies: published figures, and speed against NumPy and JAX across trials."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import tapwise as tw
from benchmarks.harness import Table, fastest

NOISE = tw.signals.Impulsive(variance=0.01, impulse_variance=20, probability=0.05)
SAMPLES = 3000
TRIALS_BY_TAPS = {16: 1000, 256: 96}  # trials for each number of taps
CIM_WIDTH = 0.02


class BaselineSettings(NamedTuple):
    """The parameters of an algorithm in the NumPy and JAX baselines."""

    step: float
    robust: bool = True
    eps: float | None = None  # None if it is not normalised
    proportionate: bool = False
    attractor: str = ""
    attraction: float = 0.0


def build_algorithms(taps: int) -> dict[str, tuple[tw.Algorithm, BaselineSettings]]:
    """Li et al.'s seven algorithms. Longer filters need smaller plain steps to stay stable."""
    step = 0.03 * 16 / taps
    return {
        "MCC": (tw.mcc(step=step, width=1), BaselineSettings(step)),
        "NMCC": (tw.nmcc(step=0.4, width=1, eps=0.01), BaselineSettings(0.4, eps=0.01)),
        "ZA-MCC": (
            tw.za_mcc(step=step, width=1, attraction=8e-5),
            BaselineSettings(step, attractor="za", attraction=8e-5),
        ),
        "RZA-MCC": (
            tw.rza_mcc(step=step, width=1, attraction=2e-4, sharpness=10),
            BaselineSettings(step, attractor="rza", attraction=2e-4),
        ),
        "PNLMS": (tw.pnlms(step=0.27, eps=0.01), BaselineSettings(0.27, False, 0.01, True)),
        "PNMCC": (tw.pnmcc(step=0.24, width=1, eps=0.01), BaselineSettings(0.24, True, 0.01, True)),
        "CIM-PNMCC": (
            tw.cim_pnmcc(
                step=0.3, width=1, attraction=5e-5, attraction_width=CIM_WIDTH, eps=1 / taps
            ),
            BaselineSettings(0.3, True, 1 / taps, True, "cim", 5e-5),
        ),
    }


def build_sparse_scenario(taps: int, active: int = 1) -> tw.Scenario:
    return tw.Scenario(tw.systems.Sparse(taps=taps, active=active), noise=NOISE, samples=SAMPLES)


def update_weights(xp, dot, rule: BaselineSettings, system, weights, u, d, noise):
    """One sample of every trial, in NumPy or JAX. Arrays are (taps, trials), oldest tap first."""
    taps, weight_error = len(weights), system - weights
    error = d - dot(weights, u)
    means = dot(weight_error, weight_error).mean(), ((error - noise) ** 2).mean(), (error**2).mean()
    factor, direction = rule.step * error, u
    if rule.robust:
        factor = factor * xp.exp(-0.5 * error**2)
    if rule.proportionate:
        magnitudes = abs(weights)
        gains = xp.maximum(magnitudes, 5 / taps * xp.maximum(0.01, magnitudes.max(axis=0)))
        direction = gains * u
        factor = factor / (dot(direction, u) + rule.eps * gains.sum(axis=0))
    elif rule.eps is not None:
        factor = factor / (dot(u, u) + rule.eps)
    updated = weights + factor * direction
    if rule.attractor == "za":
        updated -= rule.attraction * xp.sign(weights)
    elif rule.attractor == "rza":
        updated -= xp.sign(weights) / (1 / rule.attraction + 10 / rule.attraction * abs(weights))
    elif rule.attractor == "cim":
        shrinkage = rule.attraction / (taps * CIM_WIDTH**3 * math.sqrt(2 * math.pi))
        updated -= shrinkage * weights * xp.exp(weights**2 * (-0.5 / CIM_WIDTH**2))
    return updated, means


def draw_trials(taps: int, trials: int):
    """Drawn once for all seven, and in NumPy for both: JAX's generator is slower on a CPU."""
    rng = np.random.Generator(np.random.SFC64(0))
    x = rng.standard_normal((SAMPLES + taps - 1, trials))
    noise = rng.standard_normal((SAMPLES, trials))
    impulses = rng.random(noise.shape, np.float32) < NOISE.probability
    noise *= np.where(impulses, math.sqrt(NOISE.impulse_variance), math.sqrt(NOISE.variance))
    tap_indices, signs = rng.integers(taps, size=trials), rng.choice([-1.0, 1.0], trials)
    system = np.where(np.arange(taps)[:, None] == tap_indices, signs, 0.0)
    d = signs * np.take_along_axis(x, np.arange(SAMPLES)[:, None] + tap_indices, axis=0) + noise
    return system, x, d, noise


def compute_numpy_curves(rule: BaselineSettings, system, x, d, noise):
    weights, curves = np.zeros_like(system), np.empty((3, SAMPLES))
    dot = partial(np.einsum, "kt,kt->t")
    for n in range(SAMPLES):
        u = x[n : n + len(system)]
        weights, curves[:, n] = update_weights(np, dot, rule, system, weights, u, d[n], noise[n])
    return curves


def build_jax_runner():
    """JAX on one core: its threads inherit the affinity that holds while it starts them."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        import jax
        import jax.numpy as jnp

        jax.config.update("jax_enable_x64", True)
        jnp.zeros(1).block_until_ready()
    finally:
        os.sched_setaffinity(0, cores)

    @partial(jax.jit, static_argnums=0)
    def curves(rule, system, x, d, noise):
        def step(weights, sample):
            u = jax.lax.dynamic_slice_in_dim(x, sample[0], len(system))
            return update_weights(
                jnp, lambda a, b: (a * b).sum(0), rule, system, weights, u, *sample[1:]
            )

        return jax.lax.scan(step, jnp.zeros_like(system), (jnp.arange(SAMPLES), d, noise))[1]

    return curves, jnp.asarray


def run_baseline(curves, convert, taps: int, trials: int) -> list[np.ndarray]:
    drawn = [convert(array) for array in draw_trials(taps, trials)]
    return [np.array(curves(rule, *drawn)) for _, rule in build_algorithms(taps).values()]


def measure_speed() -> Table:
    rows, jax = [], build_jax_runner()
    for taps, trials in TRIALS_BY_TAPS.items():
        algorithms = {label: algorithm for label, (algorithm, _) in build_algorithms(taps).items()}
        run_tapwise = partial(tw.simulate, algorithms, build_sparse_scenario(taps), trials=trials)
        peers = [
            partial(run_baseline, *each, taps, trials)
            for each in (jax, (compute_numpy_curves, np.asarray))
        ]
        floors = np.array([curve.steady_state_db() for curve in run_tapwise().values()])
        for peer in peers:  # a time counts only for the same result
            peer_floors = [10 * np.log10(curves[0, -SAMPLES // 5 :].mean()) for curves in peer()]
            np.testing.assert_allclose(peer_floors, floors, atol=1)  # their draws differ
        one, two, *others = fastest(
            partial(run_tapwise, workers=1), partial(run_tapwise, workers=2), *peers
        )
        ratios = (f"{ratio:.2f}" for ratio in (*(other / one for other in others), one / two))
        rows.append([taps, trials, *(f"{s:.3f}" for s in (one, *others)), *ratios])
    times = "tapwise, s", "JAX, s", "NumPy, s"
    return Table(
        f"Seven algorithms, {SAMPLES} samples, drawing included, one thread each",
        ["Taps", "Trials", *times, "Against JAX", "Against NumPy", "Gain from 2 workers"],
        rows,
        "All are float64 and give MSD, EMSE and MSE; only tapwise adds standard errors.",
    )


def format_cells(study, level_db: float) -> list[str]:
    return [f"{c.steady_state_db():.1f} / {c.samples_to(level_db) or '-'}" for c in study.values()]


def measure_impulsive_noise() -> Table:
    algorithms = {label: algorithm for label, (algorithm, _) in build_algorithms(16).items()}
    rows = [
        [
            active,
            *format_cells(
                tw.simulate(algorithms, build_sparse_scenario(16, active), trials=200), -20
            ),
        ]
        for active in (1, 2, 4, 8)
    ]
    title = "Impulsive noise, 16 taps: steady-state MSD in dB / samples to -20 dB"
    return Table(title, ["Active", *algorithms], rows)


def measure_leaky_filters() -> Table:
    shared = {"leak": 0.001, "attraction": 5e-4}
    algorithms = {
        "Leaky LMS": tw.leaky_lms(step=0.002, leak=0.001),
        "ZA-LLMS": tw.za_llms(step=0.002, sharpness=30, **shared),
        "VSS-l0-LLMS": tw.vss_l0_llms(step=0.02, sharpness=8, **shared),
    }
    algorithms["The same, fixed step"] = replace(algorithms["VSS-l0-LLMS"], step=0.002)
    rows = []
    for correlation, active in product((0.0, 0.4), (2, 10)):
        scenario = tw.Scenario(
            tw.systems.Sparse(taps=20, active=active, values="ones"),
            input=tw.signals.Gaussian(correlation=correlation),
            noise=tw.signals.Gaussian(variance=0.1),
            samples=5000,
        )
        rows.append(
            [correlation, active, *format_cells(tw.simulate(algorithms, scenario, trials=200), -15)]
        )
    title = "Leaky filters, 20 taps: steady-state MSD in dB / samples to -15 dB"
    return Table(title, ["Correlation", "Active", *algorithms], rows)


def run() -> Iterator[Table]:
    yield measure_impulsive_noise()
    yield measure_leaky_filters()
    yield measure_speed()
