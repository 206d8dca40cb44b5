import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import treadle
from tests.helpers import next_draws
from treadle.core.seeds import RngStream, derive, preserved_generators, reseed


def test_a_seed_repeats_all_three_generators():
    first = next_draws()
    treadle.seed(1)
    assert all(a != b for a, b in zip(first, next_draws(), strict=True))
    treadle.seed(0)
    assert next_draws() == first


def test_a_model_starts_as_after_torchs_own_seed():
    ours = torch.rand(3)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(3), ours)


def test_torch_and_numpy_do_not_draw_the_same_bits():
    assert torch.randint(2**16, (4,)).tolist() != np.random.randint(2**16, size=4).tolist()


def test_seeds_that_differ_above_32_bits_differ():
    first = torch.rand(3)
    treadle.seed(2**32)
    assert not torch.equal(torch.rand(3), first)


def test_keys_whose_parts_have_the_same_sum_differ():
    keys = [(seed, stream, a, b) for seed in range(4) for stream in RngStream for a in range(4) for b in range(4)]
    assert len({derive(*key)[0] % 2**32 for key in keys}) == len(keys)


@pytest.mark.parametrize("pending_normal", [False, True])
def test_generators_are_preserved_down_to_a_pending_normal(pending_normal):
    def draws(interlude):
        treadle.seed(3)
        if pending_normal:
            np.random.randn(), random.gauss(0, 1)
        interlude()
        return next_draws()

    def nested():
        with preserved_generators():
            reseed(1, RngStream.LOAD)
            expected = next_draws()
            reseed(1, RngStream.LOAD)
            with preserved_generators():
                reseed(2, RngStream.LOAD)
                next_draws()
            assert next_draws() == expected

    assert draws(nested) == draws(lambda: None)


def test_two_loaders_in_two_threads_read_every_example():
    class Noisy:
        def __len__(self):
            return 500

        def __getitem__(self, index):
            return index, np.random.randn() + random.random()

    def indices(_):
        return [int(index) for index, _ in treadle.Loader(Noisy(), seed=0)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(indices, range(2))) == [list(range(500))] * 2
    finally:
        sys.setswitchinterval(interval)


def test_another_global_bit_generator_is_kept_and_does_not_change_a_keys_draws():
    expected = np.random.RandomState(derive(1, RngStream.LOAD)[2]).rand()
    usual, own = np.random.get_bit_generator(), np.random.PCG64(5)
    np.random.set_bit_generator(own)
    try:
        with preserved_generators():
            reseed(1, RngStream.LOAD)
            assert np.random.rand() == expected
        assert np.random.get_bit_generator() is own
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(5)).rand()
    finally:
        np.random.set_bit_generator(usual)


def test_deterministic_lasts_until_the_next_ordinary_seed():
    treadle.seed(0, deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    treadle.seed(0)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("seed", [-1, 1.5, "0", None, True, 2**64])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(treadle.ConfigError, match="seed"):
        treadle.seed(seed)
