#include "cache/pinning.cuh"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>

#include "cache/runner.h"

/* Caches may share matrices, which CUDA lets us register only once. The list goes by address. */
struct pinned_range {
    char *begin, *end;
    int64_t users;
    pinned_range *next;
};
static pinned_range *ranges;
static size_t pinned_bytes;
static pthread_mutex_t ranges_lock = PTHREAD_MUTEX_INITIALIZER;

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

/* Memory that is pinned already, by its owner, gets no range. */
static void add_range(mk_call *call, pinned_range **link, char *begin, char *end) {
    if (is_pinned(begin) && is_pinned(end - 1)) return;
    const unsigned flags = cudaHostRegisterMapped | cudaHostRegisterPortable;
    const size_t bytes = end - begin;
    pinned_range *range = (pinned_range *)malloc(sizeof *range);
    if (!range || (cudaHostRegister(begin, bytes, flags) &&
                   (!is_shared_and_read_only(begin) ||
                    cudaHostRegister(begin, bytes, flags | cudaHostRegisterReadOnly)))) {
        free(range);
        return mk_refuse_pinning(call, bytes);
    }
    cudaGetLastError();
    *range = {begin, end, 0, *link};
    *link = range;
    pinned_bytes += bytes;
}

static void count_users(const char *begin, const char *end, int change) {
    for (pinned_range **link = &ranges; *link;) {
        pinned_range *range = *link;
        if (range->begin < end && begin < range->end) range->users += change;
        if (range->users) {
            link = &range->next;
            continue;
        }
        if (cudaHostUnregister(range->begin)) cudaGetLastError();
        pinned_bytes -= range->end - range->begin;
        *link = range->next;
        free(range);
    }
}

char *mk_cuda_pin(mk_call *call, char *memory, size_t bytes) {
    if (call->status) return nullptr;
    const int previous = mk_enter_device(call);
    pthread_mutex_lock(&ranges_lock);
    char *covered = memory, *end = memory + bytes, *first = nullptr, *last = nullptr;
    for (pinned_range **link = &ranges; covered < end && !call->status;) {
        if (*link && (*link)->begin <= covered) {
            if (covered < (*link)->end) covered = (*link)->end;
            link = &(*link)->next;
            continue;
        }
        char *gap_end = *link && (*link)->begin < end ? (*link)->begin : end;
        add_range(call, link, covered, gap_end);
        covered = gap_end;
    }
    if (!call->status && (cudaHostGetDevicePointer(&first, memory, 0) ||
                          cudaHostGetDevicePointer(&last, end - 1, 0) || last + 1 != first + bytes))
        mk_refuse_pinning(call, bytes);
    count_users(memory, end, !call->status);
    pthread_mutex_unlock(&ranges_lock);
    mk_leave_device(call, previous);
    return first;
}

void mk_cuda_unpin(mk_call *call, char *memory, size_t bytes) {
    const int previous = mk_enter_device(call);
    pthread_mutex_lock(&ranges_lock);
    count_users(memory, memory + bytes, -1);
    pthread_mutex_unlock(&ranges_lock);
    mk_leave_device(call, previous);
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
