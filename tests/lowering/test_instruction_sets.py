"""Each instruction set's dots, in a process of its own. One that this CPU lacks is only built."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

PRODUCTS = """
import sys, torch, triton, triton.language as tl, flagops
from contextlib import nullcontext
from flagops import ops, weights
from flagops.runtime import runner

@triton.jit
def plain(a, b, c):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))

def check(op, wanted, *arguments, whole=torch.trunc):
    out = torch.empty(wanted.shape)
    with nullcontext() if runs else runner.preparing():
        op(out, *arguments)
    assert not runs or torch.equal(whole(out).long(), wanted), op.__name__

torch.manual_seed(0)
runs, one = sys.argv[1] == "True", torch.ones(1)
# Small whole numbers sum exactly. The first rows and columns have the codes that saturate.
a, b = torch.randint(-128, 128, (23, 96)), torch.randint(-128, 128, (70, 96))
a[0], a[1], b[0], b[1] = -128, 127, -128, 127
check(ops.linear, a @ b.T, a.bfloat16(), weights.pack(b.bfloat16()))
check(ops.scaled_mm, a @ b.T, a.char(), b.char().T, one, one)
a, nibbles = a.clamp(min=-127), b & 15
a[:, ::32] = 127
packed = weights.pack_codes(nibbles, torch.ones(70, 3), None, 4, 32)
check(ops.weight_only_linear, a @ (nibbles - 8).T, a.float(), *packed, None, True)
# Exact inputs have 16 bits. In the first rows, both bytes are at their limits.
a, b = torch.randint(-32512, 32513, (23, 32)), b[:, :32].clamp(-8, 7)
a[0], a[1], a[:, 0] = -32384, 32511, 32512
for bits, codes in (4, b + 8), (8, b):
    packed = weights.pack_codes(codes, torch.ones(70, 1), None, bits, 32)
    for rows in 1, 2, 23:
        x = a[:rows].float()  # dividing it by its largest leaves a trace in the second term
        check(ops.weight_only_linear, a[:rows] @ b.T, x, *packed, whole=torch.round)
# Every e4m3 code, in both steps of a word. Packing would refuse NaN's, which spoil their columns.
codes = torch.arange(256).byte()[:, None].repeat(1, 32)
codes[:, 1::2] = codes[:, 1::2].flip(0)
codes, x = codes.view(torch.float8_e4m3fn), torch.eye(2, 32).bfloat16()
packed = weights.pack_floats(codes.float().nan_to_num().to(codes.dtype), torch.ones(256, 1), 32)
with nullcontext() if runs else runner.preparing():
    ops.weight_only_linear(out := torch.empty(2, 256), x, weights.pack(codes), *packed[1:])
if runs:
    wanted = (x.float()[:, None] * codes.float()).sum(2)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)
    (a, b), c = torch.randint(-128, 128, (2, 32, 32)), torch.empty(32, 32, dtype=torch.int32)
    with flagops.on_cpu():
        plain[(1,)](a.char(), b.char().contiguous(), c)
    assert torch.equal(c.long(), a @ b)
"""
DOTS = {"vdpbf16ps", "vpermi2b", "vpdpbusd", "vpmaddubsw", "vpmaddwd"}
PATHS = {  # the flags, what the CPU needs for them, and the instructions that they lead to
    "-march=x86-64": ("", ""),
    "-march=x86-64-v3": ("avx2", "vpmaddubsw vpmaddwd"),
    "-march=x86-64-v3 -mavxvnni": ("avx_vnni", "vpdpbusd"),
    "-march=x86-64-v4": ("avx512bw", "vpmaddubsw vpmaddwd"),
    "-march=x86-64-v4 -mavx512vnni -mavx512bf16": ("avx512_vnni avx512_bf16", "vpdpbusd vdpbf16ps"),
    "-march=x86-64-v4 -mavx512vnni -mavx512bf16 -mavx512vbmi": (
        "avx512_vnni avx512_bf16 avx512vbmi",
        "vpdpbusd vdpbf16ps vpermi2b",
    ),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("flags", PATHS)
def test_products_are_exact_and_use_the_instructions(flags, tmp_path):
    needs, instructions = (set(words.split()) for words in PATHS[flags])
    runs = needs <= set(Path("/proc/cpuinfo").read_text().split())
    (script := tmp_path / "products.py").write_text(PRODUCTS)
    variables = os.environ | {"FLAGOPS_CFLAGS": flags, "FLAGOPS_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, script, str(runs)], env=variables, check=True)
    libraries = list(tmp_path.glob("*product_kernel*.so"))
    assert len(libraries) == 6
    sources = [path.read_text() for path in tmp_path.glob("grouped_product_kernel*.c")]
    assert sorted(".high = " in text for text in sources) == [False, True, True]
    assert not any("packed_dot(" in text for text in sources)  # each step is scaled in registers
    assembly = subprocess.check_output(["objdump", "-d", *libraries], text=True)
    assert DOTS & set(assembly.split()) == instructions
