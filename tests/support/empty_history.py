"""For `offline cuda --script`: a long bad word that the drafts alone match, beside a history that has no address."""

import torch

import portable_sampling as ps

ops = ps.select("cpu", backend="cuda", verify=False)
logits, word, none = torch.zeros(12, 16), torch.arange(12).int()[None], torch.zeros(1).int()
ops.apply_bad_words(
    logits,
    slots=torch.zeros(12).long(),
    bad_word_ids=word,
    bad_word_offsets=torch.tensor([[0, 12]]).int(),
    num_bad_words=torch.ones(1).int(),
    history=torch.zeros(1, 0).int(),
    prompt_lengths=none,
    lengths=none,
    drafts=word[:, :11],
    row_starts=torch.tensor([0, 12]),
)
assert logits.isinf().nonzero().tolist() == [[11, 11]]
