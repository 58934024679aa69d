.PHONY: check-eager check-cpu check-interpreted check-vllm-kernels check-power check-tokens check-all pairs

CHECK := OMP_NUM_THREADS=1 $(BIN)/portable-sampling check --device cpu
VLLM_KERNELS := .venvs/sources/vllm-0.35.0

check-eager: $(READY)
	$(CHECK) --backend eager --json build/reports/eager-cpu.json

check-cpu: $(READY)
	$(CHECK) --backend cpu --json build/reports/cpu.json

# `check-cuda` runs the full level on the compiled kernels.
check-interpreted: $(READY)
	TRITON_INTERPRET=1 $(CHECK) --backend cuda --quick --json build/reports/cuda-interpreted.json

# vLLM's own kernels through our cases, in Triton's interpreter. DRAWS=1024 adds the statistical ones.
check-vllm-kernels: $(READY) $(VLLM_KERNELS)/.ready
	OMP_NUM_THREADS=1 $(BIN)/python tests/support/vllm_kernels.py $(VLLM_KERNELS) $(if $(DRAWS),--draws $(DRAWS))

# Whether the suite catches every generated fault. It rewrites the count in docs/conformance.md. OPS narrows it.
check-power: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tools/suite_power.py $(OPS)

# SmolLM2's logits must give the same tokens on `cpu`, on each vendor's simulator, and on an accelerator if there is one.
SIMULATORS := $(addprefix .venvs/,cuda ascend xpu)
check-tokens: $(READY) build/bench/logits.pt $(SIMULATORS:%=%/.ready)
	OMP_NUM_THREADS=1 $(BIN)/python tools/model_tokens.py build/bench/logits.pt $(SIMULATORS)

# After adding an op, an option or a range.
pairs: $(READY)
	$(BIN)/python tools/covering_arrays.py

# Unabridged, which takes longer than CI has. Run it before `store-reports`, and so before a release.
check-all: check-cpu check-eager check-interpreted check-cpu-targets check-power \
	check-cuda check-cuda-oldest check-ascend check-xpu check-tokens check-vllm-kernels rehearse-gpu test-peers test-long
