#include "core/gpu/gpu.h"

enum { FRAME_GRAIN = 256 };

uint32_t tutti_encoder_add(struct tutti_encoder *encoder, struct tutti_gpu_bytes *list, size_t size) {
    size_t offset = list->size;
    if (!encoder->result &&
        (offset + size > UINT32_MAX / 2 || !TUTTI_RESERVE(list->data, list->capacity, offset + size)))
        encoder->result = TUTTI_OUT_OF_MEMORY("a GPU's program");
    if (encoder->result)
        return 0;
    if (size)
        memset(list->data + offset, 0, size);
    list->size += size;
    return (uint32_t)offset;
}

static size_t divide_up(size_t amount, size_t unit) {
    return (amount + unit - 1) / unit;
}

/* Frames stay small enough for LL, which needs no fence, for as long as there are channels to spread them over. */
struct tutti_framing tutti_cut_into_frames(size_t bytes, uint32_t channels, uint32_t slot_bytes) {
    size_t used = tutti_max(1, tutti_min(channels, divide_up(bytes, TUTTI_GPU_SMALL_BYTES)));
    size_t frame = tutti_max(1, divide_up(divide_up(bytes, used), FRAME_GRAIN)) * FRAME_GRAIN;
    return (struct tutti_framing){(uint32_t)used, (uint32_t)tutti_min(frame, slot_bytes)};
}

uint32_t tutti_encoder_add_work(struct tutti_encoder *encoder, const struct tutti_gpu *gpu) {
    uint32_t offset = tutti_encoder_add(encoder, encoder->program, sizeof(struct tutti_gpu_work));
    if (!encoder->result)
        *TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, offset) =
            (struct tutti_gpu_work){.state = gpu->kernel.state,
                                    .status = gpu->kernel.status_address,

                                    .ticket = encoder->graph ? 0 : gpu->order.tickets + 1};
    return offset;
}

/* ---- Collectives and local copies. A round that is too wide for a block becomes several: all sends come first, and a
 * long reduction passes a partial result on. ---- */

enum { SMALLEST_WORKSPACE = 64 * 1024, UNEVEN_SHARE = 4 };

/* Memory that a collective uses. */
struct touch {
    tutti_gpu_address start, end;
    bool writes;
};
enum { SCALAR_TOUCH = TUTTI_SCRATCH, TOUCH_COUNT };

struct writer {
    struct tutti_encoder *encoder;
    struct tutti_gpu *gpu;
    struct tutti_gpu_layout *layout;
    size_t workspace_bytes;
    /* The ranges read, and those written, since the last grid barrier. The nodes are in the encoder's scratch. */
    struct tutti_range_tree touched[2];
    size_t touched_count;
    bool may_have_hazards;
    uint32_t count;

    /* The collective that is being encoded. */
    uint32_t start;
    struct tutti_gpu_collective record;
    tutti_gpu_address buffers[TUTTI_SCRATCH];
    struct touch touches[TOUCH_COUNT];
    size_t scratch_slots, longest;
    const struct tutti_plan *plan;
    const struct tutti_call *call;
    uint32_t piece_channels;
    bool has_run, may_work_in_place; /* over the network */

    /* Its current round. */
    struct tutti_gpu_round round;
    struct tutti_gpu_operand operands[TUTTI_GPU_MAX_WIDTH];
    size_t landing_bytes;
    size_t last_send; /* one more than the number of its last flow, if that is a small send */
};

static size_t scratch_slot_bytes(const struct writer *writer) {
    return (size_t)writer->record.scratch_copies * writer->record.slice << writer->record.partial_log2;
}

static void append(struct writer *writer, const void *record, size_t size) {
    struct tutti_encoder *encoder = writer->encoder;
    uint32_t offset = tutti_encoder_add(encoder, encoder->program, size);
    if (!encoder->result)
        memcpy(encoder->program->data + offset, record, size);
}

