/* Runs the kernels on a folder of test vectors. It needs a little-endian POSIX system, and no library. */
#define _POSIX_C_SOURCE 200809L
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

/* A safetensors file is the length of a JSON header in 8 bytes, then that header, and then the tensors' bytes. */
struct file {
    const char *path;
    char *header, *data;
    uint64_t data_bytes;
};

/* `data` is NULL if the file has no such tensor. The kernels here take at most two dimensions. */
struct tensor {
    char dtype[8];
    int64_t shape[2];
    void *data;
    uint64_t bytes;
};

static void need(int condition, const char *path, const char *problem) {
    if (condition) return;
    fprintf(stderr, "%s: %s\n", path, problem);
    exit(1);
}

static struct file load(const char *path) {
    FILE *stream = fopen(path, "rb");
    need(stream && !fseek(stream, 0, SEEK_END), path, "cannot be read");
    uint64_t size = ftell(stream), length = 0;
    rewind(stream);
    need(fread(&length, 8, 1, stream) == 1 && length <= size - 8, path, "is cut short");
    struct file file = {path, calloc(length + 1, 1), malloc(size - length), size - 8 - length};
    need(file.header && file.data, path, "does not fit in memory");
    need(fread(file.header, 1, length, stream) + fread(file.data, 1, file.data_bytes, stream) == size - 8, path,
         "cannot be read");
    fclose(stream);
    return file;
}

/* The vectors' headers have no spaces and a fixed order of fields, so this needs no JSON parser. */
static struct tensor find(struct file file, const char *name) {
    struct tensor tensor = {0};
    char key[64];
    snprintf(key, sizeof key, "\"%s\":{", name);
    const char *entry = strstr(file.header, key);
    if (!entry) return tensor;
    uint64_t begin = 0, end = 0;
    const char *offsets = strstr(entry, "\"data_offsets\":");
    int fields = sscanf(entry + strlen(key), "\"dtype\":\"%7[^\"]\",\"shape\":[%" SCNd64 ",%" SCNd64, tensor.dtype,
                        &tensor.shape[0], &tensor.shape[1]);
    need(fields >= 2 && offsets && sscanf(offsets, "\"data_offsets\":[%" SCNu64 ",%" SCNu64, &begin, &end) == 2,
         file.path, "has a header that this program cannot read");
    need(begin <= end && end <= file.data_bytes, file.path, "is cut short");
    tensor.data = file.data + begin, tensor.bytes = end - begin;
    return tensor;
}

/* Writes one tensor to the results folder, under the name of the input file. */
static void save(struct file input, const char *name, struct tensor tensor) {
    char path[512], header[256];
    snprintf(path, sizeof path, "results%s", strrchr(input.path, '/'));
    uint64_t length = snprintf(header, sizeof header,
                               "{\"%s\":{\"dtype\":\"%s\",\"shape\":[%" PRId64 ",%" PRId64
                               "],\"data_offsets\":[0,%" PRIu64 "]}}",
                               name, tensor.dtype, tensor.shape[0], tensor.shape[1], tensor.bytes);
    FILE *stream = fopen(path, "wb");
    need(stream != NULL, path, "cannot be written");
    size_t written = fwrite(&length, 1, 8, stream);
    written += fwrite(header, 1, length, stream);
    written += fwrite(tensor.data, 1, tensor.bytes, stream);
    need(!fclose(stream) && written == 8 + length + tensor.bytes, path, "cannot be written");
}

/* The op works in place, so its output is the argument that it changed. */
static void run_bitmask(struct file file) {
    struct tensor logits = find(file, "logits"), mask = find(file, "mask"), rows = find(file, "rows");
    enum dtype dtype = !strcmp(logits.dtype, "F32") ? FLOAT32 : !strcmp(logits.dtype, "F16") ? FLOAT16 : BFLOAT16;
    bitmask(logits.data, dtype, logits.shape[0], logits.shape[1], logits.shape[1], mask.data, mask.shape[0],
            mask.shape[1], mask.shape[1], rows.data, !strcmp(rows.dtype, "I64") ? 8 : 4);
    save(file, "logits", logits);
}

/* The result has the counter's shape, so it takes the counter's place. */
static void run_philox(struct file file) {
    struct tensor counter = find(file, "counter"), key = find(file, "key");
    uint32_t *words = counter.data, *keys = key.data;
    for (int64_t i = 0; i < counter.shape[0]; i++) philox(words + 4 * i, keys + 2 * i, words + 4 * i);
    save(file, "result", counter);
}

static void run_all(const char *pattern, void (*run)(struct file)) {
    glob_t found;
    need(!glob(pattern, 0, NULL, &found), pattern, "matches no file");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct file file = load(found.gl_pathv[i]);
        run(file);
        free(file.header);
        free(file.data);
    }
    globfree(&found);
}

int main(int argc, char **argv) {
    need(argc == 2, argv[0], "name the folder that `portable-sampling vectors` wrote");
    need(!chdir(argv[1]), argv[1], "is not a folder");
    run_all("inputs/philox.*.safetensors", run_philox);
    run_all("inputs/bitmask.*.safetensors", run_bitmask);
    return 0;
}
