"""The batch that tensor-parallel traffic is stated for, and three ways to know its bytes."""

import contextlib
import os
import socket
import struct
from pathlib import Path

import torch

import portable_sampling as ps

VOCAB = 151_936
ROWS = 16
CONSISTENCY_CHECK = 16

_BYTES_RECEIVED = 128  # Offset of tcpi_bytes_received in Linux's tcp_info.


def serving_batch(rows, vocab_size=VOCAB, penalties=True, top_k=True, top_p=True):
    """bfloat16 logits from flat to peaked, with top-k 50 and top-p 0.9. Penalties make it the dearest case."""
    generator, slots, ones = torch.Generator().manual_seed(0), torch.arange(rows), torch.ones(rows)
    logits = torch.randn((rows, vocab_size), generator=generator) * (slots % 4)[:, None] ** 2 / 2
    tables = {"top_k": torch.full((rows,), 50) if top_k else None, "top_p": ones * 0.9 if top_p else None}
    if penalties:
        seen = torch.full((rows, -(-vocab_size // 32)), 1 << 9, dtype=torch.int32)
        counts = (torch.arange(vocab_size) % 32 == 9).int().repeat(rows, 1)
        tables |= {"repetition": ones * 1.1, "frequency": ones / 9, "presence": ones, "seen": seen, "counts": counts}
    state = ps.SlotState(temperature=ones * 0.8, seeds=slots + 100, **tables)
    return logits.bfloat16(), {"slots": slots, "positions": slots + 7, "state": state}


def received(kind, size, ranks):
    """What each rank receives, and sends, when every rank gives `size` bytes to a ring collective."""
    return size * (ranks - 1) * (1 if kind == "all_gather" else 2 / ranks)


def calculated(ranks, rows=1, reduced=6160):
    """The formula of docs/tensor-parallel.md."""
    return (rows * reduced + CONSISTENCY_CHECK) * 2 * (ranks - 1) / ranks + rows * 48 * (ranks - 1)


def gathered(ranks, rows=1):
    return rows * 2 * VOCAB * (ranks - 1) / ranks


def socket_bytes():
    """What this process's own TCP connections have received so far, or None where the system does not say."""
    total = 0
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError, struct.error):
            if os.readlink(descriptor).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return total or None
