/* The example's memory: on the GPU if there is one, else on the CPU. */
#ifndef EXAMPLES_MEMORY_H
#define EXAMPLES_MEMORY_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <moekit/moekit.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static moekit_device device = {MOEKIT_CUDA, 0};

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

#endif
