import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapwise as tw
from tapwise.cli import main
from tapwise.io.study_files import read_study

TEST_DIRECTORY = Path(__file__).parent
EXAMPLES = sorted((TEST_DIRECTORY.parents[1] / "examples" / "studies").glob("*.toml"))
LABEL = "=µ $x^{$ <b>[/red]"
STUDY = f"""# Größe
trials = 2e1
[scenario]
samples = 200
system = {{ kind = "sparse", taps = 8, active = 2 }}
[algorithms]
"{LABEL}" = "lms:step=0.05"
_unstable = {{ recipe = "lms", step = 2 }}
"""
STABLE_STUDY = STUDY.replace("step = 2", "step = 0.01")


def write_and_read_study(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "study.toml"
    path.write_bytes(text.encode(encoding))
    return read_study(path)


def test_simulate_command_writes_results_and_prints_labels_verbatim(tmp_path, capsys):
    write_and_read_study(tmp_path, STUDY)
    command = ["simulate", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]
    assert main(command) == 0
    captured = capsys.readouterr()
    assert LABEL in captured.out
    assert "Diverged trials are excluded" in captured.out
    assert f"the model of {LABEL}." in captured.err
    study = tw.load_results(tmp_path / "out" / "results.npz")
    assert (study.trials, study["_unstable"].diverged) == (20, 20)
    rows = list(csv.DictReader((tmp_path / "out" / "curves.csv").read_text("utf-8").splitlines()))
    assert_array_equal([float(row[f"msd: {LABEL}"]) for row in rows], study[LABEL].msd)
    assert (tmp_path / "out" / "msd.pdf").read_bytes().startswith(b"%PDF")
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_study_files_parse(path):
    assert read_study(path).files == (path,)


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\xa0\r")]
)
def test_study_file_parsing_is_independent_of_encoding(tmp_path, encoding, ending):
    study = write_and_read_study(tmp_path, STABLE_STUDY.replace("\n", ending), encoding).run()
    assert list(study) == [LABEL, "_unstable"]


def test_study_file_reads_relative_paths_and_complex_literals(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,5\n-2,6\n3,-7\n")
    scenario_lines = (
        'system = [1, "2 - 3i"]\ninput = {kind="recording", samples={file="x.csv", column="b"}}'
    )
    study_file = write_and_read_study(
        tmp_path,
        STABLE_STUDY.replace(STABLE_STUDY.splitlines()[4], scenario_lines).replace("0.05", "0.001"),
    )
    recording = tw.signals.Recording([5, 6, -7])
    assert study_file.run().scenario == tw.Scenario([1, 2 - 3j], input=recording, samples=200)
    assert tmp_path / "x.csv" in study_file.files
    text = (tmp_path / "study.toml").read_text("utf-8").replace(', column="b"', "")
    with pytest.raises(tw.DataError, match=r"has 2 signals \(a, b\); choose one"):
        write_and_read_study(tmp_path, text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials", "trails", "no key 'trails' here; did you mean 'trials'"),
        (
            "active",
            "activ",
            "scenario: system: there is no key 'activ' here; did you mean 'active'",
        ),
        ("sparse", "sprase", "did you mean 'sparse'"),
        ("step = 2", "stepp = 2", "'_unstable': lms has no setting 'stepp'; did you mean 'step'"),
        ("samples = 200", "", "'samples' is missing"),
        ("samples = 200", "samples = 1e15", "samples must be at most"),
        ("samples = 200", "samples = 2,5", "line 4"),
        ("taps = 8", "taps = 99999999999", "taps must be at most"),
        ("samples = 200", 'samples = 9\ninput = {kind="recording", samples="\\u0000"}', "no file"),
        ("samples = 200", 'samples = 9\nnoise = {kind="alpha_stable", scale=1e300}', "at most"),
        ("trials = 2e1", "a = " + "[" * 5000, "not a study"),
        ("[algorithms]", "[sweep]\n[algorithms]", "not both"),
    ],
    ids=lambda value: value[:20],
)
def test_study_file_error_names_the_location(tmp_path, old, new, message):
    with pytest.raises(tw.DataError, match=message):
        write_and_read_study(tmp_path, STUDY.replace(old, new))


