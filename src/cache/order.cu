/* Each eager turn waits for `last_turn` and then records it, and so does each graph, around all of
 * its turns. Left to the device's lock, two turns could wait for each other in a hardware queue. */
#include "cache/order.cuh"

#include <initializer_list>

#include "cache/pinning.cuh"

/* From CUDA 13 on, calls about edges also take the edges' kinds. */
#if CUDART_VERSION >= 13000
#define NO_KINDS nullptr,
#else
#define NO_KINDS
#endif

/* A side stream stays in a graph's capture until that ends, so eager calls have another. Neither
 * side may wait for the other's events, so a turn waits only for the buffers that it has vacated.
 */
struct order {
    cudaStream_t sides[2];
    cudaEvent_t last_turn, last_captured, mark, vacated[MK_STAGE_BUFFERS];
    bool is_capturing, was_vacated[MK_STAGE_BUFFERS];
    unsigned long long capture;   /* the last that had a turn */
    cudaGraphNode_t record, last; /* in that, and the end of its last turn; null before the first */
};

static order *order_of(const mk_holdings *h) { return (order *)h->own; }
static cudaStream_t stream_of(const mk_call *call) { return (cudaStream_t)call->context.stream; }

void mk_open_order(mk_call *call, mk_holdings *h) {
    order *o = (order *)(h->own = calloc(1, sizeof(order)));
    if (!o) return mk_fail(call, MOEKIT_ERROR_ENGINE, "out of host memory");
    int least = 0, greatest = 0;
    MK_CUDA(call, "making a stream", cudaDeviceGetStreamPriorityRange(&least, &greatest));
    for (cudaStream_t &side : o->sides)
        MK_CUDA(call, "making a stream",
                cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, greatest));
    for (cudaEvent_t *event :
         {&o->last_turn, &o->last_captured, &o->mark, &o->vacated[0], &o->vacated[1]})
        MK_CUDA(call, "making an event", cudaEventCreateWithFlags(event, cudaEventDisableTiming));
}

void mk_close_order(mk_holdings *h) {
    order *o = order_of(h);
    if (!o) return;
    for (cudaStream_t side : o->sides) {
        if (side) cudaStreamDestroy(side);
    }
    for (cudaEvent_t event :
         {o->last_turn, o->last_captured, o->mark, o->vacated[0], o->vacated[1]}) {
        if (event) cudaEventDestroy(event);
    }
    free(o);
}

bool mk_begin_in_order(mk_call *call, mk_holdings *h) {
    order *o = order_of(h);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    MK_CUDA(call, "inspecting the stream",
            cudaStreamGetCaptureInfo(stream_of(call), &status, &capture));
    o->is_capturing = status != cudaStreamCaptureStatusNone;
    for (bool &each : o->was_vacated) each = false;
    if (o->is_capturing && capture != o->capture) {
        o->capture = capture;
        o->record = nullptr;
    }
    const bool continues = o->is_capturing && o->record;
    MK_CUDA(call, "ordering streams",
            cudaStreamWaitEvent(stream_of(call), continues ? o->last_captured : o->last_turn,
                                o->is_capturing && !continues ? cudaEventWaitExternal : 0));
    return !o->is_capturing;
}

/* No turn knows whether it is its graph's last, and a record between two kernels would keep them
 * from overlapping. So a graph has one, on a branch that each turn moves to its own end. */
static cudaError_t move_record(order *o, cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = nullptr;
    const cudaGraphNode_t *ends = nullptr;
    size_t count = 0;
    cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &ends, NO_KINDS(&count));
    if (error || !count) return error;
    const cudaGraphNode_t end = ends[count - 1], earlier = o->last;
    o->last = end;
    if (!o->record) return cudaGraphAddEventRecordNode(&o->record, graph, &end, 1, o->last_turn);
    error = cudaGraphRemoveDependencies(graph, &earlier, &o->record, NO_KINDS 1);
    return error ? error : cudaGraphAddDependencies(graph, &end, &o->record, NO_KINDS 1);
}

void mk_end_in_order(mk_call *call, mk_holdings *h) {
    order *o = order_of(h);
    MK_CUDA(call, "ordering streams",
            cudaEventRecord(o->is_capturing ? o->last_captured : o->last_turn, stream_of(call)));
    if (o->is_capturing) MK_CUDA(call, "ordering graphs", move_record(o, stream_of(call)));
}

static void follow(mk_call *call, cudaStream_t later, cudaStream_t earlier, cudaEvent_t event) {
    MK_CUDA(call, "ordering streams", cudaEventRecord(event, earlier));
    MK_CUDA(call, "ordering streams", cudaStreamWaitEvent(later, event));
}

cudaStream_t mk_branch_off(mk_call *call, mk_holdings *h, int buffer, bool catches_up) {
    const order *o = order_of(h);
    const cudaStream_t side = o->sides[o->is_capturing];
    if (catches_up) {
        follow(call, side, stream_of(call), o->mark);
    } else if (o->was_vacated[buffer]) {
        MK_CUDA(call, "ordering streams", cudaStreamWaitEvent(side, o->vacated[buffer]));
    }
    return side;
}

void mk_join_branch(mk_call *call, mk_holdings *h) {
    const order *o = order_of(h);
    follow(call, stream_of(call), o->sides[o->is_capturing], o->mark);
}

void mk_vacate(mk_call *call, mk_holdings *h, int buffer) {
    order *o = order_of(h);
    o->was_vacated[buffer] = true;
    MK_CUDA(call, "ordering streams", cudaEventRecord(o->vacated[buffer], stream_of(call)));
}
