"""A part of the conformance matrix of ``python -m benchmarks conformance``."""

import sys
from pathlib import Path

import pytest

import tapwise as tw

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import conformance

QUICK_CASES = [
    ("multisine", "sparse", "impulses"),
    ("impacts", "sparse", "SNR 70"),
    ("square wave", "sparse", "trend"),
    ("log sweep", "sparse", "SNR 15"),
]
SLOW_CASES = [
    pytest.param(excitation, system, disturbance, marks=pytest.mark.slow)
    for excitation in conformance.EXCITATIONS
    for system, disturbance in [("slow pole", "impulses"), ("room", "SNR 40")]
]


@pytest.mark.parametrize(("excitation", "system", "disturbance"), QUICK_CASES + SLOW_CASES)
def test_identify_is_within_3_db_of_the_oracle(excitation, system, disturbance):
    case = conformance.create_case(excitation, system, disturbance, seed=0, sample_count=6000)
    fit = tw.identify(case.x, case.d)
    assert conformance.measure_identify_margin_db(case, fit) >= 0
    assert (fit.changed_at, fit.drift_ppm) == (None, None)
