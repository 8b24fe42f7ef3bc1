import numpy as np
import pandas as pd
import pytest
from helpers import X
from searches import one_trial, search_with
from sklearn.model_selection import KFold, StratifiedGroupKFold

from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_for_folds
from keras_nntrf.validation import folds


def test_a_splitter_that_ignores_groups_is_an_error():
    with pytest.raises(ValueError, match="`cv` ignores `groups`"):
        search_with(one_trial(cv=KFold(3)), groups=np.arange(120) % 10)


def test_grouped_folds_are_stratified():
    groups = np.arange(120) // 10
    samples = read_for_folds(Source(X, groups < 3), "auto", False)
    for seed in range(20):
        for cv in (3, StratifiedGroupKFold(3, shuffle=True, random_state=seed)):
            splits = folds.split(cv, samples, pd.Series(groups).astype(str), seed)
            assert [(groups[test] < 3).sum() for _, test in splits] == [10, 10, 10]
