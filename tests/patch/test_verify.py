"""`enable(verify=True)`."""

import pytest
import torch
from calling import TOP_TWO, arguments_of, is_served, patched, resolve, top_two
from torch.utils._python_dispatch import TorchDispatchMode

import flagops
from flagops import registry
from flagops.bench.ops.accuracy import duplicate, same_memory
from flagops.patch import verification
from flagops.patch.verification import CHECKED_CALLS

pytestmark = pytest.mark.usefixtures("pristine")

ROTARY, FLASH = "_C::rotary_embedding", "_C_cache_ops::reshape_and_cache_flash"


@pytest.fixture
def vllm(install):
    vllm = install()
    vllm.kernels[ROTARY] = registry.OPS["rotary_embedding"].reference
    vllm.kernels[FLASH] = registry.OPS["reshape_and_cache_flash"].reference
    flagops.enable(verify=True)
    return vllm


def cache_write(slots, blocks=4):
    rows, caches = torch.randn(2, len(slots), 3, 64), torch.zeros(2, blocks, 16, 3, 64)
    return *rows, *caches, torch.tensor(slots), "auto", torch.tensor(1.0), torch.tensor(1.0)


def test_only_early_calls_run_twice_and_each_applies_once(vllm):
    for _ in range(CHECKED_CALLS + 3):
        assert is_served("rotary_embedding", resolve(ROTARY))
    assert vllm.ran[ROTARY] == CHECKED_CALLS and "rotary_embedding" in patched()


def test_only_what_is_touched_is_copied(vllm):
    arguments, sizes = cache_write([5, -1, 900], blocks=64), []
    free = (arguments[2].untyped_storage().data_ptr(), 0)  # views, and meta tensors

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in free:
                sizes.append(result.numel())
            return result

    # Called directly, since a mode does not see inside a dispatcher op.
    checked = verification.verified(registry.OPS["reshape_and_cache_flash"], None, lambda *_: None)
    with Allocations():
        checked(*arguments)
    assert max(sizes) == 2 * 3 * 64


def test_padding_alone_uses_up_no_check(vllm):
    for _ in range(CHECKED_CALLS):
        resolve(FLASH)(*cache_write([-1, -1]))
    vllm.kernels[FLASH] = lambda *_: None
    assert "reshape_and_cache_flash" in patched()
    resolve(FLASH)(*cache_write([5, -1]))
    assert "reshape_and_cache_flash" not in patched()


def test_another_tie_rule_is_allowed(vllm):
    from vllm.v1.sample.ops.topk_topp_sampler import Sampler

    logits = torch.tensor([[5.0, 3, 3, 3, 1]])
    assert Sampler()(logits, torch.tensor([2], dtype=torch.int32)).isfinite().sum() == 4
    assert flagops.status()["apply_top_k_top_p"].calls == 1 and "apply_top_k_top_p" in patched()


def test_other_rounding_is_allowed(vllm):
    def one_step_off(*arguments):
        registry.OPS["rotary_embedding"].reference(*arguments)
        arguments[1].view(torch.int32).add_(1)

    vllm.kernels[ROTARY] = one_step_off
    resolve(ROTARY)(*arguments_of("rotary_embedding"))
    assert vllm.ran[ROTARY] == 1 and "rotary_embedding" in patched()


@pytest.mark.parametrize("wrong", [1.0, torch.nan])
def test_a_wrong_kernel_is_retired_and_the_originals_result_kept(vllm, monkeypatch, caplog, wrong):
    op, ran = registry.OPS["rotary_embedding"], []

    def faulty(positions, query, *rest):
        op.reference(positions, query, *rest)
        query[-1, -1] += wrong
        ran.append(True)

    monkeypatch.setattr(op.runner, "call", faulty)
    for _ in range(2):
        actual = arguments_of(op.name)
        wanted = duplicate(actual)
        op.reference(*wanted)
        resolve(ROTARY)(*actual)
        assert same_memory(actual, wanted)
    status = flagops.status()[op.name]
    assert (len(ran), status.patched, status.fallbacks) == (1, [], 1)
    assert "retired by verify: query differed" in status.skipped[ROTARY]
    assert caplog.text.count("rotary_embedding is retired") == 1
    assert "reshape_and_cache_flash" in patched()


def test_a_returned_result_is_compared_too(vllm, monkeypatch):
    from vllm.v1.sample.ops.topk_topp_sampler import Sampler

    monkeypatch.setattr(registry.OPS["apply_top_k_top_p"].runner, "call", lambda *_: None)
    assert top_two(Sampler()) == TOP_TWO
    assert "apply_top_k_top_p" not in patched()


def test_nothing_is_checked_during_graph_capture(vllm, monkeypatch):
    monkeypatch.setattr(verification, "_is_capturing", lambda: True)
    assert is_served("rotary_embedding", resolve(ROTARY)) and not vllm.ran


def test_unsupported_input_falls_back_and_retires_nothing(vllm):
    vllm.kernels.clear()
    resolve(ROTARY)(*arguments_of("rotary_embedding"), 8)
    assert flagops.status()["rotary_embedding"].fallbacks == 1 and "rotary_embedding" in patched()
