.PHONY: check-eager check-cpu check-interpreted check-vllm-kernels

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