static void end_round(struct writer *writer) {
    if (!writer->round.operand_count)
        return;
    append(writer, &writer->round, sizeof writer->round);
    append(writer, writer->operands, writer->round.operand_count * sizeof *writer->operands);
    writer->record.round_count++;
    if (writer->has_run) /* the kernel may wait from here on */
        writer->gpu->program.job->is_past_first_sends = true;
    writer->round = (struct tutti_gpu_round){0};
    writer->landing_bytes = writer->last_send = 0;
}

static void make_room(struct writer *writer, uint32_t operands) {
    if (writer->round.operand_count + operands > writer->encoder->width)
        end_round(writer);
}

static void note_touch(struct touch *touch, tutti_gpu_address start, size_t bytes, bool writes) {
    if (!bytes)
        return;
    touch->start = touch->end ? tutti_min(touch->start, start) : start;
    touch->end = tutti_max(touch->end, start + bytes);
    touch->writes |= writes;
}

static tutti_gpu_address locate(const struct writer *writer, const struct tutti_range *range) {
    if (range->buffer == TUTTI_SCRATCH)
        return range->offset * scratch_slot_bytes(writer);
    return writer->buffers[range->buffer] + (range->offset << writer->record.type_log2);
}

static struct tutti_gpu_connection *connection_to(const struct writer *writer, int rank) {
    return writer->gpu->connections.peers[rank].conns[TUTTI_COLLECTIVE_CONN];
}

static bool begin_run(struct writer *writer) {
    struct tutti_run *run = tutti_job_add_run(writer->gpu, 0);
    if (!run)
        return false;
    struct tutti_job *job = writer->gpu->program.job;
    run->channels = writer->record.channels;
    run->piece_channels = writer->piece_channels;
    run->first_handoff = writer->record.first_handoff = job->handoffs;
    run->passes = 1;
    job->collective_count++;
    return writer->has_run = true;
}

/* Makes the operand a flow of the launch's job. The network may use a range in place if no step writes it later. */
static void add_flow(struct writer *writer, const struct tutti_step *step, int peer,
                     struct tutti_gpu_operand *operand) {
    const struct tutti_gpu_collective *record = &writer->record;
    const unsigned size_log2 = operand->partial ? record->partial_log2 : record->type_log2;
    const size_t eager = writer->gpu->backend.plans.topology.sizes.eager;
    struct tutti_flow described = {connection_to(writer, peer), .bytes = step->count << size_log2,
                                   .frame_bytes = record->slice << size_log2, .lag = step->lag,
                                   .sends = operand->role == TUTTI_GPU_TO},
                      *flow;
    memcpy(&described.signature, record->signature, sizeof described.signature);
    described.signature.count |= record->counts_vary ? step->count : 0;
    described.is_bulk = described.bytes > eager;
    if (writer->may_work_in_place && step->range.buffer != TUTTI_SCRATCH &&
        (described.sends ? tutti_range_stays(writer->call, &step->range) : step->action == TUTTI_COPY))
        described.address = locate(writer, &step->range);
    if (writer->encoder->result || !(writer->has_run || begin_run(writer)) ||
        !(flow = tutti_job_add_flow(writer->gpu, described))) {
        writer->encoder->result =
            writer->encoder->result ? writer->encoder->result : TUTTI_OUT_OF_MEMORY("a GPU's program");
        return;
    }
    struct tutti_job *job = writer->gpu->program.job;
    const bool is_one_piece =
        flow->sends && !flow->is_bulk && !flow->lag && step->count <= (size_t)record->slice * writer->piece_channels;
    operand->place = TUTTI_GPU_ON_NETWORK;
    operand->address = writer->record.handoff_count++;
    if (is_one_piece && writer->last_send == job->flow_count - 1 && writer->last_send && flow[-1].conn == flow->conn)
        flow[-1].more = true;
    writer->last_send = is_one_piece ? job->flow_count : 0;
    job->is_past_first_sends |= !is_one_piece;
    if ((flow->is_first = !job->is_past_first_sends)) {
        operand->detail = 1 + job->first_bytes;
        job->first_bytes += tutti_ring_space(flow->bytes);
    }
}

