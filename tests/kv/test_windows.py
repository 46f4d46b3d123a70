"""A sequence attends to its whole window after any change, or the change is refused."""

import copy
import random
from collections import Counter

import pytest
import torch
from kv_model import attention, books, fill, make
from safetensors.torch import load_file, save_file

from flagops.errors import UnsupportedError
from flagops.kv import Batch, SelfExtend, context_shift
from flagops.kv.files import headers

WINDOW = 6


def edits(draw, end):
    seq, to, (p0, p1) = draw.randrange(3), draw.randrange(3), sorted(draw.choices(range(end), k=2))
    delta, count = draw.randint(-6, 6), draw.randint(1, 14)
    return {
        "append": lambda cache: fill(cache, seq, count),
        "cut": lambda cache: cache.seq_rm(seq, p1, -1),
        "remove": lambda cache: cache.seq_rm(seq if delta else -1, p0, p1),
        "copy": lambda cache: cache.seq_cp(seq, 3 + to, p0 // 2, p1),
        "add": lambda cache: cache.seq_add(seq, p0, -1 if to else p1, delta),
        "divide": lambda cache: cache.seq_div(seq, p0, -1, 2),
        "shift": lambda cache: context_shift(cache, seq, p0),
        "group": lambda cache: SelfExtend(2, 4).apply(cache, seq),
    }


def in_window(cache, seq):
    """What the sequence's next token would attend to, in the second layer."""
    if (top := cache.seq_pos_max(seq)) < 0:
        return []
    positions, _, values = cache.read(seq, 1)
    pairs = zip(positions.tolist(), values[:, 0, 0].tolist(), strict=True)
    return sorted((at, value) for at, value in pairs if at > top + 1 - WINDOW)


@pytest.mark.parametrize("windows", [WINDOW, [None, WINDOW]], ids=str)
def test_random_changes_beside_a_cache_that_lets_go_of_nothing(windows, tmp_path):
    outcomes = Counter()
    for seed in range(8):
        draw, cache, whole = random.Random(seed), make(256, window=windows), make(256)
        for _ in range(60):
            choices = edits(draw, max(map(whole.seq_pos_max, range(3))) + 2)
            name = draw.choice([*choices, "append", "append"])
            before, wanted = books(cache), copy.deepcopy(whole)
            try:
                choices[name](cache)
            except UnsupportedError as error:
                assert "has let go of" in str(error) and books(cache) == before
                outcomes[name] += 1
                continue
            choices[name](whole := wanted)
            for seq in range(6):
                assert in_window(cache, seq) == in_window(whole, seq), (seed, name)
            for each, seq in ((x, seq) for x in (cache, whole) for seq in range(3, 6)):
                each.seq_rm(seq)
            if cache.seq_pos_max(0) >= 0 and draw.random() < 0.1:
                cache.save(0, tmp_path / "state")
                cache.load(0, tmp_path / "state")
    assert outcomes.keys() >= {"cut", "copy", "add", "divide", "shift", "group"}


def test_what_still_has_its_window_is_served():
    cache = make(window=WINDOW)
    fill(cache, 0, 20)  # it holds positions 12 to 19
    for seq, cut in ((1, (17, -1)), (2, (0, 18)), (3, (13, 16))):
        cache.seq_cp(0, seq)
        assert cache.seq_rm(seq, *cut)
    assert cache.seq_rm(2, 19)  # the older tokens were removed, and are not missed
    with pytest.raises(UnsupportedError, match=r"seq_rm: sequence 1 .* position 16, .* 11;"):
        cache.seq_rm(1, 16)
    cache.seq_cp(0, 1, 17)
    assert cache.read(1)[0].tolist() == list(range(12, 20))


def test_a_file_that_does_not_say_what_expired_is_taken_to_have_lost_its_start(tmp_path):
    cache, path = make(window=WINDOW), tmp_path / "state"
    fill(cache, 0, 20)
    cache.save(0, path)
    tensors = {name: x.clone() for name, x in load_file(path).items() if "expired" not in name}
    save_file(tensors, path, headers.metadata(cache._store))
    cache.load(1, path)
    assert cache.seq_rm(1, 17)
    with pytest.raises(UnsupportedError, match="has let go of"):
        cache.seq_rm(1, 16)


def test_a_position_that_repeats_across_micro_batches_sees_its_whole_window():
    cache, positions = make(window=WINDOW), torch.tensor([*range(9), 8])
    query, key, value = torch.randn(3, 10, 2, 8, generator=torch.Generator().manual_seed(0))

    def compute(ubatch):
        given = [x[ubatch.indices] for x in (query, key, value)]
        return [ubatch.attend(layer, *given) for layer in (0, 1)][1]

    out = cache.decode(Batch([0] * 10, positions.tolist()), compute, n_ubatch=9)
    torch.testing.assert_close(out[9], attention(query[9], 8, key, value, positions, WINDOW))
