"""The loss of a batch of networks and its gradient, derived by hand.

Activations are laid out as (members, units, rows), so that every loop runs along the rows.
A single network has no members axis.
"""

from keras import ops

from keras_nntrf.backend import Tensor
from keras_nntrf.training.blocks import Blocks
from keras_nntrf.training.network import Network


def _transposed(a: Tensor) -> Tensor:
    return ops.swapaxes(a, -1, -2)


def _sum_units(a: Tensor) -> Tensor:
    # On the CPU, XLA multiplies by ones faster than it sums.
    if a.shape[-2] == 1:
        return a
    return ops.matmul(ops.ones((*a.shape[:-2], 1, a.shape[-2]), a.dtype), a)


def _output_loss(loss: str, z: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the weighted derivative with respect to the outputs `z`."""
    if loss == "squared":
        error = z - target
        return _sum_units(error * error), 2 * weight * error
    if loss == "logistic":
        sign = 1 - 2 * target
        margin = sign * z
        small = ops.exp(-ops.abs(z))
        wrong = ops.where(margin > 0, 1.0, small) / (1 + small)
        return ops.log(1 + small) + ops.maximum(margin, 0.0), sign * weight * wrong
    is_target = ops.cast(ops.arange(z.shape[-2], dtype=z.dtype)[:, None] == target, z.dtype)
    z = z - ops.max(z, axis=-2, keepdims=True)
    odds = ops.exp(z)
    total = _sum_units(odds)
    losses = ops.log(total) - _sum_units(z * is_target)
    return losses, odds * (weight / total) - is_target * weight


def _block(
    network: Network, layers: list[Tensor], x: Tensor, target: Tensor, weight: Tensor
) -> list[Tensor]:
    """Each row's loss and each layer's gradient on one block of rows."""
    members, rows = layers[0].shape[:-2], x.shape[1]
    # All members read the same inputs, so their first layers are one matrix.
    z = ops.matmul(ops.reshape(layers[0], (-1, x.shape[0])), x)
    z = ops.reshape(z, (*members, -1, rows))
    hidden = []
    for index, layer in enumerate(layers[1:]):
        hidden.append(z if index in network.linear else 1 / (1 + ops.exp(-z)))
        z = ops.matmul(layer[..., :-1], hidden[-1]) + layer[..., -1:]
    losses, delta = _output_loss(network.loss, z, target, weight)

    gradients = []
    for index, h in reversed(list(enumerate(hidden))):
        for_bias = ops.matmul(delta, ops.ones((*members, rows, 1), x.dtype))
        gradients.append(ops.concatenate([ops.matmul(delta, _transposed(h)), for_bias], axis=-1))
        delta = ops.matmul(_transposed(layers[index + 1][..., :-1]), delta)
        if index not in network.linear:
            delta = delta * h * (1 - h)
    first = ops.matmul(ops.reshape(delta, (-1, rows)), ops.transpose(x))
    gradients.append(ops.reshape(first, layers[0].shape))
    return [losses * weight, *reversed(gradients)]


def _sums(network: Network, blocks: Blocks, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The losses summed for each position of a block, and the gradient."""
    members = parameters.shape[:-1]
    layers = [
        ops.reshape(parameters[..., start:end], (*members, *shape))
        for (start, end), shape in zip(network.bounds, network.shapes, strict=True)
    ]

    def add_block(index: Tensor, totals: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        parts = _block(network, layers, blocks.x[index], blocks.y[index], blocks.weights[index])
        return index + 1, [total + part for total, part in zip(totals, parts, strict=True)]

    # Summing each position of a block apart keeps float32's error small over many blocks.
    losses = ops.zeros((*members, *blocks.weights.shape[1:]), parameters.dtype)
    _, (losses, *gradients) = ops.while_loop(
        lambda index, _: index < blocks.used,
        add_block,
        (ops.zeros((), "int32"), [losses, *map(ops.zeros_like, layers)]),
    )
    gradient = ops.concatenate([ops.reshape(part, (*members, -1)) for part in gradients], axis=-1)
    return losses[..., 0, :], gradient


def data_terms(network: Network, blocks: Blocks, parameters: Tensor) -> Tensor:
    """The loss followed by its gradient, without decay: what adds up over chunks of rows."""
    losses, gradient = _sums(network, blocks, parameters)
    return ops.concatenate([ops.sum(losses, axis=-1, keepdims=True), gradient], axis=-1)


def loss_and_gradient(
    network: Network, blocks: Blocks, parameters: Tensor, mask: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss summed over weighted rows plus `decay · Σw²`. Masked parameters get no gradient."""
    losses, gradient = _sums(network, blocks, parameters)
    penalty = decay[..., None] * parameters
    terms = ops.concatenate([losses, penalty * parameters], axis=-1)
    return ops.sum(terms, axis=-1), (gradient + 2 * penalty) * mask
