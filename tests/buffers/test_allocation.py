import copy
import gc
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import torch

from rlkit import NotEnoughMemoryError, SerialSampler, UsageError, allocate
from rlkit.buffers import leaves
from tests.toys import run, script, wait_until

EXAMPLE = {"image": np.zeros((2, 3), np.uint8), "pair": (np.float32(0), {"flag": False}), "none": np.zeros(0)}


@pytest.mark.parametrize("shared", [False, True])
def test_a_tree_slices_and_assigns_as_one_array(shared, both_platforms):
    rng = np.random.default_rng(0)
    tree, plain = allocate(EXAMPLE, (5, 4), shared=shared), np.zeros((5, 4))
    assert (tree.image.shape, tree.image.dtype, tree["pair"]["0"].dtype) == (
        (5, 4, 2, 3),
        np.uint8,
        np.float32,
    )
    indices = [2, -1, np.s_[1:3], np.s_[:, 2], np.s_[::2, 1:], [0, 3], ([1, 4], [2, 0]), plain == 0]
    for choice in rng.integers(len(indices), size=50):
        index, value = indices[choice], int(rng.integers(200))
        plain[index] = value
        tree[index] = {"image": value, "pair": (value, {"flag": value % 2}), "none": 0}
        tree[0], plain[0] = tree[4], plain[4]
        np.testing.assert_array_equal(tree[index].image[..., 1, 2], plain[index])
        np.testing.assert_array_equal(tree.pair["0"], plain)
        np.testing.assert_array_equal(tree.pair["1"].flag, plain % 2)


def test_torch_and_numpy_views_copy_nothing():
    tree = allocate(EXAMPLE, (3, 2))
    tensors = tree[1:].torch()
    tensors.image[0, 1] = 7
    tensors.numpy().pair["0"][1] = 2
    assert isinstance(tensors.image, torch.Tensor)
    assert tree.image[1, 1].min() == 7
    assert tree.pair["0"].tolist() == [[0, 0], [0, 0], [2, 2]]


def test_assigning_other_fields_is_refused():
    with pytest.raises(KeyError, match="imgae"):
        allocate({"image": 0}, (2,))[0] = {"imgae": 1}


def test_an_example_that_is_no_number_is_named():
    with pytest.raises(UsageError, match=r"info\.name"):
        allocate({"info": {"name": "text"}}, (2,))


def fill(tree):
    tree[...] = 1


def test_another_process_writes_into_a_shared_slice(both_platforms):
    tree = allocate(EXAMPLE, (3, 2), shared=True)
    process = multiprocessing.get_context("spawn").Process(target=fill, args=(tree[1:, 1],))
    process.start()
    process.join()
    assert tree.pair["0"].tolist() == [[0, 0], [0, 1], [0, 1]]


def test_copies_of_a_shared_tree_are_private():
    tree = allocate(EXAMPLE, (3,), shared=True)
    fill(copy.deepcopy(tree))
    fill(pickle.loads(pickle.dumps(tree)))
    assert not any(leaf.any() for leaf in leaves(tree))


def test_shared_memory_lives_exactly_as_long_as_its_views(both_platforms):
    allocate(0, (1,), shared=True)  # starts multiprocessing's resource tracker
    gc.collect()
    descriptors, names = psutil.Process().num_fds(), set(os.listdir("/dev/shm"))
    view = allocate(EXAMPLE, (1000,), shared=True).image[5:]
    view[:] = 3
    assert view.min() == 3
    assert psutil.Process().num_fds() > descriptors
    del view
    assert psutil.Process().num_fds() <= descriptors
    # Tests in other processes may hold names for a while.
    assert wait_until(lambda: set(os.listdir("/dev/shm")) <= names, 20)


def test_refusal_lists_fields_and_free_memory():
    with pytest.raises(MemoryError) as refusal:
        allocate({"frames": np.zeros(2**20, np.uint8), "reward": np.float32(0)}, (2**20, 2**8))
    assert refusal.type is NotEnoughMemoryError
    assert re.search(r"262,144.000 GiB +frames\n +1.000 GiB +reward\nFree:\n.* GiB +RAM", str(refusal.value))


def test_a_sampler_is_refused_before_its_envs_are_made():
    with pytest.raises(NotEnoughMemoryError, match=r"What would fit: n_envs=\d+, horizon=128\."):
        SerialSampler("Taxi-v4", n_envs=10**12)


def test_buffers_count_together_and_the_advice_fits(tmp_path):
    source = """
        import re, resource, psutil, numpy as np
        from rlkit import allocate
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
        row, before = np.zeros(2**20, np.uint8), psutil.Process().memory_info().rss
        first = allocate(row, (150,))
        assert psutil.Process().memory_info().rss - before > 140 * 2**20, "its pages are not taken"
        try:
            allocate(row, (150,))
        except MemoryError as error:
            print(len(allocate(row, (int(re.search(r"fit: the shape \\((\\d+)", str(error))[1]),))))
    """
    result = run(script(tmp_path, source), tmp_path)
    assert result.returncode == 0, result.stderr
    assert 50 < int(result.stdout) < 106


def test_a_64_mb_dev_shm_never_gives_sigbus(tmp_path):
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "sh", "-c", mount], check=False).returncode
    ):
        pytest.skip("needs a mount namespace")
    source = """
        import os, numpy as np
        from rlkit import allocate
        allocate(np.uint8(0), (2**27,), shared=True)[:] = 1
        os.environ["RLKIT_PORTABLE"] = "1"
        try:
            allocate(np.uint8(0), (2**27,), shared=True)[:] = 1
        except MemoryError as error:
            print(error)
    """
    result = run(
        ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh", *script(tmp_path, source)], tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "limited by shared memory" in result.stdout
