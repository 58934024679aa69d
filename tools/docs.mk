.PHONY: docs

# Rewrites docs/reference.md and the generated half of docs/ops.md.
docs: $(READY)
	$(BIN)/python tools/op_reference.py
	$(BIN)/python tools/api_reference.py
