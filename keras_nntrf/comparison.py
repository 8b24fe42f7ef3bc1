"""`compare`, which cross-validates each reducer under each predictor."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import sklearn.base

from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, columns, sources
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table, read_for_folds
from keras_nntrf.data.targets import Classes, Labels
from keras_nntrf.layers.default_encoder import checked_encoder, encode_fold, encoder_for_folds
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.predictors import MLPLayer, Predictor, RBFLayer
from keras_nntrf.layers.selectors import GeneticSelectionLayer, SensitivitySelectionLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.layers.unsupervised import AutoAssociativeLayer, PCALayer
from keras_nntrf.layers.voting import KNNLayer, PNNLayer
from keras_nntrf.methods.network.fitting import load_training_code
from keras_nntrf.pipeline.chain import Step, fit_steps
from keras_nntrf.pipeline.estimator_step import EstimatorStep
from keras_nntrf.pipeline.layer_step import LayerStep
from keras_nntrf.validation import folds, scores

_COLUMNS = [
    "reducer",
    "predictor",
    "fold",
    "score",
    "num_outputs",
    "seconds",
    "reducer_seconds",
    "error",
]


def _default_reducers() -> dict[str, Any]:
    return {
        "none": None,
        "nntrf": NNTrfLayer(),
        "nonlinear": NonlinearLayer(),
        "pca": PCALayer(),
        "auto_associative": AutoAssociativeLayer(),
        "genetic": GeneticSelectionLayer(),
        "sensitivity": SensitivitySelectionLayer(),
    }


def _default_predictors() -> dict[str, Any]:
    # Distances are taken as the reducer made them: its outputs' scales are part of its answer.
    return {
        "knn": KNNLayer(),
        "mlp": MLPLayer(),
        "rbf": RBFLayer(standardize=False),
        "pnn": PNNLayer(standardize=False),
    }


def compare(
    x: Any,
    y: Any,
    *,
    reducers: Mapping[str, Any] | None = None,
    predictors: Mapping[str, Any] | None = None,
    encoder: TableEncoder | None = None,
    cv: Any = 3,
    groups: Any = None,
    scoring: Any = None,
    task: str = "auto",
    seed: int | None = 0,
    verbose: int | str = "auto",
) -> pd.DataFrame:
    """Cross-validate each dimensionality reducer with each predictor, on the same folds.

    In each fold the columns are encoded, filled and standardised, and each reducer is fitted once.
    The objects passed in are copied, and stay unfitted.

    Args:
        x, y: As for `adapt`. A table may have text and categorical columns.
        reducers: A dict from name to a layer of this package, a scikit-learn transformer, or None
            for no reduction. The default has None, `NNTrfLayer`, `NonlinearLayer`, `PCALayer`,
            `AutoAssociativeLayer` and both selectors.
        predictors: A dict from name to a predicting layer or a scikit-learn estimator. By default
            KNN, MLP, RBF and PNN.
        encoder, cv, scoring, task: As in `NNTrfHyperModel`.
        groups: A group per row. No group is then on both sides of a fold, inside the layers too.
        seed: An integer that fixes the folds, and every method that has no seed of its own.
        verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.

    Returns:
        A row per reducer, predictor and fold, with `score`, `num_outputs`, `seconds` (of both
        steps), `reducer_seconds`, and `error`. A method that fails has its error and no score.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(300, seed=0)
    >>> reducers, predictors = {"pca": nntrf.PCALayer(1)}, {"knn": nntrf.KNNLayer()}
    >>> len(nntrf.compare(x, y, reducers=reducers, predictors=predictors, verbose=0))
    3
    """
    reducers = _checked("reducers", _default_reducers() if reducers is None else reducers)
    predictors = _checked("predictors", _default_predictors() if predictors is None else predictors)
    cv, encoder = folds.checked_cv(cv), checked_encoder(encoder)
    seed, verbose = checks.draw_seed(checks.seed(seed)), checks.verbosity(verbose)
    methods = [*reducers.values(), *predictors.values()]
    samples = read_for_folds(Source(x, y), _task_of(task, methods), encoder is not None)
    samples.y.require_variation()
    scoring = scores.Scoring.for_task(scores.checked(scoring), samples.y.task)
    scoring.try_out(samples.y, samples.weights)
    encoder = encoder_for_folds(encoder, x, samples)
    columns.warn_of_other_order(x, groups=groups)
    groups = None if groups is None else folds.read_groups(groups, len(samples))
    splits = folds.split(cv, samples, groups, seed)

    if any(isinstance(method, TrainedLayer) for method in methods):
        # Done now, so that compiling is announced and counts in no fit's seconds.
        load_training_code(verbose)
    total = len(splits) * len(reducers) * len(predictors)
    bar = keras.utils.Progbar(total, verbose=verbose, unit_name="fit")
    rows = []
    for fold, (train, test) in enumerate(splits):
        training = folds.nested(samples.take(train), sources.cut(groups, train), cv)
        sides = _standardized(*encode_fold(encoder, training, samples.take(test)))
        for name, reducer in reducers.items():
            for row in _under_predictors(reducer, predictors, *sides, scoring, seed):
                rows.append({"reducer": name, "fold": fold, **row})
                bar.update(len(rows))
    results = pd.DataFrame(rows, columns=_COLUMNS).astype({"score": float, "num_outputs": "Int64"})
    if len(errors := results["error"].dropna()):
        warn(f"{len(errors)} of {total} fits failed; see the `error` column. {errors.iloc[0]}")
    results.attrs["scoring"] = scoring.name
    return results


def _task_of(task: str, methods: Sequence[Any]) -> str:
    """Return the prediction task that `task` and the layers name, and raise if they disagree."""
    named = [checks.task(task), *(m.task for m in methods if isinstance(m, FrozenLayer))]
    task = checks.shared_task(named)
    if others := set(named) - {task, "auto", None}:
        raise ValueError(f"`compare` scores one task, but got both {task!r} and {others.pop()!r}.")
    return task


def _checked(role: str, methods: Any) -> Mapping[str, Any]:
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError(f"`{role}` must be a dict from name to method. Received: {methods!r}")
    predicting = role == "predictors"
    for name, method in methods.items():
        if isinstance(method, FrozenLayer):
            is_reducer = not isinstance(method, TableEncoder)
            fits = isinstance(method, Predictor) if predicting else is_reducer
        else:
            needed = ("get_params", "fit", "predict" if predicting else "transform")
            fits = all(hasattr(method, a) for a in needed) or (method is None and not predicting)
        if not fits or isinstance(method, type):
            raise ValueError(
                f"`{role}[{name!r}]` must be one of this package's {role} or a scikit-learn "
                f"estimator that can {'predict' if predicting else 'transform'}. "
                f"Received: {method!r}"
            )
    return methods


def _standardized(train: Table, test: Table) -> tuple[Table, Table]:
    """Standardise both tables by `train`'s statistics, except 0/1 columns and sparse rows."""
    capped = cap_outliers(train, targets=False)
    train = train.replace(upstream=Upstream(True, None if capped is train else capped.x))
    if train.is_sparse:
        return train, test
    scaling = Scaling.for_network(capped)
    is_binary = scaling.varies & (capped.summary.columns.non_binary == 0)

    def scaled(x: np.ndarray) -> np.ndarray:
        values = scaling.apply(x)
        values[:, is_binary] = np.where(np.isnan(x), scaling.fill, x)[:, is_binary]
        return values

    return train.map_inputs(scaled), test.map_inputs(scaled)


