"""Real PyTorch modules, directly and through the ONNX files that PyTorch exports."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import tagi_cy as tg
from tagi_cy.layers._base import walk

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.register_buffer("centre", torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, x):
        h = torch.sin(3 * self.first((x - self.centre) / 2))
        h = h + functional.dropout(self.block(h).tanh(), 0.5, self.training)
        return (1 - self.last(h) * 4).squeeze(-1)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.BatchNorm2d(2), nn.Conv2d(2, 4, (3, 2), padding=(1, 0)), nn.BatchNorm2d(4)),
            *(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        )
        self.branch = nn.Sequential(
            nn.Conv2d(4, 5, 3, 2, 1, bias=False), nn.SiLU(), nn.Conv2d(5, 5, 3, padding=1)
        )
        self.shortcut, self.last = nn.Conv2d(4, 5, 1, 2), nn.Linear(20, 3)

    def forward(self, x):
        x = self.stem(x)
        x = functional.avg_pool2d(self.branch(x) + self.shortcut(x), 2, 1, 1)
        x = functional.max_pool2d(x, 2, 1)
        return self.last(x.view(x.size(0), -1))


def every_activation():
    kinds = nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.Softplus, nn.Sigmoid, lambda: nn.LeakyReLU(0.25)
    layers = [layer for kind in kinds for layer in (nn.Linear(3, 3), nn.BatchNorm1d(3), kind())]
    return nn.Sequential(*layers, nn.Dropout(), nn.Identity(), nn.Linear(3, 2, bias=False))


MODULES = {
    "activations": (every_activation, (3,)),
    "functions": (Siren, (3,)),
    "images": (Images, (2, 8, 8)),
    "pooled": (
        lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        (1, 5, 6),
    ),
}


def build(name):
    torch.manual_seed(0)
    make, shape = MODULES[name]
    module, x = make(), 2 * torch.randn(20, *shape)
    for _ in range(40):
        module(x)  # which gives batch normalisation its running moments
    return module, x


def outputs(module, x):
    return module.eval()(x).detach().numpy().reshape(len(x), -1)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_predicts_the_same(name):
    module, x = build(name)
    net = tg.from_torch(module, x.shape[1:] if x.ndim > 2 else None)
    assert module.training
    assert_close(net.predict(x.numpy()).mean, outputs(module.double(), x.double()), 1e-11)


@pytest.mark.parametrize(
    "options",
    [{"dynamo": True}, {"dynamo": False}, {"dynamo": False, "opset_version": 13}],
    ids=str,
)
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.slow
def test_an_exported_module_predicts_the_same(name, options, tmp_path):
    pytest.importorskip("onnxscript")
    module, x = build(name)
    free = {} if options["dynamo"] else {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(module.eval(), (x[:2],), tmp_path / "net.onnx", **options, **free)
    assert_close(
        tg.from_onnx(tmp_path / "net.onnx").predict(x.numpy()).mean, outputs(module, x), 1e-4
    )


@pytest.mark.slow
def test_a_change_in_place_reaches_the_other_readers():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.branch = nn.Linear(3, 3), nn.Sequential(nn.ReLU(True), nn.Linear(3, 3))

        def forward(self, x):
            h = self.first(x)
            return self.branch(h) + h

    module, x = Skip().double(), torch.randn(9, 3).double()
    assert_close(tg.from_torch(module).predict(x.numpy()).mean, outputs(module, x), 1e-13)


@pytest.mark.slow
def test_a_module_propagates_as_samples_do():
    module = nn.Sequential(nn.Linear(3, 20), nn.Softplus(beta=3), nn.Linear(20, 2)).double()
    values = outputs(
        module, torch.tensor(tg.Inputs.gaussian(np.ones(3), np.eye(3)).sample(2**16, "sobol"))
    )
    assert_close(tg.from_torch(module).propagate(np.ones(3), std=1).cov[0], np.cov(values.T), 1e-3)


class Written(nn.Module):
    """A forward pass as a function of the module and its input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.a, self.b, self.fc_ = function, *(nn.Linear(4, 4) for _ in range(3))
        self.w = nn.Parameter(torch.randn(4, 4))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def through_an_alias(s, x):
    skip = h = s.a(x)
    h += s.b(torch.tanh(h))
    return torch.tanh(h) + skip