/* `peer` is TUTTI_LOCAL unless the operand is on a connection. */
static struct tutti_gpu_operand *add_operand(struct writer *writer, const struct tutti_step *step,
                                             enum tutti_gpu_role role, int peer, const struct tutti_range *range) {
    struct tutti_gpu_operand *operand = &writer->operands[writer->round.operand_count++];
    enum tutti_gpu_place place = peer != TUTTI_LOCAL              ? TUTTI_GPU_ON_CONNECTION
                                 : range->buffer == TUTTI_SCRATCH ? TUTTI_GPU_IN_SCRATCH
                                                                  : TUTTI_GPU_IN_BUFFER;
    *operand = (struct tutti_gpu_operand){
        .address = place == TUTTI_GPU_ON_CONNECTION ? connection_to(writer, peer)->info : locate(writer, range),
        .count = step->count,
        .lag = (uint16_t)step->lag,
        .place = place,
        .role = role,
        .partial = range->partial,
        .job = (uint8_t)writer->round.job_count,
    };
    bool reads = role == TUTTI_GPU_FROM || role == TUTTI_GPU_TERM;
    writer->round.job_count += reads;
    writer->longest = tutti_max(writer->longest, step->count);
    if (role <= TUTTI_GPU_FROM)
        writer->round.first_result = writer->round.operand_count;
    if (place == TUTTI_GPU_ON_CONNECTION && connection_to(writer, peer)->network)
        add_flow(writer, step, peer, operand);
    if (place == TUTTI_GPU_IN_BUFFER)
        note_touch(&writer->touches[range->buffer], operand->address, step->count << writer->record.type_log2, !reads);
    return operand;
}

static void add_send(struct writer *writer, const struct tutti_step *step, bool zero_copy) {
    make_room(writer, 2);
    struct tutti_gpu_operand *to = add_operand(writer, step, TUTTI_GPU_TO, step->peer, &step->range);
    const struct tutti_gpu_operand *from = add_operand(writer, step, TUTTI_GPU_FROM, TUTTI_LOCAL, &step->range);
    writer->round.send_count++;
    if (zero_copy && connection_to(writer, step->peer)->zero_copy && from->place == TUTTI_GPU_IN_BUFFER &&
        writer->record.largest_frame > TUTTI_GPU_SMALL_BYTES)
        to->detail = tutti_exports_find(connection_to(writer, step->peer), from->address,
                                        step->count << writer->record.type_log2, writer->encoder->graph);
}

static void add_copy(struct writer *writer, const struct tutti_step *step, const struct tutti_source *source) {
    if (source->peer == TUTTI_LOCAL && locate(writer, &source->range) == locate(writer, &step->range))
        return;
    make_room(writer, 2);
    add_operand(writer, step, TUTTI_GPU_TO, TUTTI_LOCAL, &step->range);
    add_operand(writer, step, TUTTI_GPU_FROM, source->peer, &source->range);
}

/* LL data is first copied to the workspace, and so is a buffer that is not aligned. */
static void add_term(struct writer *writer, const struct tutti_step *step, const struct tutti_source *source) {
    struct tutti_gpu_operand *term = add_operand(writer, step, TUTTI_GPU_TERM, source->peer, &source->range);
    term->detail = writer->scratch_slots * scratch_slot_bytes(writer) + writer->landing_bytes;
    if (term->place == TUTTI_GPU_ON_CONNECTION)
        writer->landing_bytes += TUTTI_GPU_SMALL_BYTES;
    else if (term->place != TUTTI_GPU_ON_NETWORK && term->address % TUTTI_GPU_VECTOR_BYTES)
        writer->landing_bytes += writer->record.largest_frame;
    writer->workspace_bytes =
        tutti_max(writer->workspace_bytes, writer->scratch_slots * scratch_slot_bytes(writer) + writer->landing_bytes);
}

