#include "kernels.h"

static int64_t row_of(const void *rows, int64_t index_bytes, int64_t i) {
    if (!rows) return i;
    return index_bytes == 8 ? ((const int64_t *)rows)[i] : ((const int32_t *)rows)[i];
}

/* Writes the bits of -inf, so that the kernel needs no 16-bit float type. */
static void ban(void *logits, enum dtype dtype, int64_t offset) {
    if (dtype == FLOAT32)
        ((uint32_t *)logits)[offset] = 0xFF800000;
    else
        ((uint16_t *)logits)[offset] = dtype == FLOAT16 ? 0xFC00 : 0xFF80;
}

void bitmask(void *logits, enum dtype dtype, int64_t num_rows, int64_t vocab_size, int64_t logits_stride,
             const uint32_t *mask, int64_t num_masks, int64_t num_words, int64_t mask_stride,
             const void *rows, int64_t index_bytes) {
    for (int64_t i = 0; i < num_masks; i++) {
        int64_t row = row_of(rows, index_bytes, i);
        if (row < 0 || row >= num_rows) continue; /* A row outside the batch must never become an address. */

        int named_before = 0; /* A row that is named twice loses every token. */
        for (int64_t j = 0; rows && j < i; j++) named_before |= row_of(rows, index_bytes, j) == row;

        for (int64_t token = 0; token < vocab_size; token++) {
            uint32_t word = token / 32 < num_words ? mask[i * mask_stride + token / 32] : 0;
            if (named_before || !(word >> (token % 32) & 1)) ban(logits, dtype, row * logits_stride + token);
        }
    }
}

/* Philox4x32-10, the generator behind the random stream. */
void philox(const uint32_t counter[4], const uint32_t key[2], uint32_t output[4]) {
    uint32_t c0 = counter[0], c1 = counter[1], c2 = counter[2], c3 = counter[3], k0 = key[0], k1 = key[1];
    for (int round = 0; round < 10; round++) {
        uint64_t first = (uint64_t)c0 * 0xD2511F53, second = (uint64_t)c2 * 0xCD9E8D57;
        c0 = (uint32_t)(second >> 32) ^ c1 ^ k0;
        c1 = (uint32_t)second;
        c2 = (uint32_t)(first >> 32) ^ c3 ^ k1;
        c3 = (uint32_t)first;
        k0 += 0x9E3779B9;
        k1 += 0xBB67AE85;
    }
    output[0] = c0, output[1] = c1, output[2] = c2, output[3] = c3;
}
