"""`DeepMetricLayer`'s default network, as a function of its weights and as a Keras model.

Columns are centred on their median, scaled by their interquartile range and softly clipped. In a
narrow table, each also gives some cosines of a learned frequency and phase, which let the network
follow fine detail (Gorishniy, Rubachev and Babenko, 2022). A wide table is only standardised and
clipped. The outputs are a linear map of these features, plus a network of two SiLU layers on them.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import scipy.special

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.distribute import for_workers_to_average
from keras_nntrf.data import privacy
from keras_nntrf.data.scaling import Scaling, scaling_shapes, standardized
from keras_nntrf.data.table import Table
from keras_nntrf.methods.deep.settings import DeepSettings
from keras_nntrf.methods.principal_axes import axes_by_products

Weights = Mapping[str, Tensor]
Arrays = dict[str, np.ndarray]

TRAINED = [
    "gain",
    "frequency",
    "phase",
    "input_kernel",
    "cosine_kernel",
    "input_bias",
    "hidden_kernel",
    "hidden_bias",
    "output_kernel",
]
_CLIP = 3.0
_FARTHEST = 1e6  # in units of a column's scale, so that squares stay within float32
_ROWS_PER_CHUNK, _ROWS_FOR_QUANTILES = 1024, 20_000


def shapes(
    num_features: int, size: int, hidden_size: int, settings: DeepSettings
) -> dict[str, tuple[int, ...]]:
    """Return the embedding network's weight shapes. Input kernels also feed a skip connection."""
    found = scaling_shapes(num_features) | dict.fromkeys(
        ("offset", "varies", "gain"), (num_features,)
    )
    found |= {
        "input_kernel": (num_features, hidden_size + size),
        "input_bias": (hidden_size + size,),
        "hidden_kernel": (hidden_size, hidden_size),
        "hidden_bias": (hidden_size,),
        "output_kernel": (hidden_size, size),
    }
    if count := settings.cosines_per_column(num_features):
        found |= dict.fromkeys(("frequency", "phase"), (num_features, count))
        found["cosine_kernel"] = (num_features * count, hidden_size + size)
    return found


def _squashed(ops: Ops, values: Tensor) -> Tensor:
    values = ops.clip(values, -_FARTHEST, _FARTHEST)
    return values / ops.sqrt(1 + ops.square(values / _CLIP))