static void add_reduction(struct writer *writer, const struct tutti_step *step, const struct tutti_source *sources) {
    const struct tutti_source carried = {TUTTI_LOCAL, {writer->scratch_slots - 1, TUTTI_SCRATCH, true}};
    enum tutti_gpu_role role = step->action == TUTTI_APPLY_BIAS ? TUTTI_GPU_BIASED_RESULT : TUTTI_GPU_RESULT;
    for (uint32_t done = 0, total = (uint32_t)step->source_count; done < total;) {
        uint32_t carries = done > 0, taken = (uint32_t)tutti_min(total - done, writer->encoder->width - 1 - carries);
        bool is_last = done + taken == total;
        make_room(writer, 1 + carries + taken);
        struct tutti_gpu_operand *result =
            add_operand(writer, step, role, TUTTI_LOCAL, is_last ? &step->range : &carried.range);
        result->term_count = (uint8_t)(carries + taken);
        result->partial_terms = (uint8_t)carries;
        if (carries)
            add_term(writer, step, &carried);
        for (; taken; taken--) {
            result->partial_terms += sources[done].range.partial;
            add_term(writer, step, &sources[done++]);
        }
    }
}

/* A zero-copy send is awaited at the end of its round, so its receiver must not depend on this rank's next round. */
static void add_round(struct writer *writer, const struct tutti_plan *plan, const struct tutti_round *round) {
    const struct tutti_step *first = &plan->steps[round->first_step], *end = first + round->step_count, *step;
    bool zero_copy =
        !round->overwrites_sends && (uint32_t)(plan->widest_round + round->send_count) <= writer->encoder->width;
    writer->may_work_in_place = !round->overwrites_sends;
    for (step = first; step < end; step++)
        if (step->action == TUTTI_SEND)
            add_send(writer, step, zero_copy);
    for (step = first; step < end; step++)
        if (step->action == TUTTI_COPY)
            add_copy(writer, step, &plan->sources[step->first_source]);
    for (step = first; step < end; step++)
        if (step->action > TUTTI_COPY)
            add_reduction(writer, step, &plan->sources[step->first_source]);
    end_round(writer);
    tutti_job_end_round(writer->gpu->program.job);
}

static void begin_collective(struct writer *writer, struct tutti_framing cut, unsigned widest_log2) {
    struct tutti_encoder *encoder = writer->encoder;
    writer->start = tutti_encoder_add(encoder, encoder->program, sizeof writer->record);
    writer->record = (struct tutti_gpu_collective){.channels = (uint8_t)cut.channels,
                                                   .largest_frame = cut.frame_bytes,
                                                   .slice = cut.frame_bytes >> widest_log2,
                                                   .scratch_copies = 1};
    writer->has_run = false;
    writer->longest = 0;
    memset(writer->touches, 0, sizeof writer->touches);
}

/* A range overlaps another if it starts at or before the other's last byte, and ends after its first. */
static bool overlaps(const struct tutti_range_tree *tree, const struct touch *touch) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    return touch->end && tutti_range_tree_find(tree, (void *)(touch->end - 1), touch->start + 2 - touch->end);
}

static bool follows_hazard(struct writer *writer) {
    const struct touch *touch, *end = writer->touches + TOUCH_COUNT;
    bool found = false;
    for (touch = writer->touches; touch < end; touch++)
        found |= overlaps(&writer->touched[true], touch) || (touch->writes && overlaps(&writer->touched[false], touch));
    if (found)
        memset(writer->touched, 0, sizeof writer->touched);
    for (touch = writer->touches; touch < end && !writer->encoder->result; touch++)
        if (touch->end)
            tutti_range_tree_add(&writer->touched[touch->writes],
                                 TUTTI_RECORD_AT(struct tutti_range_node, writer->encoder->scratch, 0) +
                                     writer->touched_count++,
                                 (void *)touch->start, /* NOLINT(performance-no-int-to-ptr) */
                                 touch->end - touch->start);
    return found;
}

