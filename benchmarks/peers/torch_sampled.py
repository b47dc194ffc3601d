"""The five sampled networks in PyTorch, with every pass, member and sample batched."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch._inductor import config
from torch.nn import functional

import tagi_cy as tg

# A pool of compilers would linger, and take a core from whatever is timed next.
config.compile_threads = 1


class Variational(nn.Module):
    """Both sub-layers in one product."""

    def __init__(self, layer: tg.VariationalLinear | tg.VariationalConv2d) -> None:
        super().__init__()
        n_in, n_out, *window = layer.geometry.settings().values()
        self.both = nn.Conv2d(n_in, 2 * n_out, *window) if window else nn.Linear(n_in, 2 * n_out)
        self.axis, self.activated = -3 if window else -1, bool(layer.settings()["mean_activation"])
        self.samples = 0  # if set, that many indices that all rows share
        with torch.no_grad():
            self.both.weight.copy_(
                torch.cat([torch.tensor(layer.weight), torch.tensor(layer.std_weight)])
            )
            self.both.bias.copy_(
                torch.cat([torch.tensor(layer.bias), torch.tensor(layer.std_bias)])
            )

    def forward(self, x: Tensor) -> Tensor:
        mean, std = self.both(x).chunk(2, self.axis)
        noise = (
            torch.randn(self.samples, 1, std.shape[-1]) if self.samples else torch.randn_like(std)
        )
        return torch.addcmul(mean.relu() if self.activated else mean, std, noise)


class Residual(nn.Module):
    def __init__(self, layer: tg.Residual) -> None:
        super().__init__()
        self.branch, self.shortcut = variational(layer.layers), variational(layer.shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def variational(layers: Sequence) -> nn.Sequential:
    """A twin of a VariationalNetwork's layers, with its starting weights."""
    twins = {
        tg.VariationalLinear: Variational,
        tg.VariationalConv2d: Variational,
        tg.Residual: Residual,
        tg.ReLU: lambda _: nn.ReLU(),
        tg.Flatten: lambda _: nn.Flatten(),
        tg.BatchNorm: lambda layer: nn.BatchNorm2d(layer.settings()["channels"]),
        tg.AvgPool2d: lambda layer: nn.AvgPool2d(**layer.settings()),
        tg.MaxPool2d: lambda layer: nn.MaxPool2d(**layer.settings()),
    }
    return nn.Sequential(*(twins[type(layer)](layer) for layer in layers))


class Dense(nn.Module):
    """A comparator. Each layer's weights and biases are copies, as in ours."""

    def __init__(self, method: str, widths: Sequence[int], copies: int) -> None:
        super().__init__()
        shapes = [shape for a, b in pairwise(widths) for shape in ((a, b), (1, b))]
        self.method, self.samples = method, 0
        self.copies = nn.ParameterList(
            torch.randn(copies, *shape) / math.sqrt(copies * max(shape)) for shape in shapes
        )
        self.prior = [copy.detach().flip(0) for copy in self.copies]
        self.known = torch.randn(copies, 1, widths[-1])  # for the priors' outputs, kept from before
        if method == "BayesByBackprop":
            for copy in self.copies:
                copy.data[1] = -4

    def run(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        for index in range(0, len(weights), 2):
            if index:
                x = x.relu()
            if index and self.method == "MCDropout":
                shape = (self.samples, 1, x.shape[-1]) if self.samples else x.shape
                x = x * (torch.rand(shape) > 0.05).mul(1 / 0.95)
            x = x @ weights[index] + weights[index + 1]
        return x

    def forward(self, x: Tensor) -> Tensor:
        if self.method == "MCDropout":
            return self.run(x, [copy[0] for copy in self.copies])
        if self.method == "BayesByBackprop":
            count = (self.samples,) if self.samples else ()
            noise = [torch.randn(*count, *copy.shape[1:]) for copy in self.copies]
            return self.run(
                x, [p[0] + p[1].exp() * e for p, e in zip(self.copies, noise, strict=True)]
            )
        own, prior = list(self.copies), self.prior
        if self.method == "Hypermodel":
            count = self.samples or 8
            z = torch.cat([torch.ones(count, 1), torch.randn(count, len(own[0]) - 1)], 1)
            own, prior = ([torch.tensordot(z, p, 1) for p in copies] for copies in (own, prior))
        if self.method == "Ensemble" and torch.is_grad_enabled():
            return self.run(x, own) + self.known
        return self.run(x, own) + self.run(x, prior)


def trainer(model: nn.Module, classifies: bool, compiled: bool) -> Callable[[Tensor, Tensor], None]:
    """One step of fused Adam. It leaves out the prior's cost and the targets' perturbation."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return (
            functional.cross_entropy(model(x), y) if classifies else (model(x) - y).square().mean()
        )

    function = torch.compile(loss, dynamic=False) if compiled else loss

    def step(x: Tensor, y: Tensor) -> None:
        optimiser.zero_grad()
        function(x, y).backward()
        optimiser.step()

    return step


def predictor(model: nn.Module, samples: int, compiled: bool) -> Callable[[Tensor], tuple]:
    for module in model.modules():
        module.samples = samples

    def moments(x: Tensor) -> tuple:
        return torch.var_mean(model(x), 0, correction=0)

    return torch.no_grad()(torch.compile(moments, dynamic=False) if compiled else moments)
