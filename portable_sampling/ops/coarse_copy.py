"""The 8-bit copy of an output layer, which gives every logit a proven range.

"The bound" in docs/output-layer.md derives the range, and uses the names of this module. The basis decides only how
narrow the ranges are. They are valid for any basis, because every error is measured after the basis has been rounded.
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from .huge_pages import large_zeros
from .stream import TILE
from .tensors import Layout

#: The tokens whose codes and terms lie together in memory.
BLOCK = 64
#: The layer's strongest directions, in which a token's coordinates stay in float32. They can hold most of a logit.
LEADING = 8
#: A token's terms are its leading coordinates, and then these four.
STEP, ERROR, LENGTH, SLACK = range(LEADING, LEADING + 4)
TERMS = LEADING + 4
#: A wider layer could overflow the int32 sums of its codes.
MAX_WIDTH = 2**15
#: The bound holds while a hidden state's size, the layer's scale and every term are at most this, and the first two
#: are at least its reciprocal. Nothing overflows then, and no underflow matters.
LIMIT = 2.0**30
#: Added to each norm, in place of the squares that underflow.
TINY = 2.0**-50
#: A code is stored as an unsigned byte, with this added.
CODE_OFFSET = 128
#: Each call that uses the copy checks this many weights at the start of every token's row. They fill one cache line.
SPOT_CHANNELS = 16
#: The tokens form this many parts of equal size. Each such call also checks all the weights of one part.
AUDIT_PARTS = 256
#: The coefficients of a checksum.
QUADRATIC, LINEAR = 0x2545F491, 0x61C88647

_UNIT = 2.0**-24  # The largest relative error of one float32 operation.
_INFLATION = 1 + 2.0**-8  # This covers the rounding of the norms and of the radius itself.
_SAMPLES_PER_CHANNEL = 16
_CHUNK = 2**20  # Weights that are converted at a time.
_CACHED_CHUNK = 2**16  # This many weights stay in a CPU's cache.

Codes = Annotated[Tensor, Layout("blocks code_words", torch.int32)]
TokenTerms = Annotated[Tensor, Layout("blocks terms", torch.float32)]
Basis = Annotated[Tensor, Layout(f"D+{LEADING + 1} D", torch.bfloat16)]
ChannelScales = Annotated[Tensor, Layout("D", torch.float32)]
Checksums = Annotated[Tensor, Layout("sums V", torch.int32)]
Flag = Annotated[Tensor, Layout("flags", torch.int32)]


class CoarseCopy(NamedTuple):
    """The copy of a [V, D] layer. Its blocks are padded with zeros to whole tiles."""

    #: [blocks, ceil(D / 4) * BLOCK]. Word `k * BLOCK + t` holds channels 4k to 4k + 3 of token t, lowest byte first.
    codes: Tensor
    #: [blocks, TERMS * BLOCK]. Entry `j * BLOCK + t` is term j of token t.
    token_terms: Tensor
    #: The rows are the D whitened directions, the leading directions, and the mean token.
    basis: Tensor
    #: A hidden state's *size* is the dot product of its magnitudes with these.
    channel_scales: Tensor
    #: [2, V]. What `checksums_of` gave for the weights.
    checksums: Tensor
    #: [1]. The part of the tokens whose whole rows the next call checks.
    next_part: Tensor
    #: [1]. If it is not 0, the copy must not be used.
    stale: Tensor


def shapes_of_copy(vocab_size: int, width: int) -> dict[str, tuple[int, ...]]:
    blocks = -(-vocab_size // TILE) * (TILE // BLOCK)
    codes, terms = (blocks, -(-width // 4) * BLOCK), (blocks, TERMS * BLOCK)
    return {"codes": codes, "token_terms": terms, "checksums": (2, vocab_size), "next_part": (1,), "stale": (1,)}


def checksums_of(weight: Tensor) -> Tensor:
    """[2, V]: a checksum of each token's first SPOT_CHANNELS weights, and then one of all its weights."""
    return torch.stack((_checksums(weight[:, :SPOT_CHANNELS]), _checksums(weight)))


