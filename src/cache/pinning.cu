#include "cache/pinning.cuh"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>

#include "cache/runner.h"

/* Several caches may have the same matrices, which CUDA lets us register only once. */
struct pinned_range {
    char *begin, *end;
    int64_t users;
    pinned_range *next;
};
static pinned_range *ranges;
static size_t pinned_bytes;
static pthread_mutex_t ranges_lock = PTHREAD_MUTEX_INITIALIZER;

static pinned_range **find(const char *memory, size_t bytes) {
    pinned_range **link = &ranges;
    while (*link && !((*link)->begin <= memory && memory + bytes <= (*link)->end))
        link = &(*link)->next;
    return link;
}

void mk_refuse_pinning(mk_call *call, size_t bytes) {
    mk_fail(
        call, MOEKIT_ERROR_ENGINE,
        "layers: cannot pin %zu bytes of host memory for cuda:%d, after %zu that are pinned: %s",
        bytes, call->device.index, pinned_bytes, cudaGetErrorString(cudaGetLastError()));
}

static bool is_pinned(const char *byte) {
    cudaPointerAttributes attributes;
    return !cudaPointerGetAttributes(&attributes, byte) && attributes.type == cudaMemoryTypeHost;
}

/* A file that is mapped so needs a flag, with which a private mapping has hung the driver. */
static bool is_shared_and_read_only(const char *memory) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uintptr_t begin = 0, end = 0;
    char access[5] = "";
    while (maps && end <= (uintptr_t)memory &&
           fscanf(maps, "%zx-%zx %4s%*[^\n]", &begin, &end, access) == 3) {
    }
    if (maps) fclose(maps);
    return begin <= (uintptr_t)memory && access[1] == '-' && access[3] == 's';
}

static void add_range(mk_call *call, pinned_range **link, char *memory, size_t bytes) {
    const unsigned flags = cudaHostRegisterMapped | cudaHostRegisterPortable;
    pinned_range *range = (pinned_range *)malloc(sizeof *range);
    if (!range || (cudaHostRegister(memory, bytes, flags) &&
                   (!is_shared_and_read_only(memory) ||
                    cudaHostRegister(memory, bytes, flags | cudaHostRegisterReadOnly)))) {
        free(range);
        return mk_refuse_pinning(call, bytes);
    }
    cudaGetLastError();
    *range = {memory, memory + bytes, 1, nullptr};
    *link = range;
    pinned_bytes += bytes;
}

char *mk_cuda_pin(mk_call *call, char *memory, size_t bytes) {
    if (call->status) return nullptr;
    const int previous = mk_enter_device(call);
    pthread_mutex_lock(&ranges_lock);
    pinned_range **link = find(memory, bytes);
    if (*link) {
        (*link)->users++;
    } else if (*find(memory, 1) || *find(memory + bytes - 1, 1) || !is_pinned(memory) ||
               !is_pinned(memory + bytes - 1)) {
        add_range(call, link, memory, bytes);
    }
    pthread_mutex_unlock(&ranges_lock);
    char *mapped = nullptr;
    if (!call->status && cudaHostGetDevicePointer(&mapped, memory, 0)) {
        mk_refuse_pinning(call, bytes);
        mk_cuda_unpin(call, memory, bytes);
    }
    mk_leave_device(call, previous);
    return mapped;
}

void mk_cuda_unpin(mk_call *call, char *memory, size_t bytes) {
    pthread_mutex_lock(&ranges_lock);
    pinned_range **link = find(memory, bytes), *range = *link;
    if (range && !--range->users) {
        const int previous = mk_enter_device(call);
        if (cudaHostUnregister(range->begin)) cudaGetLastError();
        mk_leave_device(call, previous);
        pinned_bytes -= range->end - range->begin;
        *link = range->next;
        free(range);
    }
    pthread_mutex_unlock(&ranges_lock);
}

static float read_number(const char *bus_id, const char *name) {
    char path[96];
    float number = 0;
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/%s", bus_id, name);
    FILE *file = fopen(path, "re");
    if (file && fscanf(file, "%f", &number) != 1) number = 0;
    if (file) fclose(file);
    return number;
}

/* The slower of the card and its slot. The present speed would not do, as an idle link slows down.
 * A virtual machine may show no slot, or one that is slower than any real one. */
float mk_cuda_link_rate(const mk_call *call) {
    constexpr float FASTEST = 32 * 16, SLOWEST = 8 * 4; /* GT/s of all lanes */
    char id[32] = "";
    if (cudaDeviceGetPCIBusId(id, sizeof id, call->device.index)) cudaGetLastError();
    for (char &each : id) each = (char)tolower(each);
    const float card = read_number(id, "max_link_speed") * read_number(id, "max_link_width"),
                slot = read_number(id, "../max_link_speed") * read_number(id, "../max_link_width");
    return MK_FASTEST_LINK / FASTEST *
           fminf(card < SLOWEST ? FASTEST : card, slot < SLOWEST ? FASTEST : slot);
}
