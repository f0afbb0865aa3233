import os
import signal
from contextlib import contextmanager

import pytest
from numpy.testing import assert_array_equal

import tapwise as tw
from tapwise.cli import main
from tapwise.studies import experiment

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

ALGORITHMS = {"LMS": tw.lms(step=0.05)}
SCENARIO = tw.Scenario(tw.systems.Dense(taps=8), samples=200)
STUDY = """
trials = 600
scenario = { samples = 200, system = { kind = "dense", taps = 8 } }
algorithms = { LMS = "lms:step=0.05" }
"""


@contextmanager
def start_cluster(worker_count):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "8s"}),  # to a killed worker
        distributed.LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            processes=True,
            dashboard_address="127.0.0.1:0",
            n_workers=worker_count,
            threads_per_worker=1,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_dask_cluster_reproduces_local_curves_once_it_has_a_worker(monkeypatch):
    expected = tw.simulate(ALGORITHMS, SCENARIO, trials=40)["LMS"].msd
    monkeypatch.setattr(experiment, "WORKER_TIMEOUT_S", 0.1)
    with start_cluster(0) as client:
        with pytest.raises(tw.ParameterError, match=r"Client cannot run the study \(TimeoutError"):
            tw.simulate(ALGORITHMS, SCENARIO, executor=client)
        client.cluster.scale(1)
        client.wait_for_workers(1)
        study = tw.simulate(ALGORITHMS, SCENARIO, trials=40, executor=client)
    assert_array_equal(study["LMS"].msd, expected)


@pytest.mark.slow
def test_dask_cluster_reproduces_local_curves_after_a_worker_is_killed(tmp_path):
    expected = tw.simulate(ALGORITHMS, SCENARIO, trials=600, workers=1)["LMS"].msd
    (tmp_path / "study.toml").write_text(STUDY)
    with start_cluster(2) as client:
        options = "--scheduler", client.cluster.scheduler_address, "--out", str(tmp_path)
        assert main(["simulate", str(tmp_path / "study.toml"), *options]) == 0
        assert_array_equal(tw.load_results(tmp_path / "results.npz")["LMS"].msd, expected)

        workers = list(client.run(os.getpid).values())

        def kill_worker(fraction):
            if fraction > 0.3 and len(workers) == 2:
                os.kill(workers.pop(), signal.SIGKILL)

        study = tw.simulate(ALGORITHMS, SCENARIO, trials=600, executor=client, progress=kill_worker)
    assert len(workers) == 1
    assert_array_equal(study["LMS"].msd, expected)
