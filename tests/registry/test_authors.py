"""Kernels as their authors wrote them, registered from a file and run by the commands."""

import pytest
import torch
import triton
import triton.language as tl

import flagops
from flagops import registry
from flagops.authoring import Cases, Launch, Scratch
from flagops.errors import ArgumentError
from flagops.runtime import settings as runtime_settings


@triton.autotune([triton.Config({"BLOCK": n}, num_stages=3) for n in (16, 64)], key=["count"])
@triton.heuristics({"EVEN": lambda meta: meta["count"] % meta["BLOCK"] == 0})
@triton.jit
def _affine(
    out, x, count, terms, num_stages: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr,
    error=0.0, MASKS: tl.constexpr = (True, True),
):  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (i < count) | EVEN
    y = tl.load(x + i, inside | (not MASKS[0])) * terms[0] + terms[1] + num_stages - 3
    tl.store(out + i, y + tl.where(i == 5, error, 0), inside | (not MASKS[1]))


def grid(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


def planning(**settings):
    def launcher(target, x, terms):
        out = Scratch(x.dtype, x.shape)
        yield Launch(_affine, grid, out=out, x=x, count=x.numel, terms=terms, **settings)
        return out

    return launcher


planned, wrong, loose = planning(), planning(error=0.01), planning(error=0.01)
loads_all, stores_all = planning(MASKS=(False, True)), planning(MASKS=(True, False))


def plain(x, terms, **settings):
    out = torch.empty(x.shape, dtype=x.dtype)
    _affine[grid](out, x, x.numel(), tuple(terms), **settings)
    return out


def plain_loads_all(x, terms):
    return plain(x, terms, MASKS=(False, True))


def reference(x, terms):
    return x * terms[0] + terms[1]


cases = Cases(
    make=lambda inputs, tokens: (inputs.normal(tokens).contiguous(), [2, 7]),
    accuracy=[{"tokens": 21}],
    benchmark={"small": {"tokens": 100}},
)
NAMES = ("planned", "plain", "wrong", "loose", "loads_all", "stores_all", "plain_loads_all")


@pytest.fixture(autouse=True)
def registered(tmp_path):
    entries = "".join(
        f"""
  {name}:
    family: authors
    schema: (Tensor x, int[] terms) -> Tensor
    implementation: {__name__}:{name}
    reference: {__name__}:reference
    cases: {__name__}:cases
    dtypes: [float32]
    {"tolerance: 2e-2" * (name == "loose")}"""
        for name in NAMES
    )
    (tmp_path / "ops.yaml").write_text(f"version: 1\nops:{entries}")
    with pytest.raises(GeneratorExit), registry.all_or_nothing():
        flagops.register(tmp_path / "ops.yaml")
        yield
        raise GeneratorExit  # takes the ops back
    for name in NAMES:
        vars(flagops.ops).pop(name, None)


@pytest.mark.parametrize("name", ["planned", "plain"])
def test_a_call_returns_its_tensor(name):
    op = getattr(flagops.ops, name)
    compiled = torch.compile(lambda x: op(x, [2, 7]) + 0, backend="aot_eager", fullgraph=True)
    for call in (lambda x: op(x, [2, 7]), compiled):
        results = [call(torch.full((21,), float(n))) for n in range(3)]
        assert torch.stack(results).tolist() == [[2 * n + 7] * 21 for n in range(3)]
    with pytest.raises(ArgumentError, match=f"{name}: terms: expected a list of whole numbers"):
        op(torch.ones(4), [1.5, 2])


def test_an_autotuned_kernels_configs_are_tiles():
    op = registry.OPS["planned"]
    with runtime_settings.configured(tiles={"planned": {"AFFINE_CONFIG": 1}}):
        (launch,), _ = op.runner.launches((torch.ones(128), [2, 7]))
    assert (launch.arguments["BLOCK"], launch.arguments["EVEN"], launch.grid) == (
        64,
        True,
        (2, 1, 1),
    )


def test_check_and_bench_pass_right_kernels_and_honour_a_tolerance(flagops_command, medians):
    assert flagops_command("check", "planned", "plain", "loose")[0] == 0
    status, printed = flagops_command("bench", "planned", "plain", "--quick")
    assert status == 0 and "2 shapes" in printed


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong", ("tokens=21", "result[5] is", "rtol 1e-05, atol 1e-05")),
        ("loads_all", ("test_authors.py:", "tl.load is out of bounds")),
        ("plain_loads_all", ("test_authors.py:", "tl.load is out of bounds")),
        ("stores_all", ("test_authors.py:", "tl.store is out of bounds")),
    ],
)
def test_check_explains_a_miss(flagops_command, name, words):
    status, printed = flagops_command("check", name)
    assert status == 1 and all(part in printed for part in words), printed


def test_check_compiles_for_an_absent_gpu_and_reports_spills(flagops_command, monkeypatch):
    status, printed = flagops_command("check", "--arch", "sm_90", "planned", "plain")
    assert status == 0 and printed.count("1 compiled") == printed.count("none with spills") == 2
    monkeypatch.setattr("flagops.bench.ops.gpu_builds._nvidia_usage", lambda *_: (255, 48))
    assert "_affine spills 48 bytes" in flagops_command("check", "--arch", "sm_90", "plain")[1]