/* Nodes must not move, so all the room for them is made first. An operation may begin with a copy of its input. */
static void make_room_for_touches(struct tutti_encoder *encoder, const struct tutti_gpu *gpu) {
    encoder->scratch->size = 0;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        if (operation->call.collective != TUTTI_SEND_RECV || operation->peer == gpu->backend.plans.rank)
            tutti_encoder_add(encoder, encoder->scratch,
                              sizeof(struct tutti_range_node[TOUCH_COUNT]) * (1 + operation->copies_input));
}

static void end_collective(struct writer *writer) {
    struct tutti_encoder *encoder = writer->encoder;
    struct tutti_gpu_collective *record = &writer->record;
    record->slice_count = (uint32_t)(writer->longest ? (writer->longest - 1) / record->slice + 1 : 1);
    record->follows_hazard = writer->may_have_hazards && follows_hazard(writer);
    record->bytes = (uint32_t)(encoder->program->size - writer->start);
    if (encoder->result)
        return;
    *TUTTI_RECORD_AT(struct tutti_gpu_collective, encoder->program, writer->start) = *record;
    writer->count++;
    writer->workspace_bytes = tutti_max(writer->workspace_bytes, writer->scratch_slots * scratch_slot_bytes(writer));
    writer->layout->channels =
        (uint32_t)tutti_max(writer->layout->channels, tutti_min(record->channels, record->slice_count));
    writer->layout->has_grid_barrier |= record->follows_hazard;
    writer->layout->runs_at_once |= record->follows_hazard || writer->has_run;
    if (writer->has_run) {
        struct tutti_job *job = writer->gpu->program.job;
        struct tutti_run *run = &job->runs[job->run_count - 1];
        run->passes = (record->slice_count - 1) / record->channels + 1 + record->max_lag;
        job->handoffs += run->passes * run->flow_count;
    }
}

static void add_local_copy(struct writer *writer, tutti_gpu_address to, tutti_gpu_address from, size_t bytes) {
    begin_collective(writer, tutti_cut_into_frames(bytes, writer->gpu->kernel.channels, writer->gpu->kernel.slot_bytes),
                     0);
    writer->buffers[TUTTI_INPUT] = from;
    writer->buffers[TUTTI_OUTPUT] = to;
    writer->scratch_slots = 0;
    add_copy(writer, &(struct tutti_step){.range.buffer = TUTTI_OUTPUT, .count = bytes},
             &(struct tutti_source){.peer = TUTTI_LOCAL, .range.buffer = TUTTI_INPUT});
    end_round(writer);
    end_collective(writer);
}

/* Outgrown memory is not freed, so the size at least doubles. */
static tutti_gpu_address provide(struct writer *writer, struct tutti_gpu_memory **memory, size_t size) {
    struct tutti_encoder *encoder = writer->encoder;
    if (!encoder->result && (!*memory || (*memory)->size < size))
        encoder->result = tutti_resources_allocate(writer->gpu->resources, TUTTI_PRIVATE_RESOURCE,
                                                   tutti_max(size, *memory ? 2 * (*memory)->size : 1), memory);
    return encoder->result ? 0 : (*memory)->address;
}

/* Copies the input of an all-to-all-v whose buffers overlap. Returns the address to use in place of `input`. */
static tutti_gpu_address copy_input(struct writer *writer, const struct tutti_call *call, tutti_gpu_address input) {
    struct touch used = {0};
    unsigned size_log2 = tutti_type_log2(call->type);
    for (int rank = 0; rank < writer->gpu->backend.plans.topology.nranks; rank++)
        note_touch(&used, input + (call->sent.offsets[rank] << size_log2), call->sent.counts[rank] << size_log2, false);
    size_t skew = used.start % TUTTI_GPU_VECTOR_BYTES;
    tutti_gpu_address copy = provide(writer, &writer->gpu->program.overlap_copy, skew + used.end - used.start) + skew;
    add_local_copy(writer, copy, used.start, used.end - used.start);
    return copy - (used.start - input);
}

