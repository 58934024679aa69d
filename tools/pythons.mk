# The core's quick tests on the oldest Python and torch that we support, and on a new Python.
.PHONY: test-oldest test-newest

# conda-forge has CPU builds of torch, which are a tenth of the size of PyPI's.
CONDA_oldest := python=3.10 'pytorch=2.6=cpu_generic*'
CONDA_newest := python=3.13 'pytorch=*=cpu_generic*'
# What a release of Python or torch is likeliest to break, in about 4 minutes. `make test` runs the rest.
# The first list draws in native code too. The second keeps to `eager`, since Numba would compile every op anew.
WITH_NUMBA := tests/ops/test_stream.py $(patsubst %,tests/registry/test_%.py,checks discovery selection)
IN_PLAIN_TORCH := tests/ops/test_against_transformers.py tests/stages/test_rules.py \
	tests/decode/test_sampler.py tests/decode/formats/test_openai.py \
	tests/backends/eager/test_against_reference.py tests/backends/eager/test_serving.py::test_traces_as_one_graph \
	$(patsubst %,tests/engines/test_%.py,adapters_without_engines compile transformers)
LEFT_OUT := cpu or native_code or untraceable or unruly_batches

.venvs/oldest/.ready .venvs/newest/.ready: .venvs/%/.ready: pyproject.toml tools/pythons.mk
	@command -v micromamba > /dev/null || { echo "This target needs micromamba."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile hypothesis openai \
		-e '.[conformance,cpu,demo]'
	touch $@

test-oldest test-newest: export OMP_NUM_THREADS := 1
test-oldest test-newest: export PYTHONDONTWRITEBYTECODE :=
test-oldest test-newest: test-%: .venvs/%/.ready
	$(<D)/bin/python -m pytest -m "not slow" $(WITH_NUMBA)
	PORTABLE_SAMPLING_BACKEND=eager $(<D)/bin/python -m pytest -m "not slow" -k "not ($(LEFT_OUT))" $(IN_PLAIN_TORCH)
