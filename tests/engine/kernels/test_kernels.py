"""Each kernel against torch, and against itself in a batch of another size."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from abreast.engine.kernels import cpu, kernels_for
from abreast.engine.kernels.records import Activation, AttentionSpec, Norm
from abreast.engine.runners.batch import BatchShape, pack, unpack
from abreast.engine.runners.page_table import PageTable
from abreast.engine.scheduling.page_allocator import PAGE, pages_for
from abreast.engine.scheduling.plan import Piece, StepPlan
from abreast.engine.scheduling.sequence import Prompt, Sequence
from abreast.engine.startup.agreement import distance

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def kernels(device):
    torch.manual_seed(0)
    return kernels_for(torch.device(device))


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert distance(got, expected) < (1e-5 if got.dtype == torch.float32 else 0.01)


def assert_rows_stand_alone(run, x, counts=(1, 2, 3, 17, 33, 65, 130, 257)):
    whole = run(x)
    for count in counts:
        assert torch.equal(run(x[-count:].clone()), whole[-count:]), count


@both_dtypes
@pytest.mark.parametrize(("n", "k"), [(200, 1540), (1536, 2048), (4096, 256)])
def test_matmul(kernels, device, dtype, n, k):
    x, weight, bias, residual = (
        torch.randn(shape, device=device).to(dtype) for shape in ((600, k), (n, k), (n,), (600, n))
    )
    weight /= k**0.5
    if n == 200:  # as in most checkpoints; a CPU has another kernel for these
        weight = weight.bfloat16().to(dtype)
    product = functional.linear(x.float(), weight.float(), bias.float())
    gate, up = product.chunk(2, 1)
    plain, gated = kernels.Weight(weight, bias), kernels.Weight(weight, bias, Activation(1.0))
    assert_close(plain(x, residual), product + residual)
    assert_close(gated(x), functional.silu(gate) * up)
    assert_rows_stand_alone(plain, x)
    assert_rows_stand_alone(gated, x)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(("n", "k"), [(6, 64), (77, 203), (576, 1536)])
def test_matmul_with_and_without_bfloat16_instructions(monkeypatch, pairs, n, k):
    if pairs and not cpu.has_bfloat16():
        pytest.skip("this processor has none")
    monkeypatch.setattr(cpu.panels, "USES_PAIRS", pairs)
    x, weight = torch.randn(300, k).bfloat16(), torch.randn(n, k).bfloat16()
    for rows in (x, x.float()):  # some routers widen their input
        assert distance(cpu.Weight(weight)(rows), x.float() @ weight.float().T) < 0.003
    assert_rows_stand_alone(cpu.Weight(weight), x)


@both_dtypes
def test_results_that_torch_may_read_are_aligned_as_its_own(dtype):
    weight, norm = (
        cpu.Weight(torch.randn(48, 48).bfloat16()),
        Norm(torch.ones(48, dtype=dtype), 0.0, 0.0),
    )
    results = [
        result
        for x in (torch.randn(rows, 48).to(dtype) for rows in range(1, 40))
        for result in (weight(x), cpu.rms_norm(x, norm), cpu.activate(x, Activation(1.0)))
    ]
    assert {result.data_ptr() % 64 for result in results} == {0}


@both_dtypes
def test_norm_and_activation(kernels, device, dtype):
    x, weight = (
        4 * torch.randn(300, 203, device=device).to(dtype),
        torch.randn(203).to(device, dtype),
    )
    norm, gelu = Norm(weight, 1e-5, 1.0), Activation(1.5957691216, 0.0713548163)
    expected = functional.rms_norm(x.float(), [203], 1 + weight.float(), 1e-5)
    assert_close(kernels.rms_norm(x, norm), expected)
    assert_close(kernels.activate(x, gelu), functional.gelu(x.float(), approximate="tanh"))
    assert_rows_stand_alone(lambda rows: kernels.rms_norm(rows, norm), x)
    assert_rows_stand_alone(lambda rows: kernels.activate(rows, gelu), x)


def attend(kernels, cache, queries, start, end, split_context=0, decoding=False):
    sequence = Sequence(Prompt([0] * end), end + 1)
    sequence.slot = 0
    sequence.pages.extend(range(len(cache.keys) - 1, 0, -1))
    tile = kernels.tile_tokens(cache.spec.heads // cache.spec.kv_heads)
    plan, table = StepPlan([Piece(sequence, start, end, True)]), PageTable(1, 4096, queries.device)
    table.update(plan)
    packed = torch.from_numpy(pack(plan, end - start, tile, table, np.zeros(1, np.int32))[0])
    shape = BatchShape(end - start, 1, end - start, split_context, decoding)
    layout = unpack(packed.to(queries.device), shape, table, None).layout
    return kernels.attend(queries[start:end], cache, layout)


def plain_attention(queries, keys, values, spec):
    at = torch.arange(len(queries), device=queries.device)
    back = at[:, None] - at
    unseen = (back < 0) | (back >= (spec.window or len(at)))

    def of_head(head):  # one at a time, since the scores of all heads would take 250 MB
        scores = (queries[:, head].float() @ keys[:, head // 7].float().T).mul_(spec.scale)
        if spec.softcap:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        scores.masked_fill_(unseen, -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[head].expand(len(at), 1)], -1)
        return scores.softmax(-1)[:, : len(at)] @ values[:, head // 7].float()

    return torch.stack([of_head(head) for head in range(spec.heads)], 1)


@both_dtypes
@pytest.mark.parametrize(
    ("key_size", "value_size"),
    [(42, 24), (128, 128), pytest.param(512, 512, marks=pytest.mark.gpu)],
)
def test_attention(kernels, device, dtype, key_size, value_size):
    length, frills = 2100, key_size == 42
    extras = (1030, 2.0, torch.randn(14, device=device)) if frills else (0, 0.0, None)
    spec = AttentionSpec(14, 2, key_size, value_size, 0.2, *extras)
    queries, keys, values = (
        torch.randn(length, heads, size, device=device).to(dtype)
        for heads, size in ((14, key_size), (2, key_size), (2, value_size))
    )
    cache = kernels.new_cache(spec, pages_for(length) + 1, keys)
    at = torch.arange(length, device=device)
    for stored, new in ((cache.keys, keys), (cache.values, values)):
        stored.fill_(torch.nan)  # what lies past the end of a sequence must never be used
        stored[pages_for(length) - at // PAGE, :, at % PAGE] = new

    whole = attend(kernels, cache, queries, 0, length)
    assert_close(whole, plain_attention(queries, keys, values, spec))
    for start, end in [(0, 1), (7, 70), (1020, 1030), (2047, 2048), (2048, 2049), (2099, 2100)]:
        for split_context in (0, 4096):
            part = attend(kernels, cache, queries, start, end, split_context)
            assert torch.equal(part, whole[start:end]), (start, split_context)
    for at in range(0, length, 7 if device == "cuda" else 700):
        assert torch.equal(attend(kernels, cache, queries, at, at + 1, decoding=True)[0], whole[at])


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("size", [16, 64, 72])
def test_vision_attention(dtype, size):
    attend_within, lengths = kernels_for(torch.device("cuda")).attend_within, [130, 4, 256, 784, 60]
    qkv = torch.randn(sum(lengths), 3, 2, size, device="cuda").to(dtype)

    def run(qkv, lengths):
        bounds = torch.tensor([0, *lengths], device="cuda").cumsum(0, dtype=torch.int32)
        return attend_within(*qkv.unbind(1), bounds, size**-0.5)

    for image, got in zip(qkv.split(lengths), run(qkv, lengths).split(lengths), strict=True):
        expected = functional.scaled_dot_product_attention(*image.double().permute(1, 2, 0, 3))
        assert_close(got, expected.transpose(0, 1))
        assert torch.equal(got, run(image.clone(), [len(image)]))


def test_compiled_code_is_cached_until_any_file_changes(tmp_path):
    def result(number):
        (tmp_path / "callee.py").write_text(f"def number(): return {number}")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], text=True)

    shutil.copy(cpu.compiling.__file__, tmp_path)
    (tmp_path / "caller.py").write_text(
        "import callee, compiling\n"
        "number = compiling.function(callee.number)\n"
        "@compiling.function\n"
        "def double(): return 2 * number()\n"
        "print(double(), 'cached' if double.stats.cache_hits else 'compiled', end='')"
    )
    assert [result(1), result(1), result(2)] == ["2 compiled", "2 cached", "4 compiled"]