def _checksums(weight: Tensor) -> Tensor:
    """An int32 for each row. It always changes if one of the row's weights does, and almost surely if more do.

    Let b be the float32 bits of weight k. The checksum is the sum of `_folded(_folded(b) * f)` modulo 2 ** 32, where f
    is `(QUADRATIC * k + LINEAR) * k | 1`.
    """
    device, width = _working_device(weight), weight.shape[1]
    k = torch.arange(width, device=device)
    factors, sums = ((QUADRATIC * k + LINEAR) * k | 1).int(), []
    for rows in weight.detach().split(max((_CACHED_CHUNK if device.type == "cpu" else 8 * _CHUNK) // width, 1)):
        bits = rows.to(device).float().view(torch.int32)
        sums.append(_folded(_folded(bits).mul_(factors)).sum(1, dtype=torch.int32))
    return torch.cat(sums).to(weight.device)


def _folded(words: Tensor) -> Tensor:
    """XOR the high half of each word into its low half."""
    return (words >> 16).bitwise_and_(0xFFFF).bitwise_xor_(words)


def _working_device(weight: Tensor) -> torch.device:
    """Accelerators other than `cuda` lack float64."""
    return weight.device if weight.is_cuda else torch.device("cpu")


@torch.no_grad()
def coarse_copy(weight: Tensor, into: CoarseCopy | None = None) -> CoarseCopy:
    """Make the copy of a layer, or rewrite an existing one in place. It is stale if a weight is not finite, or huge."""
    copy = _allocate(weight) if into is None else into
    copy.stale.fill_(1)
    copy.checksums.copy_(checksums_of(weight))
    device = _working_device(weight)
    sample = weight[:: max(len(weight) // (_SAMPLES_PER_CHANNEL * weight.shape[1]), 1)]
    if (encoder := _Encoder.fit(sample, device)) is None:
        return copy
    copy.basis.copy_(encoder.basis)
    copy.channel_scales.copy_(encoder.channel_scales)
    first = 0
    for rows in _chunks(weight, device):
        codes, terms = encoder.encode(rows)
        if not terms.abs().max() <= LIMIT:
            return copy
        for table, by_token in ((copy.codes, codes), (copy.token_terms, terms)):
            blocks = pad(by_token, (0, 0, 0, -len(rows) % TILE)).unflatten(0, (-1, BLOCK)).transpose(1, 2)
            table[first : first + len(blocks)].view(blocks.shape).copy_(blocks)
        first += len(blocks)
    copy.stale.fill_(0)
    return copy


def _allocate(weight: Tensor) -> CoarseCopy:
    width, shapes = weight.shape[1], shapes_of_copy(*weight.shape)
    with torch.inference_mode(False):  # Inference tensors could not be changed outside that mode.
        return CoarseCopy(
            codes=large_zeros(shapes["codes"], torch.int32, weight.device),
            token_terms=large_zeros(shapes["token_terms"], torch.float32, weight.device),
            basis=torch.zeros((width + LEADING + 1, width), dtype=torch.bfloat16, device=weight.device),
            channel_scales=torch.zeros(width, dtype=torch.float32, device=weight.device),
            checksums=torch.zeros(shapes["checksums"], dtype=torch.int32, device=weight.device),
            next_part=torch.zeros(1, dtype=torch.int32, device=weight.device),
            stale=torch.zeros(1, dtype=torch.int32, device=weight.device),
        )


def _chunks(weight: Tensor, device: torch.device) -> Iterator[Tensor]:
    """A few whole tiles at a time, in float32."""
    for rows in weight.split(max(_CHUNK // weight.shape[1] // TILE, 4) * TILE):
        yield rows.to(device).float()


class _Encoder:
    """Writes each token as the mean, plus leading coordinates, plus whitened coordinates that it rounds to 8 bits."""

    @classmethod
    def fit(cls, sample: Tensor, device: torch.device) -> "_Encoder | None":
        """Choose a basis for a layer whose tokens are like these. Returns None if they are not finite."""
        mean = (torch.stack([rows.sum(0) for rows in _chunks(sample, device)]).sum(0) / len(sample)).bfloat16().double()
        moments = mean.new_zeros((len(mean), len(mean)))
        for rows in _chunks(sample, device):
            centered = rows.double() - mean
            moments.addmm_(centered.T, centered, alpha=1 / len(sample))
        if not moments.isfinite().all():
            return None
        leading = torch.linalg.eigh(moments)[1][:, -LEADING:].T
        scales = moments.diagonal().sqrt() + mean.abs()
        scales += scales.median() * 2**-20 + 2.0**-100
        moments -= leading.T @ (leading @ moments)
        # What is left of each channel is scaled to unit variance, so that a huge one does not drown the others.
        spread = moments.diagonal().clamp(min=0).sqrt() + scales * 2**-10
        variances, axes = torch.linalg.eigh(moments / spread / spread[:, None])
        # The floor keeps the basis well conditioned after its rounding to bfloat16.
        deviations = variances.clamp(min=max(float(variances.mean()) * 2**-12, 2.0**-40)).sqrt()
        # A random rotation spreads every vector evenly over the coordinates, which suits a uniform step.
        normal = torch.randn(
            moments.shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0)
        )
        whitened = torch.linalg.qr(normal.to(device))[0] @ (axes * deviations).T
        basis = torch.cat([whitened * spread, pad(leading, (0, 0, 0, LEADING - len(leading))), mean[None]]).bfloat16()
        return cls(basis, scales.float(), spread) if basis.isfinite().all() else None

    def __init__(self, basis: Tensor, channel_scales: Tensor, spread: Tensor) -> None:
        width = basis.shape[1]
        self.basis, self.channel_scales, self._mean = basis, channel_scales, basis[-1].double()
        scales, directions = channel_scales.double(), basis[:-1].double()
        whitened, leading = directions.split([width, LEADING])
        identity = torch.eye(width, dtype=torch.float64, device=basis.device)
        to_leading = torch.linalg.pinv(leading)
        to_whitened = (identity - to_leading @ leading) / spread @ torch.linalg.inv_ex(whitened / spread)[0]
        self._to_coordinates = torch.cat([to_whitened, to_leading], dim=1)

        # Both matrices are now taken in units of the channel scales. Their product is the identity, up to `defect`.
        forward, backward = self._to_coordinates * scales[:, None], directions / scales
        rounding = (width + LEADING + 8) * 2.0**-51 * (forward.abs().sum(0) @ backward.abs())
        defect = float(((forward @ backward - identity).abs().sum(0) + rounding).max())
        self._rounding = (width / 16 + 128) * _UNIT + defect
        self._mean_reach = float((self._mean / scales).abs().max())
        self._whitened_reach = float(vector_norm(backward[:width], dim=0).max())
        self._leading_reach = backward[width:].abs().amax(1).float()

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int32 words and the terms of some float32 tokens, with a row for each."""
        width = rows.shape[1]
        exact, leading = (rows.double().sub_(self._mean) @ self._to_coordinates).float().split([width, LEADING], dim=1)
        step = exact.abs().amax(1, keepdim=True).clamp(min=TINY) / 127
        codes = (exact / step).round_()
        length = vector_norm(codes, dim=1) * step[:, 0] + TINY
        error = vector_norm(exact.addcmul_(codes, step, value=-1), dim=1) + length * (2 * _UNIT * (width + 32)) + TINY
        reach = (rows / self.channel_scales).abs_().amax(1) + (1 + self._mean_reach)
        reach += (leading.abs() * self._leading_reach).sum(1) + (length + error) * self._whitened_reach
        bounds = torch.stack([error, length, reach * self._rounding], dim=1) * _INFLATION
        as_bytes = pad(codes.add_(CODE_OFFSET).to(torch.uint8), (0, -width % 4), value=CODE_OFFSET)
        return as_bytes.contiguous().view(torch.int32), torch.cat([leading, step, bounds], dim=1)
