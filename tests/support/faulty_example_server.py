"""The example server on a tiny model. A request's `model` names the audit's check whose fault it gets, if any."""

import sys
from pathlib import Path

import tiny_llama


def without(*keys):
    return lambda body: {name: value for name, value in body.items() if name not in keys}


def scaled(key, factor):
    return lambda body: body | {key: body[key] * factor} if key in body else body


def biases(change):
    return lambda body: body | {"logit_bias": {i: change(bias) for i, bias in body.get("logit_bias", {}).items()}}


#: Most faults are changes to the request. The others are planted in `main`.
REWRITES = {
    "greedy": lambda body: body | {"temperature": max(body.get("temperature", 1), 0.1)},
    "temperature": without("temperature"),
    "top-k": lambda body: body | {"top_k": body["top_k"] + 1} if body.get("top_k", 0) > 0 else body,
    "top-p": without("top_p"),
    "min-p": without("min_p"),
    "all-cuts": lambda body: body | {"top_p": 1, "min_p": 0} if body.get("top_k", 0) > 0 else body,
    "presence-penalty": scaled("presence_penalty", -1),
    "frequency-penalty": without("frequency_penalty"),
    "repetition-penalty": without("repetition_penalty", "repeat_penalty"),
    "logit-bias": biases(lambda bias: bias if bias == 100 else 0),
    "logit-ban": biases(lambda bias: max(bias, -1)),
    "seed": without("seed"),
    "stop": lambda body: body | {"stop": [stop for stop in body.get("stop", ()) if len(stop) < 5]},
    "max-tokens": lambda body: body | {"max_tokens": body["max_tokens"] + 1},
    "min-tokens": without("min_tokens"),
}


def main(folder):
    tiny_llama.save_for_transformers(folder)
    sys.path.insert(0, str(Path(__file__).parents[2] / "docs/examples"))
    import server
    import server_engine

    read_json, make_job, step = server.read_json, server.Completions.job, server_engine.Engine.step
    model = server_engine.SmolModel

    async def read_rewritten(http):
        body = await read_json(http)
        return REWRITES.get(body["model"], dict)(body)

    def make_faulty_job(self, body, *rest):
        if body["model"] == "seed-in-a-crowd" and self.engine.running:
            body = without("seed")(body)
        job = make_job(self, body, *rest)
        if body["model"] == "n":
            job.params_of = lambda index: job.params
        # Greedy verification of drafts samples the first token, and takes the likeliest one at most later positions.
        unscored = body["model"] == "later-tokens-unscored" and "logprobs" not in body
        job.turns_greedy = body["model"] == "later-tokens" or unscored
        return job

    def faulty_step(self):
        step(self)
        for request, choice in self.running.items():
            if choice.job.turns_greedy:
                self.sampler.state.temperature[request.slot] = 0

    server.read_json, server.Completions.job, server_engine.Engine.step = read_rewritten, make_faulty_job, faulty_step
    server_engine.SmolModel = lambda *arguments: model(*arguments, name=folder)
    sys.argv[1:] = ["--port", "0"]
    server.main()


if __name__ == "__main__":
    main(sys.argv[1])
