"""Numba's cache, on a function of the test's own."""

import importlib.util
import sys

import numba
import pytest

from keras_nntrf.backend import compiling

SOURCE = """
from keras_nntrf.backend.compiling import compiled

@compiled("int64(int64)")
def plus(x):
    return x + {}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module whose function adds this number, and imports it afresh."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def load(number):
        path = tmp_path / "adding.py"
        if not path.exists() or path.read_text() != SOURCE.format(number):
            path.write_text(SOURCE.format(number))
        spec = importlib.util.spec_from_file_location("adding", path)
        monkeypatch.setitem(sys.modules, "adding", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.plus

    return load


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_heals(load, suffix, tmp_path):
    load(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert load(1)(1) == 2
    assert sum(load(1).stats.cache_hits.values()) == 1


def test_old_code_never_runs_after_a_failed_write(load, tmp_path):
    load(1)
    old = {file: file.read_bytes() for file in tmp_path.rglob("*.nbc")}
    load(20)
    for file in tmp_path.rglob("*.nbc"):  # as if only the index had been written
        file.write_bytes(old[file]) if file in old else file.unlink()
    assert load(20)(1) == 21


def test_a_disabled_jit_is_named(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT is set"):
        compiling.compiled("int64(int64)")
