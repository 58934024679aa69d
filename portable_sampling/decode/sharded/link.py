"""The collectives, and the consistency check that stops ranks from entering different ones."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_STATEMENT_BYTES = 2048
_SEPARATOR = "\n"


class Link:
    """One rank's connection to its group.

    Device tensors are sent through `group`. The consistency check runs on the host, through `host_group`.
    """

    def __init__(self, group: "dist.ProcessGroup | None", host_group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group before making a VocabShard")
        self._group = _member_of("group", dist.group.WORLD if group is None else group)
        self._host_group = self._group if host_group is None else _member_of("host_group", host_group)
        if "cpu:" not in (backends := dist.get_backend_config(self._host_group)):
            raise ValueError(f"host_group must be a group for CPU tensors, such as a gloo one, not {backends}")
        if dist.get_process_group_ranks(self._group) != dist.get_process_group_ranks(self._host_group):
            raise ValueError("host_group must have the same ranks as group")
        self._size = dist.get_world_size(self._group)
        self._compared = self._agreed = False
        self._failure: str | None = None

    def sum(self, words: Tensor) -> Tensor:
        return self._reduce(words, dist.ReduceOp.SUM, self._group)

    def max(self, words: Tensor) -> Tensor:
        return self._reduce(words, dist.ReduceOp.MAX, self._group)

    def gather(self, words: Tensor) -> Tensor:
        """Gather an [N, n] tensor from each rank, as [N, ranks, n]."""
        return self._gather(words, self._group).transpose(0, 1)

    def gather_on_host(self, numbers: Sequence[int]) -> list[list[int]]:
        return self._gather(torch.tensor(numbers, dtype=torch.int64, device="cpu"), self._host_group).tolist()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap a call that contains an `agree`. If this rank raises an error before it, the other ranks raise too."""
        if self._failure is not None:
            raise RuntimeError(f"this VocabShard's ranks are out of step since an earlier error: {self._failure}")
        self._compared = self._agreed = False
        try:
            yield
        except BaseException as error:
            if self._agreed:  # The other ranks are now waiting in collectives that this rank will never join.
                self._failure = self._failure or repr(error)
            elif not self._compared and isinstance(error, Exception):
                with suppress(RuntimeError):
                    self._compare(f"refused the call ({error})")
            raise
        self._compared = self._agreed = False

    def agree(self, **facts: object) -> None:
        """Raise an error on every rank unless all ranks pass the same facts.

        A collective whose size differs between ranks would abort or hang the process. So this check has a fixed size,
        and runs on the host.
        """
        statements = self._compare(_SEPARATOR.join(f"{name}={value}" for name, value in facts.items()))
        if statements:
            raise ValueError(f"the ranks disagree: {_differences(statements)}")
        self._agreed = True

    def _compare(self, statement: str) -> list[str]:
        """Compare this rank's statement with the others. Returns all the statements, or [] if they are equal."""
        self._compared, text = True, statement.encode(errors="replace")
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
        bounds = torch.tensor([digest, -digest], dtype=torch.int64, device="cpu")
        if self._reduce(bounds, dist.ReduceOp.MAX, self._host_group).tolist() == [digest, -digest]:
            return []
        padded = bytearray(text[:_STATEMENT_BYTES].ljust(_STATEMENT_BYTES))
        texts = self._gather(torch.frombuffer(padded, dtype=torch.uint8), self._host_group)
        return [bytes(row).decode(errors="replace").rstrip() for row in texts.tolist()]

    def _reduce(self, words: Tensor, operation: Any, group: "dist.ProcessGroup") -> Tensor:
        words = words.contiguous()
        self._run(dist.all_reduce, words, operation, group)
        return words

    def _gather(self, words: Tensor, group: "dist.ProcessGroup") -> Tensor:
        gathered = words.new_empty((self._size, *words.shape))
        self._run(dist.all_gather, list(gathered.unbind()), words.contiguous(), group)
        return gathered

    def _run(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            self._failure = f"another rank has died or did not answer within the group's time-out ({error})"
            raise RuntimeError(self._failure) from error


def _member_of(name: str, group: object) -> "dist.ProcessGroup":
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a ProcessGroup that this rank belongs to, not {group!r:.80}")
    return group


def _differences(statements: list[str]) -> str:
    """Describe how the statements differ. Ranks that made the same statement are listed together."""
    ranks: dict[str, list[str]] = {}
    for rank, statement in enumerate(statements):
        ranks.setdefault(statement, []).append(str(rank))
    refusals = [statement for statement in ranks if statement.startswith("refused")]
    common = set.intersection(*(set(statement.split(_SEPARATOR)) for statement in ranks))
    return "; ".join(
        f"rank {', '.join(ranks[statement])}: "
        + ", ".join(fact for fact in statement.split(_SEPARATOR) if fact not in common)
        for statement in refusals or ranks
    )
