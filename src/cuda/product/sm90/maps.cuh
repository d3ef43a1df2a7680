/* Tensor maps: the host's descriptions of tensors for bulk copies, which the driver encodes. */
#pragma once

#include <cuda.h>

#include "cuda/packs.cuh"

/* A box is `box_lines` lines of 32, 64 or 128 bytes, swizzled over its width. What lies past the
 * tensor's edge arrives as zeros. */
struct mk_boxed_tensor {
    const void *data;
    int element_bytes, box_bytes, box_lines;
    int64_t sizes[3];
    int64_t strides[2]; /* bytes, along the second and third dimension */
    bool is_frugal;     /* else L2 fetches the aligned 256 bytes around each piece of a box */
    int box_layers = 1;
};

bool mk_can_box(const void *data, int64_t stride, int64_t other_stride);
CUtensorMap mk_make_map(mk_call *call, const mk_boxed_tensor &tensor);

static inline bool mk_can_load_rows(const mk_matrix &m) {
    return mk_fits_packs(m, 16 / (int)mk_size(m.type)) && mk_can_box(m.data, m.stride, m.stride);
}

static inline CUtensorMap mk_map_rows(mk_call *call, const mk_matrix &m, int32_t rows,
                                      int box_rows) {
    return mk_make_map(
        call,
        {m.data, (int)mk_size(m.type), 128, box_rows, {m.cols, rows, 1}, {m.stride, m.stride}});
}
