import pytest
from helpers import ROOT, adapted, make_rows, run_python

import keras_nntrf as nntrf

pytestmark = pytest.mark.tensorflow  # on JAX these files are being run already


def test_the_contract_holds_on_jax():
    pytest.importorskip("jax")
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    arguments = [
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/test_contract.py",
        "tests/test_pipeline.py",
        "tests/test_exports.py",
        "tests/test_keras_workflow.py",
        "tests/test_from_model.py",
        "tests/test_released.py::test_models",
        "tests/test_training.py::test_regression_predicts_in_the_targets_units",
        "tests/test_tuner.py::test_the_best_is_refitted_on_all_rows",
        "tests/test_table_encoder.py",
        "tests/test_streaming.py::test_every_source_matches_the_fit_in_memory[reshuffled]",
        "tests/test_backup.py::test_order_and_budget_may_change",
        "tests/test_accelerator.py",
        "tests/test_sparse.py::test_a_keras_model_trains_on_it",
        "tests/test_sparse.py::test_datasets_streams_and_backups[None]",
        "tests/test_dates.py::test_a_weekly_pattern_is_learned_saved_and_served",
        "tests/test_processes.py::test_a_forked_pool_works_or_says_to_spawn",
    ]
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # compiling takes most of the time
    assert " passed" in run_python(code, *arguments, cwd=ROOT, KERAS_BACKEND="jax", **quick)


def test_jax_trains_without_tensorflow():
    pytest.importorskip("jax")
    code = """
        import sys
        sys.modules["tensorflow"] = None
        import helpers, keras_nntrf as nntrf
        layer = helpers.adapted(nntrf.NNTrfLayer(2, seed=0), *helpers.make_rows())
        print(layer.training_result.losses.min())
    """
    on_jax = float(run_python(code, KERAS_BACKEND="jax"))
    here = adapted(nntrf.NNTrfLayer(2, seed=0), *make_rows()).training_result.losses.min()
    assert on_jax == pytest.approx(here, rel=1e-4)
