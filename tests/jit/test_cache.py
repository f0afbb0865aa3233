"""The disk cache avoids recompilation, and never runs stale or corrupt code."""

import os
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

import tapwise
from tapwise.cli import main
from tapwise.jit import Kernel, cache

# Prints the result of a small kernel, and whether anything was compiled.
PROGRAM = """
import sys, numpy as np
from numba.core import event
from tapwise.engines.block_driver import compute_divergence_limit
from tapwise.jit import kernel
with event.install_recorder("numba:compile") as compilations:
    result = kernel(compute_divergence_limit)(np.ones(8, sys.argv[1]), 2.0)
print(result, bool(compilations.buffer))
"""


def start_program(program=PROGRAM, dtype="float64", cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", program, dtype]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def run_program(*arguments, **options):
    return start_program(*arguments, **options).communicate()[0].strip()


def define_kernel(source, module="tapwise.example"):
    namespace = {"__name__": module}
    exec(source, namespace)
    return Kernel(namespace["function"], allocates=False)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path / "tapwise"


def test_corrupt_entry_is_rebuilt_and_then_found_by_another_installation(cache_directory, tmp_path):
    assert run_program() == "12.0 True"
    (entry,) = cache_directory.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 0x80
    entry.write_bytes(content)
    assert run_program() == "12.0 True"

    installation = tmp_path / "site" / "tapwise"
    shutil.copytree(Path(tapwise.__file__).parent, installation)
    shutil.copytree(cache_directory, installation / "jit/__pycache__/kernels", dirs_exist_ok=True)
    variables = {"NUMBA_CACHE_DIR": "", "HOME": tmp_path, "XDG_CACHE_HOME": tmp_path / "empty"}
    assert run_program(cwd=installation.parent, **variables) == "12.0 False"


def test_every_truncation_bit_flip_and_renaming_of_an_entry_is_detected(cache_directory):
    cache.write_entry("name", b"machine code", [cache_directory])
    (entry,) = cache_directory.iterdir()
    content = entry.read_bytes()
    assert cache.read_entry("name") == b"machine code"
    shutil.copy(entry, entry.with_stem("other"))
    assert cache.read_entry("other") is None
    for index, byte in enumerate(content):
        for corrupt in content[:index], content[:index] + bytes([byte ^ 1]) + content[index + 1 :]:
            entry.write_bytes(corrupt)
            assert cache.read_entry("name") is None


def test_edited_helper_gets_its_own_entry(cache_directory):
    source = "def helper(x): return x * {}\ndef function(x): return helper(x) + 1"
    assert [define_kernel(source.format(gain))(1.0) for gain in (2, 3)] == [3, 4]
    assert len(list(cache_directory.iterdir())) == 2


def test_reordered_tuple_fields_get_their_own_entry(cache_directory):
    pairs = [namedtuple("Pair", fields)(1.0, 2.0) for fields in ("a b", "b a")]
    assert [define_kernel("def function(pair): return pair.a")(pair) for pair in pairs] == [1, 2]


def test_user_code_is_never_cached(cache_directory):
    assert define_kernel("def function(x): return x + 5", module="notebook")(1.0) == 6
    assert not cache_directory.exists()


def test_kernel_runs_without_a_writable_directory(cache_directory):
    cache_directory.touch()  # a file in place of the directory stops even root
    assert define_kernel("def function(x): return x + 7")(1.0) == 8


def test_compile_command_reports_a_directory_that_holds_its_kernels(capsys, monkeypatch, tmp_path):
    searched = cache.get_cache_directories()
    monkeypatch.setattr(cache, "get_cache_directories", lambda: [*searched, tmp_path])
    assert main(["compile", "nlms", "--taps", "12"]) == 0
    kernel_count = int(capsys.readouterr().out.split()[0])
    assert kernel_count == len(list(tmp_path.glob("*.kernel"))) >= 3


@pytest.mark.slow
def test_concurrent_processes_share_one_cache(cache_directory):
    processes = [start_program(dtype=dtype) for dtype in ["float32", "float64"] * 3]
    assert [process.communicate()[0].split()[0] for process in processes] == ["12.0"] * 6
    assert run_program(dtype="float32") == "12.0 False"


FILTER_PROGRAM = """
import numpy as np, tapwise as tw
x = np.sin(np.arange(99.0) ** 2)
for algorithm, taps in (tw.nlms(), 107), (tw.cim_pnmcc(), 19):
    f = tw.Filter(algorithm, taps)
    print(f.process(x, np.roll(x, 3)).error[-1].round(10), f.weights[3].round(10))
batch, signals = tw.Filter(tw.nlms(), 3, batch=16), np.resize(x, (16, 9))
batch.process(signals, signals[::-1])
print(batch.predict(x[:16]).round(10), batch.update(x[:16]).round(10))
print(f.process(1.0, 1.0).error.round(10))
"""
GENERIC_CPU = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}


@pytest.mark.parametrize(
    "variables",
    [{"NUMBA_DISABLE_JIT": "1"}, pytest.param(GENERIC_CPU, marks=pytest.mark.slow)],
    ids=["uncompiled", "generic CPU"],
)
def test_other_targets_give_the_same_results(variables, capsys):
    exec(FILTER_PROGRAM, {})
    assert run_program(FILTER_PROGRAM, **variables) == capsys.readouterr().out.strip()
