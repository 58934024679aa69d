"""Two samplers under random traffic. Every request must get what the plain loop gives it."""

import collections
import json
import random
import sys
from dataclasses import dataclass, field, replace

import pytest
import torch
from decode_plain import MAX_LEN, VOCAB, Echo, Made, Plain, TinyModel, decode
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import portable_sampling as ps

SLOTS, DRAFTS = 4, 4
MARKERS = [((1,), (2,), ()), ((1,), (2, 3, 4), ((4,), (6, 0))), ((1, 0), (2, 2, 3), ()), ((5,), (5,), ((8,),))]
LIMITS = {"max_logit_bias": 2, "max_allowed_token_ids": 4, "max_stop_sequence_tokens": 9, "max_bad_word_tokens": 6}


def random_params(rng, mode):
    def ids(least, most):
        return [rng.randrange(VOCAB) for _ in range(rng.randint(least, most))]

    options = {
        "temperature": rng.choice([0, 0.5, 1.7]),
        "top_k": rng.choice([1, 3, 50]),
        "top_p": rng.choice([0.5, 0.9]),
        "min_p": 0.1,
        "repetition_penalty": rng.choice([0.5, 2.0]),
        "frequency_penalty": 0.25,
        "presence_penalty": -0.5,
        "seed": rng.getrandbits(64),
        "min_tokens": rng.randint(0, 4),
        "max_tokens": rng.randint(4, 20),
        "stop_token_ids": ids(1, 2),
        "stop_sequences": [ids(1, 3), ids(2, 2), ids(2, 3)],
        "logit_bias": {rng.randrange(VOCAB): rng.choice([-torch.inf, 1.5]) for _ in range(2)},
        "allowed_token_ids": ids(1, 4),
        "bad_words": [ids(1, 3), ids(1, 3)],
        "logprobs": rng.randint(0, 3),
        "logprob_token_ids": ids(1, 2),
        "logprobs_mode": rng.choice(["raw", mode, *["tempered"] * (mode != "raw")]),
        "stops_while_thinking": False,
        "extra": {"echo": 2.0},
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.35}
    if rng.random() < 0.06:  # One token, and then nothing is left.
        chosen |= {"allowed_token_ids": [7], "bad_words": [[7, 7]]}
    return ps.SamplingParams(**chosen, thinking_budget=rng.choice([None, 0, 1, 3]), pooling=rng.random() < 0.08)


@dataclass(eq=False)
class Node:
    sampler: ps.Sampler
    outputs: ps.OutputQueue
    depth: int


@dataclass(eq=False)
class Job:
    node: Node
    request: ps.Request
    plain: Plain
    #: What the device has done, read from each step's output.
    made: int = 0
    done: bool = False
    aborted: bool = False
    #: Whether `finish` may be taking tokens back.
    cut: bool = False
    preemptions: int = 0
    deltas: list = field(default_factory=list)


