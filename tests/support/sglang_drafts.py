"""Trees of drafts as SGLang builds them. The target and the drafter are tables of logits by the last token."""

import contextlib
from unittest import mock

from sglang_on_cpu import VOCAB, configured  # isort: skip

import torch
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.layers.sampler import create_sampler
from sglang.srt.speculative import eagle_utils, spec_utils
from sglang.srt.speculative.eagle_info import EagleVerifyInput

from portable_sampling.engines.sglang import verify as sglang_verify

GENERATOR = torch.Generator().manual_seed(0)
TARGET = 5 * torch.randn(VOCAB, VOCAB, generator=GENERATOR)
DRAFTER = TARGET + 2 * torch.randn(VOCAB, VOCAB, generator=GENERATOR)

STEPS = 3


@contextlib.contextmanager
def speculating(backend, algorithm="EAGLE", **arguments):
    """SGLang's tree kernels for Intel's GPUs are Triton's, so they run here in its interpreter."""
    with (
        configured(backend, speculative_algorithm=algorithm, **arguments),
        mock.patch.object(spec_tree, "_is_xpu", True),
        mock.patch.object(eagle_utils, "_tree_accept", sglang_verify.stock_tree_accept),
    ):
        create_sampler()
        yield


def drafted(last, lengths, topk, width):
    """As EAGLE's worker drafts: the best children of the best nodes, and then the best of all those."""
    tokens, scores, found = last, None, ([], [], [])
    for step in range(STEPS):
        best = DRAFTER[tokens].softmax(1).topk(topk)
        tokens, _, scores, level = spec_utils.select_top_k_tokens(step, *best, None, scores, topk)
        for kept, part in zip(found, level, strict=True):
            kept.append(part)
    chosen = eagle_utils.organize_draft_results(*found, width)
    total = int(lengths.sum())
    *tree, draft_token = eagle_utils.build_tree_kernel_efficient(last, *chosen, lengths, total, topk, STEPS, width)
    return EagleVerifyInput(draft_token, *tree, None, STEPS, topk, width, None, total, lengths)
