"""The image networks of the variational network's paper, for any of the six methods."""

from typing import Any

from tagi_cy._utils.validation import one_of
from tagi_cy.layers import (
    AvgPool2d,
    BatchNorm,
    Conv2d,
    Flatten,
    Layer,
    Linear,
    ReLU,
    Residual,
    VariationalConv2d,
    VariationalLinear,
)
from tagi_cy.layers._base import shape_after

MNIST, CIFAR = (1, 28, 28), (3, 32, 32)
# Each convolution's channels, kernel size, stride and padding.
CONVOLUTIONS = {
    "mnist-micro": [(8, 9, 1, 0), (16, 9, 2, 0), (4, 4, 1, 0)],
    "mnist-mini": [(32, 9, 1, 0), (32, 9, 2, 0), (16, 4, 1, 0)],
    "mnist-base": [(256, 9, 1, 0), (256, 9, 2, 0), (16, 4, 1, 0)],
    "cifar-base": [(32 << k // 2, 3, 1 + k % 2, 1) for k in range(6)],
}
INPUT_SHAPES = {
    name: MNIST if name.startswith("mnist") else CIFAR
    for name in ("mnist-mlp", *CONVOLUTIONS, "cifar-resnet18")
}


def _weighted(variational: bool, *sizes: Any, activated: bool = False) -> list[Layer]:
    """A dense layer, of two sizes, or a convolution."""
    if variational:
        kind = VariationalLinear if len(sizes) == 2 else VariationalConv2d
        return [kind(*sizes, mean_activation=ReLU() if activated else None)]
    return [Linear(*sizes) if len(sizes) == 2 else Conv2d(*sizes), *[ReLU()] * activated]


def _resnet18(variational: bool) -> list[Layer]:
    def normalised(n_in: int, n_out: int, size: int, stride: int) -> list[Layer]:
        return [*_weighted(variational, n_in, n_out, size, stride, size // 2), BatchNorm(n_out)]

    layers, n_in = [*normalised(3, 64, 3, 1), ReLU()], 64
    for n_out in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = n_out // n_in
        branch = [*normalised(n_in, n_out, 3, stride), ReLU(), *normalised(n_out, n_out, 3, 1)]
        layers += [Residual(branch, normalised(n_in, n_out, 1, 2) if stride > 1 else ()), ReLU()]
        n_in = n_out
    return [*layers, AvgPool2d(4)]


def image_layers(name: str, *, variational: bool = False, classes: int = 10) -> list[Layer]:
    """The layers of one of the variational paper's networks.

    Parameters
    ----------
    name : str
        A key of ``INPUT_SHAPES``, which has the shape that the network takes.
    variational : bool, default False
        Whether the layers are for a `VariationalNetwork`.
    classes : int, default 10
        The number of outputs.

    Returns
    -------
    list of Layer

    Examples
    --------
    >>> layers = tg.architectures.image_layers("mnist-micro")
    >>> tg.Network(layers, input_shape=tg.architectures.INPUT_SHAPES["mnist-micro"]).n_outputs
    10
    """
    one_of(name, "name", INPUT_SHAPES)
    layers, shape = _resnet18(variational) if name == "cifar-resnet18" else [], INPUT_SHAPES[name]
    for sizes in CONVOLUTIONS.get(name, ()):
        layers += _weighted(variational, shape_after(layers, shape)[0], *sizes, activated=True)
    layers.append(Flatten())
    for width in (50, 50) if name == "mnist-mlp" else ():
        layers += _weighted(variational, shape_after(layers, shape)[0], width, activated=True)
    return layers + _weighted(variational, shape_after(layers, shape)[0], classes)
