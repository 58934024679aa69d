# The cpu backend on other instruction sets and on the oldest Numba: docs/backends.md.
.PHONY: check-cpu-targets

OLDEST_NUMBA := .venvs/numba-0.65.0
ON_TARGET = OMP_NUM_THREADS=1 NUMBA_CACHE_DIR=$(CURDIR)/build/numba/$(1) NUMBA_CPU_NAME=$(1) NUMBA_CPU_FEATURES=$(2)
X86 := $(filter x86_64,$(shell uname -m))
comma := ,

$(OLDEST_NUMBA)/.ready: | $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target $(@D) numba==0.65.0
	touch $@

# AVX2 with Numba's bounds checks and its oldest release; then a generic target, whose tokens must be the same.
check-cpu-targets: $(READY) $(OLDEST_NUMBA)/.ready
	$(if $(X86),$(call ON_TARGET,haswell,+avx2$(comma)+fma$(comma)+f16c),OMP_NUM_THREADS=1) \
		NUMBA_BOUNDSCHECK=1 PYTHONPATH=$(CURDIR)/$(OLDEST_NUMBA) \
		$(BIN)/portable-sampling check --backend cpu --device cpu --json build/reports/cpu-checked.json
	$(call ON_TARGET,generic,) $(BIN)/portable-sampling check --backend cpu --device cpu --quick \
		--json build/reports/cpu-generic.json
	$(call ON_TARGET,generic,) $(BIN)/python -m pytest -q tests/backends/cpu/test_results.py
	$(BIN)/portable-sampling compare build/reports/cpu-checked.json build/reports/cpu-generic.json
