"""The search space and its objective, for `NNTrfTuner` and for KerasTuner's stock tuners."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import keras
import keras_tuner

from keras_nntrf.compat import migrations
from keras_nntrf.data import checks, columns
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.sources import Source
from keras_nntrf.layers.default_encoder import checked_encoder
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.building import PipelineBuilder
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.model import TrialModel
from keras_nntrf.tuning.space import Space, TrialSettings, knn_objective
from keras_nntrf.tuning.study import SearchConfig, Study
from keras_nntrf.validation import folds, scores

_SEARCH_SETTINGS = "space", "restarts", "standardize", "encoder", "cv", "scoring", "task"
_USUAL_KS, _RANKING_KS = (1, 3, 5, 10, 20), (50, 100, 200, 500)
_PAPER_GRID: dict[str, Any] = {
    "size": tuple(range(1, 11)),
    "iterations": (10, 50, *range(100, 1001, 100)),
    "sigmoid": (False, True),
    "k": tuple(range(1, 11)),
    "decay": 0.0,
    "hidden_size": None,
}


class NNTrfHyperModel(keras_tuner.HyperModel):
    """A search space of `NNTrfLayer` settings, scored by cross-validated KNN on the outputs.

    A trial is one `size`, `iterations`, `sigmoid`, `decay` and `hidden_size`. It scores every `k`
    and keeps the best. Everything is learned inside the fold. Settings that pair `hidden_size` with
    `sigmoid=True`, or with a larger `size`, are skipped.

    Args:
        size, iterations, sigmoid, decay, hidden_size: One value or several, as in `NNTrfLayer`.
        k: One number of neighbours or several. None is 1, 3, 5, 10 and 20, and also 50, 100, 200
            and 500 for a score of ranks or probabilities.
        restarts, standardize, task: As in `NNTrfLayer`.
        encoder: A `TableEncoder` whose settings to use. By default, a table with text or
            categorical columns gets the one that `auto_pipeline` makes.
        cv: A number of shuffled folds (stratified for classes), a scikit-learn splitter, or a
            list of (training indices, validation indices).
        scoring: One of scikit-learn's scorers, or its name. The default is `"accuracy"`, `"r2"`
            for regression, or `"f1_macro"` for several labels. A scorer gets the predictions, but
            not the rows. For a name, the last of two text classes is the positive one.
        seed: An integer that fixes the folds and the starting weights.
    """

    def __init__(
        self,
        *,
        size: int | Iterable[int] = (3, 10),
        iterations: int | Iterable[int] = (30, 100, 300),
        sigmoid: bool | Iterable[bool] = (False, True),
        k: int | Iterable[int] | None = None,
        decay: float | str | Iterable[float | str] = (0.01, 0.1, 1.0, 10.0),
        hidden_size: int | Iterable[int | None] | None = (None, 32),
        restarts: int = 1,
        standardize: bool = True,
        encoder: TableEncoder | None = None,
        cv: Any = 3,
        scoring: Any = None,
        task: str = "auto",
        seed: int | None = 0,
    ) -> None:
        super().__init__()
        self.scoring, self._has_default_k = scores.checked(scoring), k is None
        if k is None:
            k = _USUAL_KS + _RANKING_KS if scores.may_rank(scoring) else _USUAL_KS
        self.space = Space.checked(
            size=size,
            iterations=iterations,
            sigmoid=sigmoid,
            k=k,
            decay=decay,
            hidden_size=hidden_size,
        )
        self.restarts = checks.count("restarts", restarts)
        self.standardize = checks.flag("standardize", standardize)
        self.encoder = checked_encoder(encoder)
        self.cv = folds.checked_cv(cv)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)
        self.drawn_seed = checks.draw_seed(self.seed)
        self._latest: Study | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(migrations.hypermodel_attributes(state))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}  # a study holds the data and its trainings

    @classmethod
    def from_paper(cls, **overrides: Any) -> Self:
        """Return the grid of Valls et al.: sizes 1-10, 10-1,000 iterations, k 1-10, no decay."""
        return cls(**{**_PAPER_GRID, **overrides})

    @property
    def objective(self) -> keras_tuner.Objective:
        """The KerasTuner objective: to maximise `"knn_score"`, KNN's cross-validated score."""
        return knn_objective()

    def describe(self) -> dict[str, Any]:
        """Return the hyperparameter search's settings in JSON types, without any `cv` splitter."""
        return {
            **{name: list(options) for name, options in dataclasses.asdict(self.space).items()},
            "restarts": self.restarts,
            "standardize": self.standardize,
            "encoder": None if self.encoder is None else self.encoder.get_settings(),
            "cv": self.cv if isinstance(self.cv, int) else None,
            "scoring": scores.describe(self.scoring),
            "task": self.task,
            "seed": self.seed,
        }

    @classmethod
    def from_description(cls, saved: dict[str, Any]) -> Self:
        encoder = None if saved["encoder"] is None else TableEncoder(**saved["encoder"])
        restored = {"encoder": encoder, "cv": saved["cv"] or 3}
        restored["scoring"] = scores.from_description(saved["scoring"])
        hypermodel = cls(**{**saved, **restored})
        hypermodel._has_default_k = hypermodel.space.k in (_USUAL_KS, _USUAL_KS + _RANKING_KS)
        return hypermodel

    def differences_from(self, saved: dict[str, Any]) -> list[str]:
        """List the search settings that differ from the `saved` ones, and so prevent resuming."""
        mine, theirs = self.describe(), self.from_description(saved).describe()
        differing = {name for name in mine if mine[name] != theirs[name]}
        if saved["cv"] is None:  # a splitter, whose folds the data's digest covers
            differing.discard("cv")
        if self._has_default_k and tuple(saved["k"]) == _USUAL_KS:  # the default of format 1
            differing.discard("k")
        return sorted(differing)

    def study(
        self, x: Any, y: Any = None, *, validation_data: Any = None, groups: Any = None, **data: Any
    ) -> Study:
        allowed = "sample_weight", "class_weight", "memory_budget"
        if others := [key for key in data if key not in allowed]:
            raise ValueError(
                f"A search takes no {columns.listing(others)}. For held-out rows, give the "
                "hypermodel `cv`, such as `ShuffleSplit(1, test_size=0.2, random_state=0)`, or "
                "pass `validation_data`. The length of a training is its `iterations`."
            )
        columns.warn_of_other_order(x, groups=groups)
        settings = {name: getattr(self, name) for name in _SEARCH_SETTINGS}
        config = SearchConfig(self.drawn_seed, self._has_default_k, **settings)
        return Study(Source(x, y, **data), config, groups, validation_data)

    def refit(self, study: Study, trial: TrialSettings, k: int) -> keras.Model:
        """Fit a pipeline with a tuning trial's hyperparameters on all of the search's rows."""
        taken = () if study.encoder is None else study.encoder.input_names.values()

        def free(name: str) -> str:
            """Append underscores until `name` is not that of a model input, as Keras requires."""
            return free(f"{name}_") if name in taken else name

        encoder, rows = study.for_refitting(free("table_encoder"))
        task = rows.y.task
        reducer = NNTrfLayer(
            **trial._asdict(),
            restarts=self.restarts,
            standardize=self.standardize,
            task=task,
            seed=self.drawn_seed,
            name=free("nntrf"),
        )
        knn = KNNLayer(k, task=task, name=free("knn"))
        source = Source(None, class_weight=study.class_weight)
        options = FitOptions(memory_budget=study.budget)
        builder = PipelineBuilder(source, options)
        if encoder is not None:
            builder.front = [FittedStep(encoder, study.samples, options, encoder.transform_table)]
        return builder.model(builder.fit([reducer, knn], rows), rows)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Register the hyperparameters in `hp`, and return an empty model that `fit` fills."""
        self.space.declare(hp)
        return TrialModel()

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: TrialModel,
        x: Any,
        y: Any = None,
        *,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | str = "auto",
        **data: Any,
    ) -> dict[str, float]:
        """Run a KerasTuner trial: cross-validate it, then refit it on all rows into `model`.

        `data` takes `NNTrfTuner.search`'s keywords. The best `k` is reported as a metric.
        """
        try:
            study = self.study(x, y, **data)
        except ValueError as error:
            # No other trial would fare better, and a stock tuner would try them all the same.
            raise keras_tuner.errors.FatalValueError(str(error)) from error
        if self._latest is None or self._latest.digest != study.digest:
            self._latest = study
        setting = self.space.declare(hp)
        # A stock tuner cannot skip a pair, and would stop after three failed trials in a row.
        setting = setting._replace(size=min(setting.size, setting.hidden_units))
        metrics = dict(self._latest.score(setting))
        model.adopt(self.refit(study, setting, int(metrics["k"])))
        # A stock tuner saves the model from a callback.
        listeners = keras.callbacks.CallbackList(list(callbacks), model=model, epochs=1, verbose=0)
        listeners.on_train_begin()
        listeners.on_epoch_begin(0)
        listeners.on_epoch_end(0, metrics)
        listeners.on_train_end(metrics)
        return metrics
