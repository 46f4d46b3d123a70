"""The GPU runtime on a stand-in driver: Triton binds and compiles, and launches are recorded."""

import ctypes
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from flagops.cases import Inputs, tensors_in
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import OPS
from flagops.runtime import driver as native
from flagops.runtime.gpu import program as gpu
from flagops.runtime.plan import Launch, Target

HOST = torch.device("cpu")  # holds the memory that a GPU would


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(launches=[], stream=7, current=None)

    def load(binary):
        def launch(x, y, z, stream, function, metadata, hook_data, enter, leave, *arguments):
            assert state.current == HOST and len(arguments) == len(binary.src.signature)
            state.launches.append(SimpleNamespace(grid=(x, y, z), stream=stream, values=arguments))

        binary._run, binary.function = launch, id(binary)

    @contextmanager
    def device(chosen):
        state.current = chosen
        yield
        state.current = None

    active = SimpleNamespace(
        get_current_device=lambda: "stand-in",
        get_current_stream=lambda device: state.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", active)
    monkeypatch.setattr(CompiledKernel, "_init_handles", load)
    monkeypatch.setattr(torch.cuda, "device", device)
    return state


@pytest.fixture
def cuda(driver, monkeypatch):
    """Stands in for the CUDA functions that the native driver calls."""
    state = SimpleNamespace(context=5, launches=[], words=0)
    word, number = ctypes.c_int64, ctypes.c_uint32

    @ctypes.CFUNCTYPE(number, ctypes.POINTER(word))
    def context(result):
        result[0] = state.context
        return 0

    @ctypes.CFUNCTYPE(number, number, ctypes.POINTER(word))
    def stream(device, result):
        result[0] = driver.stream
        return 0

    @ctypes.CFUNCTYPE(number, word, *[number] * 7, word, ctypes.POINTER(ctypes.POINTER(word)), word)
    def launch(kernel, x, y, z, threads, _, __, shared, stream, places, ___):
        words = [place[0] for place in places[: state.words]]
        state.launches.append(((x, y, z), threads, stream, words))
        return 0

    @ctypes.CFUNCTYPE(number, *[word] * 3, *[number] * 3, word)
    def allocate(rank, sizes, strides, dtype, kind, device, result):
        on_host = map(word, (rank, sizes, strides, dtype, 0, 0, result))
        return native.library().aoti_torch_empty_strided(*on_host)

    monkeypatch.setattr(native, "_cuda_functions", lambda: [context, stream, launch, allocate])
    native._link_cuda.cache_clear()
    yield state
    native._link_cuda.cache_clear()


def replay(program, tensors):
    addresses = (ctypes.c_int64 * len(tensors))(*[tensor.data_ptr() for tensor in tensors])
    return native.library().run_plan(program.encoded, addresses)


def planned(name, **sizes):
    op = OPS[name]
    arguments = op.cases.make(Inputs(torch.bfloat16), **{**op.cases.accuracy[0], **sizes})
    return op.runner.launches(arguments, Target("sm_90", True, 132))[0], tensors_in(arguments)


def test_each_call_takes_its_own_tensors_and_the_current_stream(driver, monkeypatch):
    launches, first = planned("swap_blocks")
    program, second = gpu.GpuProgram(launches, HOST), [x.clone() for x in first]
    program(first)
    driver.stream = 8
    monkeypatch.setattr(gpu, "GpuBinary", None)  # later calls go straight to the binary
    program(second)
    assert [launch.stream for launch in driver.launches] == [7, 8]
    assert driver.launches[1].grid == launches[0].grid
    assert all(a is b for a, b in zip(driver.launches[1].values, second, strict=False))
    assert driver.current is None


def test_the_native_driver_passes_what_triton_would(driver, cuda):
    launches, tensors = planned("rms_norm", tokens=3, hidden=576)
    program = gpu.GpuProgram(launches, HOST)
    program(tensors)
    others, cuda.words, driver.stream = [x.clone() for x in tensors], 5, 9
    assert replay(program, others) == 0
    (epsilon,) = struct.unpack("I", struct.pack("f", 1e-5))
    words = [*(x.data_ptr() for x in others), 576, epsilon]
    assert cuda.launches == [(launches[0].grid, 32 * launches[0].options["num_warps"], 9, words)]
    cuda.context = 6  # another device is current
    assert replay(program, others) < 0 and len(cuda.launches) == 1


def test_native_launches_share_their_scratch(cuda):
    launches, tensors = planned("moe_align_block_size", tokens=5000)
    program, cuda.words = gpu.GpuProgram(launches, HOST), 4
    program(tensors)
    assert replay(program, tensors) == 0
    written, read = (words for *_, words in cuda.launches)
    assert written[0] == read[3] and written[0] not in [0, *(x.data_ptr() for x in tensors)]


def test_every_op_has_a_native_plan(op, cuda):
    arguments = op.cases.make(Inputs(op.dtypes[0]), **op.cases.accuracy[0])
    program = gpu.GpuProgram(op.runner.launches(arguments, Target("sm_90", True, 132))[0], HOST)
    program(tensors_in(arguments))
    assert program.encoded


def test_a_uint8_cache_reaches_the_kernel_as_fp8(driver):
    launches, tensors = planned("reshape_and_cache_flash", cache="fp8")
    gpu.GpuProgram(launches, HOST)(tensors)
    cache = dict(zip(launches[0].arguments, driver.launches[0].values, strict=True))
    assert cache["key_cache_ptr"].dtype == torch.float8_e4m3fn
    assert cache["key_cache_ptr"].data_ptr() == tensors[2].data_ptr()


def test_addresses_reach_their_table_as_arguments(cuda):
    launches, tensors = planned("copy_blocks", layers=40)
    program, cuda.words = gpu.GpuProgram(launches, HOST), 66
    program(tensors)
    others = [x.clone() for x in tensors]
    assert replay(program, others) == 0
    first, second, copy = (words for *_, words in cuda.launches)
    assert first[0] == second[0] == copy[0] and (first[1], second[1]) == (0, 64)
    assert (first[2:] + second[2:])[:80] == [x.data_ptr() for x in others[:-1]]


def test_nothing_runs_unless_every_launch_compiles(driver):
    (good,), tensors = planned("swap_blocks")
    bad = Launch(good.kernel, good.grid, **{**good.arguments, "BLOCK_ROWS": 3})
    with pytest.raises(LoweringError, match="cannot compile _copy_blocks_kernel"):
        gpu.GpuProgram([good, bad], HOST)(tensors)
    assert not driver.launches


def test_a_grid_too_large_for_a_gpu():
    (launch,), _ = planned("swap_blocks")
    launch.grid = (1, 65536, 1)
    with pytest.raises(UnsupportedError, match="too large"):
        gpu.GpuProgram([launch], HOST)
