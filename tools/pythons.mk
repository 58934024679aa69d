# The quick tests on the oldest Python and torch that we support, and on a new Python.
.PHONY: test-oldest test-newest

# conda-forge has CPU builds of torch, which are a tenth of the size of PyPI's.
CONDA_oldest := python=3.10 'pytorch=2.6=cpu_generic*'
CONDA_newest := python=3.13 'pytorch=*=cpu_generic*'
# All but the tests of the Triton kernels and the suite's own, which `make test` runs.
QUICK_TESTS := tests/ops tests/registry tests/stages tests/decode tests/engines tests/backends/eager

.venvs/oldest/.ready .venvs/newest/.ready: .venvs/%/.ready: pyproject.toml tools/pythons.mk
	@command -v micromamba > /dev/null || { echo "This target needs micromamba."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile hypothesis llguidance openai \
		-e '.[conformance,cpu,demo]'
	touch $@

test-oldest test-newest: export OMP_NUM_THREADS := 1
test-oldest test-newest: export PYTHONDONTWRITEBYTECODE :=
test-oldest test-newest: test-%: .venvs/%/.ready
	$(<D)/bin/python -m pytest -m "not slow" $(QUICK_TESTS)