def through_a_view(s, x):
    h = s.a(x)
    h.view(-1, 2, 2).flatten(1)[:, 1:3].relu_()
    h[:, 0] *= -2
    return s.b(h)


def filled_in(s, x):
    out = x.new_zeros(len(x), 6)
    out[:, :2], out[:, 3:] = s.a(x)[:, 2:].exp(), x[:, [3, 0, 0]]
    return out


def dense_block(s, x):
    features = [x]
    for layer in s.block:
        features.append(torch.tanh(layer(torch.cat(features[::-1], 1))))
    return features[-1]


def written_rms(s, x):
    h = s.a(x)
    return s.w[0] * (h / (h.square().sum(-1, keepdim=True) / 4 + 1e-3).sqrt())


def replaced_forward():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    module[0].forward = lambda x: -module[1](functional.linear(x, module[0].weight.T))
    return module


def hooked():
    module = nn.Linear(4, 2)
    module.register_forward_hook(lambda _, x, y: 3 * y + x[0][:, :2])
    return module


WRITTEN = {
    "a name that ends in _": lambda s, x: x + s.fc_(x),
    "a parameter's shape": lambda s, x: s.a(x) / s.a.weight.shape[1],
    "an alias": through_an_alias,
    "in place through a view": through_a_view,
    "assignment": filled_in,
    "products": lambda s, x: -functional.linear(x @ s.w, s.w, s.w[0]) + (s.w @ x.T).T,
    "vectors": lambda s, x: x @ s.w[0] + torch.einsum("ni,i->n", x.cos(), s.w[1]) - x.sum(1),
    "written GELUs": lambda s, x: (
        0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))
        + x * (1 + torch.erf(x / 2**0.5))
    ),
    "a written swish and Mish": lambda s, x: (
        x * torch.sigmoid(1.702 * x) + x * torch.tanh(torch.log1p(torch.exp(x)))
    ),
    "a written normalisation": written_rms,
    "rectifiers": lambda s, x: s.a(x).clamp(-0.3, 0.5) + x.abs() + functional.celu(x, 2),
    "parts": lambda s, x: torch.stack(s.a(x).chunk(2, 1)[::-1], 2).flip(1).roll(1, 2).softmax(1),
}
OTHERS = {
    "a dense block": lambda: Written(
        dense_block, block=nn.ModuleList(nn.Linear(4 + 3 * k, 3) for k in range(14))
    ),
    "a replaced forward": replaced_forward,
    "a hook": hooked,
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    ),
    "new layers": lambda: nn.Sequential(
        *(nn.Linear(4, 6), nn.PReLU(6), nn.RMSNorm(6), nn.ELU(0.5), nn.LayerNorm(6), nn.SELU()),
        *(nn.GELU("tanh"), nn.PReLU(), nn.Mish(), nn.Softmax(1)),
    ),
    "windows": lambda: nn.Sequential(
        *(nn.Linear(4, 80), nn.Unflatten(1, (4, 4, 5)), nn.Upsample((7, 8), mode="bicubic")),
        nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2, padding_mode="reflect"),
        *(
            nn.GroupNorm(2, 6),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
        ),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.InstanceNorm2d(4, affine=True)),
        *(
            nn.PixelShuffle(2),
            nn.ConstantPad2d((1, 0, 0, 2), 0.5),
            nn.Linear(9, 3),
            nn.Flatten(1, 2),
        ),
        *(nn.MaxPool1d(2, 1), nn.ConvTranspose1d(10, 2, 2, dilation=2), nn.AdaptiveAvgPool1d(3)),
    ),
}


@pytest.mark.parametrize("name", [*WRITTEN, *OTHERS])
@pytest.mark.slow
def test_it_is_what_the_module_computes(name):
    torch.manual_seed(1)
    module = (OTHERS[name]() if name in OTHERS else Written(WRITTEN[name])).double()
    x = 2 * torch.randn(9, 4).double()
    net = tg.from_torch(module, (4,))
    assert_close(net.predict_mean(x.numpy()), outputs(module, x.clone()), 1e-10)
    assert len(list(walk(net.layers))) < 60


