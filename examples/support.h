/* What the examples share. Their tensors are on the GPU if there is one, else on the CPU. */
#ifndef EXAMPLES_SUPPORT_H
#define EXAMPLES_SUPPORT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <moekit/moekit.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static moekit_device device = {MOEKIT_CUDA, 0};

static void check(moekit_status status) {
    if (status == MOEKIT_OK) return;
    fprintf(stderr, "moekit: %s\n", moekit_last_error());
    exit(1);
}

static void choose_device(void) {
    if (moekit_synchronize(device, NULL) == MOEKIT_OK) return;
    printf("Using the CPU (%s).\n", moekit_last_error());
    device = (moekit_device){MOEKIT_CPU, 0};
    check(moekit_synchronize(device, NULL));
}

static void *allocate(size_t bytes) {
    void *memory = device.type == MOEKIT_CPU ? malloc(bytes) : NULL;
#ifdef WITH_CUDA
    if (device.type == MOEKIT_CUDA) cudaMalloc(&memory, bytes);
#endif
    if (memory) return memory;
    fprintf(stderr, "out of memory\n");
    exit(1);
}

/* In any direction. */
static void copy(void *target, const void *source, size_t bytes) {
#ifdef WITH_CUDA
    if (device.type == MOEKIT_CUDA) {
        cudaMemcpy(target, source, bytes, cudaMemcpyDefault);
        return;
    }
#endif
    memcpy(target, source, bytes);
}

static moekit_tensor tensor(moekit_dtype dtype, int64_t depth, int64_t height, int64_t width,
                            const void *values) {
    static int64_t shapes[32][3], used;
    int64_t *shape = memcpy(shapes[used++], (int64_t[]){depth, height, width}, sizeof *shapes);
    const size_t bytes = (size_t)(depth * height * width) * dtype.bits / 8;
    const moekit_tensor t = {allocate(bytes), device, 3, dtype, shape, NULL, 0};
    if (values) copy(t.data, values, bytes);
    return t;
}

/* From -1 to 1. */
static float noise(void) {
    static uint32_t state;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) * 0x1p-23F - 1;
}

#endif
