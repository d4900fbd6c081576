"""`Captured` on small functions, with results worked out by hand."""

import copy
import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import Captured, Loop
from rlkit.errors import RlkitWarning

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
X = np.float32([1, 2])
FACTOR = 1.0


def prepared(captured, function, parameters=None, **options):
    for parameter in parameters or ():
        parameter.grad = torch.full_like(parameter, 99)
    return captured.prepare(
        function, device=torch.device("cpu"), enabled=True, parameters=parameters, **options
    )


def test_new_values_and_new_tensors_need_no_new_graph_but_a_new_shape_does():
    captured, state = Captured("f"), SimpleNamespace(tensor=torch.ones(1), array=np.ones(1, np.float32))

    def function(x):
        return {"y": x * state.tensor.sum() + torch.from_numpy(state.array)}

    call = prepared(captured, function)
    assert call(X)["y"].tolist() == [2, 3]
    state.tensor += 1
    state.array += 10
    assert call(X[::-1])["y"].tolist() == [15, 13]
    state.tensor = torch.tensor([3.0])
    assert (prepared(captured, function)(X)["y"].tolist(), captured.graphs) == ([14, 17], 1)
    state.tensor = torch.ones(4)
    assert (prepared(captured, function)(X)["y"].tolist(), captured.graphs) == ([15, 19], 2)
    assert (prepared(captured, function)(X[:1])["y"].tolist(), captured.graphs) == ([15], 3)


@pytest.mark.parametrize("kind", [np.float32, torch.tensor])
def test_a_numpy_number_or_a_tensor_that_is_new_at_each_call_is_followed_by_one_graph(kind):
    captured, state = Captured("f"), State()
    for _ in range(2):
        call = prepared(captured, lambda x: x * state.tensor)
        for factor in (2.0, 2.0, 3.0, 4.0):
            state.tensor = kind(factor)
            assert call(X).tolist() == [factor, 2 * factor]
    assert captured.graphs == 1


def test_a_global_and_a_closure_count_from_the_next_preparation_and_old_graphs_are_kept(monkeypatch):
    def function(x):
        return FACTOR * x + offset

    captured, found = Captured("f"), []
    for factor, offset in [(1.0, 0), (2.0, 0), (2.0, 5), (1.0, 0)]:  # noqa: B007
        monkeypatch.setitem(globals(), "FACTOR", factor)
        found.append(prepared(captured, function)(X).tolist())
    assert (found, captured.graphs) == ([[1, 2], [2, 4], [7, 9], [1, 2]], 3)


def test_gradients_by_hand_with_a_tied_an_unused_and_a_foreign_weight():
    first, second, unused, foreign = (nn.Linear(1, 1, bias=False) for _ in range(4))
    second.weight = first.weight
    first.weight.data.fill_(3)
    foreign.weight.data.fill_(10)

    def function(x):
        loss = foreign(second(first(x[:, None]))).sum()
        return loss, loss

    call = prepared(captured := Captured("f"), function, [first.weight, unused.weight])
    assert [call(x).item() for x in (X, X, 2 * X)] == [270, 270, 540]
    assert (first.weight.grad, unused.weight.grad, foreign.weight.grad) == (10 * 2 * 3 * 6, 0, None)
    assert captured.graphs == 1


