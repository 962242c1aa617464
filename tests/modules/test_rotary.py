import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ragged_ops as ro
from ragged_ops.modules.rotary import RotaryRegistry

Batch = ro.RaggedBatch.from_lengths
BACKENDS = [name for name in ("reference", "torch", "native") if not RotaryRegistry.backends[name].unavailable()]
YARN = {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "original_max_position_embeddings": 4}
both = [False, True]


@pytest.fixture(params=BACKENDS)
def build(request):
    torch.manual_seed(0)
    return lambda head_dim=8, **fields: ro.build(ro.RotaryConfig(head_dim=head_dim, backend=request.param, **fields))


def reference(module):
    return ro.build(module.config.replace(backend="reference", inplace=False))


def rotated(module, values, position, dtype=torch.float32):
    x = torch.tensor([[values]], dtype=dtype)
    q, k = module(x, x, Batch([1], offsets=[position]))
    assert torch.equal(q, k)
    assert q.dtype == dtype
    return q.flatten().tolist()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [-1.984111, 1.959901, 2.462378, 4.019800]),
        ({"interleaved": True}, [-1.142640, 1.922076, 2.959851, 4.029800]),
        ({"rotary_dim": 2}, [-1.142640, 1.922076, 3, 4]),
    ],
)
@pytest.mark.parametrize("inplace", both)
def test_values(build, fields, expected, inplace):
    assert rotated(build(4, inplace=inplace, **fields), [1, 2, 3, 4], 1) == pytest.approx(expected, abs=1e-6)


def test_angles_survive_narrow_dtypes(build):
    expected = [0.819306, -0.573357]
    assert rotated(build(2).to(torch.bfloat16), [1, 0], 257) == pytest.approx(expected, abs=1e-6)
    with torch.autocast("cpu"):
        assert rotated(build(2), [1, 0], 257) == pytest.approx(expected, abs=1e-6)
    assert rotated(build(2), [1, 0], 257, torch.bfloat16) == torch.tensor(expected).bfloat16().tolist()
    assert rotated(build(4).to(torch.bfloat16), [0, 1, 0, 0], 25700)[1::2] == pytest.approx(expected, abs=1e-4)


def test_yarn_scales_the_result(build):
    assert rotated(build(2, scaling=YARN), [1, 0], 0) == pytest.approx([1.415888, 0])
    assert rotated(build(2, scaling=YARN | {"attention_factor": 1}), [1, 0], 0) == [1, 0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scaling": YARN | {"betafast": 1}}, "unknown field 'betafast'"),
        ({"scaling": {"rope_type": "ntk"}}, "linear"),
        ({"scaling": YARN | {"type": "linear"}}, "but rope_type"),
        ({"head_dim": 7}, "even"),
        ({"rotary_dim": 10}, "at most head_dim"),
        ({"mrope_section": [1, 1, 1]}, "sum to the 4 pairs"),
        ({"mrope_interleaved": True}, "needs mrope_section"),
        ({"scaling": DYNAMIC | {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}}, "each of the 4"),
    ],
)
def test_bad_configs(fields, message):
    with pytest.raises(ValueError, match=message):
        ro.RotaryConfig(**{"head_dim": 8} | fields)


def test_a_config_takes_the_older_key_and_round_trips():
    config = ro.RotaryConfig(head_dim=8, scaling={"type": "linear", "factor": 2}, mrope_section=[2, 2])
    assert config.scaling.rope_type == "linear"
    assert ro.RotaryConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [0, -1, 2]}, "negative; got -1"),
        ({"positions": [0.0, 1.0, 2.0]}, "integers"),
        ({"positions": [0, 1]}, r"positions must be \[3\]"),
        ({"positions": [[0, 1, 2]] * 3}, r"positions must be \[3\]"),
        ({"batch": None}, "a batch or positions"),
        ({"batch": Batch([4])}, "past the 3 rows"),
        ({"k": torch.zeros(2, 1, 8)}, "but k has 2"),
        ({"k": torch.zeros(3, 1, 6)}, r"k must be \[tokens, heads, 8\]"),
        ({"k": torch.zeros(3, 1, 8).half()}, "but k is torch.float16"),
    ],
)
def test_bad_calls(build, changes, message):
    with pytest.raises(ValueError, match=message):
        build()(**{"q": torch.zeros(3, 2, 8), "k": torch.zeros(3, 1, 8), "batch": Batch([3])} | changes)


