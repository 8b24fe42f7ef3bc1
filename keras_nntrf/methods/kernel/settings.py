"""The constants of kernel ridge regression. Only tests and `benchmarks/ablation.py` vary them."""

import dataclasses

EUCLIDEAN, MAHALANOBIS, PIECEWISE = FEATURE_MAPS = "euclidean", "mahalanobis", "piecewise"


@dataclasses.dataclass(frozen=True)
class KernelSettings:
    """The settings of the kernel ridge regression.

    Attributes:
        feature_maps: The blended feature maps, each with its candidates for gamma: one over the
            squared bandwidth, for squared distances whose mean is 1.
        ridges, linear_ridges: The candidate penalties. None leaves the linear member out.
        max_linear_rank: The most principal axes that the linear member works on.
        num_folds, max_rows_in_folds: The folds and rows that choose gamma, the ridge and the blend.
        num_centers, num_centers_in_folds: The most centres per kernel, in the end and in a fold.
        error_weighted_centers: Whether badly predicted rows are likelier as centres.
        scale_rare_classes: Whether errors in rare classes count more in the search.
        min_share: The share of the blend below which a feature map is not fitted.
        matrix_steps, matrix_rows, matrix_ridge: The settings for learning a Mahalanobis metric.
        scale_steps, scale_centers, scale_ridge: The settings for learning the bins' scales.
        max_metric_rank: The most directions that a Mahalanobis metric keeps.
        total_bins, bins_per_column: The piecewise-linear bins in all, and their range per column.
        calibrate: Whether to fit the probabilities' softmax to held-out scores.
        rows_for_importances: The number of rows over which gradients and spreads are averaged.
        softness: The score below which the calibration's soft log flattens.
        starting_slopes: Typical slopes of the calibration's two features.
        jitter: An addition to the penalty that keeps the coefficients small enough for float32.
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
