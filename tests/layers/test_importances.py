import keras
import numpy as np
import pandas as pd
import pytest
from helpers import X, adapted, close, deep_layer, pipeline_of

import keras_nntrf as nntrf

MAKERS = {
    "nonlinear": lambda: nntrf.NonlinearLayer(2, seed=0),
    "kernel_ridge": lambda: nntrf.KernelRidgeLayer(seed=0),
    "nntrf": lambda: nntrf.NNTrfLayer(3, decay=1, restarts=2, seed=0),
    "mlp": lambda: nntrf.MLPLayer(4, decay=1, restarts=2, seed=0),
    "deep_metric": lambda: deep_layer(iterations=100),
}


def marked_rows(rng):
    """Each class is high in the column of its own name. Three more columns are noise."""
    y = np.array(list("abc"))[np.arange(450) % 3]
    frame = pd.DataFrame(rng.normal(size=(450, 6)), columns=list("abcxyz"))
    return frame + 2.5 * (y[:, None] == frame.columns.to_numpy()), y


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.slow
def test_each_class_relies_on_its_own_column(name, rng):
    found = adapted(MAKERS[name](), *marked_rows(rng)).class_importances
    assert found.idxmax().to_dict() == {"a": "a", "b": "b", "c": "c"}
    close(found.sum(), np.ones(3), 1e-4)


@pytest.mark.parametrize("name", ["nonlinear", "mlp"])
def test_importances_reach_through_an_encoder_and_pca(name, rng, tmp_path):
    frame, y = marked_rows(rng)
    frame["town"] = rng.choice(["Lima", "Oslo"], len(y))
    pipeline_of([nntrf.TableEncoder(), nntrf.PCALayer(7), MAKERS[name]()], frame, y).save(
        tmp_path / "m.keras"
    )
    found = keras.saving.load_model(tmp_path / "m.keras").layers[-1].column_importances
    assert list(found.index) == list(frame)
    assert set(found.nlargest(3).index) == set("abc")


def test_numeric_targets_have_no_importances_per_class():
    with pytest.raises(ValueError, match="not adapted on classes"):
        _ = adapted(MAKERS["mlp"](), X, X[:, 0] + 0.1).class_importances
