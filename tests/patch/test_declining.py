"""A call that we do not serve must cost its caller nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from calling import arguments_of, resolve

import flagops
from flagops import registry
from flagops.errors import ArgumentError, KernelError, UnsupportedError
from flagops.patch import calls, verification

pytestmark = pytest.mark.usefixtures("pristine")

OP = registry.OPS["apply_repetition_penalties"]
OPTIONAL_TENSORS = [
    (op.name, target, name)
    for op in registry.OPS.values()
    for target in op.targets
    for name, neutral in target.extras.items()
    if target.define and neutral is None and "Tensor" in target.extra_types.get(name, "Tensor")
]


def halving():
    """Arguments with which the op halves logits of 8."""
    seen = torch.ones(1, 4, dtype=torch.bool)
    return torch.full((1, 4), 8.0), seen, seen, torch.tensor([2.0])


def original(logits, *rest):
    logits /= 2


@pytest.mark.parametrize(("name", "target", "extra"), OPTIONAL_TENSORS, ids=lambda x: str(x)[:20])
def test_a_declined_tensor_is_never_read(monkeypatch, name, target, extra):
    flagops.enable(name)
    arguments = arguments_of(name)
    for reader in ("__repr__", "__format__", "__bool__", "item", "tolist"):
        monkeypatch.setattr(torch.Tensor, reader, lambda *_: pytest.fail("a tensor was read"))
    with pytest.raises(UnsupportedError, match=f"{extra}: expected None, got a tensor$"):
        resolve(target.name)(*arguments, **{extra: torch.ones(4)})


def test_a_defined_op_takes_vllms_types():
    flagops.enable(["merge_attn_states", "moe_align_block_size"])
    with pytest.raises(UnsupportedError, match="prefill_tokens_with_context: expected None, got 4"):
        torch.ops._C.merge_attn_states(*arguments_of("merge_attn_states"), 4, None)
    assert torch.ops._moe_C.moe_align_block_size.default._schema.arguments[-1].alias_info.is_write


@pytest.mark.parametrize("adapter", [None, lambda run, *arguments: run(*arguments)])
@pytest.mark.parametrize("error", [KernelError, RuntimeError])
def test_an_op_that_fails_after_writing_is_not_repeated(monkeypatch, adapter, error):
    def fail_late(*arguments):
        original(*arguments)
        raise error("too late")

    monkeypatch.setattr(OP.runner, "call", fail_late)
    arguments = halving()
    with pytest.raises(error, match="too late"):
        calls.guarded(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 4 and not calls.fallbacks
    # Verifying keeps a copy, and so can still fall back.
    verification.verified(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 2


@pytest.mark.parametrize(
    ("then", "error"),
    [
        (lambda run, logits, *rest: run(logits.double(), *rest), KernelError),
        (lambda run, logits, *rest: logits.missing, AttributeError),
        (lambda *_: NotImplemented, KernelError),
    ],
)
def test_an_adapter_that_fails_after_its_op_ran_is_not_repeated(then, error):
    def adapter(run, *arguments):
        run(*arguments)
        return then(run, *arguments)

    arguments = halving()
    with pytest.raises(error):
        calls.guarded(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 4 and not calls.fallbacks
    verification.verified(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 2


@pytest.mark.parametrize("error", [ArgumentError, UnsupportedError, MemoryError])
@pytest.mark.parametrize("adapter", [None, lambda run, *arguments: run(*arguments)])
def test_an_op_that_wrote_nothing_falls_back(monkeypatch, adapter, error):
    def decline(*arguments):
        raise error

    monkeypatch.setattr(OP.runner, "call", decline)
    arguments = halving()
    calls.guarded(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 4 and calls.fallbacks[OP.name] == 1


def test_an_adapter_that_fails_early_falls_back_whatever_other_threads_do():
    def adapter(run, logits, *rest):
        with ThreadPoolExecutor(1) as other:
            other.submit(OP.runner.call, *halving()).result()
        return logits.missing

    arguments = halving()
    calls.guarded(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 4 and calls.fallbacks[OP.name] == 1


@pytest.mark.parametrize("adapter", [None, lambda run, *arguments: run(*arguments)])
def test_any_failure_of_a_launcher_falls_back(monkeypatch, adapter):
    def launcher(*arguments):
        yield 1 / 0

    monkeypatch.setattr(OP.runner, "_launcher", lambda: launcher)
    OP.runner.forget()
    arguments = halving()
    calls.guarded(OP, adapter, original)(*arguments)
    assert arguments[0].unique() == 4 and calls.fallbacks[OP.name] == 1


@pytest.mark.parametrize("writes", [False, True])
def test_a_plain_function_falls_back_only_if_it_wrote_nothing(monkeypatch, writes):
    def function(logits, *rest):
        logits /= 1 + writes
        raise RuntimeError("no such shape")

    monkeypatch.setattr(OP.runner, "_launcher", lambda: function)
    OP.runner.forget()
    with torch.inference_mode(), pytest.raises(RuntimeError) if writes else nullcontext():
        arguments = halving()
        calls.guarded(OP, None, original)(*arguments)
    assert arguments[0].unique() == 4 and calls.fallbacks[OP.name] == 1 - writes
