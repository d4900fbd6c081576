"""Dense layers on the kernel, against torch in float64."""

import copy
import ctypes
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import Captured, dense_stage, onnx_engine, stages
from rlkit.capture.step import Kind, Step, host_lanes
from rlkit.capture.thread_pool import thread_pool

pytestmark = [
    pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning"),
    pytest.mark.skipif(not host_lanes(), reason="the kernel is not used on this CPU"),
]
LANES = pytest.mark.parametrize("lanes", [8, 16])
EXPECTED = {
    Kind.PLAIN: lambda z, y: z,
    Kind.TANH: lambda z, y: z.tanh(),
    Kind.RELU: lambda z, y: z.relu(),
    Kind.TANH_GRADIENT: torch.ops.aten.tanh_backward,
    Kind.RELU_GRADIENT: lambda z, y: z * (y > 0),
}


def run(step: Step, lanes):
    thread_pool(1, lanes).prepare([[step]], torch.empty(1, 1))()


def multiplied(lanes, a, b, kind, bias=None, y=None):
    """It also checks that nothing around the result is written."""
    around = torch.full((len(a) + 2, b.shape[1] + 2), 7.0)
    run(dense_stage._multiplying(a, b, around[1:-1, 1:-1], kind, bias, y), lanes)
    result = around[1:-1, 1:-1].clone()
    around[1:-1, 1:-1] = 7
    assert (around == 7).all()
    return result


@LANES
def test_products_and_transpositions_of_any_size(lanes):
    torch.manual_seed(0)
    for case, (m, k, n) in enumerate([(1, 1, 1), (4, 3, 64), *torch.randint(1, 150, (200, 3)).tolist()]):
        a = torch.randn(m, k) if case % 2 else torch.randn(k, m).T
        b, y, bias = torch.randn(k, n) / k**0.5, torch.randn(m, n).tanh(), torch.randn(n).expand(m, n)
        kind, has_bias = Kind(case % 5), case % 3 > 0
        expected = EXPECTED[kind](a.double() @ b.double() + has_bias * bias, y.double())
        found = multiplied(lanes, a, b, kind, bias if has_bias else None, y)
        torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-5)
        around = torch.zeros(n + 2, m + 2)
        run(dense_stage._transposing(y, around[1:-1, 1:-1]), lanes)
        assert torch.equal(around, nn.functional.pad(y.T, (1, 1, 1, 1)))


@LANES
def test_tanh_is_right_to_a_few_last_bits_and_never_passes_1(lanes):
    x = torch.cat([torch.logspace(-30, 30, 10_000), torch.linspace(-12, 12, 1_000_000)])[None]
    found = multiplied(lanes, torch.ones(1, 1), x, Kind.TANH)
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=4e-7, atol=0)
    assert found.abs().max() == 1
    assert (found[x.abs() > 10].abs() == 1).all()


@LANES
@pytest.mark.parametrize("kind", EXPECTED)
def test_nan_and_infinity_come_out_as_in_torch(lanes, kind):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0, -0.5])
    z, y = (each.reshape(1, -1).repeat(1, 3) for each in torch.meshgrid(odd, odd, indexing="ij"))
    found = multiplied(lanes, torch.ones(1, 1), z, kind, None, y)
    torch.testing.assert_close(found, EXPECTED[kind](z, y), equal_nan=True)


class Plain(nn.Module):
    """Two networks with odd widths, over an encoder that needs their gradient."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(5, 37), nn.LayerNorm(37))
        self.one = nn.Sequential(
            nn.Linear(37, 83), nn.Tanh(), nn.Linear(83, 70), nn.ReLU(True), nn.Linear(70, 3)
        )
        self.other = nn.Sequential(nn.Linear(37, 129, bias=False), nn.ReLU(), nn.Linear(129, 1), nn.Tanh())

    def forward(self, x):
        x = self.encoder(x)
        return self.one(x) * self.other(x)


class Tangled(nn.Module):
    """Tied, frozen and computed weights, rows in three dimensions, and values that are used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(5, 96), nn.Linear(96, 96), nn.Linear(96, 96)
        self.left, self.right = nn.Parameter(torch.randn(96, 40) / 9), nn.Parameter(torch.randn(40, 96) / 6)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        before = self.first(x)
        hidden = self.tied(self.frozen(self.tied(before.tanh()).relu_()).tanh_()).tanh().relu()
        hidden = (hidden @ (self.left @ self.right)).tanh() + before
        halves = (hidden @ self.left).view(-1, 20) @ self.right[:20]
        boxed = self.tied(hidden.view(2, -1, 96)).tanh().flatten(0, 1)
        return boxed @ (hidden.T @ boxed / len(x)) + halves.view(len(x), 2, 96).sum(1)


