"""Which cases a run has, and how long it spends on each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from portable_sampling.ops import OPS

from ..harness.op_names import known_ops
from .measuring import Effort
from .peers import NAMES
from .results import STEP, Case, Source
from .settings import DEEP_CUTS, DRAWS, LONG_LISTS, LONG_LOGPROBS, RULES, SIDE_OUTPUTS, SOFT_CAPS, WATERMARKED
from .targets import cpu, gpu, step_costs
from .verdict import BATCH, SCALE, VOCAB
from .workload import lacking

_SETTINGS = {
    "sample": (*DRAWS, *LONG_LISTS),
    STEP: (
        *(*DRAWS, "chain", "tree", "draft-model", "repetition-stop"),
        *(*RULES, *DEEP_CUTS, *SIDE_OUTPUTS, *SOFT_CAPS, *WATERMARKED),
    ),
    "topk_logprobs": ("typical", *LONG_LOGPROBS),
    "rejection_sample": ("token-drafts", "draft-logits"),
    "apply_soft_cap": ("soft-cap",),
    "gumbel_sample": ("temperature",),
    "apply_min_p": ("min-p",),
    "apply_top_k_top_p": ("cuts", "top-p"),
    "sampling_mask": ("cuts",),
    "screen_logits": ("screened",),
    "find_repetitions": ("repetition-stop",),
    **{stage.op.name: (name,) for name, setting in RULES.items() for stage in setting.stages if stage.op},
}
known_ops(_SETTINGS, also=[STEP])
#: These come first, in case the time runs out.
_FIRST = known_ops(("sample", STEP, "topk_logprobs", "rejection_sample"), also=[STEP])
_USUAL_DRAFTS = 3
_TREE_DRAFTS = 6  # Two levels of two children each.
_MOST_ROWS = 1536  # Beyond this the peers' float32 copies and sorts outgrow a GPU.


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    cases: tuple[Case, ...]
    effort: Effort
    #: The cases that peers sit out, since only our own growth is wanted from them.
    solo: frozenset[Case] = frozenset()
    #: Peers that no target of the suite is about.
    without: tuple[str, ...] = ()
    #: Cases that have not begun after this long are left out, and listed as missing.
    seconds: float = float("inf")
    #: Start-up is measured once this many cases have run. None leaves it out.
    start_up_after: int | None = None
    #: How many threads torch is given. None leaves them as they are.
    threads: int | None = None


def uncovered() -> dict[str, str]:
    """The ops that have no cases, and why."""
    return {op: f"the benchmark cannot make its {', '.join(names)}" for op in OPS if (names := lacking(op))}


def _scenarios(ops: Iterable[str], drafts: Sequence[int]) -> Iterator[tuple[str, str, int]]:
    for op in ops:
        needs_drafts = op != STEP and "drafts" in OPS[op].kinds.keys() - OPS[op].defaults.keys()
        for setting in _SETTINGS.get(op, ("typical",)):
            counts = drafts if needs_drafts else (0, *drafts) if (op, setting) == (STEP, "top-k-top-p") else (0,)
            if setting in ("chain", "tree"):
                counts = (_TREE_DRAFTS,)
            elif setting == "draft-model":
                counts = (_USUAL_DRAFTS,)
            yield from ((op, setting, count) for count in dict.fromkeys(counts))


def _has_logits(op: str) -> bool:
    return op == STEP or "logits" in OPS[op].kinds


def build(
    name: str,
    *,
    on_cpu: bool,
    has_model: bool,
    backend: str = "",
    ops: Sequence[str] = (),
    settings: Sequence[str] = (),
    batches: Sequence[int] = (),
    vocabs: Sequence[int] = (),
    dtype: str | None = None,
) -> Suite:
    """`name` is "quick", "standard", "targets", "step-costs" or "full".

    The last five arguments replace the suite's own choices.
    """
    chosen = [op for op in dict.fromkeys((*_FIRST, *OPS)) if op not in uncovered() and op in (ops or [op])]
    source: Source = "model" if has_model else "normal"
    sizes: Sequence[int] = (1, 8, BATCH) if on_cpu else gpu.BATCHES
    widths: Sequence[int] = (VOCAB,)
    drafts: Sequence[int] = (_USUAL_DRAFTS,)
    dtypes: Sequence[str] = ("float32",) if on_cpu else ("bfloat16",)
    effort = Effort(5, 200, 0.2) if on_cpu else Effort(200, 200, 0.5)
    native = name == "targets" and on_cpu and backend == cpu.BACKEND
    if native:
        sizes, dtypes, effort = (1, BATCH), cpu.DTYPES, Effort(5, 200, 0.15, outclassed=2.5)
    elif name == "quick":
        sizes, widths, effort = (1, 8), (32_000,), Effort(5, 30, 0.02)
    elif name == "full":
        sizes, widths, drafts = (1, 4, 32, 256, 1024), (32_000, VOCAB, 262_144), range(6)
        effort = Effort(3 if on_cpu else 20, 200, 0.5)

    of_steps: list[Case] = []
    if name in ("targets", step_costs.SUITE) and STEP in chosen:
        of_steps = [
            case.resized(batch)
            for vocab in vocabs or widths
            for case in step_costs.cases(source, vocab, dtype or dtypes[0])
            for batch in batches or [case.batch]
            if case.setting in (settings or [case.setting])
        ]
    if name == step_costs.SUITE:
        return Suite(name=name, cases=tuple(dict.fromkeys(of_steps)), effort=Effort(15, 200, 0.5), without=NAMES)

    cases = []
    for (op, setting, count), vocab in product(_scenarios(chosen, drafts), vocabs or widths):
        sources = [source]
        if name == "full" and _has_logits(op):
            sources += ["normal", "flat"]
        elif name != "quick" and op in ("sample", STEP) and setting == "top-p":
            sources += ["normal"]
        kinds = dtypes if _has_logits(op) else dtypes[:1]
        if op == "apply_top_k_top_p" and not on_cpu:  # Engines cut a float32 copy, and vLLM's kernel takes no other.
            kinds = ("float32",)
        most_rows = BATCH if setting == "all-logprobs" else _MOST_ROWS
        cases += [
            Case(op=op, setting=setting, drafts=count, source=rows, vocab=vocab, dtype=kind, batch=batch)
            for rows, kind, batch in product(sources, [dtype] if dtype else kinds, batches or sizes)
            if batches or batch * (count + 1) <= most_rows
        ]

    def compared_with(case: Case) -> list[Case]:
        if native:
            return [] if batches or vocabs else cpu.scaling_cases(case)
        grows = name == "targets" and on_cpu and (case.op, case.batch) == ("sample", BATCH) and case.setting in DRAWS
        return [case.resized(BATCH * SCALE)] * grows

    # Cases that are compared run side by side, since a machine's speed drifts.
    cases = [case for case in cases if case.setting in (settings or [case.setting])]
    every = tuple(dict.fromkeys(each for case in (*cases, *of_steps) for each in (case, *compared_with(case))))
    suite = Suite(name=name, cases=every, effort=effort, solo=frozenset(every) - set(cases))
    whole = not (ops or settings)
    if native:
        return replace(suite, threads=1, start_up_after=0 if whole else None)
    return _for_gpu_targets(suite, whole) if name == "targets" and not on_cpu else suite


def _for_gpu_targets(suite: Suite, whole: bool) -> Suite:
    """The headline comes first, then start-up, and last the case that may be slow."""
    headline = [case for case in suite.cases if gpu.is_headline(case)]
    rest = sorted((case for case in suite.cases if case not in headline), key=lambda c: c.setting == "all-logprobs")
    return replace(
        suite,
        cases=(*headline, *rest),
        without=("transformers",),
        seconds=420,
        start_up_after=len(headline) if whole else None,
    )
