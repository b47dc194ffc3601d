"""Surrogate networks in the styles of public scientific code, each with the shape of its input.

`GUIDING` were at hand while the importers were written, and `HELD_OUT` came afterwards.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(widths: tuple[int, ...], activation: type) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Emulator(nn.Module):
    """Standardises its inputs, and predicts the logarithm of a spectrum."""

    targets = torch.exp

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp((6, 96, 96, 96, 12), nn.ELU)
        self.register_buffer("centre", torch.randn(6))
        self.register_buffer("spread", 0.5 + torch.rand(6))

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(self.net((x - self.centre) / self.spread) * 2 - 1)


class ResidualMlp(nn.Module):
    """Blocks that normalise first."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(10, 64), nn.Linear(64, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), *mlp((64, 128, 64), nn.GELU), nn.Dropout(0.1))
            for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        for block in self.blocks:
            h = h + block(h)
        return self.last(h)


class SkipMlp(nn.Module):
    """A signed distance, with weight normalisation and its input fed in again halfway."""

    def __init__(self) -> None:
        super().__init__()
        pairs = (8, 128), (128, 120), (128, 128), (128, 1)
        self.layers = nn.ModuleList(
            nn.utils.parametrizations.weight_norm(nn.Linear(*pair)) for pair in pairs
        )

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for k, layer in enumerate(self.layers):
            h = layer(torch.cat([h, x], 1) / math.sqrt(2) if k == 2 else h)
            h = functional.softplus(h, beta=10) if k < 3 else torch.tanh(h)
        return h


class FourierFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = torch.randn(3, 32) / 2
        self.net = mlp((64, 100, 100, 2), nn.Tanh)

    def forward(self, x: Tensor) -> Tensor:
        phases = 2 * math.pi * x @ self.frequencies
        return self.net(torch.cat([phases.sin(), phases.cos()], dim=-1))


class Siren(nn.Module):
    rate = 1e-4

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise((2, 128, 128, 128, 1)))
        nn.init.uniform_(self.layers[0].weight, -0.1, 0.1)
        for layer in self.layers[1:]:
            nn.init.uniform_(layer.weight, -((6 / 128) ** 0.5) / 30, (6 / 128) ** 0.5 / 30)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = torch.sin(30 * layer(x))
        return self.layers[-1](x)


