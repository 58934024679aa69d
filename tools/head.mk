# The figures of docs/output-layer.md and of the dashboard's page on the output layer.
HEAD_RESULTS := results/output-layer

.PHONY: bench-head store-head-traffic

build/bench/layer.pt: | $(READY)
	$(BIN)/python tools/bench_head.py save-layer $@

# Run it on a quiet machine. The steps are timed on one thread, and the generation on all of them.
bench-head: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tools/bench_head.py steps $(HEAD_RESULTS)/cpu-steps.json --commit '$(COMMIT)'
	$(BIN)/python tools/bench_head.py generation $(HEAD_RESULTS)/cpu-generation.json --commit '$(COMMIT)'
	$(BIN)/python tools/head_figures.py

# The counts are the same on any machine.
store-head-traffic: $(READY) build/bench/layer.pt
	$(BIN)/python tools/head_traffic.py build/bench/layer.pt $(HEAD_RESULTS)/traffic.json
	$(BIN)/python tools/head_figures.py