def _under_predictors(
    reducer: Any,
    predictors: Mapping[str, Any],
    train: Table,
    test: Table,
    scoring: scores.Scoring,
    seed: int,
) -> Iterator[dict[str, Any]]:
    steps = {name: _step(predictor, seed) for name, predictor in predictors.items()}
    options = FitOptions(memory_budget=sources.DEFAULT_MEMORY_BUDGET)
    start, failure = time.perf_counter(), None
    try:
        if reducer is not None:
            is_judged = any(step.judges_held_out_rows for step in steps.values())
            reducer_options = options.replace(hold_out=is_judged)
            (reduced,) = fit_steps([_step(reducer, seed)], train, reducer_options)
            train, test = reduced.outputs(), reduced.transform(test)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    reducing = time.perf_counter() - start
    for name, step in steps.items():
        start = time.perf_counter()
        row: dict[str, Any] = {"predictor": name, "reducer_seconds": reducing, "error": failure}
        if failure is None:
            row["num_outputs"] = train.x.shape[1]
            try:
                (predictor,) = fit_steps([step], train, options)
                row["score"] = _score(predictor.adapted_copy(), test, scoring)
            except Exception as error:
                row["error"] = f"{type(error).__name__}: {error}"
        yield {**row, "seconds": reducing + time.perf_counter() - start}


def _step(method: Any, seed: int) -> Step:
    """Wrap a copy of `method` as a pipeline step, with `seed` if it has none of its own."""
    if not isinstance(method, FrozenLayer):
        return EstimatorStep(method, seed)
    has_no_seed = getattr(method, "seed", 0) is None
    return LayerStep(method.unadapted_copy(**{"seed": seed} if has_no_seed else {}))


def _score(fitted: Any, test: Table, scoring: scores.Scoring) -> float:
    if isinstance(fitted, FrozenLayer):
        predicted = fitted.transform_table(test).x
        return scoring.of_predictions(test.y, predicted, test.weights)
    decisions = predicted = _predict(fitted, test, ranked=False)
    can_rank = hasattr(fitted, "predict_proba") or hasattr(fitted, "decision_function")
    if scores.may_rank(scoring.given) and can_rank:
        predicted = _predict(fitted, test, ranked=True)
    return scoring.of_predictions(test.y, predicted, test.weights, decisions)


def _predict(fitted: Any, test: Table, ranked: bool) -> np.ndarray:
    """Return an estimator's class scores if `ranked`, else its predictions, `(rows, outputs)`."""
    x, targets = test.x.copy(), test.y
    ranking = getattr(fitted, "predict_proba", None) or getattr(fitted, "decision_function", fitted)
    if isinstance(targets, Labels) and ranked:
        found = ranking(x)  # for some estimators, a list with a matrix per label
        return np.array(found)[:, :, -1].T if isinstance(found, list) else found
    if not isinstance(targets, Classes):
        return np.reshape(fitted.predict(x), targets.values.shape)
    classes = targets.classes
    if not sklearn.base.is_classifier(fitted):
        raise ValueError(f"`y` holds classes, but {fitted!r} is not a classifier.")
    if not ranked:
        return Classes(pd.Index(classes).get_indexer(fitted.predict(x)), classes).matrix()
    known = ranking(x)
    result = np.zeros((len(test), len(classes)))
    places = pd.Index(classes).get_indexer(fitted.classes_)
    result[:, places] = known if known.ndim == 2 else known[:, None] * [-1, 1]
    return result
