"""SuffixDecoding with plain suffix trees: exact counts of every substring, no limit on voters, no eviction."""

from collections import defaultdict


class Node:
    def __init__(self):
        self.count, self.children = 0, defaultdict(Node)


class SuffixTree:
    """Counts the substrings of up to `depth` tokens, with one node for each."""

    def __init__(self, depth):
        self.root, self._depth, self._open = Node(), depth, []

    def extend(self, tokens):
        for token in tokens:
            self._open = [node.children[token] for node in [self.root, *self._open[: self._depth - 1]]]
            for node in self._open:
                node.count += 1

    def end_sequence(self):
        self._open = []

    def find(self, pattern):
        node = self.root
        for token in pattern:
            if (node := node.children.get(token)) is None:
                break
        return node


class TreeDrafter:
    """One tree for the running request, and one for all earlier outputs. Both are deep enough for any draft."""

    def __init__(self, store_tokens, max_drafts=8, max_depth=24, max_spec_factor=1.0, min_token_prob=0.1):
        self.max_drafts, self.max_depth = max_drafts, max_depth
        self.max_spec_factor, self.min_token_prob = max_spec_factor, min_token_prob
        self._shared, self._sharing = SuffixTree(max_depth + max_drafts), store_tokens > 0
        self._start_request()

    def _start_request(self):
        self._own, self._known = SuffixTree(self.max_depth + self.max_drafts), 0

    def propose(self, history):
        self._own.extend(history[self._known :])
        self._known = len(history)
        proposals = [
            self._follow(tree.find(history[-matched:]), min(int(matched * self.max_spec_factor), self.max_drafts))
            for matched in range(min(self.max_depth, len(history)), 0, -1)
            for tree in (self._own, self._shared)
        ]
        return max(proposals, key=lambda proposal: proposal[0])[1]

    def _follow(self, node, most):
        score, probability, tokens = 0.0, 1.0, []
        while node is not None and node.children and len(tokens) < most:
            siblings = sum(child.count for child in node.children.values())
            token, node = max(node.children.items(), key=lambda item: item[1].count)
            probability *= node.count / siblings
            if probability < self.min_token_prob:
                break
            score += probability
            tokens.append(token)
        return score, tokens

    def finish(self, output):
        if self._sharing:
            self._shared.extend(output)
            self._shared.end_sequence()
        self._start_request()
