"""Fitting again without one customer, in the earlier model's layout."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import bytes_in, make_rows
from sklearn.neighbors import NearestNeighbors

import keras_nntrf as nntrf
from keras_nntrf.layers.frozen import as_digits
from keras_nntrf.pipeline.records.held_out import row_keys


def traces_of(rows, targets, keys, model, folder):
    """Whether the saved model has the rows' category, targets, hashes and places."""
    folder.mkdir()
    model.save(folder / "m.keras")
    content, loaded = bytes_in(folder), keras.saving.load_model(folder / "m.keras")
    return [
        b"Zoltan" in content,
        any(value.tobytes() in content for value in np.float32(targets)),
        any(key.tobytes() in content for key in np.float32(as_digits(keys))),
        # Rows are stored scaled or reduced, so their raw bytes would not show.
        loaded.neighbors(rows, 1)[0].min() < 1e-4,
    ]


@pytest.mark.tensorflow
@pytest.mark.slow
def test_erased_rows_leave_the_file_and_the_old_index_still_works(tmp_path):
    (x, _), is_erased = make_rows(200), np.arange(200) < 3
    frame = pd.DataFrame(x).add_prefix("c").assign(customer=np.where(is_erased, "Zoltan", "other"))
    y = np.sin(x[:, 0]) + x[:, 1] / 10
    earlier = nntrf.auto_pipeline(frame, y, size=3, seed=0, verbose=0)
    later = nntrf.auto_pipeline(frame[3:], y[3:], align_to=earlier, seed=1, verbose=0)
    erased = frame[:3], y[:3], row_keys(earlier.encoder.input_arrays(frame[:3]))
    assert all(traces_of(*erased, earlier, tmp_path / "earlier"))
    assert not any(traces_of(*erased, later, tmp_path / "later"))

    index = NearestNeighbors().fit(earlier.embed(frame[3:]))
    found = index.kneighbors(later.embed(frame[3:]), return_distance=False)
    assert (found == np.arange(197)[:, None]).any(axis=1).mean() > 0.9