/* Returns 0 for a type whose sums wrap or cannot overflow. A bfloat16 is the top half of a float32. */
static uint64_t encode_average_scale(ncclDataType_t type, int ranks, bool has_narrow_partials) {
    const float scale = tutti_average_scale(ranks);
    uint64_t bits = 0;
    if (type == ncclFloat16 && has_narrow_partials) /* its smallest normal number is 2 to the -14 */
        return ranks <= 1 << 14 ? (15u - (unsigned)tutti_log2_up(ranks)) << 10 : 1u << (24 - tutti_log2_up(ranks));
    if (type == ncclFloat64)
        memcpy(&bits, &(double){scale}, sizeof(double));
    else if (type == ncclFloat32 || type == ncclBfloat16)
        memcpy(&bits, &scale, sizeof scale);
    return type == ncclBfloat16 ? bits >> 16 : bits;
}

static void describe_arithmetic(struct writer *writer, const struct tutti_operation *operation) {
    static const uint8_t elements[ncclNumTypes] = {TUTTI_GPU_INT8,     TUTTI_GPU_INT8,    TUTTI_GPU_INT32,
                                                   TUTTI_GPU_INT32,    TUTTI_GPU_INT64,   TUTTI_GPU_INT64,
                                                   TUTTI_GPU_FLOAT16,  TUTTI_GPU_FLOAT32, TUTTI_GPU_FLOAT64,
                                                   TUTTI_GPU_BFLOAT16, TUTTI_GPU_FLOAT8,  TUTTI_GPU_FLOAT8};
    const struct tutti_call *call = &operation->call;
    struct tutti_gpu_collective *record = &writer->record;
    record->element = elements[call->type];
    record->is_signed = call->type == ncclInt8 || call->type == ncclInt32 || call->type == ncclInt64;
    record->format = fp8_formats[writer->gpu->device.fnuz][call->type == ncclFloat8e5m2];
    record->type_log2 = (uint8_t)tutti_type_log2(call->type);
    bool has_partials = tutti_reduces(call->collective) && writer->plan->algorithm > TUTTI_TWO_SHOT;
    record->partial_log2 = (uint8_t)(has_partials ? writer->plan->widest_log2 : tutti_partial_log2(call->type));
    record->fold = (uint8_t)call->op;
    record->divisor = call->op == ncclAvg ? (uint32_t)writer->gpu->backend.plans.topology.nranks : 0;
    record->scalar = record->divisor ? encode_average_scale(call->type, (int)record->divisor, record->partial_log2 == 1)
                                     : operation->scalar;
    record->scalar_at = (uintptr_t)operation->scalar_at;
    note_touch(&writer->touches[SCALAR_TOUCH], record->scalar_at, record->scalar_at ? 1u << record->type_log2 : 0,
               false);
}

/* Between hosts, the plan says how large a piece is and how many are under way. The channels divide those. */
static struct tutti_framing cut_collective(struct writer *writer) {
    const struct tutti_gpu_kernel *kernel = &writer->gpu->kernel;
    const struct tutti_plan *plan = writer->plan;
    if (plan->depth) {
        const uint32_t depth = (uint32_t)tutti_min((size_t)plan->depth, kernel->channels);
        struct tutti_framing piece =
            tutti_cut_into_frames(plan->slice << plan->widest_log2, kernel->channels / depth, kernel->slot_bytes);
        while (piece.channels > 1 &&
               (size_t)piece.channels * piece.frame_bytes > writer->gpu->backend.plans.topology.sizes.piece)
            piece.frame_bytes -= FRAME_GRAIN;
        writer->piece_channels = piece.channels;
        return (struct tutti_framing){depth * piece.channels, piece.frame_bytes};
    }
    const struct tutti_framing cut =
        writer->call->collective == TUTTI_ALL_TO_ALL_V
            ? (struct tutti_framing){kernel->channels, kernel->slot_bytes / UNEVEN_SHARE}
            : tutti_cut_into_frames(plan->span << plan->widest_log2, kernel->channels, kernel->slot_bytes);
    writer->piece_channels =
        (uint32_t)tutti_min(cut.channels, writer->gpu->backend.plans.topology.sizes.piece / cut.frame_bytes);
    return cut;
}