class Masked(nn.Module):
    """Masks before and after products, one of them over NaN, and the usual operations of a loss."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(5, 101), nn.Linear(101, 101), nn.Linear(101, 3)

    def forward(self, x):
        is_legal = x.repeat(1, 21)[:, :101] > -1
        hidden = torch.where(is_legal, self.first(x) + torch.where(is_legal, 0, torch.nan), 0.5)
        wide = torch.where(is_legal | (torch.arange(101) == 7), self.second(hidden), -1e20).softmax(1)
        log_p = self.third(torch.where(is_legal, wide, 0) + hidden).log_softmax(1)
        taken = log_p.gather(1, (x[:, :2] > 0).long()).sum(1, keepdim=True).clamp(min=-2)
        order = torch.arange(len(x)).flip(0) // 2
        return taken[:, 0].index_select(0, order) + (log_p.exp() * x[:, :1] / (3 + x[0, :3].abs())).sum(1)


def prepared(model, threads=1):
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in learning:
        parameter.grad = torch.full_like(parameter, 99)

    def loss(x):
        return (y := model(x)).square().mean(), y

    captured = Captured("f")

    def call(x):
        options = {"device": torch.device("cpu"), "parameters": learning, "threads": threads}
        y = captured.prepare(loss, enabled=True, **options)(x)
        return [torch.tensor(y), *(parameter.grad.clone() for parameter in learning)]

    return call


@pytest.fixture
def cuts(monkeypatch):
    """The stages of each graph that is built."""
    found = []
    monkeypatch.setattr(onnx_engine, "cut", lambda graph: found.append(stages.cut(graph)) or found[-1])
    return found


def operations(cut):
    return {node.op_type for stage in cut[0] if not isinstance(stage, list) for node in stage}


@pytest.mark.parametrize(("kind", "rows"), [(Plain, 130), (Plain, 777), (Tangled, 522), (Masked, 1101)])
def test_a_model_and_its_gradient_agree_with_torch_also_once_the_weights_have_moved(kind, rows, cuts):
    torch.manual_seed(0)
    call = prepared(model := kind(), threads=2)
    for _ in range(2):
        x, exact = torch.randn(rows, 5), copy.deepcopy(model).double()
        y = exact(x.double())
        gradients = torch.autograd.grad(y.square().mean(), [p for p in exact.parameters() if p.requires_grad])
        for found, expected in zip(call(x.numpy()), [y, *gradients], strict=True):
            assert (found - expected).norm() <= 1e-5 * expected.norm()
        for parameter in model.parameters():
            parameter.data = parameter.data * 1.1
    (cut,) = cuts
    kinds = {product.kind for stage in cut[0] if isinstance(stage, list) for product in stage}
    assert kinds == ({Kind.PLAIN, Kind.MASK} if kind is Masked else set(EXPECTED))
    assert kind is Tangled or not operations(cut) & {"Gemm", "MatMul", "Tanh", "Relu"}


@LANES
def test_a_mask_of_any_size_drops_even_nan(lanes):
    torch.manual_seed(0)
    for m, n in [(1, 1), (2, 16), *torch.randint(1, 50, (20, 2)).tolist()]:
        a, mask, fill = torch.randn(m, n).log(), torch.rand(m, n) < 0.5, torch.tensor(-torch.inf)
        around = torch.zeros(m + 2, n + 2)
        run(dense_stage._masking(a, mask, fill, around[1:-1, 1:-1]), lanes)
        expected = nn.functional.pad(torch.where(mask, a, fill), (1, 1, 1, 1))
        torch.testing.assert_close(around, expected, rtol=0, atol=0, equal_nan=True)


def test_any_threads_give_the_same_bits_also_with_callers_that_trace_and_run_at_once(cuts):
    torch.manual_seed(0)
    model, inputs = Plain(), np.random.default_rng(0).standard_normal((30, 1500, 5), np.float32)
    calls = [prepared(copy.deepcopy(model), threads) for threads in (1, 3, 3)]
    with ThreadPoolExecutor(3) as pool:
        alone, *shared = pool.map(lambda call: [call(x) for x in inputs], calls)
    assert thread_pool(3, host_lanes())._wakeups
    torch.testing.assert_close(shared, [alone, alone], rtol=0, atol=0)


def test_results_that_are_inputs_constants_or_repeated_pass_the_cuts(cuts):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), torch.randn(256, 64)

    def function(x):
        y = layer(x).tanh()
        return x, torch.ones(3), y, y, y.flatten(), y.T, layer(torch.ones(256, 64)), x.argmax(1)

    call = Captured("f").prepare(function, device=torch.device("cpu"), enabled=True, as_arrays=False)
    torch.testing.assert_close(call(x), function(x))
    assert "Gemm" not in operations(cuts[0])


def test_acting_on_a_few_rows_loads_no_llvm():
    program = """
