.PHONY: docs

# Rewrites the generated half of docs/ops.md.
docs: $(READY)
	$(BIN)/python tools/op_reference.py
