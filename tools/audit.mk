# The audit of a running server: docs/audit.md.
.PHONY: check-audit

# Its false-alarm rate and its power, on a simulated server. It rewrites the table in the manual.
RUNS ?= 100
check-audit: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tools/audit_power.py --runs $(RUNS)
