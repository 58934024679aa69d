"""The audit of a running OpenAI-compatible server, which tests its sampler as a client would."""
