/* Linked with each Ascend kernel that runs on the CPU. It checks every access to global memory as it happens. */

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { READ, WRITE, ATOMIC };
enum { FINE, OUT_OF_BOUNDS, SHARED_STORE };

/* A pointer argument and its tensor's storage. `first` is the first argument with the same storage. */
typedef struct { int64_t pointer, start, size, first; uint8_t *owners; } Region;
typedef struct { int64_t kind, region, offset, mode, program; } Fault;

static Region *regions;
static int64_t num_regions, program;
static Fault *fault;
static jmp_buf escape;

void run_program(const int64_t *arguments, const int32_t *grid, int32_t x, int32_t y, int32_t z);

static void fail(int64_t kind, int64_t region, int64_t offset, int64_t mode) {
    *fault = (Fault){kind, region, offset, mode, program};
    longjmp(escape, 1);
}

static void touch_span(int64_t region, int64_t offset, int64_t bytes, int64_t mode) {
    Region *storage = &regions[regions[region].first];
    int64_t at = regions[region].pointer - storage->start + offset;
    if (at < 0 || at + bytes > storage->size) fail(OUT_OF_BOUNDS, region, at < 0 ? offset : offset + bytes - 1, mode);
    if (mode != WRITE) return;
    if (!storage->owners) storage->owners = calloc(storage->size, 1);
    uint8_t self = program % 255 + 1, taken = 0, *owners = storage->owners + at;
    for (int64_t i = 0; i < bytes; i++) taken |= owners[i] && owners[i] != self;
    if (taken) fail(SHARED_STORE, region, offset, mode);
    memset(owners, self, bytes);
}

/* Called before each access, with the accessed view padded to three dimensions. Strides count elements. */
void touch(int64_t pointer, int64_t offset, int64_t width, int64_t mode,
           int64_t n0, int64_t n1, int64_t n2, int64_t s0, int64_t s1, int64_t s2) {
    int64_t region = 0, span = s2 == 1 && n2 > 0 ? n2 : 1;
    while (region < num_regions && regions[region].pointer != pointer) region++;
    if (region == num_regions) fail(OUT_OF_BOUNDS, -1, offset * width, mode);
    for (int64_t i = 0; i < n0; i++)
        for (int64_t j = 0; j < n1; j++)
            for (int64_t k = 0; k < n2; k += span)
                touch_span(region, (offset + i * s0 + j * s1 + k * s2) * width, span * width, mode);
}

/* MLIR's own version of this copies one element at a time. */
typedef struct { char *allocated, *data; int64_t offset, sizes_then_strides[]; } View;
typedef struct { int64_t rank; View *view; } AnyView;

static void copy(int64_t rank, int64_t width, const int64_t *sizes,
                 const char *from, const int64_t *from_strides, char *to, const int64_t *to_strides) {
    if (rank == 0) memcpy(to, from, width);
    else if (rank == 1 && *from_strides == 1 && *to_strides == 1 && *sizes > 0) memcpy(to, from, *sizes * width);
    else for (int64_t i = 0; i < *sizes; i++)
        copy(rank - 1, width, sizes + 1, from + i * *from_strides * width, from_strides + 1,
             to + i * *to_strides * width, to_strides + 1);
}

void memrefCopy(int64_t width, AnyView *source, AnyView *target) {
    View *from = source->view, *to = target->view;
    int64_t rank = source->rank;
    copy(rank, width, from->sizes_then_strides, from->data + from->offset * width, from->sizes_then_strides + rank,
         to->data + to->offset * width, to->sizes_then_strides + rank);
}

/* Programs run last to first, which no kernel may depend on, and which shows those that expect the usual order. */
void launch(const int64_t *arguments, const int32_t *grid, Region *given, int64_t count, Fault *found) {
    regions = given, num_regions = count, fault = found;
    if (!setjmp(escape))
        for (program = (int64_t)grid[0] * grid[1] * grid[2] - 1; program >= 0; program--)
            run_program(arguments, grid, program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]);
    for (int64_t i = 0; i < num_regions; i++) free(regions[i].owners);
}
