/* Each eager turn waits for one event and then records it, and so does each graph, around all of
 * its turns. Left to the device's lock, two turns could wait for each other in a hardware queue. */
#include "cache/order.cuh"

#include "cache/pinning.cuh"

/* From CUDA 13 on, calls about edges also take the edges' kinds. */
#if CUDART_VERSION >= 13000
#define NO_KINDS nullptr,
#else
#define NO_KINDS
#endif

enum { MOST_CAPTURES = 4 };

/* A side stream stays in a graph's capture until that ends, so each capture has its own. */
struct lane {
    cudaStream_t side;
    cudaEvent_t last_turn;
    unsigned long long capture;
    cudaGraphNode_t record, last; /* and the end of the last turn; null before the first */
};

/* No capture may wait for another's events, so a turn waits only for the buffers that it vacated.
 */
struct order {
    lane eager, captures[MOST_CAPTURES], *current;
    cudaEvent_t mark, vacated[MK_STAGE_BUFFERS];
    bool was_vacated[MK_STAGE_BUFFERS];
};

static order *order_of(const mk_holdings *h) { return (order *)h->own; }
static cudaStream_t stream_of(const mk_call *call) { return (cudaStream_t)call->context.stream; }

static void make_event(mk_call *call, cudaEvent_t *event) {
    MK_CUDA(call, "making an event", cudaEventCreateWithFlags(event, cudaEventDisableTiming));
}

static void open_lane(mk_call *call, lane *l) {
    int least = 0, greatest = 0;
    MK_CUDA(call, "making a stream", cudaDeviceGetStreamPriorityRange(&least, &greatest));
    MK_CUDA(call, "making a stream",
            cudaStreamCreateWithPriority(&l->side, cudaStreamNonBlocking, greatest));
    make_event(call, &l->last_turn);
}

void mk_open_order(mk_call *call, mk_holdings *h) {
    order *o = (order *)(h->own = calloc(1, sizeof(order)));
    if (!o) return mk_fail(call, MOEKIT_ERROR_ENGINE, "out of host memory");
    open_lane(call, o->current = &o->eager);
    for (lane &each : o->captures) open_lane(call, &each);
    make_event(call, &o->mark);
    for (cudaEvent_t &each : o->vacated) make_event(call, &each);
}

static void drop_event(cudaEvent_t event) {
    if (event) cudaEventDestroy(event);
}

static void close_lane(const lane &l) {
    if (l.side) cudaStreamDestroy(l.side);
    drop_event(l.last_turn);
}

void mk_close_order(mk_holdings *h) {
    order *o = order_of(h);
    if (!o) return;
    close_lane(o->eager);
    for (const lane &each : o->captures) close_lane(each);
    drop_event(o->mark);
    for (cudaEvent_t each : o->vacated) drop_event(each);
    free(o);
}

/* Of the lanes whose streams are free, it takes the one that has been so longest. */
static lane *lane_for(mk_call *call, order *o, unsigned long long capture) {
    lane *found = nullptr;
    for (lane &each : o->captures) {
        if (each.capture == capture && each.record) return &each;
        cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
        MK_CUDA(call, "inspecting a stream", cudaStreamIsCapturing(each.side, &status));
        if (status == cudaStreamCaptureStatusNone && (!found || each.capture < found->capture))
            found = &each;
    }
    mk_check_limit(call, "cache", "graphs that are captured at once", MOST_CAPTURES + !found, 0,
                   MOST_CAPTURES);
    if (!found) return &o->eager;
    found->capture = capture;
    found->record = nullptr;
    return found;
}

bool mk_begin_in_order(mk_call *call, mk_holdings *h) {
    order *o = order_of(h);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    MK_CUDA(call, "inspecting the stream",
            cudaStreamGetCaptureInfo(stream_of(call), &status, &capture));
    const bool is_eager = status == cudaStreamCaptureStatusNone;
    const lane *l = o->current = is_eager ? &o->eager : lane_for(call, o, capture);
    const bool opens_graph = !is_eager && !l->record;
    for (bool &each : o->was_vacated) each = false;
    MK_CUDA(call, "ordering streams",
            cudaStreamWaitEvent(stream_of(call), (opens_graph ? o->eager : *l).last_turn,
                                opens_graph ? cudaEventWaitExternal : 0));
    return is_eager;
}

/* No turn knows whether it is its graph's last, and a record between two kernels would keep them
 * from overlapping. So a graph has one, on a branch that each turn moves to its own end. */
static cudaError_t move_record(lane *l, cudaStream_t stream, cudaEvent_t event) {
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = nullptr;
    const cudaGraphNode_t *ends = nullptr;
    size_t count = 0;
    cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &ends, NO_KINDS(&count));
    if (error || !count) return error;
    const cudaGraphNode_t end = ends[count - 1], earlier = l->last;
    l->last = end;
    if (!l->record) return cudaGraphAddEventRecordNode(&l->record, graph, &end, 1, event);
    error = cudaGraphRemoveDependencies(graph, &earlier, &l->record, NO_KINDS 1);
    return error ? error : cudaGraphAddDependencies(graph, &end, &l->record, NO_KINDS 1);
}

static void follow(mk_call *call, cudaStream_t later, cudaStream_t earlier, cudaEvent_t event) {
    MK_CUDA(call, "ordering streams", cudaEventRecord(event, earlier));
    MK_CUDA(call, "ordering streams", cudaStreamWaitEvent(later, event));
}

void mk_end_in_order(mk_call *call, mk_holdings *h) {
    order *o = order_of(h);
    MK_CUDA(call, "ordering streams", cudaEventRecord(o->current->last_turn, stream_of(call)));
    if (o->current != &o->eager)
        MK_CUDA(call, "ordering graphs",
                move_record(o->current, stream_of(call), o->eager.last_turn));
}

cudaStream_t mk_branch_off(mk_call *call, mk_holdings *h, int buffer, bool catches_up) {
    const order *o = order_of(h);
    const cudaStream_t side = o->current->side;
    if (catches_up) {
        follow(call, side, stream_of(call), o->mark);
    } else if (o->was_vacated[buffer]) {
        MK_CUDA(call, "ordering streams", cudaStreamWaitEvent(side, o->vacated[buffer]));
    }
    return side;
}

void mk_join_branch(mk_call *call, mk_holdings *h) {
    const order *o = order_of(h);
    follow(call, stream_of(call), o->current->side, o->mark);
}

void mk_vacate(mk_call *call, mk_holdings *h, int buffer) {
    order *o = order_of(h);
    o->was_vacated[buffer] = true;
    MK_CUDA(call, "ordering streams", cudaEventRecord(o->vacated[buffer], stream_of(call)));
}
