"""Reference implementations of each algorithm's equations in plain NumPy, independent of tapwise.

An update is a function ``(w, u, e) -> new w``, which may keep state in its closure.
"""

from itertools import count

import numpy as np


def regressors(x, taps):
    """Return one row per sample: each channel's last ``taps`` samples, newest first."""
    x = np.atleast_2d(x)
    padded = np.pad(x, ((0, 0), (taps - 1, 0)))
    return np.array([padded[:, n : n + taps][:, ::-1].ravel() for n in range(x.shape[1])])


def run_recursion(update, x, d, taps, adapt=None):
    """Return the a priori errors and the final weights, starting from zero weights."""
    rows = regressors(x, taps)
    w, errors = np.zeros(rows.shape[1], d.dtype), []
    for n, (u, target) in enumerate(zip(rows, d, strict=True)):
        errors.append(target - w @ u)
        if adapt is None or adapt[n]:
            w = update(w, u, errors[-1])
    return np.array(errors), w


def make_gradient_update(step, score=None, gains=None, eps=None, attractor=None, leak=0):
    def update(w, u, e):
        g = gains(w, u) if gains else 1
        norm = 1 if eps is None else np.sum(g * abs(u) ** 2) + eps
        increment = step * (score(e) if score else e) * g * u.conj() / norm
        return (1 - step * leak) * w + increment - (attractor(w) if attractor else 0)

    return update


def make_correntropy_score(width):
    return lambda e: e * np.exp(-(abs(e) ** 2) / (2 * width**2))


def make_kurtosis_score(forgetting):
    s = 0

    def compute_score(e):
        nonlocal s
        s = forgetting * s + abs(e) ** 2
        return (3 * s - abs(e) ** 2) * e

    return compute_score


def make_proportionate_gains(activation=abs, *, is_sparseness_controlled=False, least_peak=0.01):
    n = -1

    def compute_gains(w, _):
        nonlocal n
        n, taps, f = n + 1, len(w), activation(w)
        floor = 5 / taps
        if is_sparseness_controlled and n >= taps and w.any():
            norm_ratio = abs(w).sum() / (np.sqrt(taps) * np.linalg.norm(w))
            floor = np.exp(-6 * taps / (taps - np.sqrt(taps)) * (1 - norm_ratio))
        k = np.maximum(floor * max(least_peak, f.max()), f)
        return k / k.sum()

    return compute_gains


def compute_mu_law(w):
    return np.log(1 + 1000 * abs(w))


def make_block_norms(block):
    return lambda w: np.array([np.linalg.norm(w[i - i % block :][:block]) for i in range(len(w))])


def compute_ipnlms_gains(w, _):
    return 1.5 / (2 * len(w)) + 0.5 * abs(w) / (2 * abs(w).sum() + 1e-300)


def make_mmax_gains(active):
    return lambda _, u: np.isin(np.arange(len(u)), np.argsort(-abs(u), kind="stable")[:active])


def make_l1_attractor(rho):
    return lambda w: rho * np.sign(w)


def make_log_sum_attractor(rho):
    return lambda w: rho * np.sign(w) / (1 + 10 * abs(w))


def make_l0_attractor(rho, alpha=10):
    return lambda w: rho * np.sign(w) * np.exp(-alpha * abs(w))


def make_cim_attractor(rho, sigma):
    scale = rho / (sigma**3 * np.sqrt(2 * np.pi))
    return lambda w: scale / len(w) * w * np.exp(-(abs(w) ** 2) / (2 * sigma**2))


def make_vss_l0_llms_update(at_step=None):
    def make_attractor(step):
        return make_l0_attractor(5e-4 * (step / at_step if at_step else 1), 8)

    return make_vss_lms_update(make_attractor, leak=0.001)


def make_gngd_update(step, eps, rate):
    min_eps, previous_u, previous_e = eps / 10, None, None

    def update(w, u, e):
        nonlocal eps, previous_u, previous_e
        if previous_u is not None:
            correlation = (np.conj(e) * previous_e * (u @ previous_u.conj())).real
            previous_norm = np.vdot(previous_u, previous_u).real + eps
            eps = max(min_eps, eps - rate * step * correlation / previous_norm**2)
        previous_u, previous_e = u, e
        return make_gradient_update(step, eps=eps)(w, u, e)

    return update


def make_rls_update(forgetting, eps):
    """Solve the normal equations directly at each sample."""
    correlation = None

    def update(w, u, e):
        nonlocal correlation
        correlation = eps * np.eye(len(u)) if correlation is None else correlation
        correlation = forgetting * correlation + np.outer(u.conj(), u)
        return w + np.linalg.solve(correlation, u.conj() * e)

    return update


def make_apa_update(step, order, eps):
    rows, targets = [], []

    def update(w, u, e):
        rows.append(u)
        targets.append(e + w @ u)
        recent = np.array(rows[-order:])
        gram = recent @ recent.conj().T + eps * np.eye(len(recent))
        return w + step * recent.conj().T @ np.linalg.solve(gram, targets[-order:] - recent @ w)

    return update


def make_sequential_gains(period):
    counter = count()
    return lambda w, _: np.arange(len(w)) % period == next(counter) % period


def make_vss_lms_update(attractor=None, leak=0):
    """``attractor(step)`` returns the attractor for the current step."""
    step, power, n = 0.02, 0, 0

    def update(w, u, e):
        nonlocal step, power, n
        w = make_gradient_update(step, leak=leak, attractor=attractor and attractor(step))(w, u, e)
        power = 0.99 * power + 0.01 * abs(e) ** 2 if n else abs(e) ** 2
        n += 1
        step = min(0.02, 0.99 * step + 0.004 / min(n, 200) * abs(e) ** 2 / power)
        return w

    return update


def make_mee_update(step, window, width, gains=None):
    """The stochastic information gradient. Errors and regressors before the start are zero."""
    score, past = make_correntropy_score(width), [(0, 0)] * window

    def update(w, u, e):
        gradient = sum(score(e - old_e) * np.conj(u - old_u) for old_e, old_u in past[-window:])
        past.append((e, u))
        return w + step * (gains(w, u) if gains else 1) * gradient / (2 * window)

    return update


def make_refreshed_update(interval, step, eps, gains, score, attractor):
    """Hold the gains and the attractor's factor; a long filter compounds the factor."""
    counter, g, factor = count(), None, None

    def update(w, u, e):
        nonlocal g, factor
        is_refresh = next(counter) % interval == 0
        if is_refresh:
            g, factor = gains(w, u), 1 - attractor(w) / np.where(w == 0, 1, w)
        w = w * factor ** (1 if len(w) < 16 * interval else interval * is_refresh)
        return make_gradient_update(step, score, lambda *_: g, eps)(w, u, e)

    return update
