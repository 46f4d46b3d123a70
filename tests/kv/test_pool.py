import pytest

from flagops.errors import CacheFullError
from flagops.kv.tables.pool import BlockPool


def test_a_block_is_free_once_its_last_holder_lets_go():
    pool = BlockPool(4)
    pool.hold(pool.spare(3, "test"))
    pool.hold([1])
    assert (pool.free, pool.is_shared(0), pool.is_shared(1)) == (1, False, True)
    assert pool.release([0, 1]) == [0]
    assert pool.spare(2, "test") == [0, 3] and pool.in_use() == [1, 2]


def test_a_left_block_is_not_handed_out_until_it_is_reclaimed():
    pool = BlockPool(2)
    pool.hold([0])
    pool.leave(0, 1)
    assert pool.spare(1, "test") == [1]
    assert pool.reclaim(0) and pool.spare(1, "test") == [0]


def test_a_full_pool_refuses_until_it_grows_and_a_copy_stays_apart():
    pool = BlockPool(1)
    pool.hold([0])
    copy, grown = pool.copy(), pool.resized(3, {0: 0})
    pool.release([0])
    assert grown.spare(2, "test") == [1, 2]
    with pytest.raises(CacheFullError, match=r"test: .*needs 1 free blocks, and 0 of 1"):
        copy.spare(1, "test")
