"""What the layout gets from the kernel method.

If nothing carries over to rows never seen, but rows repeat often, they are placed by their copies.
"""

import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.methods.kernel.predictor import KernelPredictor, PredictorFit
from keras_nntrf.methods.layout import Predicted, explained_share
from keras_nntrf.methods.repeated_rows import RepeatedRows


def places_probabilities(predictor: KernelPredictor, found: Tensor) -> bool:
    """Of three or more classes the likeliest must stand out, which the probabilities see to."""
    return predictor.task == "classification" and found.shape[1] > 2


def coordinates(predictor: KernelPredictor, found: Tensor) -> Tensor:
    """What a layout places: the probabilities, or else the blend's scores as they are."""
    return predictor.from_scores(found) if places_probabilities(predictor, found) else found


def repeated_coordinates(fit: PredictorFit) -> RepeatedRows:
    """The repeated rows, for correcting `coordinates` as far as the predictor is not trusted."""
    found, trust = RepeatedRows.of(fit.rows), fit.trust.with_copies - fit.trust.for_new_rows
    targets = found.targets[:, -fit.held_out.shape[1] :]
    found = found._replace(targets=targets, shares=trust * found.shares)
    return found if trust else RepeatedRows(*map(np.zeros_like, found))


def predicted(fit: PredictorFit, repeated: RepeatedRows) -> Predicted:
    predictor, folds, x = fit.predictor, fit.folds, fit.folds.sample.x
    own = coordinates(predictor, predictor.blend.predict_in_chunks(x))
    held_out = coordinates(predictor, fit.held_out)
    return Predicted(
        folds,
        repeated.correct(own, x),
        held_out,
        repeated.correct(held_out, x[folds.held_positions]),
        explained_share(fit.held_out, folds.held),
        fit.trust,
    )
