"""The checks that each setting shapes the draws."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from .check import FORCE, SEARCH_REQUESTS, Check, Notes, Session, Unsupported, Wrong, is_plain
from .draws import FIRST_TOKEN_FACTOR, PROBE_REQUESTS, Draw, collect
from .rules import ORDERS, PLAIN, Order, Rule, unlisted_mass
from .server import PROMPTS
from .statistics import SLACK, Array, Count, Trial, widened

# Without log-probabilities, completions have this many tokens, and each token's log-probability may be this far off.
_SHORT, _UNSCORED_MARGIN, _UNSCORED_FACTOR = 8, 0.1, 4

_CUT = "a token that these settings remove"
_CHANGED = "a token that these settings make likelier"


def _softmax(scores: Array) -> Array:
    weights: Array = np.exp(scores - scores.max())
    return weights / float(weights.sum())


def _events(rule: Rule, order: Order, draw: Draw) -> Iterator[tuple[str, Trial]]:
    """The trials that one draw makes, by the names of their events.

    Only listed tokens have known weights, so most events are judged given that the draw is one of those.

    The fault that is looked for is to ignore the rule. For plain sampling, it is to take the most likely token at
    every position but the first.
    """
    logprobs, drawn, size = draw.logprobs, draw.index, len(draw.texts)
    among = list(draw.comparable(beside_prompt=rule.penalizes))
    plain = np.append(np.exp(logprobs), unlisted_mass(logprobs))
    if rule.cuts:
        if not draw.is_whole:
            return
        if (first_cut := rule.num_kept(logprobs, order, draw.margin)) < size:
            is_cut = is_plain(draw.token.text) and draw.token.logprob <= logprobs[first_cut]
            yield _CUT, Trial.of(is_cut, 0, 0, plain[first_cut:].sum())
        num_sure = rule.num_kept(logprobs, order, -draw.margin)
        among = [at for at in among if at < num_sure]
    if rule.bias and rule.bias[2] == -FORCE:
        banned = np.array([text == rule.bias[1] for text in draw.texts])
        if banned.sum() == 1:
            yield _CUT, Trial.of(drawn < size and bool(banned[drawn]), 0, 0, plain[:-1][banned].sum())
        return

    scores = rule.scores(draw.texts, logprobs, draw.repeats)
    if rule == PLAIN:  # Only then is the weight of all other tokens together known too.
        among, scores = [*among, size], np.append(scores, math.log(plain[-1] + 1e-12))
    if drawn not in among or len(among) < 2:
        return
    right, places = _softmax(scores[among]), np.array(among)
    faulty = (places == among[0]) * 1.0 if rule == PLAIN and not draw.is_first else plain[among] / plain[among].sum()
    events = {f"the most likely token {'at the start' if draw.is_first else 'later on'}": places == among[0]}
    if rule == PLAIN:
        events[f"a token outside the {size} most likely"] = places == size
    elif rule.cuts:
        events["the least likely token that these settings keep"] = places == among[-1]
    if rule != PLAIN and (changed := right > faulty * 1.001).any():
        events[_CHANGED] = changed
    for name, members in events.items():
        low, high = widened(float(right[members].sum()), draw.margin / (rule.temperature or 1))
        yield name, Trial.of(bool(members[among.index(drawn)]), low, high, faulty[members].sum())


@lru_cache(maxsize=2**14)
def _trials(rule: Rule, order: Order, draw: Draw) -> list[tuple[str, Trial]]:
    """Draws repeat wherever the text before them does: at first tokens, in greedy text, and with a small model."""
    return list(_events(rule, order, draw))


def _counts(session: Session, rule: Rule, order: Order, draws: Sequence[Draw]) -> dict[str, Count]:
    counts: dict[str, Count] = defaultdict(session.count)
    for draw in draws:
        for name, trial in _trials(rule, order, draw):
            counts[name].trials.append(trial)
    return counts


def _fault(counts: Mapping[str, Count]) -> str:
    names = sorted(counts, key=lambda name: (name not in (_CUT, _CHANGED), "outside" in name))
    return next((f"it drew {name} {counts[name]}" for name in names if counts[name].fails), "")


def _conclude(notes: Notes, counts: Mapping[str, Count]) -> None:
    """A test that would miss a server which always has the fault is no pass."""
    if fault := _fault(counts):
        raise Wrong(fault)
    notes.detectable = min(filter(None, (count.detectable() for count in counts.values())), default=None)
    if notes.detectable is None:
        raise Unsupported(
            f"these draws would not show the fault, which changes too little on this model. {notes.remark} "
            "More --draws may help"
        )


def _draws(session: Session, notes: Notes, rule: Rule) -> list[Draw]:
    notes.settings = rule.body
    draws, notes.remark = collect(session, rule.body, rule.penalizes)
    notes.trials = len(draws)
    return draws


def _follows(rule: Rule, session: Session, notes: Notes) -> None:
    """For one setting, with which all orders agree."""
    counts = _counts(session, rule, ORDERS[0], _draws(session, notes, rule))
    has_effect = _CHANGED in counts and counts[_CHANGED].without_the_setting().fails
    if rule.penalizes and session.server.chat and has_effect and (fault := _fault(counts)):
        raise Unsupported(
            f"{fault}. The penalty has an effect, and may also count a chat template that a client can't see"
        )
    _conclude(notes, counts)


def _in_some_order(session: Session, notes: Notes) -> None:
    rule = Rule(temperature=0.6, top_k=6 if session.server.num_logprobs >= 10 else 3, top_p=0.8, min_p=0.1)
    draws = _draws(session, notes, rule)
    counts = {order.engine: _counts(session, rule, order, draws) for order in ORDERS}
    if not (fitting := [engine for engine in counts if not _fault(counts[engine])]):
        raise Wrong(f"the draws fit no engine's order. In vLLM's, {_fault(counts['vLLM'])}")
    _conclude(notes, counts[fitting[0]])
    notes.remark = f"The draws fit the order of {' or '.join(fitting)}. {notes.remark}".strip()


def _biased(bias: float, session: Session, notes: Notes) -> None:
    """Forcing a token shows its text, by which it is then found in the lists."""
    session.needs_logprobs()
    server, token = session.server, session.known_token
    notes.settings = {"logit_bias": {str(token): FORCE}}
    forced = server.complete_all((prompt, {**notes.settings, "max_tokens": 4}) for prompt in PROMPTS)
    texts = list(dict.fromkeys(each.text for choice in forced for each in choice.tokens))
    # Some servers drop the space before a word at the start of the output.
    if len({text.strip() for text in texts}) > 1:
        raise Wrong(f"a bias of {FORCE} must force its token, but it drew {', '.join(map(server.quoted, texts[:4]))}")
    if not texts or not is_plain(texts[-1]):
        raise Unsupported(f"token {token} has no text by which to find it among the log-probabilities")
    _follows(dataclasses.replace(PLAIN, bias=(token, texts[-1], bias)), session, notes)


def _unscored(session: Session, notes: Notes) -> None:
    """A server may not use drafts when it is asked for log-probabilities. This counts copies of the greedy text."""
    session.needs_logprobs()
    server, copies = session.server, session.count()
    chances = {}
    for prompt in PROMPTS:
        greedy = server.complete(prompt, temperature=0, max_tokens=_SHORT)
        is_scored = all(token.top and is_plain(token.text) for token in greedy.tokens)
        if len(greedy.tokens) == _SHORT and is_scored and greedy.text.strip() and not greedy.unscored_letters:
            whole = math.exp(sum(token.logprob + _UNSCORED_MARGIN for token in greedy.tokens)) + 3 * SLACK
            chances[prompt, greedy.text] = whole, math.exp(greedy.tokens[0].logprob)
    if not chances:
        raise Unsupported(f"no greedy completion had {_SHORT} tokens with log-probabilities and visible text")
    (prompt, text), (whole, first) = max(chances.items(), key=lambda item: item[1][1] - item[1][0])
    notes.trials = _UNSCORED_FACTOR * session.completions
    for choice in server.complete_all([(prompt, {"scored": False, "max_tokens": _SHORT})] * notes.trials):
        copies.add(choice.text == text, 0, whole, first)
    _conclude(notes, {"the whole greedy text": copies})


def _check(name: str, claim: str, run: Rule | partial[None], requests: int = 0) -> Check:
    factor = 1 if isinstance(run, Rule) and run.penalizes else FIRST_TOKEN_FACTOR
    return Check(
        name, claim, partial(_follows, run) if isinstance(run, Rule) else run, PROBE_REQUESTS + requests, factor
    )


_BIAS_REQUESTS = SEARCH_REQUESTS + len(PROMPTS)
CHECKS = (
    Check("later-tokens", "Every token is sampled, and not only the first.", partial(_follows, PLAIN), 0, 1),
    Check(
        "later-tokens-unscored",
        "Later tokens are also sampled when no log-probabilities are asked for.",
        _unscored,
        len(PROMPTS),
        _UNSCORED_FACTOR,
    ),
    _check("greedy", "Temperature 0 gives the most likely token.", Rule(temperature=0)),
    _check("temperature", "The temperature divides the logits.", Rule(temperature=0.5)),
    _check("top-k", "Top-k keeps exactly the k most likely tokens.", Rule(top_k=3)),
    _check("top-p", "Top-p keeps the fewest tokens that reach p.", Rule(top_p=0.6)),
    _check("min-p", "Min-p keeps the tokens with at least p times the highest probability.", Rule(min_p=0.2)),
    _check("all-cuts", "Temperature and the three cuts combine in some engine's order.", partial(_in_some_order)),
    _check("presence-penalty", "A token that is in the output is lowered once.", Rule(presence_penalty=2)),
    _check(
        "frequency-penalty", "A token is lowered for each time that it is in the output.", Rule(frequency_penalty=1)
    ),
    _check("logit-bias", "A bias is added to its token's logit.", partial(_biased, 2), _BIAS_REQUESTS),
    _check("logit-ban", "A bias of -100 removes its token.", partial(_biased, -FORCE), _BIAS_REQUESTS),
)
