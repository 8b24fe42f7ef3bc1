"""`auto_pipeline`: the layers that suit the data, chosen by a fixed rule and then adapted."""

from typing import Any

import keras

from keras_nntrf.auto import report
from keras_nntrf.auto.survey import Survey, named_if_text, read_and_survey
from keras_nntrf.data import checks
from keras_nntrf.data.sources import Source
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.kernel_ridge import MAX_COLUMNS, MAX_TARGETS
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.predictors import MLPLayer
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.adapting import adapt_pipeline
from keras_nntrf.pipeline.model import PipelineModel

_MANY_ROWS = 15_000
_OUTPUTS_FOR_WIDE_ROWS, _HIDDEN_UNITS = 32, 32


def auto_pipeline(
    x: Any,
    y: Any = None,
    *,
    size: int | None = None,
    keep_rows: bool = True,
    task: str = "auto",
    seed: int | None = None,
    **adapt_kwargs: Any,
) -> keras.Model:
    """Choose an encoder, a reducer and a predictor for the data, and adapt them.

    A table with text or dates gets a `TableEncoder`. The reducer is `NonlinearLayer` for up to
    15,000 rows, `DeepMetricLayer` for more, and `NNTrfLayer` for sparse or very wide rows. The
    predictor is `KNNLayer("auto")`. Nothing is searched.

    Args:
        x, y: As for `adapt_pipeline`. `x` can also be one column of texts.
        size: The number of the reducer's outputs. None is up to 10, or 32 for `NNTrfLayer`.
        keep_rows: If False, the model holds no training rows. It is a `DeepMetricLayer` and an
            `MLPLayer`, and has no `neighbors`.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
            Whole numbers are then amounts if near values behave alike on held-out rows.
        seed: An integer that fixes the result.
        **adapt_kwargs: Those of `adapt_pipeline`. Unless `verbose=0`, a few lines say what became
            of the columns, what was chosen, and how well it does on held-out rows.

    Returns:
        The model, as from `adapt_pipeline`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> model = nntrf.auto_pipeline(x, y, seed=0, verbose=0)
    >>> model.predictor.decode(model([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """
    size, keep_rows = checks.optional_count("size", size), checks.flag("keep_rows", keep_rows)
    task, seed = checks.task(task), checks.seed(seed)
    verbose = checks.verbosity(adapt_kwargs.pop("verbose", "auto"))
    earlier = adapt_kwargs.get("align_to")
    if isinstance(earlier, PipelineModel) and earlier.reducer is not None:
        size = size or earlier.reducer.schema.num_outputs
        if task == "auto" and earlier.predictor is not None:
            task = earlier.predictor.learned_task

    given = {name: adapt_kwargs.pop(name) for name in Source._fields if name in adapt_kwargs}
    source, survey = read_and_survey(Source(x, y, **given), task)
    layers = _choose(survey, size, keep_rows, seed)
    if verbose:
        print(*report.describe_choice(survey, layers), sep="\n", flush=True)
    adapt_kwargs["unlabeled"] = named_if_text(adapt_kwargs.get("unlabeled"))
    model = adapt_pipeline(layers, **source._asdict(), verbose=0, **adapt_kwargs)
    if verbose:
        print(report.describe_score(survey, model))
    return model


def _choose(
    survey: Survey, size: int | None, keep_rows: bool, seed: int | None
) -> list[FrozenLayer]:
    """The whole rule. `docs/choosing.md` has it as a table, with the measurements behind it."""
    sample, task = survey.sample, survey.sample.y.task
    is_wide = sample.is_sparse_by_nature or sample.x.shape[1] > MAX_COLUMNS
    is_large = survey.is_streamed or survey.num_rows > _MANY_ROWS or sample.y.width > MAX_TARGETS
    layers: list[FrozenLayer] = [] if survey.encoder is None else [survey.encoder.unadapted_copy()]
    if not keep_rows:
        network = MLPLayer(_HIDDEN_UNITS, task=task, seed=seed)
        return [*layers, DeepMetricLayer(size, task=task, seed=seed), network]
    if is_wide:
        size = size or min(_OUTPUTS_FOR_WIDE_ROWS, sample.x.shape[1])
    reducer = NNTrfLayer if is_wide else DeepMetricLayer if is_large else NonlinearLayer
    return [*layers, reducer(size, task=task, seed=seed), KNNLayer("auto", task=task)]
