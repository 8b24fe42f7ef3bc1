import pandas as pd
import pytest
import tensorflow as tf
from helpers import LETTERED, Batches, X, Y, adapted, close, quick_layer, same_training
from searches import SMALL

import keras_nntrf as nntrf


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.filterwarnings("ignore:.*on_epoch_end")
def test_a_tuple_of_columns_is_read_as_columns(budget):
    rows, expected = (
        tf.data.Dataset.from_tensor_slices((tuple(X.T), Y)),
        adapted(quick_layer(), X, Y),
    )
    tuples = [Batches(lambda part: tuple(X[part].T)), Batches(lambda part: tuple(X[part]))]
    for data in (rows, rows.batch(4), rows.batch(100), *tuples):
        same_training(adapted(quick_layer(), data, memory_budget=budget), expected, X)
    close(next(iter(rows.batch(120).map(expected)))[0], expected(X))
    with pytest.raises(ValueError, match="tuple of matrices"):
        adapted(quick_layer(), tf.data.Dataset.from_tensors(((X, X), Y)))


def test_a_pydatasets_settings_are_honoured_or_said():
    expected = adapted(quick_layer(), X, Y)
    for workers in (1, 3):
        data = Batches(X.__getitem__, workers=workers)
        close(adapted(quick_layer(), data)(X), expected(X), 0)
        assert data.events == ["begin", *[workers == 1] * 4, "end"]
    with pytest.warns(UserWarning, match="`on_epoch_end` is not called"):
        adapted(quick_layer(), data, memory_budget=100)
    with pytest.warns(UserWarning, match="`use_multiprocessing` is not used"):
        adapted(quick_layer(), Batches(X.__getitem__, workers=2, use_multiprocessing=True))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: adapted(quick_layer(), x, y),
        lambda x, y: adapted(quick_layer(), x, Y, sample_weight=y),
        lambda x, y: nntrf.adapt_pipeline([nntrf.TableEncoder(), nntrf.KNNLayer()], x, y),
        lambda x, y: nntrf.NNTrfTransformer(2, iterations=2).fit(x, y),
        lambda x, y: nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**SMALL)).search(x, y, verbose=0),
    ],
)
def test_a_shuffled_index_gets_a_warning(use, recwarn):
    shuffled, labels = LETTERED.sample(frac=1, random_state=0), pd.Series(Y)
    use(shuffled, labels[shuffled.index])
    assert not [w for w in recwarn if "index" in str(w.message)]
    with pytest.warns(UserWarning, match="same index in different orders"):
        use(shuffled, labels)
