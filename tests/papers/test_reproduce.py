import json
import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import tapwise as tw
from tapwise import papers
from tapwise.cli import main
from tapwise.cli.reproduce import _read_speech
from tapwise.papers import leaky_l0
from tapwise.papers.cim_pnmcc import echo_paths
from tapwise.papers.experiments import ExperimentRunner

# For each claim in order: a phrase of its statement, and the verdict that docs/papers.md gives.
EXPECTED_VERDICTS = {
    "cim-pnmcc": {
        "at every sparsity": "holds",
        "differ in size": "does not hold",
        "MSD of 1e-4": "does not hold",
        "mean-square analysis": "holds",
        "their transients": "holds",
        "sooner than RZA-MCC": "holds",
        "printed kernel width": "does not hold",
        "slightly better than PNLMS": "holds",
        "attractor, as printed": "does not hold",
        "below the paper's bound": "does not hold",
        "larger step is faster": "holds",
        "best attraction": "holds",
        "On echo paths CIM-PNMCC has the lowest": "holds",
        "to its attractor": "does not hold",
        "On echo paths CIM-PNMCC is the fastest": "does not hold",
        "With speech": "does not hold",
        "only every 8 samples": "holds",
        "linear-phase constraint": "holds",
        "minimum error entropy": "holds",
    },
    "aclmk": {
        "moment model": "holds",
        "earlier analysis": "holds",
        "uncorrelating transform": "holds",
        "noncircularity matters": "holds",
        "needs an augmented filter": "holds",
        "ACLMK beats ACLMS": "holds",
        "LMK can beat LMS": "holds",
        "LMF beats LMS only": "holds",
    },
    "combination": {
        "as the sparsity changes": "holds",
        "On a dense system": "holds",
        "On a sparse system": "holds",
        "On a semi-sparse system": "holds",
        "three regimes": "holds",
        "keeps its steady-state EMSE": "holds",
        "than RZA-LMS": "does not hold",
        "than SC-PNLMS": "holds",
        "than SC-MPNLMS": "holds",
        "than all three": "holds",
    },
    "leaky-l0": {
        "lowest steady-state MSD in all four": "holds",
        "converges fastest": "holds",
        "that it builds on": "holds",
        "abrupt change": "does not hold",
        "systems that drift": "holds",
        "sparse in its taps": "does not hold",
        "sparse in its DCT": "holds",
        "subband form": "holds",
    },
}


def test_reproduce_writes_verdicts_a_report_and_a_figure(tmp_path, capsys, monkeypatch):
    paper = replace(leaky_l0.PAPER, experiments=leaky_l0.PAPER.experiments[:1])
    monkeypatch.setattr(papers, "PAPERS", {"leaky-l0": paper})
    assert main(["reproduce", "leaky-l0", "--out", str(tmp_path), "--json"]) == 0

    claims = json.loads(capsys.readouterr().out)["leaky-l0"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert [claim["holds"] for claim in claims] == [True, True]
    improvements_db = [float(text) for text in re.findall(r"\d\.\d", claims[0]["evidence"])]
    assert improvements_db == pytest.approx([2.6, 2.7, 2.5, 1.6], abs=0.3)
    assert all(claim["evidence"] in page for claim in claims)
    assert page.count("data:image/png;base64,") == 1
    assert (tmp_path / "leaky-l0.png").read_bytes().startswith(b"\x89PNG")


def test_verdicts_depend_on_the_simulation(monkeypatch):
    without_attractor = tw.vss_l0_llms(step=0.002, attraction=0)
    monkeypatch.setitem(leaky_l0.FILTERS, leaky_l0.PROPOSED, without_attractor)
    result = leaky_l0.compare_with_baselines(ExperimentRunner())
    assert [claim.holds for claim in result.claims] == [False, False]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["aclmx"], "did you mean 'aclmk'"),
        (["aclmk", "--speech", "silence.wav"], "only cim-pnmcc has a speech experiment"),
        (["--speech", "silence.wav"], "silent"),
        (["--speech", "missing.wav"], "missing.wav"),
        (["--seed=-1"], "seed must be at least 0"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output(
    arguments, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    soundfile.write("silence.wav", np.zeros(800), 16000)
    assert main(["reproduce", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["silence.wav"]


@pytest.mark.slow
@pytest.mark.parametrize("name", papers.PAPERS)
def test_each_verdict_matches_the_documentation(name):
    (reproduction,) = papers.reproduce_papers([name], ExperimentRunner())
    expected = EXPECTED_VERDICTS[name].items()
    for claim, (phrase, verdict) in zip(reproduction.claims, expected, strict=True):
        assert phrase in claim.statement
        assert claim.verdict == verdict, claim


@pytest.mark.slow
def test_speech_recording_replaces_the_speech_like_noise(recordings):
    speech = _read_speech(recordings / "speech" / "cmu_arctic_us_aew_a0001.wav")
    result = echo_paths.compare_on_speech(ExperimentRunner(speech=speech))
    synthetic = echo_paths.compare_on_speech(ExperimentRunner())
    assert (result.table[1][0], synthetic.table[1][0]) == ("Your recording", "Speech-like noise")
    assert set(result.table[1]).isdisjoint(synthetic.table[1])