static void add_collective(struct writer *writer, const struct tutti_operation *operation, tutti_gpu_address input,
                           tutti_gpu_address output) {
    struct tutti_gpu *gpu = writer->gpu;
    const struct tutti_call *call = &operation->call;
    const struct tutti_plan *plan = tutti_plan_cache_get(&gpu->backend.plans, &operation->call);
    if (!plan) {
        writer->encoder->result = TUTTI_OUT_OF_MEMORY("the plan of a collective");
        return;
    }
    bool uneven = call->collective == TUTTI_ALL_TO_ALL_V;
    if (operation->copies_input)
        input = copy_input(writer, call, input);
    writer->plan = plan;
    writer->call = call;
    begin_collective(writer, cut_collective(writer), plan->widest_log2);
    struct tutti_signature signature = tutti_operation_signature(operation);
    signature.algorithm = plan->algorithm;
    memcpy(writer->record.signature, &signature, sizeof signature);
    writer->record.counts_vary = uneven;
    writer->record.max_lag = plan->max_lag;
    writer->record.scratch_copies = (uint32_t)plan->scratch_copies;
    describe_arithmetic(writer, operation);
    writer->buffers[TUTTI_INPUT] = input;
    writer->buffers[TUTTI_OUTPUT] = output;
    writer->buffers[TUTTI_BIAS] = (uintptr_t)operation->bias;
    bool carries = tutti_reduces(call->collective) && (uint32_t)plan->widest_round > writer->encoder->width;
    writer->scratch_slots = plan->scratch_slots + carries;
    for (int round = 0; round < plan->round_count; round++)
        add_round(writer, plan, &plan->rounds[round]);
    end_collective(writer);
}

/* Returns whether the rank also has messages for peers. */
static bool encode_collectives(struct tutti_encoder *encoder, struct tutti_gpu *gpu, struct tutti_gpu_layout *layout) {
    const struct tutti_operation *first = TAILQ_FIRST(&gpu->submission.operations);
    bool has_messages = false;
    struct writer writer = {.encoder = encoder, .gpu = gpu, .layout = layout};
    writer.may_have_hazards = TAILQ_NEXT(first, in_backend) || first->copies_input;
    layout->collectives = tutti_encoder_add_work(encoder, gpu);
    if (writer.may_have_hazards)
        make_room_for_touches(encoder, gpu);
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        tutti_gpu_address input = (uintptr_t)operation->input, output = (uintptr_t)operation->output;
        if (encoder->result)
            return false;
        if (tutti_is_collective(operation))
            add_collective(&writer, operation, input, output);
        else if (operation->peer == gpu->backend.plans.rank)
            add_local_copy(&writer, output, input, tutti_count_bytes(operation));
        else
            has_messages = true;
    }
    size_t stride = tutti_max(writer.workspace_bytes, SMALLEST_WORKSPACE);
    tutti_gpu_address workspace =
        writer.workspace_bytes ? provide(&writer, &gpu->program.workspace, stride * gpu->kernel.channels) : 0;
    if (encoder->result)
        return false;
    struct tutti_gpu_work *work = TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, layout->collectives);
    work->workspace = workspace;
    work->workspace_stride = workspace ? gpu->program.workspace->size / gpu->kernel.channels / TUTTI_GPU_VECTOR_BYTES *
                                             TUTTI_GPU_VECTOR_BYTES
                                       : 0;
    work->collective_count = writer.count;
    work->channels = layout->channels;
    return has_messages;
}

