/* Two kernels in plain C. Strides count elements, not bytes. */
#include <stdint.h>

enum dtype { FLOAT32, FLOAT16, BFLOAT16 };

/* `rows` may be NULL. Otherwise its entries have `index_bytes` bytes each, which is 4 or 8. */
void bitmask(void *logits, enum dtype dtype, int64_t num_rows, int64_t vocab_size, int64_t logits_stride,
             const uint32_t *mask, int64_t num_masks, int64_t num_words, int64_t mask_stride,
             const void *rows, int64_t index_bytes);

void philox(const uint32_t counter[4], const uint32_t key[2], uint32_t output[4]);
