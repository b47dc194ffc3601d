"""Real PyTorch modules, directly and through the ONNX files that PyTorch exports."""

import numpy as np
import pytest
from support import assert_close

import tagi_cy as tg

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


def test_a_module_propagates_as_samples_do():
    module = nn.Sequential(nn.Linear(3, 20), nn.Softplus(beta=3), nn.Linear(20, 2)).double()
    values = outputs(
        module, torch.tensor(tg.Inputs.gaussian(np.ones(3), np.eye(3)).sample(2**16, "sobol"))
    )
    assert_close(tg.from_torch(module).propagate(np.ones(3), std=1).cov[0], np.cov(values.T), 1e-3)


@pytest.mark.parametrize(
    ("layer", "name", "operator"),
    [
        (nn.ELU(), "ELU", "Elu"),
        (nn.LayerNorm(4), "LayerNorm", "LayerNormalization"),
        (nn.Softmax(1), "Softmax", "Softmax"),
        (nn.GELU("tanh"), "approximate='tanh'", "approximate"),
    ],
)
def test_an_unsupported_layer_is_refused_by_name(layer, name, operator, tmp_path):
    module = nn.Sequential(nn.Linear(3, 4), layer, nn.Linear(4, 1))
    with pytest.raises(ValueError, match=name):
        tg.from_torch(module)
    pytest.importorskip("onnx")
    torch.onnx.export(module, (torch.ones(1, 3),), tmp_path / "net.onnx", dynamo=False)
    with pytest.raises(ValueError, match=operator):
        tg.from_onnx(tmp_path / "net.onnx")


def test_unsupported_settings_and_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="dilation"):
        tg.from_torch(nn.Conv2d(1, 1, 2, dilation=2), (1, 5, 5))
    with pytest.raises(ValueError, match="Pass input_shape"):
        tg.from_torch(nn.Conv2d(1, 1, 2))
    pytest.importorskip("onnx")
    (tmp_path / "net.onnx").write_text("no model")
    with pytest.raises(ValueError, match="not an ONNX file"):
        tg.from_onnx(tmp_path / "net.onnx")
