"""What the hooks of one vLLM process share."""

from dataclasses import dataclass, field

from torch.utils.weak import WeakTensorKeyDictionary


@dataclass
class Process:
    #: The `seen` bits that belong to a table of counts, and whether any request has a penalty that reads the two.
    #: vLLM's `post_update` is given only the counts.
    seen_of: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)
    #: The most drafts that a request may have in a step.
    max_drafts: int = 0
    #: False under rules such as block verification. They look at drafts past the first refusal, so a position that is
    #: drafted again needs new noise, which vLLM's draw gives it.
    standard_verification: bool = True


process = Process()
