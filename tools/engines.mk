.PHONY: test-engines test-vllm test-sglang

test-engines: test-vllm test-sglang

.venvs/vllm/.ready .venvs/sglang/.ready: .venvs/%/.ready: $(READY) tools/make_engine_env.py
	$(BIN)/python tools/make_engine_env.py $* $(@D)
	touch $@

# The engines are installed without bytecode, since most of their modules never load. Let Python keep what it compiles.
test-vllm test-sglang: test-%: .venvs/%/.ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venvs/$*/bin/python -m pytest -m engine tests/engines/test_$**.py

# Other releases, of which the tests need only the Python files.
SOURCES := vllm-0.34.0 vllm-0.36.0 vllm_ascend-0.35.0rc1
test-vllm: $(SOURCES:%=.venvs/sources/%/.ready)

.venvs/sources/%/.ready: | $(READY)
	$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) $(subst -,==,$*)
	$(BIN)/python -c "import sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
		wheel.extractall('$(@D)', [name for name in wheel.namelist() if name.endswith('.py')])" $(@D)/*.whl
	rm $(@D)/*.whl
	touch $@
