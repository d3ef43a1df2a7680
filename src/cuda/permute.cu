#include "cuda/kernels.cuh"
#include "cuda/scatter.cuh"

template <typename Piece, bool FP8, int BATCH>
static __global__ void copy_rows(MK_PARAMETER mk_permute_args args, MK_PARAMETER mk_items items) {
    mk_item item = mk_item_at(items, mk_thread_index());
    mk_prefetch_item(args, item, sizeof(Piece));
    mk_start();
    if (mk_thread_index() < items.count) mk_copy_item<Piece, FP8, BATCH>(args, item);
}

template <int TYPE, int BATCH>
static __global__ void quantize_rows(MK_PARAMETER mk_permute_args args,
                                     MK_PARAMETER mk_items items) {
    mk_item item = mk_item_at(items, mk_thread_index());
    mk_prefetch_item(args, item, mk_codes_a_piece(TYPE) * mk_size(args.x.type));
    mk_start();
    mk_quantize_item<TYPE, BATCH>(args, item);
}

template <int BATCH> static void launch(mk_call *call, const mk_permute_args *args) {
    mk_scatter_shape shape = mk_shape_scatter(args);
    bool fp8 = args->row_scales.data;
    auto copy =
        shape.wide
            ? (fp8 ? copy_rows<mk_wide_piece, true, BATCH> : copy_rows<mk_wide_piece, false, BATCH>)
            : (fp8 ? copy_rows<mk_narrow_piece, true, 2> : copy_rows<mk_narrow_piece, false, 2>);
    auto kernel =
        shape.quantizes ? MK_BY_PACK_TYPE(shape.wide, args->x.type, quantize_rows, BATCH) : copy;
    mk_launch(
        call, kernel,
        mk_cover(shape.items.count, shape.items.count < 1 << 20 || shape.quantizes ? 256 : 1024),
        *args, shape.items);
}

void mk_cuda_permute(mk_call *call, const mk_permute_args *args) {
    if (args->places.rows.cols <= 2) return launch<2>(call, args);
    launch<8>(call, args);
}
