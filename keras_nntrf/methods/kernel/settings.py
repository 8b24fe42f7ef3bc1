"""The constants of the method behind `KernelRidgeLayer` and `NonlinearLayer`.

Users set none of them. They are in one object so that a reader finds them together, and so that
tests and `benchmarks/ablation.py` can switch a stage off.
"""

import dataclasses

EUCLIDEAN, MAHALANOBIS, PIECEWISE = FEATURE_MAPS = "euclidean", "mahalanobis", "piecewise"


@dataclasses.dataclass(frozen=True)
class KernelSettings:
    """The settings of the kernel ridge regression.

    Attributes:
        feature_maps: The feature maps whose regressions are blended. Each comes with the values
            of gamma to choose from. Gamma multiplies squared distances whose mean is 1, so it is
            one over the squared bandwidth.
        ridges: The penalties to choose from.
        linear_ridges: The same for the linear regression. None leaves it out of the blend.
        max_linear_rank: The most principal axes that the linear regression works on.
        num_folds: The number of folds that choose gamma, the ridge and the blend.
        max_rows_in_folds: Of more rows, the folds use a sample of this many.
        num_centers: The most training rows that are the centres of one feature map's kernel.
        num_centers_in_folds: The same inside the folds, where speed matters more.
        error_weighted_centers: Whether rows that are predicted badly are likelier as centres.
        scale_rare_classes: Whether errors in rare classes count more in all those choices.
        min_share: A feature map with a smaller share of the blend is not worth fitting.
        matrix_steps: The number of times that a Mahalanobis metric is refined.
        matrix_rows, matrix_ridge: The settings of the exact regression in each such step.
        scale_steps, scale_centers, scale_ridge: The same for the scales of the bins.
        max_metric_rank: The most directions that a Mahalanobis metric keeps.
        total_bins: The number of bins that the piecewise-linear encoding shares among the columns.
        bins_per_column: The fewest and the most bins that one column gets.
        calibrate: Whether to fit the softmax that gives probabilities to held-out scores.
        rows_for_importances: The number of rows over which gradients and spreads are averaged.
        softness: The scores below which the calibration's soft log flattens.
        starting_slopes: Typical slopes of the calibration's two features.
        jitter: Is added to the penalty. It bounds the coefficients, whose products must cancel in
            float32.
    """

    feature_maps: tuple[tuple[str, tuple[float, ...]], ...] = (
        (EUCLIDEAN, (0.3, 3, 30)),
        (MAHALANOBIS, (0.3, 2, 12)),
        (PIECEWISE, (0.1, 0.6, 4)),
    )
    ridges: tuple[float, ...] = (1e-3, 1e-2, 0.1, 1, 10)
    linear_ridges: tuple[float, ...] | None = tuple(10 ** (power / 2) for power in range(-10, 11))
    max_linear_rank: int = 300
    num_folds: int = 3
    max_rows_in_folds: int = 10_000
    num_centers: int = 1200
    num_centers_in_folds: int = 300
    error_weighted_centers: bool = True
    scale_rare_classes: bool = True
    min_share: float = 0.1
    matrix_steps: int = 5
    matrix_rows: int = 1000
    matrix_ridge: float = 0.01
    scale_steps: int = 3
    scale_centers: int = 200
    scale_ridge: float = 0.1
    max_metric_rank: int = 64
    total_bins: int = 512
    bins_per_column: tuple[int, int] = (2, 24)
    calibrate: bool = True

    rows_for_importances: int = 1000
    softness: float = 0.05
    starting_slopes: tuple[float, float] = (2, 0.5)

    jitter: float = 1e-4


QUICK_SETTINGS = KernelSettings(
    feature_maps=((MAHALANOBIS, (0.3, 3)), (PIECEWISE, (0.1, 0.6))),
    ridges=(1e-2, 0.1, 1, 10),
    max_rows_in_folds=5000,
    num_centers=400,
    num_centers_in_folds=150,
    matrix_steps=3,
    matrix_rows=400,
    scale_steps=2,
    scale_centers=100,
)
