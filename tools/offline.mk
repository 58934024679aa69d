# Checks with each vendor's own compiler, for chips that are not here. ARGS narrows one: ARGS="--op sample --quick".
# BRIEF=1 is what CI has time for: one chip's bfloat16 variants, the quick level, and planted faults only for CUDA.
.PHONY: check-ascend check-xpu check-cuda check-cuda-oldest

REPORTS ?= build/reports
SUBCOMMAND = OMP_NUM_THREADS=1 $(<D)/bin/python -m portable_sampling_conformance.cli
# The tests that need a toolchain: faults planted in the kernels, and torch_npu's schemas.
toolchain_tests = $(if $(ARGS),,OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m toolchain \
	tests/backends/vendors/test_$(1)_toolchain.py)
bfloat16 = --chip $(1) --bfloat16-only $(1)
TOOLCHAINS := ascend xpu cuda cuda-oldest

$(TOOLCHAINS:%=.venvs/%/.ready): .venvs/%/.ready: tools/make_toolchain.py | $(READY)
	$(BIN)/python tools/make_toolchain.py $* $(@D)
	touch $@

.PHONY: $(TOOLCHAINS:%=toolchain-%)
$(TOOLCHAINS:%=toolchain-%): toolchain-%: .venvs/%/.ready

check-ascend: .venvs/ascend/.ready
	$(SUBCOMMAND) offline ascend $(if $(BRIEF),$(call bfloat16,Ascend910B4) --quick) --json $(REPORTS)/ascend.json $(ARGS)
	$(if $(BRIEF),,$(call toolchain_tests,ascend))

check-xpu: .venvs/xpu/.ready
	$(SUBCOMMAND) offline xpu $(if $(BRIEF),$(call bfloat16,dg2) --quick,--full-power) --json $(REPORTS)/xpu.json $(ARGS)
	$(if $(BRIEF),,$(call toolchain_tests,xpu))

check-cuda: .venvs/cuda/.ready
	$(SUBCOMMAND) offline cuda $(if $(BRIEF),$(call bfloat16,sm_90) --quick,--bfloat16-only sm_80 --bfloat16-only gfx942) \
		--json $(REPORTS)/cuda.json $(ARGS)
	$(call toolchain_tests,cuda)

# BRIEF=1 leaves only the launches, which lean on Triton's internals.
check-cuda-oldest: .venvs/cuda-oldest/.ready
	$(<D)/bin/python tests/support/cached_launches.py cuda
ifndef BRIEF
	$(SUBCOMMAND) offline cuda $(call bfloat16,sm_90) --quick --json $(REPORTS)/cuda-oldest.json $(ARGS)
	TRITON_INTERPRET=1 $(SUBCOMMAND) check --backend cuda --device cpu --quick
endif

# After the checks, store a summary of each report and rewrite the tables made from them.
.PHONY: store-reports
store-reports: $(READY)
	$(BIN)/python tools/store_results.py \
		$(wildcard $(patsubst %,$(REPORTS)/%.json,eager-cpu cpu cuda-interpreted cuda cuda-oldest ascend xpu))
	$(BIN)/python tools/backend_table.py

# `costs` measures host time and start-up, so it needs a quiet machine. `counts` gives the same figures on any machine.
# `store-costs` and `store-counts` keep the figures in results/, and rewrite the tables of docs/benchmarks.md.
.PHONY: costs counts store-costs store-counts
costs: .venvs/cuda/.ready .venvs/vllm/.ready build/bench/peers-cpu/vllm/__init__.py
	$(SUBCOMMAND) costs --only host-time --only start-up --peers build/bench/peers-cpu --vllm .venvs/vllm/bin/python \
		--json build/costs.json $(ARGS)

counts: .venvs/cuda/.ready .venvs/ascend/.ready build/bench/logits.pt
	$(SUBCOMMAND) costs --only steps --only kernels --only instructions --logits build/bench/logits.pt \
		--ascend .venvs/ascend/bin/python --json build/counts.json $(ARGS)

store-costs store-counts: store-%: %
	cp build/$*.json results/$*.json
	$(BIN)/python tools/backend_table.py