import sys, numpy, torch
from rlkit.capture import Captured
layer, captured = torch.nn.Linear(256, 256), Captured("f")
call = captured.prepare(lambda x: layer(x).tanh(), device=torch.device("cpu"), enabled=True)
for rows in 8, 64:
    call(numpy.ones((rows, 256), "f"))
    print(captured.graphs, "llvmlite" in sys.modules)
"""
    assert printed_by(program).split() == ["1", "False", "2", "True"]


def printed_by(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(
    sys.platform != "linux" or ctypes.CDLL(None).prctl(66, 0, 0, 0, 0) < 0, reason="needs Linux 6.3"
)
def test_where_executable_memory_is_forbidden_onnxruntime_runs_the_whole_graph():
    program = """
import ctypes, warnings, torch
from rlkit.capture import Captured
assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0  # as systemd's MemoryDenyWriteExecute does
layer, captured = torch.nn.Linear(256, 256), Captured("f")
with warnings.catch_warnings(record=True) as notices:
    captured.prepare(lambda x: layer(x).tanh(), device=torch.device("cpu"), enabled=True)(torch.ones(64, 256))
print(captured.graphs, *(each.message for each in notices))
"""
    printed = printed_by(program)
    assert printed.startswith("1 Dense layers run on onnxruntime")
    assert "executable memory" in printed


def test_an_interrupted_binding_leaves_no_steps_that_point_to_old_weights(monkeypatch):
    torch.manual_seed(0)
    call, x = prepared(layer := nn.Linear(128, 128)), torch.randn(128, 128)
    call(x)
    layer.weight.data = layer.weight.data * 2

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(dense_stage, "_multiplying", interrupt)
        call(x)
    torch.testing.assert_close(call(x)[0], layer(x))


@pytest.mark.parametrize(
    "c", [torch.empty(3, 5), torch.empty(4, 5, dtype=torch.float16), torch.empty(5, 4).T], ids=range(3)
)
def test_a_step_refuses_a_tensor_that_the_kernel_would_misread(c):
    with pytest.raises(NotImplementedError, match=r"needs torch.float32 \(4, 5\)"):
        dense_stage._multiplying(torch.ones(4, 2), torch.ones(2, 5), c)


def many_tasks(pool, number):
    """A function that fills the result with 256 number^2, and the tensors that it needs."""
    a, c = torch.full((256, 256), number), torch.empty(32, 256, 256)
    tasks = [[dense_stage._multiplying(a, a, each)] for each in c]
    return pool.prepare(tasks, torch.empty(2, 1)), c, a


def test_workers_flush_denormals_when_the_caller_does():
    run, result, _ = many_tasks(thread_pool(2, host_lanes()), 2.0**-70)
    for flushes in (False, True, False):
        try:
            torch.set_flush_denormal(flushes)
            run()
        finally:
            torch.set_flush_denormal(False)
        assert (result.numpy() == (0 if flushes else 2.0**-132)).all()


@pytest.mark.skipif(os.name == "nt", reason="needs a timer's signal")
def test_ctrl_c_at_any_moment_leaves_a_pool_that_works_and_lets_python_exit():
    program = """
import signal, time, torch
from rlkit.capture import dense_stage, thread_pool
a, c, scratch = torch.ones(8, 8), torch.empty(2, 8, 8), torch.empty(2, 1)
run = thread_pool.thread_pool(2, 8).prepare([[dense_stage._multiplying(a, a, each)] for each in c], scratch)
run()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(4000):
    time.sleep(attempt % 2 / 1000)  # for the worker to fall asleep
    try:
        signal.setitimer(signal.ITIMER_REAL, (1 + attempt % 31) / 1e6)
        for _ in range(1000):
            run()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
c.zero_()
run()
print(c.unique().tolist())
"""
    assert printed_by(program).strip() == "[8.0]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_while_the_pool_was_in_use_can_use_it():
    run, result, _ = many_tasks(pool := thread_pool(2, host_lanes()), 1.0)
    run()
    result.numpy()[:] = 0

    def child():
        run()
        os._exit(int((result.numpy() != 256).any()))

    process = multiprocessing.get_context("fork").Process(target=child)
    with pool._lock:
        process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
