#include "cuda/product/sm90/maps.cuh"

#include <cudaTypedefs.h>

static PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    static void *found; /* threads that race here store the same value */
    void *encoder = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!encoder) {
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000,
                                         cudaEnableDefault);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encoder, cudaEnableDefault);
#endif
        __atomic_store_n(&found, encoder, __ATOMIC_RELAXED);
    }
    return (PFN_cuTensorMapEncodeTiled_v12000)encoder;
}

bool mk_can_box(const void *data, int64_t stride, int64_t other_stride) {
    return ((int64_t)data | stride | other_stride) % 16 == 0 && stride > 0 && other_stride > 0 &&
           (stride | other_stride) >> 40 == 0 && find_encoder();
}

CUtensorMap mk_make_map(mk_call *call, const mk_boxed_tensor &tensor) {
    const cuuint32_t box[] = {(cuuint32_t)(tensor.box_bytes / tensor.element_bytes),
                              (cuuint32_t)tensor.box_lines, (cuuint32_t)tensor.box_layers},
                     every_element[] = {1, 1, 1};
    const bool bytes = tensor.element_bytes == 1;
    const CUtensorMapSwizzle swizzle = tensor.box_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                       : tensor.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                : CU_TENSOR_MAP_SWIZZLE_128B;
    CUtensorMap map = {};
    const auto encode = [&] {
        return find_encoder()(
            &map, bytes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
            (void *)tensor.data, (const cuuint64_t *)tensor.sizes,
            (const cuuint64_t *)tensor.strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            tensor.is_frugal ? CU_TENSOR_MAP_L2_PROMOTION_NONE : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult error = encode();
    if (error == CUDA_ERROR_INVALID_CONTEXT) { /* a new thread has none yet */
        const int previous = mk_enter_device(call);
        cudaSetDevice(call->device.index);
        error = encode();
        mk_leave_device(call, previous);
    }
    if (error)
        mk_fail(call, MOEKIT_ERROR_CUDA, "cuda:%d: describing a matrix: driver error %d",
                call->device.index, error);
    return map;
}