/* ---- The whole program ---- */

static void assign(struct tutti_encoder *encoder, const struct tutti_gpu *gpu, uint32_t offset, uint32_t channel,
                   struct tutti_gpu_assignment **next) {
    const struct tutti_gpu_layout *layout = &gpu->program.layout;
    struct tutti_gpu_work *work = TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, offset);
    *--*next = (struct tutti_gpu_assignment){offset, channel};
    work->blocks = layout->message_blocks + layout->channels;
    work->job = layout->job;
    work->lease = layout->lease;
    if (layout->job && gpu->staging.handoffs) {
        work->handoffs = gpu->staging.handoffs->address;
        work->first_sends = gpu->staging.rings[false][true]->address;
    }
}

/* Blocks start in order. Those that must run at once come first, and the rest follow channel by channel. So a block
 * that waits for room on the GPU holds up none that is running, here or on a peer. */
static void assign_blocks(struct tutti_encoder *encoder, const struct tutti_gpu_list *joint, uint32_t blocks) {
    size_t size = (size_t)(blocks + blocks % 2) * sizeof(struct tutti_gpu_assignment);
    uint32_t offset = tutti_encoder_add(encoder, encoder->program, size);
    if (encoder->result)
        return;
    struct tutti_gpu_assignment *next = TUTTI_RECORD_AT(struct tutti_gpu_assignment, encoder->program, offset + size);
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch) {
        const struct tutti_gpu_layout *layout = &gpu->program.layout;
        for (uint32_t block = 0; block < layout->message_blocks; block++)
            assign(encoder, gpu, layout->messages + block * layout->message_stride, 0, &next);
        for (uint32_t channel = 0; layout->runs_at_once && channel < layout->channels; channel++)
            assign(encoder, gpu, layout->collectives, channel, &next);
    }
    for (uint32_t channel = 0; channel < TUTTI_GPU_MAX_CHANNELS; channel++)
        TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
            if (!gpu->program.layout.runs_at_once && channel < gpu->program.layout.channels)
                assign(encoder, gpu, gpu->program.layout.collectives, channel, &next);
}

uint32_t tutti_encode_program(struct tutti_encoder *encoder, struct tutti_gpu_list *joint) {
    const struct tutti_device *device = &TAILQ_FIRST(joint)->device;
    uint32_t members = 0, blocks = 0, needed_at_once = 0, cus = (uint32_t)device->cus;
    encoder->program->size = 0;
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
        members++;
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch) {
        struct tutti_gpu_layout *layout = &gpu->program.layout;
        *layout = (struct tutti_gpu_layout){0};
        if (encode_collectives(encoder, gpu, layout))
            tutti_encode_messages(encoder, gpu, (uint32_t)tutti_min(gpu->kernel.channels, cus / 2 / members), layout);
        layout->job = (uintptr_t)gpu->program.job;
        if (layout->job && !encoder->result)
            encoder->result = tutti_job_submit(gpu, encoder->graph, !layout->has_grid_barrier);
        blocks += layout->message_blocks + layout->channels;
        needed_at_once += layout->message_blocks + (layout->runs_at_once ? layout->channels : layout->channels > 0);
    }
    if (!encoder->result && needed_at_once > cus)
        encoder->result = TUTTI_FAIL(ncclInvalidUsage,
                                     "the group needs %u blocks to run at once, but GPU %d has %u compute units. "
                                     "Split the group, or lower NCCL_MAX_CTAS",
                                     needed_at_once, device->index, cus);
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
        if (encoder->graph && !encoder->result)
            encoder->result = tutti_exports_end_capture(gpu, blocks, &gpu->program.layout.lease);
    assign_blocks(encoder, joint, blocks);
    return blocks;
}
