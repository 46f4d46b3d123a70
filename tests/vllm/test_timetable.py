"""A timetable against a token-by-token simulation of the cache that it describes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from flagops.eviction import Eviction
from flagops.vllm.eviction.timetable import Timetable

BLOCK, END = 16, 700


@st.composite
def timetables(draw):
    name = draw(st.sampled_from(["recent", "rkv", "snapkv", "h2o"]))
    budget, keep_prompt = draw(st.sampled_from([160, 224])), draw(st.booleans())
    eviction = Eviction.preset(name, budget, recent_tokens=32, keep_prompt=keep_prompt)
    stride, step = draw(st.sampled_from([32, 96])), draw(st.sampled_from([0, 1, 50, 128]))
    return Timetable(
        eviction, draw(st.integers(1, 500)), BLOCK, stride, step, draw(st.sampled_from([0, 352]))
    )


def gaps(table):
    """How many tokens are gone as each is computed."""
    most = table.eviction.max_tokens + table.prompt // 32 * 32 * table.eviction.keep_prompt
    gone = 0
    for t in range(END):
        if t >= table.prompt or (table.prefill_step and t % table.prefill_step == 0):
            spare = max(table.in_reply - table.eviction.max_tokens, 0) * (t > table.prompt)
            while t - gone > most + spare:
                gone += table.stride
        yield gone


@settings(max_examples=150)
@given(timetables(), st.randoms(), st.sampled_from([1, 2]))
def test_steps_stop_at_each_eviction_and_stay_within_the_peak(table, draw, depth):
    gone, starts, t = list(gaps(table)), [0] * depth, 0
    assert [table.dropped(t) for t in range(END)] == gone
    assert all(t + 1 - gone[t] <= table.longest for t in range(END))
    while t < END:
        new = table.clip(t, min(draw.choice([1, 4, 1000]), END - t))
        assert new >= 1 and gone[t] == gone[t + new - 1]
        if table.eviction.algorithm == "snapkv":
            assert not t < table.prompt < t + new
        starts.append(t)
        freed = gone[starts[-depth] - 1] if starts[-depth] else 0  # by the steps that are done
        assert t + new - freed <= table.peak(depth)
        t += new


@given(timetables())
def test_shared_blocks_hold_full_attention_and_leave_the_scoring_queries(table):
    first = next((t for t, gone in enumerate(gaps(table)) if gone), END)
    assert table.reusable <= table.shareable <= max(first, table.next_eviction(0))
    if table.eviction.algorithm in ("rkv", "snapkv"):
        assert table.reusable <= max(table.next_eviction(0) - 8, 0)
    assert table.eviction.algorithm != "h2o" or table.reusable == 0