class Traffic(RuleBasedStateMachine):
    ops = None
    #: How often each situation came up, so that a test can tell that it was tried.
    met = collections.Counter()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.jobs, self.by_request, self.nodes = [], {}, []

    @initialize(seed=st.integers(0, 2**32))
    def build(self, seed):
        """Hypothesis picks the order of events. Their details come from one generator, as it favours plain values."""
        self.rng = rng = random.Random(seed)
        seed, self.markers = rng.getrandbits(32), rng.choice(MARKERS)
        self.model, self.host_model = TinyModel(seed, self.ops.device), TinyModel(seed)
        self.mode, self.masks = rng.choice(
            [*[("raw", False)] * 2, ("raw", True), ("tempered", False), ("processed", True)]
        )
        for _ in range(2):
            sampler = ps.Sampler(
                self.ops,
                vocab_size=VOCAB,
                max_requests=SLOTS,
                max_len=MAX_LEN,
                drafter=ps.SuffixDrafter(self.ops, max_drafts=DRAFTS, max_depth=3, max_spec_factor=2, store_tokens=64),
                seed=rng.getrandbits(64),
                max_logprobs=3,
                max_logprob_token_ids=2,
                logprobs_mode=self.mode,
                entropy=True,
                sampling_mask=self.masks,
                routing=True,
                think_start=self.markers[0],
                think_end=self.markers[1],
                think_close=self.markers[2],
                stages=[Echo()],
                **LIMITS,
            )
            self.nodes.append(Node(sampler, ps.OutputQueue(sampler, capacity=3), rng.randint(0, 2)))
        for _ in range(4):
            self.add()

    def seated(self, node=None):
        return [job for job in self.jobs if job.request.slot is not None and node in (None, job.node)]

    def parked(self):
        return [job for job in self.jobs if job.request.slot is None and not job.aborted]

    def make_room(self, node):
        """Finished requests leave, perhaps before the host has heard of it, so their slots are reused early."""
        for job in self.seated(node):
            if job.done and not node.sampler.num_free_slots:
                self.met["slot reused with results in flight"] += job.request.num_placeholders > 0
                node.sampler.remove(job.request.slot)
                job.aborted = True
        return node.sampler.num_free_slots > 0

    @rule()
    def add(self):
        rng = self.rng
        node, params = rng.choice(self.nodes), random_params(rng, self.mode)
        prompt = [rng.randrange(VOCAB) for _ in range(rng.choice([1, 3, 6, 18]))]
        prompt += self.markers[0] * (rng.random() < 0.4)
        if self.make_room(node):
            request = node.sampler.request(node.sampler.add(prompt, params))
            self.track(Job(node, request, self.decoded(Plain(prompt, params, request.seed))))

    def track(self, job):
        self.jobs.append(job)
        self.by_request[job.request] = job

    def decoded(self, plain):
        return decode(self.host_model, plain, self.markers, self.mode)

    def changeable(self, what):
        """A request to change, or None. One that has just finished on the device may be among them."""
        jobs = [job for job in self.seated() if not job.request.params.pooling and not job.request.finish]
        if not jobs or self.rng.random() < 0.3:
            return None
        job = self.rng.choice(jobs)
        self.met[f"{what} with results in flight"] += job.request.num_placeholders > 0
        return job

    def rewrite(self, job, *appended, **changes):
        """From where the device is, the request goes on with these changes."""
        if job.done:
            return
        plain = replace(job.plain, made=job.plain.made[: job.made], finish=ps.Finish.NONE, stop_reason=None)
        plain = replace(plain, **changes, echo_from=plain.echo_from if plain.params.extra else job.made)
        plain = replace(plain, made=(*plain.made, *map(Made, appended[: plain.room])))
        job.made, job.done, job.plain = len(plain.made), not plain.room, self.decoded(plain)

    def other_params(self):
        return replace(random_params(self.rng, self.mode), pooling=False)

    @rule()
    def update(self):
        if job := self.changeable("updated"):
            job.node.sampler.update(job.request.slot, params := self.other_params())
            self.rewrite(job, params=params, seed=job.plain.seed if params.seed is None else params.seed)

    @rule()
    def fork(self):
        if (job := self.changeable("forked")) and job.node.sampler.num_free_slots:
            sampler, params = job.node.sampler, self.rng.choice([None, self.other_params()])
            child = Job(
                job.node, sampler.request(sampler.fork(job.request.slot, params)), job.plain, job.made, job.done
            )
            self.rewrite(child, params=child.request.params, seed=child.request.seed)
            self.track(child)

    @rule()
    def append(self):
        if job := self.changeable("appended to"):
            tokens = [self.rng.randrange(VOCAB) for _ in range(self.rng.randint(1, 4))]
            job.node.sampler.append(job.request.slot, tokens)
            self.rewrite(job, *tokens)

    @rule()
    def finish(self):
        if self.rng.random() < 0.5 and (job := self.changeable("finished")):
            keep = self.rng.choice([None, self.rng.randint(0, job.made + 1)])
            job.node.sampler.finish(job.request.slot, keep)
            kept = job.made if keep is None else min(keep, job.made)
            if not job.done or kept == keep:
                reason = job.plain.stop_reason if job.done and kept == job.made else None
                job.plain = replace(job.plain, made=job.plain.made[:kept], finish=ps.Finish.STOP, stop_reason=reason)
            job.made, job.done, job.cut = kept, True, True

    @rule()
    def step(self):
        rng = self.rng
        for node in self.nodes:
            batch = [job for job in self.seated(node) if rng.random() < 0.85] + [None] * rng.randint(0, 1)
            rng.shuffle(batch)
            self.run(node, batch, rng, rng.choice(["none", "suffix", "guessed", "guessed", "tree", "tree"]))
        for job in self.seated():
            if self.is_mid_end(job) and not job.done:  # Too brief a moment to leave to chance.
                rng.choice([self.preempt_job, self.move_job, lambda job: None])(job)

    def guesses(self, job, rng):
        """Mostly right, and running on past the request's end."""
        right = job.plain.tokens[job.made :] if job else []
        drafts = [token if rng.random() < 0.9 else rng.randint(-1, VOCAB) for token in right]
        return [*drafts, *(rng.randrange(VOCAB) for _ in range(DRAFTS))][:DRAFTS]

    def tree_of(self, job, rng):
        """Parents and drafts. A draft is often the right token for its depth, and so often equal to a sibling."""
        right, parents, depths = self.guesses(job, rng), [], {-1: -1}
        for draft in range(DRAFTS):
            parents.append(parent := rng.choice([*range(-1, draft), draft - 1, draft - 1]))
            depths[draft] = depths[parent] + 1
        drafts = [right[depths[draft]] if rng.random() < 0.6 else rng.randint(-1, VOCAB) for draft in range(DRAFTS)]
        return parents, drafts

    def run(self, node, batch, rng, drafting):
        sampler, device = node.sampler, self.ops.device
        slots, drafts = [job.request.slot if job else -1 for job in batch], {}
        if drafting != "none":
            guessed = torch.tensor([self.guesses(job, rng) for job in batch], dtype=torch.int64).view(-1, DRAFTS)
            sizes = [rng.choice([1, 3, DRAFTS + 1, DRAFTS + 1, DRAFTS + 2]) for _ in batch]
            drafts["drafts"] = sampler.draft(slots) if drafting == "suffix" else guessed.to(device)
            if drafting == "tree":
                trees = torch.tensor([self.tree_of(job, rng) for job in batch], dtype=torch.int64, device=device)
                drafts["parents"], drafts["drafts"] = trees.view(-1, 2, DRAFTS).unbind(1)
            drafts["row_starts"] = torch.tensor([0, *sizes], device=device).cumsum(0)
            slots = [slot for slot, size in zip(slots, sizes, strict=True) for _ in range(size)]
        input_ids, positions, _ = sampler.next_inputs(slots, **drafts)
        logits, routing = self.model(input_ids, positions)
        pooled = torch.zeros((len(batch), 3), dtype=torch.bfloat16, device=device)
        for row, job in enumerate(batch):
            pooled[row] = self.model.pooled(job.request.prompt_ids if job else ())
        out = sampler.step(logits, slots, routing=routing, pooled=pooled, **drafts)
        node.outputs.put(out, rng.choice([None, [job and job.request for job in batch]]))
        self.met["a tree's run skipped a row"] += int((out.accepted_rows.diff() > 1).any())
        for job, count, finish in zip(batch, out.num_tokens.tolist(), out.finish.tolist(), strict=True):
            if job is None:
                assert (count, finish) == (0, ps.Finish.NONE)
                continue
            self.met["finished and stepped again"] += job.done
            self.met["stop inside a run"] += count > 1 and finish == ps.Finish.STOP
            self.met["forced inside a run"] += any(job.plain.forced[job.made + 1 : job.made + count])
            self.met["suffix draft accepted"] += count > 1 and drafting == "suffix"
            assert not (job.done and count)
            job.made, job.done = job.made + count, bool(finish)
        while len(node.outputs) > node.depth:
            self.receive(node.outputs.get())

    def receive(self, deltas):
        for delta in deltas:
            self.by_request[delta.request].deltas.append(delta)

    def is_mid_end(self, job):
        return 0 < job.made < len(job.plain.forced) and job.plain.forced[job.made - 1] and job.plain.forced[job.made]

    @rule()
    def preempt(self):
        if self.seated():
            self.preempt_job(self.rng.choice(self.seated()))

    def preempt_job(self, job):
        self.met["preempted inside a forced end"] += self.is_mid_end(job)
        assert job.node.sampler.preempt(job.request.slot) is job.request
        job.preemptions += not job.done

    @rule()
    def resume(self):
        for job in self.parked():
            if self.make_room(job.node):
                job.node.sampler.resume(job.request)

    @rule()
    def move(self):
        if movable := [job for job in self.seated() + self.parked() if not job.done]:
            self.move_job(self.rng.choice(movable))

    def move_job(self, job):
        target = self.nodes[job.node is self.nodes[0]]
        if not self.make_room(target):
            return
        self.met["moved inside a forced end"] += self.is_mid_end(job)
        self.met["moved with results in flight"] += job.request.num_placeholders > 0
        data = json.dumps(job.node.sampler.export_request(job.request), allow_nan=False)
        if job.request.slot is not None:
            job.node.sampler.remove(job.request.slot)
        while len(job.node.outputs):  # So that its deltas from the two queues are seen in order.
            self.receive(job.node.outputs.get())
        job.node, job.request = target, target.sampler.request(target.sampler.import_request(json.loads(data)))
        self.by_request[job.request] = job

    @rule()
    def abort(self):
        rng = self.rng
        if self.seated() and rng.random() < 0.4:
            job = rng.choice(self.seated())
            job.node.sampler.remove(job.request.slot)
            job.aborted = True

    @invariant()
    def readers_see_only_real_tokens(self):
        for job in self.jobs:
            if job.cut and not job.request.finish:
                continue
            tokens = job.request.tokens
            assert tokens == job.plain.tokens[: len(tokens)]
            assert len(tokens) <= job.made <= len(tokens) + job.request.num_placeholders

    def teardown(self):
        if sys.exc_info()[0] is not None:
            return
        while waiting := [job for job in self.jobs if not job.done and not job.aborted]:
            self.resume()
            for node in {job.node: None for job in waiting}:
                self.run(node, self.seated(node), self.rng, self.rng.choice(["suffix", "guessed"]))
        for node in self.nodes:
            node.outputs.close()
            self.receive(node.outputs)
        for job in self.jobs:
            self.check(job)

    def check(self, job):
        request, plain, params = job.request, job.plain, job.request.params
        assert request.tokens == plain.tokens[: None if job.done else job.made]
        assert request.finish == (plain.finish if job.done else ps.Finish.NONE)
        assert request.num_placeholders == 0
        assert request.stop_reason == (plain.stop_reason if job.done else None)
        streamed = [token for delta in job.deltas for token in delta.tokens]
        assert streamed[: len(streamed) - sum(delta.dropped for delta in job.deltas)] == request.tokens
        assert [delta.finish for delta in job.deltas if delta.finish] == [plain.finish] * job.done
        assert sum(delta.preempted for delta in job.deltas) == job.preemptions
        self.met["pooling" if params.pooling else request.finish.name] += 1

        made = plain.made[: job.made]
        entropies = [entry.params and float(torch.special.entr(entry.logprobs.exp()).sum()) for entry in made]
        assert request.entropy == pytest.approx(entropies, abs=1e-4)
        assert list(map(tokens_in, request.sampling_mask)) == [entry.kept for entry in made] * self.masks
        for got, entry in zip(request.logprobs or [None] * job.made, made, strict=True):
            check_logprobs(got, entry)
        routing = [] if request.routing is None else list(map(tuple, request.routing.tolist()))
        if routing or any(entry.params for entry in made):
            assert routing == [entry.routing for entry in made] * (job.done or job.aborted)
        if params.pooling and job.done:
            assert torch.equal(request.pooled, self.model.pooled(request.prompt_ids))
        else:
            assert request.pooled is None


def tokens_in(words):
    return None if words is None else [token for token in range(VOCAB) if int(words[0]) >> token & 1]


def check_logprobs(got, made):
    params, row = made.params, made.logprobs
    if params is None or (params.logprobs is None and not params.logprob_token_ids):
        assert got is None
        return
    ranked = row.argsort(descending=True, stable=True)[: params.logprobs or 0]
    best = ranked[row[ranked].isfinite()].tolist()
    assert (got.logprob, got.rank) == (pytest.approx(float(row[made.token]), abs=1e-4), (row >= row[made.token]).sum())
    assert list(got.top) == best
    assert got.top == pytest.approx({i: float(row[i]) for i in best}, abs=1e-4)
    assert got.named == pytest.approx({i: float(row[i]) for i in params.logprob_token_ids}, abs=1e-4)


def run_traffic(ops, examples, steps):
    """Returns how often each situation came up."""
    machine = type("Traffic", (Traffic,), {"ops": ops, "met": collections.Counter()})
    quiet = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=steps, **quiet))
    return machine.met


if __name__ == "__main__":
    print(json.dumps(run_traffic(ps.select("cpu", backend=sys.argv[1], verify=False), *map(int, sys.argv[2:]))))