def test_small_constants_and_values_that_are_not_finite_survive():
    call = prepared(captured := Captured("f"), lambda x: ((x + 1e-9).log(), 1 - x * (1 - 2**-20), x.relu()))
    call(X)
    logarithm, gap, _ = call(np.float32([0, 1]))
    assert (logarithm[0], gap[1]) == (pytest.approx(math.log(1e-9)), 2**-20)
    np.testing.assert_array_equal(call(np.float32([np.nan, np.inf]))[2], [np.nan, np.inf])
    assert captured.graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x", "value", "slope"),
    [
        (lambda x: x.sigmoid().log(), -20, -20, 1),
        (lambda x: torch.logaddexp(x, 2 * x), 100, 200, 2),
        (lambda x: nn.functional.binary_cross_entropy_with_logits(x, torch.ones(1)), -100, 100, -1),
        (nn.functional.logsigmoid, -200, -200, 1),
        (nn.functional.softplus, 200, 200, 1),
        (nn.functional.silu, 0, 0, 0.5),
    ],
)
def test_values_far_from_those_that_the_graph_was_checked_on(function, x, value, slope):
    def loss(x):
        return (result := function(x + shift).sum()), result

    call = prepared(captured := Captured("f"), loss, [shift := torch.zeros(1, requires_grad=True)])
    call(X[:1])
    assert (call(np.float32([x])), shift.grad.item()) == pytest.approx((value, slope), rel=1e-5)
    assert captured.graphs == 1


@pytest.mark.parametrize(
    "pick", [nn.functional.embedding, lambda rows, table: table[rows]], ids=["table", "index"]
)
def test_threads_lose_nothing_of_the_gradient_of_a_row_that_is_picked_often(pick):
    table, ones = torch.zeros(2, 512, requires_grad=True), torch.ones(512, 16)

    def loss(rows):
        return (result := (pick(rows, table) @ ones).sum()), result

    call = prepared(captured := Captured("f"), loss, [table], threads=2)
    for _ in range(100):
        call(np.arange(4096) % 2)
        assert (table.grad == 2048 * 16).all()
    assert captured.graphs == 1


class State:
    def __init__(self):
        self.count, self.calls = 0, 0
        self.tensor, self.turned = torch.zeros(()), torch.arange(4.0).view(2, 2).t()


def counting(state, x):
    state.count += 1
    return x * state.count


def adding_in_place(state, x):
    return x * state.tensor.add_(1)


def adding_to_data(state, x):
    state.tensor.data.add_(1)
    return x * state.tensor


def branching(state, x):
    return x if x[0] < 2 else -x


def asserting(state, x):
    assert (x > 0).all()
    return x


OBSTACLES = [
    (counting, "side effects|Python object"),
    (adding_in_place, "in place"),
    (adding_to_data, "in place"),
    (branching, r"branching \(.*test_captured.py, line \d+"),
    (asserting, "branching"),
    (lambda state, x: x.mul_(2), "in place"),
    (lambda state, x: x + torch.rand(2), "random numbers"),
    (lambda state, x: x * np.random.default_rng(0).random(), "line"),
    (lambda state, x: x.lgamma(), "lgamma"),
    (lambda state, x: x @ state.turned, "not contiguous"),
    (lambda state, x: x * state.calls, "keeps changing"),
]


@pytest.mark.parametrize(("function", "reason"), OBSTACLES)
def test_what_cannot_be_captured_runs_eagerly_once_a_call_and_says_so_once(function, reason):
    def results(enabled):
        captured, state, found = Captured("The sum"), State(), []
        torch.manual_seed(0)
        for _ in range(2):
            call = captured.prepare(function, state, device=torch.device("cpu"), enabled=enabled)
            for step in range(3):
                state.calls += 1
                found.append(call(X + step).tolist())
        return found

    with pytest.warns(RlkitWarning, match=f"The sum runs eagerly.*({reason})") as notices:
        assert results(enabled=True) == results(enabled=False)
    assert len(notices) == 1


@pytest.mark.parametrize(
    ("register", "gradient"),
    [
        (lambda layer: layer.weight.register_hook(lambda grad: -grad), -3),
        (
            lambda layer: layer.weight.register_post_accumulate_grad_hook(
                lambda p: setattr(p, "grad", -p.grad)
            ),
            -3,
        ),
        (lambda _: nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[2]), 6),
    ],
    ids=["gradient", "after-the-gradient", "all-modules"],
)
def test_a_hook_that_comes_late_and_that_no_graph_holds_is_obeyed(register, gradient):
    captured, layer = Captured("f"), nn.Linear(1, 1)

    def function(x):
        return layer(x[:, None]).sum(), x

    prepared(captured, function, [layer.weight])(X)
    assert (layer.weight.grad, captured.graphs) == (3, 1)
    with register(layer), pytest.warns(RlkitWarning, match="hook"):
        prepared(captured, function, [layer.weight])(X)
    assert layer.weight.grad == gradient