def test_offsets_positions_and_padding(build):
    module, q, k = build(scaling=YARN), torch.randn(7, 3, 8), torch.randn(7, 1, 8)
    batch = ro.RaggedBatch([0, 2, 2, 5], offsets=[10, 7, 0])
    out = module(q, k, batch)
    assert torch.equal(out[0][5:], q[5:])
    assert torch.equal(out[0][:5], module(q[:5], k[:5], positions=[10, 11, 0, 1, 2])[0])
    assert torch.equal(out[1], module(q, k, batch, positions=[10, 11, 0, 1, 2, -1, -1])[1])


LAYOUTS = {
    "separate": lambda x: (x[:, :3].clone(), x[:, 3:4].clone()),
    "one projection": lambda x: (x[:, :3], x[:, 3:4]),
    "alternate heads": lambda x: (x[:, 0::2], x[:, 1::2]),
    "heads first": lambda x: (x.transpose(0, 1).contiguous().transpose(0, 1), x[:, :1] * 1),
    "strided values": lambda x: (x.mT.contiguous().mT, x[:, :1]),
    "overlapping": lambda x: (x[:, :3], x[:, 2:]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inplace", both)
@pytest.mark.parametrize("grad", both)
def test_layouts(build, layout, inplace, grad):
    module, batch = build(20, rotary_dim=18, inplace=inplace, scaling=YARN), Batch([4, 0, 2], offsets=[3, 0, 0])
    leaf = torch.randn(7, 5, 20, requires_grad=grad)
    tensors = LAYOUTS[layout](leaf * 1)
    before = [x.clone() for x in tensors]
    expected, got = reference(module)(*before, batch), module(*tensors, batch)
    torch.testing.assert_close(got, expected)
    assert all(map(torch.equal, tensors, got if inplace else before))
    if grad:
        upstream = [torch.randn_like(x) for x in got]
        gradient = torch.autograd.grad(expected, leaf, upstream, retain_graph=True)
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(got, leaf, upstream, retain_graph=True), gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("interleaved", both)
@pytest.mark.parametrize("inplace", both)
def test_every_width_is_rounded_once(build, dtype, interleaved, inplace):
    for pairs, tokens in [*((pairs, 5) for pairs in (1, 3, 4, 7, 8, 9, 15, 16, 17, 33)), (64, 700)]:
        module = build(2 * pairs + pairs % 3, rotary_dim=2 * pairs, interleaved=interleaved, inplace=inplace)
        q, k = torch.randn(tokens, 5, module.config.head_dim).to(dtype).split([3, 2], 1)
        batch = Batch([tokens], offsets=[100_000])
        expected = reference(module)(q.double(), k.double(), batch)
        got = [x.double() for x in module(q, k, batch)]
        torch.testing.assert_close(got, expected, atol=1e-6, rtol=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("inplace", both)
def test_second_derivatives(build, inplace):
    module, batch, x = build(inplace=inplace), Batch([3]), torch.randn(3, 2, 8, requires_grad=True)

    def second(module):
        q, k = module(x * 1, x * 2, batch)
        (first,) = torch.autograd.grad((q**3 + k).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(module), second(reference(module)), atol=1e-4, rtol=1e-5)


def test_in_place_respects_autograd(build):
    module, batch, leaf = build(inplace=True), Batch([3]), torch.ones(3, 1, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        module(leaf, leaf * 1, batch)
    assert (leaf == 1).all()

    saved = torch.randn(3, 1, 8)
    loss = (leaf * saved).sum()
    module(saved, saved.clone(), batch)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("inplace", both)
@pytest.mark.parametrize("rows", [0, 2])
def test_empty_batches(build, lengths, inplace, rows):
    x = torch.randn(rows, 2, 8, requires_grad=True)
    q, k = build(scaling=DYNAMIC, inplace=inplace)(x * 1, x[:, :0] * 1, Batch(lengths))
    assert torch.equal(q, x)
    assert torch.equal(torch.autograd.grad(q.sum() + k.sum(), x)[0], torch.ones_like(x))


def test_shared_tables_serve_only_their_own_config_and_die_with_the_batch(build):
    batch, x = Batch([3]), torch.randn(3, 1, 8)
    for base in (10, 100):
        with torch.inference_mode():
            build(base=base)(x, x, batch)
        q, _ = build(base=base)(x.clone().requires_grad_(), x, batch)
        q.sum().backward()
        assert torch.equal(q, build(base=base)(x, x, positions=[0, 1, 2])[0])
    alive = weakref.ref(batch)
    del batch
    gc.collect()
    assert alive() is None


def test_copies_and_checkpoints(build):
    with torch.device("meta"):
        module = build(scaling=YARN)
    batch, x = Batch([3]), torch.randn(3, 2, 8, requires_grad=True)
    expected = module(x, x, batch)[0]
    assert not module.state_dict()
    for other in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        got = checkpoint(other, x, x, Batch([3]), use_reentrant=False)[0]
        assert torch.equal(got, expected)
        assert torch.equal(*(torch.autograd.grad(y, x, x, retain_graph=True)[0] for y in (got, expected)))


@pytest.mark.parametrize(("inplace", "grad"), [(False, True), (True, True), (True, False)])
def test_compiles(build, inplace, grad):
    torch.compiler.reset()
    module, batch = build(rotary_dim=6, inplace=inplace, scaling=DYNAMIC), Batch([2, 6])
    x = torch.randn(9, 3, 8, requires_grad=grad)

    def layer(x):
        qkv = x * 2
        return qkv, *module(qkv[:, :2], qkv[:, 2:], batch)

    got, expected = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    torch.testing.assert_close(got, expected)
    if grad:
        torch.testing.assert_close(*(torch.autograd.grad(y, x, expected) for y in (got, expected)))


@pytest.mark.parametrize("op", ["rotate", "rotate_"])
def test_opcheck(op):
    tensors = [torch.randn(3, heads, 8, requires_grad=op == "rotate") for heads in (2, 1)]
    arguments = (tensors, torch.randn(3, 3), torch.randn(3, 3), False, False, BACKENDS[-1])
    assert set(torch.library.opcheck(getattr(torch.ops.ragged_ops, op).default, arguments).values()) == {"SUCCESS"}


def test_using_the_ops_loads_no_compiler():
    script = """
import sys, torch, ragged_ops as ro
x, batch = torch.ones(2, 1, 4, requires_grad=True), ro.RaggedBatch([0, 2])
for inplace in (False, True):
    q, k = ro.build(ro.RotaryConfig(head_dim=4, inplace=inplace))(x * 1, x * 1, batch)
    ro.functional.attention(q, k, x, batch).sum().backward()
assert not {"torch._dynamo", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("table", [torch.ones(2, 4), torch.ones(3, 5), torch.ones(3, 4).half()])
def test_the_op_refuses_tables_that_a_kernel_would_overrun(table):
    with pytest.raises(ValueError, match="tables"):
        torch.ops.ragged_ops.rotate([torch.ones(3, 1, 8)], table, table, False, False, BACKENDS[-1])


@pytest.mark.skipif("native" not in BACKENDS, reason="needs the native backend")
@pytest.mark.parametrize("scaling", [YARN, DYNAMIC])
@pytest.mark.parametrize("interleaved", both)
def test_native_is_batch_invariant(scaling, interleaved):
    torch.manual_seed(0)
    module = ro.build(ro.RotaryConfig(head_dim=54, scaling=scaling, interleaved=interleaved, batch_invariant=True))
    lengths, threads = [1, 701, 3, 950, 18] * 3, torch.get_num_threads()
    x = torch.randn(sum(lengths), 3, 54)
    alone = torch.cat([module(each, each, Batch([len(each)], offsets=[7]))[0] for each in x.split(lengths)])
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert torch.equal(module(x, x, Batch(lengths, offsets=[7] * len(lengths)))[0], alone)
    finally:
        torch.set_num_threads(threads)
