"""Small kernels with known results, which `offline cuda --script` runs on the PTX emulator."""

import pytest
import torch
import triton
import triton.language as tl

from portable_sampling_conformance.offline.mock_driver import MemoryFault

SIZE = tl.constexpr(256)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@triton.jit
def fill_and_reverse(filled, backwards, BARRIER: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(filled + at, at + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.store(backwards + at, tl.load(filled + SIZE - 1 - at))


def check_a_sound_kernel_and_its_costs():
    driver, filled, backwards = triton.runtime.driver.active, zeros(256), zeros(256)
    driver.costs = []
    fill_and_reverse[(1,)](filled, backwards, True)
    assert backwards.tolist() == list(range(256, 0, -1))
    ((_, cost),) = driver.costs
    assert (cost.barriers, cost.bytes_written, cost.instructions) == (1, 2048, 4 * cost.longest)
    assert cost.bytes_read == {filled.data_ptr(): 1024, backwards.data_ptr(): 0}


def check_a_missing_barrier_in_a_tensor_of_any_size():
    for size in (256, 2**24):
        with pytest.raises(MemoryFault, match=r"a race in global memory.*emulated_kernels.py:\d+ and "):
            fill_and_reverse[(1,)](zeros(size), zeros(256), False)


def check_an_overrun():
    with pytest.raises(MemoryFault, match="an access outside every tensor"):
        fill_and_reverse[(1,)](zeros(255), zeros(256), True)


@triton.jit
def store_the_program(x):
    tl.store(x, tl.program_id(0) + 1)


def check_a_race_between_programs():
    with pytest.raises(MemoryFault, match="a race in global memory, write after write"):
        store_the_program[(2,)](zeros(1))


@triton.jit
def atomics(values, out):
    x, place = tl.load(values + tl.arange(0, SIZE)), out + tl.zeros((SIZE,), tl.int32)
    tl.atomic_add(place, x)
    tl.atomic_min(place + 1, x)
    tl.atomic_max(place + 2, x)
    tl.atomic_or(place + 3, x & 0x55)
    tl.atomic_xor(place + 4, x & 1)


def check_atomics():
    values, out = torch.arange(-100, 156, dtype=torch.int32), zeros(5)
    atomics[(3,)](values, out)
    assert out.tolist() == [3 * int(values.sum()), -100, 155, 0x55, 0]


@triton.jit
def collectives(values, out):
    at = tl.arange(0, SIZE)
    x = tl.load(values + at)
    tl.store(out + at, tl.sort(x))
    tl.store(out + SIZE + at, tl.cumsum(x))
    tl.store(out + 2 * SIZE + at, tl.histogram(x, SIZE))
    tl.store(out + 3 * SIZE + at, tl.gather(x, SIZE - 1 - at, 0))


def check_collectives():
    values, out = torch.randint(256, (256,), generator=torch.Generator().manual_seed(0)).int(), zeros(4, 256)
    collectives[(1,)](values, out)
    wanted = values.sort().values, values.cumsum(0), values.bincount(minlength=256), values.flip(0)
    assert out.tolist() == [row.tolist() for row in wanted]


@triton.jit
def functions(values, out):
    at = tl.arange(0, SIZE)
    x = tl.load(values + at)
    tl.store(out + at, tl.exp(x))
    tl.store(out + SIZE + at, tl.log(x))
    tl.store(out + 2 * SIZE + at, tl.sqrt(x))
    tl.store(out + 3 * SIZE + at, 3 / x)


def check_functions():
    x, out = torch.linspace(0.01, 9, 256), zeros(4, 256, dtype=torch.float32)
    functions[(1,)](x, out)
    torch.testing.assert_close(out, torch.stack([x.exp(), x.log(), x.sqrt(), 3 / x]))


@triton.jit
def bit_instructions(values, out):
    at = tl.arange(0, SIZE)
    x = tl.load(values + at)
    tl.store(out + at, tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1))
    tl.store(out + SIZE + at, tl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [x], tl.int32, True, 1))
    mixed = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, 15, 0x6a;", "=r,r,r", [x, x >> 1], tl.int32, True, 1)
    tl.store(out + 2 * SIZE + at, mixed)


def check_bit_instructions():
    values, out = range(0, 512, 2), zeros(3, 256)
    bit_instructions[(1,)](torch.tensor(values, dtype=torch.int32), out)
    wanted = [(int(f"{x:032b}"[::-1], 2), x.bit_length() - 1, x & x >> 1 ^ 15) for x in values]
    assert list(map(tuple, out.T.tolist())) == wanted


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print("passed:", name)
