import pytest
import torch

from ragged_ops import functional as F
from ragged_ops.modules.rotary import RotaryRegistry

backends = pytest.mark.parametrize(
    "backend", [name for name in ("reference", "torch", "native") if not RotaryRegistry.backends[name].unavailable()]
)
ANGLES = torch.arange(20.0)[:, None] * torch.tensor([1, 0.3, 0.1, 0.01])
WIDTHS = {"half": ANGLES, "halves": ANGLES.repeat(1, 2), "neighbours": ANGLES.repeat_interleave(2, 1)}


def by_complex_numbers(x, positions, interleaved=False):
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * ANGLES[positions]).unsqueeze(-2)
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@backends
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("head_dim", [8, 16])
def test_tables_of_either_width(backend, width, interleaved, head_dim):
    torch.manual_seed(0)
    x, positions, angles = torch.randn(3, 2, head_dim), torch.tensor([19, 0, 4]), WIDTHS[width]
    options = {"rotary_dim": 8} if head_dim == 16 and width != "half" else {}
    got = F.rotary(x, angles.cos(), angles.sin(), positions, interleaved, backend=backend, **options)
    torch.testing.assert_close(got, by_complex_numbers(x, positions, interleaved))


@backends
@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("looked_up", [False, True])
def test_dense_input(backend, shape, inplace, heads_first, looked_up):
    torch.manual_seed(0)
    leaf, positions = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randint(20, shape)
    x = leaf.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else leaf * 1
    angles = ANGLES[positions] if looked_up else ANGLES
    got = F.rotary(x, angles.cos(), angles.sin(), None if looked_up else positions, inplace=inplace, backend=backend)
    expected = by_complex_numbers(leaf, positions)
    torch.testing.assert_close(got, expected)
    assert got is x if inplace else torch.equal(x, leaf)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaf, leaf) for y in (got, expected)))


@backends
@pytest.mark.parametrize("shape", [(0, 2, 8), (2, 0, 2, 8), (0, 3, 2, 8)])
def test_empty_input(backend, shape):
    positions = torch.zeros(shape[:-2], dtype=torch.int64)
    assert F.rotary(torch.ones(shape), ANGLES.cos(), ANGLES.sin(), positions, backend=backend).shape == shape


@backends
@pytest.mark.parametrize(
    ("angles", "head_dim", "positions", "message"),
    [
        (ANGLES, 8, [0, 20], "within the tables' rows; got 20"),
        (ANGLES, 8, [-1, 0], "within the tables' rows; got -1"),
        (ANGLES, 8, [0], "positions cover"),
        (ANGLES, 8, None, "the tables cover"),
        (ANGLES, 6, [0, 1], "do not fit"),
        (ANGLES, 4, [0, 1], "each value twice"),
        (WIDTHS["halves"], 16, [0, 1], "pass rotary_dim=8"),
        (ANGLES.clone().requires_grad_(), 8, [0, 1], "no gradient"),
    ],
)
def test_bad_tables(backend, angles, head_dim, positions, message):
    with pytest.raises(ValueError, match=message):
        F.rotary(torch.ones(2, 1, head_dim), angles.cos(), angles.sin(), positions, backend=backend)


@backends
def test_compiles(backend):
    torch.compiler.reset()
    x, positions = torch.randn(2, 3, 2, 8), torch.tensor([4, 0, 9])

    def twice(x, angles):
        half = F.rotary(x, ANGLES.cos(), ANGLES.sin(), positions, backend=backend)
        return F.rotary(half, angles.cos(), angles.sin(), positions, inplace=True, backend=backend)

    got = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")(x, WIDTHS["halves"])
    torch.testing.assert_close(got, by_complex_numbers(x, 2 * positions))


def test_full_width_partial_tables_are_noticed_when_the_last_rows_are_padding():
    angles = torch.tensor([0.0, 1, 2, 0, 0])[:, None] * torch.tensor([1, 0.1, 0.01, 0.001]).repeat(2)
    with pytest.raises(ValueError, match="pass rotary_dim=8"):
        F.rotary(torch.ones(5, 1, 16), angles.cos(), angles.sin())