def fake_quantised():
    module = nn.Sequential(nn.Linear(4, 4)).train()
    module.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return torch.ao.quantization.prepare_qat(module)


REFUSED = {
    "draws random numbers": lambda s, x: functional.dropout(s.a(x)),
    "each row by itself": lambda s, x: (y := s.a(x)[:, :1]).squeeze() + y,
    "differs from the model": lambda s, x: s.a(x - x.mean(0)),
    "differs from the model.*rows together": lambda s, x: s.a(x) / len(x),
    "cannot follow": lambda s, x: s.a(x) if x.sum() > 0 else s.b(x),
    "multiply of two tensors": lambda s, x: s.a(x) * s.b(x),
    "the operator cumsum": lambda s, x: x.cumsum(1),
    "a cast to torch.int32": lambda s, x: x.int().float(),
    "anything but one tensor": lambda s, x: (x, s.a(x)),
    "in Softsign part": lambda s, x: s.part(s.a(x)),
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.slow
def test_what_would_be_another_network_is_refused(reason):
    with pytest.raises(ValueError, match=reason):
        tg.from_torch(Written(REFUSED[reason], part=nn.Softsign()), (4,))


@pytest.mark.slow
def test_quantisation_is_refused_and_a_global_hook_counts():
    with pytest.raises(ValueError, match=r"no layer|cannot follow"):
        tg.from_torch(fake_quantised(), (4,))
    module, x = nn.Linear(4, 2), torch.randn(5, 4)
    with nn.modules.module.register_module_forward_hook(
        lambda part, _, y: 2 * y if part is module else y
    ):
        assert_close(tg.from_torch(module).predict_mean(x.numpy()), outputs(module, x), 1e-6)


def test_the_module_and_the_generators_are_left_as_they_were():
    def forward(s, x):
        s.calls += 1
        s.log.append((torch.rand(1).ndim, np.random.rand()))  # noqa: NPY002
        return s.norm(s.a(x))

    def state():
        tensors = [*module.state_dict().values(), torch.get_rng_state()]
        generator = np.random.get_state()  # noqa: NPY002
        modes = [part.training for part in module.modules()]
        return pickle.dumps([[t.tolist() for t in tensors], modes, module.log, generator])

    module = Written(forward, norm=nn.BatchNorm1d(4), log=[])
    module.register_buffer("calls", torch.zeros(1))
    module.b.eval()
    before, weight = state(), module.a.weight
    tg.from_torch(module)
    assert state() == before and module.a.weight is weight and weight.requires_grad


PUBLIC = runpy.run_path(Path(__file__).parents[2] / "benchmarks/networks.py")
SURROGATES = PUBLIC["GUIDING"] | PUBLIC["HELD_OUT"]


@pytest.mark.parametrize("name", [name for name in SURROGATES if name != "Gated PINN"])
@pytest.mark.slow
def test_a_surrogate_comes_through_both_importers(name, tmp_path):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    make, shape = SURROGATES[name]
    module, x = make().eval(), torch.randn(5, *shape)
    torch.onnx.export(module, (x[:2],), tmp_path / "net.onnx", verbose=False)
    nets = [tg.from_torch(module, shape)]
    if name != "Two fidelities of modes":  # PyTorch exports its hstack as a loop over a sequence
        nets.append(tg.from_onnx(tmp_path / "net.onnx"))
    for net in nets:
        assert_close(net.predict_mean(x.numpy()), outputs(module, x), 1e-4)


def test_unsupported_settings_and_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="dilation"):
        tg.from_torch(nn.MaxPool2d(2, dilation=2), (1, 5, 5))
    with pytest.raises(ValueError, match="Pass input_shape"):
        tg.from_torch(nn.Conv2d(1, 1, 2))
    pytest.importorskip("onnx")
    (tmp_path / "net.onnx").write_text("no model")
    with pytest.raises(ValueError, match="not an ONNX file"):
        tg.from_onnx(tmp_path / "net.onnx")