class TwoHeads(nn.Module):
    """Mole fractions, and a positive temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp((9, 80, 80, 7), nn.Mish)

    def targets(self, waves: Tensor) -> Tensor:
        return torch.cat([(2 * waves[:, :6]).softmax(1), 1 + waves[:, 6:]], 1)

    def forward(self, x: Tensor) -> Tensor:
        out = self.net(x)
        return torch.cat([out[:, :6].softmax(1), functional.softplus(out[:, 6:])], 1)


class TransposedDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lift = nn.Linear(5, 32 * 4 * 4)
        self.body = nn.Sequential(
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.LeakyReLU(0.2)),
            *(nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.PReLU(8), nn.Conv2d(8, 1, 3, padding=1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(torch.relu(self.lift(x)).view(-1, 32, 4, 4))


def curve_decoder() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(4, 16 * 16), nn.SELU(), nn.Unflatten(1, (16, 16))),
        *(nn.Upsample(scale_factor=2), nn.Conv1d(16, 16, 5, padding="same"), nn.SELU()),
        *(nn.Upsample(scale_factor=2, mode="linear"), nn.Conv1d(16, 1, 3, padding=1), nn.Flatten()),
    )


def field_encoder() -> nn.Module:
    """From a field of permeabilities to two effective properties."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, padding_mode="circular"), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten()),
        *mlp((256, 32, 2), nn.ReLU),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.up = (
            nn.ModuleList(
                nn.Sequential(nn.Conv2d(*pair, 3, padding=1), nn.ReLU()) for pair in pairs
            )
            for pairs in ([(1, 8), (8, 16), (16, 32)], [(32, 16), (16, 8)])
        )
        self.grow = nn.ModuleList(nn.ConvTranspose2d(n, n // 2, 2, 2) for n in (32, 16))
        self.last = nn.Conv2d(8, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for k, block in enumerate(self.down):
            skips.append(x := block(functional.max_pool2d(x, 2) if k else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], dim=1))
        return self.last(x)


GUIDING = {
    "Emulator of a spectrum": (Emulator, (6,)),
    "Residual MLP": (ResidualMlp, (10,)),
    "Skip MLP": (SkipMlp, (8,)),
    "Fourier features": (FourierFeatures, (3,)),
    "SIREN": (Siren, (2,)),
    "Softmax and softplus heads": (TwoHeads, (9,)),
    "Transposed decoder": (TransposedDecoder, (5,)),
    "Decoder of a curve": (curve_decoder, (4,)),
    "Encoder of a field": (field_encoder, (1, 16, 16)),
    "U-Net": (UNet, (1, 16, 16)),
}


class DeepOnet(nn.Module):
    """A branch network, and a trunk that is evaluated on a fixed grid."""

    def __init__(self) -> None:
        super().__init__()
        self.branch, self.trunk = mlp((20, 64, 64, 24), nn.Tanh), mlp((1, 32, 24), nn.Tanh)
        self.register_buffer("grid", torch.linspace(-2, 2, 40)[:, None])
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("bp,gp->bg", self.branch(x), self.trunk(self.grid)) + self.bias


class RadianceField(nn.Module):
    """Positions at several octaves, and a direction that joins in late."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.density = mlp((21, 64, 64, 64), nn.ReLU), nn.Linear(64, 1)
        self.colour = mlp((66, 32, 3), nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        position, direction = torch.split(x, [3, 2], dim=-1)
        waves = [f(position * 2.0**k) for k in range(-1, 2) for f in (torch.sin, torch.cos)]
        h = self.body(torch.cat([position, *waves], -1))
        colour = torch.sigmoid(self.colour(torch.cat([h, direction], -1))) - 0.5
        return torch.cat([colour, self.density(h)], -1)


class GatedPinn(nn.Module):
    """Each layer mixes two encodings of the input."""

    def __init__(self) -> None:
        super().__init__()
        self.u, self.v, self.first = (nn.Linear(3, 50) for _ in range(3))
        self.second, self.last = nn.Linear(50, 50), nn.Linear(50, 1)

    def forward(self, x: Tensor) -> Tensor:
        u, v, h = self.u(x).tanh(), self.v(x).tanh(), x
        for layer in self.first, self.second:
            gate = layer(h).tanh()
            h = (1 - gate) * u + gate * v
        return self.last(h)


class AdaptivePinn(nn.Module):
    """Scales its box to ±1, learns each activation's slope, and has weights as bare parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = torch.tensor([-3.0, -2.0]), torch.tensor([3.0, 4.0])
        pairs = list(pairwise((2, 40, 40, 40, 40, 1)))
        self.weights = nn.ParameterList(torch.randn(*pair) / pair[0] ** 0.5 for pair in pairs)
        self.biases = nn.ParameterList(torch.zeros(1, pair[1]) for pair in pairs)
        self.slope = nn.Parameter(torch.tensor(0.1))

    def forward(self, x: Tensor) -> Tensor:
        h = 2.0 * (x - self.low) / (self.high - self.low) - 1.0
        for w, b in zip(self.weights[:-1], self.biases[:-1], strict=True):
            h = torch.tanh(10 * self.slope * torch.add(torch.matmul(h, w), b))
        return torch.addmm(self.biases[-1], h, self.weights[-1]).squeeze()


class TabularResnet(nn.Module):
    """With batch normalisation, spectral normalisation, and a last RMS normalisation."""

    def __init__(self) -> None:
        super().__init__()
        norm = nn.utils.parametrizations.spectral_norm
        self.first, self.last = nn.Linear(30, 96), nn.Sequential(nn.RMSNorm(96), nn.Linear(96, 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(96), norm(nn.Linear(96, 96)), nn.GELU("tanh"))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        for block in self.blocks:
            h = torch.add(h, block(h), alpha=0.5)
        return self.last(h)


class PodNetwork(nn.Module):
    """Two fidelities' coefficients of fixed modes: a linear correction, and one that is not."""

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = mlp((7, 48, 48, 8), nn.SiLU), mlp((15, 32, 8), nn.SiLU)
        self.linear = nn.Linear(15, 8)
        grid = torch.linspace(0, math.pi, 100)
        self.register_buffer("modes", torch.cos(torch.outer(torch.arange(8.0), grid)) / 2)

    def forward(self, x: Tensor) -> Tensor:
        both = torch.hstack((x, self.low(x)))
        return (self.linear(both) + self.high(both)).mm(self.modes)


class TemporalNetwork(nn.Module):
    """From a history of loads to a peak response, by causal convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.lift, self.last = nn.Conv1d(1, 12, 1), nn.Linear(12, 2)
        self.convolutions = nn.ModuleList(nn.Conv1d(12, 12, 2, dilation=d) for d in (1, 2, 4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x.unsqueeze(1))
        for layer in self.convolutions:
            h = h + functional.elu(layer(functional.pad(h, (layer.dilation[0], 0))))
        return self.last(h.mean(dim=2))


class ShuffleDecoder(nn.Module):
    """With the pixels' coordinates as extra channels, and group normalisation."""

    def __init__(self) -> None:
        super().__init__()
        self.lift = nn.Linear(6, 8 * 3 * 3)
        self.first, self.norm = nn.Conv2d(10, 16, 3, padding=1), nn.GroupNorm(4, 16)
        self.last = nn.Sequential(nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x).reshape(x.shape[0], 8, 3, 3)
        h = functional.interpolate(h, scale_factor=2, mode="bilinear", align_corners=True)
        grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 6)] * 2, indexing="ij"))
        h = torch.cat([h, grid.expand(x.shape[0], -1, -1, -1)], 1)
        return self.last(functional.silu(self.norm(self.first(h))))


