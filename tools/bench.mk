# The benchmark and the dashboard: docs/benchmarks.md and docs/conformance.md.
PACK := build/bench
PACK_ARGS ?=
LIBLLAMA ?= $(CURDIR)/$(PACK)/llama/lib/libllama.so
# Read before a recipe's first result has changed the tree.
COMMIT = $(shell git describe --always --dirty --abbrev=10 --exclude='*' 2> /dev/null)
GPU_RESULT ?= build/benchmarks/cuda.json
GPU_HEAD ?= build/benchmarks/cuda-output-layer.json
GPU_REPORT ?= build/reports/cuda-device.json

.PHONY: bench bench-figures bench-pack bench-gpu store-gpu rehearse-gpu test-peers dashboard chromium test-dashboard

bench: $(READY)
	$(BIN)/portable-sampling bench --quick

$(PACK)/logits.pt: | $(READY)
	$(BIN)/python tools/model_logits.py $@

$(CURDIR)/$(PACK)/llama/lib/libllama.so:
	@command -v micromamba > /dev/null || { echo "Install micromamba, or set LIBLLAMA to llama.cpp's library."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(PACK)/llama --override-channels -c conda-forge 'llama.cpp=9222=cpu*'

# Run it on a quiet machine. It rewrites the stored CPU summaries, the figures in the docs and the headline chart.
bench-figures: $(READY) $(PACK)/logits.pt $(LIBLLAMA)
	OMP_NUM_THREADS=1 LIBLLAMA=$(LIBLLAMA) $(BIN)/portable-sampling bench --backend cpu --device cpu --targets \
		--logits $(PACK)/logits.pt --json build/benchmarks/cpu.json
	OMP_NUM_THREADS=1 LIBLLAMA=$(LIBLLAMA) $(BIN)/portable-sampling bench --backend eager --device cpu --targets \
		--commit $(COMMIT) --logits $(PACK)/logits.pt --json build/benchmarks/eager-cpu.json
	$(BIN)/python tools/store_results.py build/benchmarks/cpu.json build/benchmarks/eager-cpu.json
	$(BIN)/python tools/bench_generate.py results/benchmarks/cpu-generation.json $(COMMIT)
	$(BIN)/python tools/bench_figures.py

# Needs a network and no GPU. Take the checkout, with these three files, to the GPU machine.
bench-pack: $(PACK)/logits.pt $(PACK)/layer.pt $(PACK)/peers.tgz

$(PACK)/peers.tgz: tools/pack_peers.py tools/vllm_kernels_only.py | $(READY)
	rm -rf $(PACK)/peers
	$(BIN)/python tools/pack_peers.py $(PACK)/peers $(PACK_ARGS)
	tar -czf $@ -C $(PACK)/peers .
	rm -rf $(PACK)/peers

# Needs a GPU and no network: $(PYTHON) has torch and Triton, and nothing is installed.
bench-gpu:
	$(PYTHON) tools/bench_gpu.py --report $(GPU_REPORT) --json $(GPU_RESULT) --head-json $(GPU_HEAD)

# Store the summaries of what `bench-gpu` wrote, and rewrite the tables made from them.
store-gpu: $(READY)
	$(BIN)/python tools/store_results.py $(GPU_REPORT) $(GPU_RESULT)
	$(BIN)/python tools/backend_table.py
	$(BIN)/python tools/bench_figures.py
	if [ -f $(GPU_HEAD) ]; then cp $(GPU_HEAD) results/output-layer/cuda-steps.json; fi
	$(BIN)/python tools/head_figures.py

# `bench-gpu`'s command on the PTX emulator, with the oldest Triton. REHEARSAL= runs all of it.
REHEARSAL ?= --case 'sample/serving/graph-replay' --op sample --setting top-k-top-p
rehearse-gpu: .venvs/cuda-oldest/.ready $(PACK)/logits.pt
	$(<D)/bin/python tools/bench_gpu.py --rehearse --batch 1 $(REHEARSAL)

# The peers' real code without a GPU: vLLM's kernels in Triton's interpreter, FlashInfer's signatures, and llama.cpp.
test-peers: $(READY) $(PACK)/peers-cpu/vllm/__init__.py $(LIBLLAMA)
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 PYTHONPATH=$(PACK)/peers-cpu LIBLLAMA=$(LIBLLAMA) $(BIN)/python -m pytest \
		-m peers tests/conformance/bench tests/conformance/audit

$(PACK)/peers-cpu/vllm/__init__.py: tools/pack_peers.py tools/vllm_kernels_only.py | $(READY)
	rm -rf $(PACK)/peers-cpu
	$(BIN)/python tools/pack_peers.py $(PACK)/peers-cpu --no-jit --python $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')

dashboard: $(READY)
	$(BIN)/portable-sampling dashboard results --out build/dashboard

chromium:
	command -v chromium && command -v chromedriver || { \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); $$sudo apt-get update -qq && \
		$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium chromium-driver fonts-dejavu-core; }

test-slow: chromium

test-dashboard: $(READY) chromium
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/conformance/dashboard