def test_sweep_round_trips_through_save_and_load(tmp_path):
    text = STUDY[: STUDY.index("[algorithms]")] + "[sweep]\nrecipe = 'lms'\nstep = [0.01, 0.05]"
    result = write_and_read_study(tmp_path, text).run()
    tw.save_results(result, tmp_path / "sweep")
    loaded = tw.load_results(tmp_path / "sweep")
    assert (loaded.grid, loaded.scenario) == ({"step": (0.01, 0.05)}, result.scenario)
    assert_array_equal(loaded.scores(), result.scores())


def test_format_1_results_load_and_reproduce_from_their_seed():
    saved = tw.load_results(TEST_DIRECTORY / "results_format_1.npz")
    assert (saved.version, saved.trials, saved.seed) == ("0.1.0", 20, 7)
    assert saved["LMS"].algorithm == tw.lms(step=0.05)
    algorithms = {label: curve.algorithm for label, curve in saved.items()}
    rerun = tw.simulate(algorithms, saved.scenario, trials=saved.trials, seed=saved.seed)
    assert_allclose(rerun["LMS"].msd, saved["LMS"].msd, rtol=1e-9)
    assert_allclose(rerun["mix"].mixing, saved["mix"].mixing, rtol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade tapwise"),
        ({"format": "tapwise filter"}, "not a saved study"),
        ({"scenario": {"@": "os.system"}}, "knows no 'os.system'"),
        ({"scenario": {"@": "Scenario", "system": [1], "samples": 3}}, "do not fit"),
        ({"curves": 5}, "cannot be read"),
    ],
)
def test_load_results_rejects_foreign_or_corrupt_files(tmp_path, change, message):
    with np.load(TEST_DIRECTORY / "results_format_1.npz") as archive:
        arrays = dict(archive)
    arrays["header"] = json.dumps(json.loads(arrays["header"].item()) | change)
    np.savez(tmp_path / "changed.npz", **arrays)
    with pytest.raises(tw.DataError, match=message):
        tw.load_results(tmp_path / "changed.npz")


def test_format_1_complex_study_keeps_the_real_noise_that_it_ran_with():
    saved = tw.load_results(TEST_DIRECTORY / "complex_results_format_1.npz")
    assert saved.scenario.noise.noncircularity is None
    rerun = tw.simulate({"LMS": saved["LMS"].algorithm}, saved.scenario, trials=4, seed=saved.seed)
    assert_allclose(rerun["LMS"].mse, saved["LMS"].mse, rtol=1e-9)


def test_fading_input_noise_and_filter_length_round_trip(tmp_path):
    lines = """filter_taps = 3
    input_noise = {kind = "uniform", variance = 0.1}
    system = {kind = "fading", doppler = 1e-3, system = {kind="dense", taps=4, is_complex=true}}"""
    text = STABLE_STUDY.replace(STABLE_STUDY.splitlines()[4], lines)
    tw.save_results(write_and_read_study(tmp_path, text).run(), tmp_path / "saved.npz")
    system = tw.systems.Fading(tw.systems.Dense(taps=4, is_complex=True), doppler=1e-3)
    assert tw.load_results(tmp_path / "saved.npz").scenario == tw.Scenario(
        system, samples=200, filter_taps=3, input_noise=tw.signals.Uniform(variance=0.1)
    )


def test_study_with_a_function_is_not_saved(tmp_path):
    scenario = tw.Scenario(lambda rng: [1, 2], samples=9)
    study = tw.simulate({"LMS": tw.lms(step=0.05)}, scenario, trials=1)
    with pytest.raises(tw.ParameterError, match="cannot be saved"):
        tw.save_results(study, tmp_path / "saved.npz")
    assert list(tmp_path.iterdir()) == []