class DenseEncoderDecoder(nn.Module):
    """From a field to a field, through a densely connected block."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Conv2d(1, 8, 4, 2, 1)
        self.block = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(True), nn.Conv2d(n, 4, 3, 1, 1, bias=False))
            for n in (8, 12, 16)
        )
        self.up = nn.ConvTranspose2d(20, 1, 3, 2, 1, output_padding=1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.down(x)
        for layer in self.block:
            h = torch.cat([h, layer(h)], 1)
        return self.up(functional.softplus(h))


class ConvNext(nn.Module):
    """A depthwise convolution, and dense layers on channels that have been moved last."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(2, 12, 2, 2), nn.Conv2d(12, 12, 3, 1, 1, groups=12)
        self.mix = nn.Sequential(nn.LayerNorm(12, eps=1e-6), *mlp((12, 48, 12), nn.GELU))
        self.gamma, self.last = nn.Parameter(torch.full((12,), 0.5)), nn.Linear(12 * 25, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        h = self.gamma * self.mix(self.depthwise(x).permute(0, 2, 3, 1))
        return self.last((x + h.permute(0, 3, 1, 2)).flatten(1))


HELD_OUT = {
    "DeepONet on a grid": (DeepOnet, (20,)),
    "Radiance field": (RadianceField, (5,)),
    "Gated PINN": (GatedPinn, (3,)),
    "Adaptive PINN": (AdaptivePinn, (2,)),
    "Tabular ResNet": (TabularResnet, (30,)),
    "Two fidelities of modes": (PodNetwork, (7,)),
    "Causal convolutions": (TemporalNetwork, (32,)),
    "Pixel-shuffle decoder": (ShuffleDecoder, (6,)),
    "Dense encoder and decoder": (DenseEncoderDecoder, (1, 10, 10)),
    "ConvNeXt block": (ConvNext, (2, 10, 10)),
}