@pytest.mark.slow
def test_a_value_that_keeps_changing_ends_capture():
    def scaled(factor):
        return prepared(captured, lambda x: x * factor)(X).tolist()

    captured = Captured("f")
    with pytest.warns(RlkitWarning, match="keeps changing. Keep that in a tensor") as notices:
        assert [scaled(factor) for factor in range(2, 12)] == [
            [factor, 2 * factor] for factor in range(2, 12)
        ]
    assert (len(notices), captured.graphs) == (1, 6)


def test_a_graph_that_differs_from_torch_is_not_used():
    with pytest.warns(RlkitWarning, match="other results"):
        assert prepared(Captured("f"), lambda x: x * (3 if torch.compiler.is_compiling() else 2))(X)[0] == 2


def test_the_functions_own_error_is_raised_plainly_and_with_no_notice():
    with pytest.raises(RuntimeError, match="must match the size"):
        prepared(captured := Captured("f"), lambda x: x + torch.ones(3))(X)
    assert captured.obstacle is None


def test_tracing_leaves_the_global_generators_and_a_copy_starts_with_no_graph():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        for each in (random.seed, np.random.seed, torch.manual_seed):
            each(0)

    seed()
    expected, _ = draws(), seed()
    prepared(captured := Captured("f"), lambda x: x + 1)(X)
    assert draws() == expected
    copies = captured, copy.deepcopy(captured), pickle.loads(pickle.dumps(captured))
    assert [each.graphs for each in copies] == [1, 0, 0]


def fibonacci_and_sums(weight, carry, rows):
    older, newer, _ = carry
    return [newer, older + newer, newer], [newer, weight * rows[0].sum(1)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_scan_carries_its_state_from_row_to_row_and_from_run_to_run(device):
    def placed(values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    weight, captured = placed([1]), Captured("It")
    inputs = [placed([[[1, 2]], [[3, 4]], [[5, 6]]]), placed([0, 0, 0])]
    loop = Loop([placed([0]), placed([1]), placed([9])], inputs, [placed([[0]] * 3), placed([[0]] * 3)])
    for numbers, sums in (([1, 1, 2], [3, 7, 11]), ([3, 5, 8], [6, 14, 22])):
        captured.scan(fibonacci_and_sums, weight, loop=loop)()
        assert [each.flatten().tolist() for each in loop.outputs] == [numbers, sums]
        weight.mul_(2)
    assert ([each.item() for each in loop.carry], captured.graphs) == ([8, 13, 8], 1)


def test_a_scan_that_cannot_be_captured_changes_nothing():
    def branching(carry, rows):
        return [carry[0] + (1 if rows[0] > 0 else 2)], [rows[0]]

    loop = Loop([torch.zeros(1)], [torch.ones(3)], [torch.zeros(3)])
    with pytest.warns(RlkitWarning, match="runs eagerly"):
        assert not Captured("It").scan(branching, loop=loop)
    assert not loop.carry[0].any()
    assert not loop.outputs[0].any()


def test_a_wrong_gradient_of_a_small_parameter_is_noticed():
    def loss(x):
        return (large * x).sum() + (small * (2 if torch.compiler.is_compiling() else 1)).sum(), {}

    large, small = (torch.ones(1, requires_grad=True) for _ in range(2))
    large.grad, small.grad = torch.zeros(1), torch.zeros(1)
    with pytest.warns(RlkitWarning, match="other results"):
        prepared(Captured("f"), loss, [large, small])(np.float32([100, 200]))
    assert (large.grad, small.grad) == (300, 1)