def _columns(ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """Scale and softly clip the columns of `x`. It stays sparse unless it gets cosine features."""
    scaled, offset, varies = standardized(ops, weights, x), weights["offset"], weights["varies"]
    if isinstance(scaled, sparse.Standardized) and "frequency" in weights:
        dtype = keras.backend.standardize_dtype(offset.dtype)
        scaled = scaled @ ops.convert_to_tensor(np.eye(offset.shape[0], dtype=dtype))
    if not isinstance(scaled, sparse.Standardized):
        return _squashed(ops, scaled - offset) * varies
    # Each entry becomes its difference from what a zero would give, so zeros stay zeros.
    start = -scaled.center * scaled.factor - offset
    of_zeros = _squashed(ops, start)

    def difference(values: Tensor, columns: Tensor) -> Tensor:
        moved = values * ops.take(scaled.factor, columns) + ops.take(start, columns)
        return _squashed(ops, moved) - ops.take(of_zeros, columns)

    return sparse.Standardized(sparse.map_entries(scaled.matrix, difference), -of_zeros, varies)


def _cosines(ops: Ops, weights: Weights, columns: Tensor) -> Tensor:
    gain = weights["gain"]
    if "numeric" in weights:  # in training, binary columns get no cosines
        columns, gain = (ops.take(part, weights["numeric"], axis=-1) for part in (columns, gain))
    waves = ops.cos(ops.expand_dims(columns, -1) * weights["frequency"] + weights["phase"])
    return ops.reshape(waves * ops.expand_dims(gain, -1), (-1, weights["cosine_kernel"].shape[0]))


def _unchanged(units: Tensor) -> Tensor:
    return units


def _first_layer(
    ops: Ops,
    weights: Weights,
    x: Tensor,
    matmul: Callable[..., Tensor],
    dropout: Callable[[Tensor], Tensor] = _unchanged,
) -> Tensor:
    columns = _columns(ops, weights, x)
    kernel = weights["input_kernel"] * ops.expand_dims(weights["gain"], -1)
    if "frequency" not in weights:
        if isinstance(columns, sparse.Standardized):
            entries = sparse.map_entries(columns.matrix, lambda values, _: dropout(values))
            kept = dataclasses.replace(columns, matrix=entries)
        else:
            kept = dropout(columns)
        return matmul(ops, kept, kernel) + weights["input_bias"]
    waves = matmul(ops, dropout(_cosines(ops, weights, columns)), weights["cosine_kernel"])
    return matmul(ops, columns, kernel) + waves + weights["input_bias"]


def embed(
    ops: Ops,
    weights: Weights,
    x: Tensor,
    matmul: Callable[..., Tensor] = backend.matmul,
    dropout: Callable[[Tensor], Tensor] = _unchanged,
) -> Tensor:
    """Compute the embedding network's outputs, `(rows, size)`, from raw rows, `(rows, columns)`."""
    sums = _first_layer(ops, weights, x, matmul, dropout)
    hidden_size = weights["hidden_bias"].shape[0]
    first, linear = ops.split(sums, [hidden_size], axis=1)
    second = matmul(ops, dropout(first * ops.sigmoid(first)), weights["hidden_kernel"])
    second += weights["hidden_bias"]
    return linear + matmul(ops, second * ops.sigmoid(second), weights["output_kernel"])


def embed_array(weights: Arrays, x: Any) -> np.ndarray:
    parts = row_chunks(x.shape[0], 1, _ROWS_PER_CHUNK)
    return np.concatenate([embed(backend.NUMPY, weights, x[part]) for part in parts])


def input_weights(scaling: Scaling, sample: Table, is_robust: bool, dtype: str) -> Arrays:
    """Return the untrained weights that centre and scale columns, by quantiles if `is_robust`."""
    center, scale = scaling.center, scaling.scale
    if is_robust:
        low, first, median, third, high = _quantiles(scaling, sample)
        # If most values are nearly equal, the quartiles alone would blow up the others.
        width = np.maximum(third - first, (high - low) / 5)
        is_used = scaling.varies & (third > first) & ((first != 0) | (third != 1) | (high != 1))
        center, scale = np.where(is_used, median, center), np.where(is_used, width, scale)
    elif not sample.is_sparse and scaling.shares_a_unit(sample.summary.columns):
        scale = scaling.pooled_scale
    weights = {**scaling.weights(dtype), "scale": scale, "varies": scaling.varies}
    weights["offset"] = (center - weights["mean"]) / scale
    return {name: np.asarray(value, dtype) for name, value in weights.items()}


def _quantiles(scaling: Scaling, sample: Table) -> np.ndarray:
    x = sample.take(slice(_ROWS_FOR_QUANTILES)).x
    x = x.toarray() if sample.is_sparse else x
    x, levels = np.where(np.isnan(x), scaling.fill, x), [0.05, 0.25, 0.5, 0.75, 0.95]
    count = sample.relations.fewest_holders
    return np.quantile(x, levels, 0) if count == 1 else privacy.quantiles(x, levels, count)


def initial_weights(
    sizes: Mapping[str, tuple[int, ...]],
    scaling: Scaling,
    sample: Table,
    num_rows: int,
    settings: DeepSettings,
    seed: int,
) -> Arrays:
    """Draw an embedding network's initial weights. Only non-binary columns get cosine features."""
    generator, (num_features, units) = np.random.default_rng(seed), sizes["input_kernel"]
    numeric = np.flatnonzero(scaling.varies & (sample.summary.columns.non_binary > 0))
    count = sizes["frequency"][1] * len(numeric) if "frequency" in sizes else 0

    def uniform(shape: tuple[int, ...], num_inputs: int) -> np.ndarray:
        return generator.uniform(-1, 1, shape) / np.sqrt(num_inputs)

    weights = {
        name: uniform(sizes[name], sizes[name][0]) for name in ("hidden_kernel", "output_kernel")
    }
    weights |= {name: np.zeros(sizes[name]) for name in ("input_bias", "hidden_bias")}
    weights["gain"] = np.ones(num_features)
    weights["input_kernel"] = uniform(sizes["input_kernel"], num_features + count)
    if "frequency" in sizes:
        is_binary = sample.summary.columns.non_binary == 0
        weights["input_kernel"][is_binary, : sizes["hidden_bias"][0]] *= settings.binary_gain
    if count:
        shape = (len(numeric), sizes["frequency"][1])
        _, first, _, third, _ = _quantiles(scaling, sample)[:, numeric, None]
        factors = np.where(first == third, settings.spike_frequency_factor, 1)
        weights["frequency"] = factors * settings.frequencies(num_rows, sample.y.task)
        weights["phase"] = generator.uniform(0, 2 * np.pi, shape)
        weights["cosine_kernel"] = uniform((count, units), num_features + count)
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    weights |= input_weights(scaling, sample, "frequency" in sizes, "float32")
    return weights | ({"numeric": numeric} if count else {})


def with_all_cosines(weights: Arrays, sizes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Pad the weights of a network's cosine features with zeros, to cover binary columns too."""
    full = {name: value for name, value in weights.items() if name != "numeric"}
    for name in sizes.keys() & {"frequency", "phase", "cosine_kernel"}:
        full[name] = np.zeros(sizes[name], np.float32)
        if "numeric" in weights:
            by_column = full[name].reshape(len(weights["gain"]), -1)
            by_column[weights["numeric"]] = weights[name].reshape(len(weights["numeric"]), -1)
    return full


def with_mapped_outputs(weights: Arrays, center: np.ndarray, axes: np.ndarray) -> Arrays:
    """Return the weights of a network whose outputs are `(outputs - center) @ axes`."""
    mapped, hidden_size = dict(weights), len(weights["hidden_bias"])
    mapped["output_kernel"] = weights["output_kernel"] @ axes
    for name in weights.keys() & {"input_kernel", "cosine_kernel", "input_bias"}:
        hidden, linear = np.split(weights[name], [hidden_size], axis=-1)
        linear = linear - center if name == "input_bias" else linear
        mapped[name] = np.concatenate([hidden, linear @ axes], axis=-1)
    return mapped


def as_principal_components(weights: Arrays, sample: Table) -> Arrays:
    """Return the weights of a network that outputs its scaled columns' principal components."""
    columns = _columns(backend.NUMPY, weights, sample.x)
    num_features, size = sample.x.shape[1], weights["output_kernel"].shape[1]
    axes = axes_by_products(columns, num_features, size)
    linear = {name: np.zeros_like(v) if name in TRAINED else v for name, v in weights.items()}
    linear["gain"] += 1
    linear["input_kernel"][:, -size:][:, : axes.shape[1]] = axes
    return linear


def _hidden_sums(weights: Arrays, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the pre-activations of the two hidden layers, each `(rows, hidden_size)`."""
    first = _first_layer(backend.NUMPY, weights, x, backend.matmul)[
        :, : len(weights["hidden_bias"])
    ]
    return first, (first * scipy.special.expit(first)) @ weights["hidden_kernel"] + weights[
        "hidden_bias"
    ]


def _silu_slope(sums: np.ndarray) -> np.ndarray:
    gate = scipy.special.expit(sums)
    return gate * (1 + sums * (1 - gate))


def last_features(weights: Arrays, x: Any) -> np.ndarray:
    """Return a network's last hidden activations, and any cosine features with their columns.

    The outputs are linear in these, and `with_added_outputs` adds to that map.
    """
    second = _hidden_sums(weights, x)[1]
    features = [second * scipy.special.expit(second)]
    if "frequency" in weights:
        columns = _columns(backend.NUMPY, weights, x)
        features += [columns * weights["gain"], _cosines(backend.NUMPY, weights, columns)]
    return np.hstack(features)


def with_added_outputs(weights: Arrays, kernel: np.ndarray, bias: np.ndarray) -> Arrays:
    """Return the weights of a network with `last_features @ kernel + bias` added to its outputs."""
    added, hidden_size = dict(weights), len(weights["hidden_bias"])
    of_hidden, of_columns, of_cosines = np.split(
        kernel, [hidden_size, hidden_size + len(weights["gain"])]
    )
    added["output_kernel"] = weights["output_kernel"] + of_hidden
    added["input_bias"] = weights["input_bias"] + np.pad(bias, (hidden_size, 0))
    if "frequency" in weights:
        for name, part in (("input_kernel", of_columns), ("cosine_kernel", of_cosines)):
            added[name] = weights[name] + np.pad(part, [(0, 0), (hidden_size, 0)])
    return added


def gradients(weights: Arrays, x: Any, directions: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Return the input gradients of a network's outputs along `directions`, per column std."""
    ops = backend.NUMPY
    first_slopes, second_slopes = map(_silu_slope, _hidden_sums(weights, x))
    by_second = directions @ weights["output_kernel"].T * second_slopes
    by_sums = np.hstack([by_second @ weights["hidden_kernel"].T * first_slopes, directions])
    by_column = by_sums @ weights["input_kernel"].T
    if "frequency" in weights:
        angles = _columns(ops, weights, x)[..., None] * weights["frequency"] + weights["phase"]
        by_cosine = (by_sums @ weights["cosine_kernel"].T).reshape(angles.shape)
        by_column -= (by_cosine * np.sin(angles) * weights["frequency"]).sum(axis=-1)
    return by_column * _deviations(weights, spreads)


def _deviations(weights: Arrays, spreads: np.ndarray) -> np.ndarray:
    """Convert raw columns' standard deviations to the units of a network's scaled inputs."""
    squashed = _squashed(backend.NUMPY, spreads / weights["scale"])
    return squashed * weights["gain"] * weights["varies"]


def column_effects(weights: Arrays, sample: Table, spreads: np.ndarray) -> np.ndarray:
    """Return the RMS change of a network's outputs per standard deviation of each input column.

    Each feature of a column adds its variance times its mean squared gradient. `spreads` holds the
    standard deviations of the raw columns.
    """
    ops = backend.NUMPY
    first_slopes, second_slopes = map(_silu_slope, _hidden_sums(weights, sample.x))
    shares, moments = sample.weights / sample.weights.sum(), 0.0
    for output, kernel in zip(
        np.eye(weights["output_kernel"].shape[1]), weights["output_kernel"].T, strict=True
    ):
        by_unit = (second_slopes * kernel) @ weights["hidden_kernel"].T * first_slopes
        gradients = np.hstack([by_unit, np.tile(output, (len(sample), 1))])
        moments = moments + (gradients.T * shares) @ gradients

    def mean_square_gradients(kernel: np.ndarray) -> np.ndarray:
        return ((kernel @ moments) * kernel).sum(axis=1)

    squares = _deviations(weights, spreads) ** 2 * mean_square_gradients(weights["input_kernel"])
    if "frequency" in weights:
        variances = _cosines(ops, weights, _columns(ops, weights, sample.x)).var(axis=0)
        of_cosines = variances * mean_square_gradients(weights["cosine_kernel"])
        squares += of_cosines.reshape(len(squares), -1).sum(axis=1) * weights["varies"]
    return np.sqrt(squares.clip(0))


def _quick_matmul(ops: Ops, a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices at the backend's default precision, which is enough for training."""
    return a @ b if isinstance(a, sparse.Standardized) else ops.matmul(a, b)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Network(keras.Model):
    """`DeepMetricLayer`'s embedding network as a Keras model of raw rows, which `fit` trains."""

    def __init__(self) -> None:
        super().__init__(name="deep_metric_network", dtype="float32", autocast=False)

    def start_from(self, weights: Arrays, dropout: float, seed: int) -> None:
        self._numeric = {name: weights[name].tolist() for name in weights.keys() & {"numeric"}}
        self._dropout = keras.layers.Dropout(
            dropout, seed=seed % 2**31, name="dropout", dtype="float32"
        )
        self._by_name = {}
        for name in sorted(weights.keys() - {"numeric"}):
            with backend.plain_variable_names():
                self._by_name[name] = self.add_weight(
                    weights[name].shape, "zeros", trainable=name in TRAINED, name=name
                )
        self.assign(weights)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {}

    def get_build_config(self) -> dict[str, Any]:
        shapes = {name: tuple(variable.shape) for name, variable in self._by_name.items()}
        return {"shapes": shapes, "dropout": self._dropout.rate, **self._numeric}

    def build_from_config(self, config: dict[str, Any]) -> None:
        weights = {name: np.zeros(shape, np.float32) for name, shape in config["shapes"].items()}
        weights |= {name: np.array(config[name]) for name in config.keys() & {"numeric"}}
        self.start_from(weights, config["dropout"], seed=0)

    def assign(self, weights: Arrays) -> None:
        for name, variable in self._by_name.items():
            variable.assign(weights[name])

    def arrays(self) -> Arrays:
        numeric = {name: np.array(places) for name, places in self._numeric.items()}
        return {name: variable.numpy() for name, variable in self._by_name.items()} | numeric

    @backend.without_autograph
    def call(self, x: Tensor, training: bool = False) -> Tensor:
        weights = {name: keras.ops.convert_to_tensor(v) for name, v in self._by_name.items()}
        weights |= {name: np.array(places, np.int32) for name, places in self._numeric.items()}
        return embed(
            keras.ops, weights, x, _quick_matmul, lambda z: self._dropout(z, training=training)
        )

    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return for_workers_to_average(super().compute_metrics(*args, **kwargs))
