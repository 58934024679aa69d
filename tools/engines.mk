.PHONY: test-engines test-vllm test-sglang

test-engines: test-vllm test-sglang

.venvs/vllm/.ready .venvs/sglang/.ready: .venvs/%/.ready: $(READY) tools/make_engine_env.py
	$(BIN)/python tools/make_engine_env.py $* $(@D)
	touch $@

# The engines are installed without bytecode, since most of their modules never load. Let Python keep what it compiles.
test-vllm test-sglang: test-%: .venvs/%/.ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venvs/$*/bin/python -m pytest -m engine tests/engines/test_$*.py
