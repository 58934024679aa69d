"""The collectives, and the consistency check that stops ranks from entering different ones."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from torch import Tensor

_STATEMENT_BYTES = 2048
_CHECKSUM_BYTES = 7
_SEPARATOR = "\n"
_ABSENT = -1  # No checksum is negative.


def checksum(text: str) -> int:
    """A hash that is the same in every process, and that an int64 holds."""
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=_CHECKSUM_BYTES).digest()
    return int.from_bytes(digest, "little")


class Link:
    """One rank's connection to its group.

    Device tensors are sent through `group`. The consistency check runs on the host, through `host_group`.
    """

    def __init__(self, group: "dist.ProcessGroup | None", host_group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group before making a VocabShard")
        self.group = _member_of("group", dist.group.WORLD if group is None else group)
        self._host_group = self.group if host_group is None else _member_of("host_group", host_group)
        if "cpu:" not in (backends := dist.get_backend_config(self._host_group)):
            raise ValueError(f"host_group must be a group for CPU tensors, such as a gloo one, not {backends}")
        if dist.get_process_group_ranks(self.group) != dist.get_process_group_ranks(self._host_group):
            raise ValueError("host_group must have the same ranks as group")
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        # What the other ranks expect of this one next: a consistency check, a collective, or neither.
        self._owes_check = self._owes_collective = False
        self._failure: str | None = None

    def all_to_all(self, sent: Tensor, sizes: list[int]) -> Tensor:
        """Send each rank an equal part of a vector. Returns the ranks' parts for this one, which have these sizes."""
        received = sent.new_empty(sum(sizes))
        if received.numel():
            self._run(dist.all_to_all_single, received, sent, sizes, [sizes[self.rank]] * self.size, self.group)
        return received

    def all_gather(self, vector: Tensor, is_last: bool = False) -> Tensor:
        """Return a row for each rank, which holds its vector. `is_last` marks the last collective of a call."""
        gathered = self._gather(vector, self.group)
        self._owes_collective &= not is_last
        return gathered

    def gather_on_host(self, numbers: Sequence[int]) -> list[list[int]]:
        return self._gather(torch.tensor(numbers, dtype=torch.int64, device="cpu"), self._host_group).tolist()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap a call that contains an `agree`. If this rank raises an error before it, the other ranks raise too."""
        if self._failure is not None:
            raise RuntimeError(f"this VocabShard's ranks are out of step since an earlier error: {self._failure}")
        self.expect_check()
        try:
            yield
        except BaseException as error:
            if self._owes_collective:  # The other ranks are now waiting in a collective that this rank will never join.
                self._failure = self._failure or repr(error)
            elif self._owes_check and isinstance(error, Exception):
                with suppress(RuntimeError):
                    self._compare(f"refused the call ({error})")
            raise

    def expect_check(self) -> None:
        """Inside `guard`, announce that another `agree` comes before the next collective."""
        self._owes_check, self._owes_collective = True, False

    def agree(self, facts: Mapping[str, object], slots: Sequence[int] | None = None) -> None:
        """Raise an error on every rank unless all ranks pass the same facts, and those that pass `slots` the same ones.

        A collective whose size differs between ranks would abort or hang the process. So this check has a fixed size,
        and runs on the host.
        """
        statement = _SEPARATOR.join(f"{name}={value}" for name, value in facts.items())
        if statements := self._compare(statement, None if slots is None else f"slots={slots}"):
            raise ValueError(f"the ranks disagree: {_differences(statements)}")
        self._owes_collective = True

    def _compare(self, statement: str, optional: str | None = None) -> list[str]:
        """Compare this rank's statement with the others. Returns all the statements, or [] if they are equal."""
        self._owes_check = False
        checksums = self.gather_on_host([checksum(statement), _ABSENT if optional is None else checksum(optional)])
        of_statements, of_optional = map(set, zip(*checksums, strict=True))
        if len(of_statements) == 1 and len(of_optional - {_ABSENT}) <= 1:
            return []
        text = (statement if optional is None else statement + _SEPARATOR + optional).encode(errors="replace")
        padded = bytearray(text[:_STATEMENT_BYTES].ljust(_STATEMENT_BYTES))
        texts = self._gather(torch.frombuffer(padded, dtype=torch.uint8), self._host_group)
        return [bytes(row).decode(errors="replace").rstrip() for row in texts.tolist()]

    def _gather(self, vector: Tensor, group: "dist.ProcessGroup") -> Tensor:
        gathered = vector.new_empty(self.size * len(vector))
        if len(vector) and _gathers_directly(vector):
            sizes = [len(vector)] * self.size
            self._run(dist.all_to_all_single, gathered, torch.cat([vector] * self.size), sizes, sizes, group)
        elif len(vector):
            # Newer releases of torch have renamed this collective, and warn about the old name.
            self._run(getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor, gathered, vector, group)
        return gathered.view(self.size, len(vector))

    def _run(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            self._failure = f"another rank has died or did not answer within the group's time-out ({error})"
            raise RuntimeError(self._failure) from error


def _gathers_directly(vector: Tensor) -> bool:
    """Whether to send the vector straight to every rank, as an all-to-all of copies.

    gloo passes an all-gather or an all-reduce around a ring. For small messages the time goes into waking threads at
    each hop, and an all-to-all has only one hop.
    """
    return vector.is_cpu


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
