import numpy as np
import pytest
import torch

from rlkit.adapters.array_attributes import array_like


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("current", "value", "per_env", "has_entries", "expected"),
    [
        ([1.0, 2.0], 3, False, True, [3.0, 3.0]),
        ([1, 2], 0.5, False, True, [0.5, 0.5]),
        ([1, 2, 3], [7], False, False, [7]),
        ([[1, 2], [3, 4]], [5, 6], True, True, [[5, 5], [6, 6]]),
        ([[1, 2, 3], [4, 5, 6]], [7, 8, 9], False, True, [[7, 8, 9], [7, 8, 9]]),
        (np.array([1, 2], np.uint8), 300, False, True, [300, 300]),
        ([1, 2], np.array([3, 4])[::-1], False, True, [4, 3]),
    ],
)
def test_shapes_and_values(make, current, value, per_env, has_entries, expected):
    assert repr(array_like(make(current), value, per_env, has_entries).tolist()) == repr(expected)


def test_text_and_an_expanded_tensor():
    assert array_like(np.array(["a", "b"]), "long", False, True).tolist() == ["long", "long"]
    assert array_like(torch.ones(1).expand(2), [2, 3], True, True).tolist() == [2, 3]


def test_only_its_own_copy_is_written_in_place():
    shared = torch.ones(2)
    own = array_like(shared, 5, False, True)
    assert array_like(own, 6, False, True) is own
    assert (shared.tolist(), own.tolist()) == ([1, 1], [6, 6])
