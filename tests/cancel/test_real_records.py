import numpy as np
from scipy.signal import find_peaks, periodogram

import tapwise as tw
from tapwise.cli import main
from tapwise.metrics import decibels, reduction_db


def test_full_duplex_files_cancel_by_the_published_figure_given_only_the_model(
    recordings, tmp_path
):
    x_path, d_path = (recordings / f"fullduplex/{name}.sigmf-meta" for name in ("tx", "rx"))
    model = "memory_polynomial:rls,order=7,conjugate=true"
    out = tmp_path / "out.npy"
    assert main(["cancel", str(x_path), str(d_path), "--algorithm", model, "--out", str(out)]) == 0
    d, cleaned = np.load(recordings / "fullduplex/rx.npy"), np.load(out)
    last = slice(len(d) * 9 // 10, None)
    assert reduction_db(d[last] - d.mean(), cleaned[last]) >= 44.8


def test_amplifier_is_modelled_to_31_db(recordings):
    x, d = (
        np.loadtxt(recordings / f"amplifier/test_{name}.csv", delimiter=",", skiprows=1) @ [1, 1j]
        for name in ("input", "output")
    )
    model = tw.memory_polynomial(tw.rls(), order=7)
    assert reduction_db(d, tw.cancel(x, d, algorithm=model).cleaned) >= 31


def test_ecg_loses_its_hum_and_keeps_its_shape(recordings):
    ecg = np.loadtxt(recordings / "records/ecg50hz.dat")
    cleaned = tw.remove_hum(ecg, sample_rate=1000).cleaned
    frequencies, (before, after, change) = periodogram([ecg, cleaned, cleaned - ecg], 1000, "hann")
    near, heart = np.abs(frequencies - 50) < 1, frequencies < 40
    assert decibels(before[near].sum() / after[near].sum()) >= 30
    assert decibels(change[heart].sum() / before[heart].sum()) < -50


def test_maternal_ecg_is_cancelled_and_the_foetal_beats_remain(recordings):
    values = np.array((recordings / "records/foetal_ecg.dat").read_text().split(), float)
    _, abdomen, *leads = values.reshape(-1, 9).T
    magnitude_before, magnitude_after = np.abs([abdomen, tw.cancel(leads[-3:], abdomen).cleaned])
    mother, foetus = (
        find_peaks(magnitude, height=0.6 * magnitude.max(), distance=50)[0]
        for magnitude in (magnitude_before, magnitude_after)
    )
    assert np.median(magnitude_after[mother]) < 0.1 * np.median(magnitude_before[mother])
    assert len(foetus) > 1.5 * len(mother)
    assert np.diff(foetus).std() < 0.05 * np.diff(foetus).mean()
