"""What is verified by default on a GPU, for which the CPU stands in here."""

import pytest
import torch
from calling import arguments_of, patched, resolve

import flagops
from flagops import registry
from flagops.errors import ArgumentError
from flagops.patch import verification
from flagops.patch.verification import CHECKED_CALLS

pytestmark = pytest.mark.usefixtures("pristine")

NAME, ROTARY = "rotary_embedding", "_C::rotary_embedding"


@pytest.fixture
def unproven(monkeypatch):
    monkeypatch.setattr(verification, "UNPROVEN", {"cpu"})


@pytest.fixture
def vllm(install):
    vllm = install()
    vllm.kernels[ROTARY] = registry.OPS[NAME].reference
    return vllm


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setattr(registry.OPS[NAME].runner, "call", lambda _, query, *more: query.zero_())


def rotated(rotate=None):
    arguments = arguments_of(NAME)
    (rotate or resolve(ROTARY))(*arguments)
    return arguments[1]


def test_a_cpu_is_not_checked_unasked(vllm):
    flagops.enable(NAME)
    rotated()
    assert not vllm.ran


@pytest.mark.parametrize(
    ("argument", "text", "checks"),
    [
        (None, "", True),
        (False, "", False),
        (None, "verify: no", False),
        (False, "verify: on", True),
    ],
)
def test_the_first_calls_are_checked_unless_that_is_declined(
    unproven, vllm, tmp_path, argument, text, checks
):
    (tmp_path / "flagops.yaml").write_text(text)
    flagops.enable(NAME, config=tmp_path / "flagops.yaml", verify=argument)
    for _ in range(CHECKED_CALLS + 2):
        rotated()
    assert vllm.ran[ROTARY] == CHECKED_CALLS * checks


def test_a_checked_call_gives_the_bits_of_later_ones(unproven, vllm):
    def rounds_otherwise(*arguments):
        registry.OPS[NAME].reference(*arguments)
        arguments[1].mul_(1 + 2**-22)

    vllm.kernels[ROTARY] = rounds_otherwise
    flagops.enable(NAME)
    assert torch.equal(rotated(), rotated(flagops.ops.rotary_embedding)) and vllm.ran[ROTARY]


@pytest.mark.parametrize("has_original", [True, False])
def test_a_wrong_kernel_is_turned_off_before_its_first_result(
    unproven, broken, request, has_original
):
    if has_original:
        request.getfixturevalue("vllm")
    flagops.enable(NAME)
    for _ in range(2):
        assert torch.equal(rotated(), rotated(registry.OPS[NAME].reference))
    assert NAME not in patched() and "retired" in flagops.status()[NAME].skipped[ROTARY]


def test_without_an_original_bad_input_still_raises(unproven):
    flagops.enable(NAME)
    positions, *others = arguments_of(NAME)
    with pytest.raises(ArgumentError, match="positions"):
        resolve(ROTARY)(positions.float(), *others)


def test_a_graph_captures_a_kernel_only_once_it_has_passed(unproven, vllm, monkeypatch):
    def captures_ours():
        before = flagops.status()[NAME].calls
        with monkeypatch.context() as patch:
            patch.setattr(verification, "_is_capturing", lambda: True)
            rotated()
        return flagops.status()[NAME].calls > before

    flagops.enable(NAME)
    for _ in range(CHECKED_CALLS):
        assert not captures_ours()
        rotated()
    assert captures_ours()
