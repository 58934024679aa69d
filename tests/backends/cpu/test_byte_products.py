"""Each instruction set's route through the 8-bit product. Those that this processor has are run, and all compile."""

import ctypes

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

from portable_sampling.ops.coarse_copy import BLOCK, CODE_OFFSET
from portable_sampling_backends.cpu.screening.byte_products import emit_block_sums, route_for

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
#: The triple, the features, and an instruction that the route must use.
TARGETS = {
    "AVX-512 VNNI": (X86, "+avx512f,+avx512vnni", "vpdpbusd"),
    "AVX-VNNI": (X86, "+avx2,+avxvnni", "vpdpbusd"),
    "AVX2": (X86, "+avx2", "vpmaddubsw"),
    "SSE2": (X86, "+sse2", "pmullw"),
    "NEON with dot products": (ARM, "+neon,+dotprod", "sdot"),
    "NEON": (ARM, "+neon", "mla"),
}
WORDS = 5


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("target", TARGETS)
def test_a_route_compiles_to_its_instruction_and_is_exact(target, rows):
    triple, features, instruction = TARGETS[target]
    route, module, i32, i64 = route_for(triple, "", features), ir.Module(), ir.IntType(32), ir.IntType(64)
    kind = ir.FunctionType(ir.VoidType(), [i32.as_pointer(), i32.as_pointer(), ir.FloatType().as_pointer()])
    builder = ir.IRBuilder((function := ir.Function(module, kind, "sums")).append_basic_block())
    codes, words, sums = function.args
    starts = [builder.gep(words, [i64(row * (WORDS + 1))]) for row in range(rows)]
    emit_block_sums(builder, route, codes, starts, i64(WORDS), sums, codes, i64(BLOCK))
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module.triple, machine = triple, llvm.Target.from_triple(triple).create_target_machine(features=features, jit=True)
    assert instruction in machine.emit_assembly(llvm.parse_assembly(str(module)))

    host = llvm.get_host_cpu_features()
    if llvm.get_process_triple() == triple and all(host.get(name[1:]) for name in features.split(",")):
        generator = torch.Generator().manual_seed(0)
        x = torch.randint(-127, 128, (BLOCK, 4 * WORDS), generator=generator)
        y = torch.randint(-route.levels, route.levels + 1, (rows, 4 * WORDS), generator=generator)
        x[0], x[1], y[0] = 127, -127, route.levels  # These would saturate a 16-bit sum.
        packed = (x + CODE_OFFSET).to(torch.uint8).view(torch.int32).T.contiguous()
        states = torch.cat(
            [y.to(torch.int8).view(torch.int32), route.code_offset * y.sum(1, keepdim=True).int()], dim=1
        )
        engine, got = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine), torch.empty(rows, BLOCK)
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("sums"))
        call(packed.data_ptr(), states.data_ptr(), got.data_ptr())
        assert torch.equal(got, (y @ x.T).float())
