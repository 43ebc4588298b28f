/* Encodes a rank's collectives and local copies as rounds. A round that is too wide for a block becomes several: all
 * sends come first, and a long reduction passes a partial result on. */
#include "core/gpu/cut.h"
#include "core/gpu/elements.h"
#include "core/gpu/gpu.h"
#include "core/gpu/hazards.h"
#include "core/gpu/small_call.h"

enum { SMALLEST_WORKSPACE = 64 * 1024 };

struct writer {
    struct tutti_encoder *encoder;
    struct tutti_gpu *gpu;
    struct tutti_gpu_layout *layout;
    size_t workspace_bytes;
    struct tutti_hazards hazards; /* its nodes are in the encoder's scratch */
    bool may_have_hazards;
    uint32_t count;

    /* The collective that is being encoded. */
    struct tutti_gpu_collective record;
    tutti_gpu_address buffers[TUTTI_SCRATCH];
    struct tutti_touch touches[TUTTI_TOUCH_COUNT];
    size_t scratch_slots;
    const struct tutti_plan *plan;
    const struct tutti_call *call;
    struct tutti_signature signature;
    uint32_t start;
    uint32_t largest_slice; /* in elements */
    int zero_copy_rounds;
    uint32_t piece_channels;
    bool takes_shots;
    bool has_run, may_work_in_place; /* over the network */

    /* Its current round. */
    unsigned added_lag;
    size_t landing_bytes;
    size_t last_send;                   /* one more than the number of its last flow, if that is a small send */
    struct tutti_gpu_round round, form; /* the second has what the parts of a split round share */
    struct tutti_gpu_operand operands[TUTTI_GPU_MAX_WIDTH];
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
    writer->round.protocol = writer->form.protocol;
    writer->round.awaits_readers = writer->form.awaits_readers;
    writer->round.sends_results = writer->form.sends_results;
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

static tutti_gpu_address locate(const struct writer *writer, const struct tutti_range *range) {
    if (range->buffer == TUTTI_SCRATCH)
        return range->offset * scratch_slot_bytes(writer);
    return writer->buffers[range->buffer] + (range->offset << writer->record.type_log2);
}

static struct tutti_gpu_connection *connection_to(const struct writer *writer, int rank) {
    return writer->gpu->connections.peers[rank].conns[TUTTI_COLLECTIVE_CONN];
}

/* Returns the elements in a slice of a range. */
static uint32_t slice_of(const struct writer *writer, size_t count) {
    return tutti_gpu_slice(&writer->record, count);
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
                                   .frame_bytes = slice_of(writer, step->count) << size_log2, .lag = operand->lag,
                                   .sends = operand->role == TUTTI_GPU_TO},
                      *flow;
    described.signature = writer->signature;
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
    const bool is_one_piece = flow->sends && !flow->is_bulk && !flow->lag &&
                              step->count <= (size_t)slice_of(writer, step->count) * writer->piece_channels;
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
        .lag = (uint16_t)(step->lag + writer->added_lag),
        .place = place,
        .role = role,
        .partial = range->partial,
        .job = writer->round.job_count,
    };
    bool reads = role == TUTTI_GPU_FROM || role == TUTTI_GPU_TERM;
    writer->round.job_count += reads;
    const uint32_t slice = slice_of(writer, step->count);
    writer->record.slice_count = (uint32_t)tutti_max(writer->record.slice_count, (step->count + slice - 1) / slice);
    writer->largest_slice = (uint32_t)tutti_max(writer->largest_slice, tutti_min(slice, step->count));
    if (role <= TUTTI_GPU_FROM)
        writer->round.first_result = writer->round.operand_count;
    if (place == TUTTI_GPU_ON_CONNECTION && connection_to(writer, peer)->network)
        add_flow(writer, step, peer, operand);
    if (place == TUTTI_GPU_IN_BUFFER)
        tutti_touch_extend(&writer->touches[range->buffer], operand->address, step->count << writer->record.type_log2,
                           !reads);
    return operand;
}

static void add_send(struct writer *writer, const struct tutti_step *step, bool zero_copy) {
    make_room(writer, 2);
    struct tutti_gpu_operand *to = add_operand(writer, step, TUTTI_GPU_TO, step->peer, &step->range);
    const struct tutti_gpu_operand *from = add_operand(writer, step, TUTTI_GPU_FROM, TUTTI_LOCAL, &step->range);
    writer->round.send_count++;
    if (zero_copy && connection_to(writer, step->peer)->zero_copy && from->place == TUTTI_GPU_IN_BUFFER &&
        slice_of(writer, step->count) << writer->record.type_log2 > TUTTI_GPU_SMALL_BYTES)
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
        writer->landing_bytes += writer->takes_shots ? writer->record.largest_frame : TUTTI_GPU_SMALL_BYTES;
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

static bool is_two_shot_in_host(const struct tutti_call *call, const struct tutti_plan *plan) {
    return call->collective == TUTTI_ALL_REDUCE && plan->algorithm == TUTTI_TWO_SHOT && !plan->depth;
}

int tutti_count_zero_copy_rounds(const struct tutti_gpu *gpu, const struct tutti_call *call,
                                 const struct tutti_plan *plan) {
    return tutti_small_call_cut(&gpu->kernel, &gpu->backend.plans.topology, call, plan).channels ? 0
           : is_two_shot_in_host(call, plan)                                                     ? 1
                                                                                                 : plan->round_count;
}

/* Which of a round's steps to add. */
enum { SENDS = 1, OTHER_STEPS = 2 };

static void add_steps(struct writer *writer, const struct tutti_round *round, unsigned which) {
    const struct tutti_plan *plan = writer->plan;
    const struct tutti_step *first = &plan->steps[round->first_step], *end = first + round->step_count, *step;
    bool zero_copy = round - plan->rounds < writer->zero_copy_rounds && !round->overwrites_sends &&
                     (uint32_t)(plan->widest_round + round->send_count) <= writer->encoder->width;
    writer->may_work_in_place = !round->overwrites_sends;
    for (step = first; step < end && which & SENDS; step++) {
        if (step->action == TUTTI_SEND) {
            writer->form.sends_results |= round > plan->rounds || step->range.buffer != TUTTI_INPUT;
            add_send(writer, step, zero_copy);
        }
    }
    for (step = first; step < end && which & OTHER_STEPS; step++)
        if (step->action == TUTTI_COPY)
            add_copy(writer, step, &plan->sources[step->first_source]);
    for (step = first; step < end && which & OTHER_STEPS; step++)
        if (step->action > TUTTI_COPY)
            add_reduction(writer, step, &plan->sources[step->first_source]);
}

static void finish_round(struct writer *writer) {
    end_round(writer);
    tutti_job_end_round(writer->gpu->program.job);
}

/* A zero-copy send is awaited at the end of its round, so its receiver must not depend on this rank's next round. */
static void add_rounds(struct writer *writer, int first) {
    for (int index = first; index < writer->plan->round_count; index++) {
        const struct tutti_round *round = &writer->plan->rounds[index];
        const bool is_shot = writer->takes_shots && round->send_count;
        writer->form = (struct tutti_gpu_round){.protocol = !is_shot ? TUTTI_GPU_BY_SIZE
                                                            : index  ? TUTTI_GPU_SECOND_SHOT
                                                                     : TUTTI_GPU_FIRST_SHOT,
                                                .awaits_readers = true};
        add_steps(writer, round, SENDS | OTHER_STEPS);
        finish_round(writer);
    }
}

/* Makes the sends of a two-shot's second round part of the reduction that has just been added, if they can be. */
static bool add_forwards(struct writer *writer, const struct tutti_round *round) {
    const struct tutti_step *first = &writer->plan->steps[round->first_step];
    if (writer->has_run || 2 * (uint32_t)writer->gpu->backend.plans.topology.nranks > writer->encoder->width)
        return false;
    for (const struct tutti_step *step = first; step < first + round->step_count; step++) {
        if (step->action == TUTTI_SEND) {
            add_operand(writer, step, TUTTI_GPU_FORWARD, step->peer, &step->range)->job = 0;
            writer->round.forward_count++;
        }
    }
    return true;
}

/* In each pass a block sends one slice, reduces and forwards the one before, and receives the results of the one before
 * that. So it waits for nothing that a peer has only just sent, and a connection has four frames under way. Only
 * inputs are sent zero-copy, and need not be awaited: a result shows that the peer has read them. */
static void add_pipelined_two_shot(struct writer *writer) {
    const struct tutti_round *rounds = writer->plan->rounds;
    const unsigned lag = writer->plan->span > (size_t)writer->record.slice * writer->record.channels;
    writer->record.max_lag = 2 * lag;
    writer->form = (struct tutti_gpu_round){.protocol = TUTTI_GPU_SIMPLE};
    add_steps(writer, &rounds[0], SENDS);
    finish_round(writer);
    writer->added_lag = lag;
    add_steps(writer, &rounds[0], OTHER_STEPS);
    if (!add_forwards(writer, &rounds[1])) {
        finish_round(writer);
        add_steps(writer, &rounds[1], SENDS);
    }
    finish_round(writer);
    writer->added_lag = 2 * lag;
    add_steps(writer, &rounds[1], OTHER_STEPS);
    finish_round(writer);
    if (lag && writer->has_run)
        writer->gpu->program.job->is_pipelined = true;
    add_rounds(writer, 2);
}

static void begin_collective(struct writer *writer, struct tutti_framing cut, unsigned widest_log2) {
    struct tutti_encoder *encoder = writer->encoder;
    writer->start = tutti_encoder_add(encoder, encoder->program, sizeof writer->record);
    writer->record = (struct tutti_gpu_collective){.channels = (uint8_t)cut.channels,
                                                   .largest_frame = cut.frame_bytes,
                                                   .slice = cut.frame_bytes >> widest_log2,
                                                   .slice_count = 1,
                                                   .scratch_copies = 1};
    writer->form = (struct tutti_gpu_round){0};
    writer->has_run = writer->takes_shots = false;
    writer->added_lag = writer->largest_slice = 0;
    memset(writer->touches, 0, sizeof writer->touches);
}

/* Nodes must not move, so all the room for them is made first. An operation may begin or end with a copy. */
static void make_room_for_touches(struct tutti_encoder *encoder, const struct tutti_gpu *gpu) {
    encoder->scratch->size = 0;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        if (operation->call.collective != TUTTI_SEND_RECV || operation->peer == gpu->backend.plans.rank)
            tutti_encoder_add(encoder, encoder->scratch,
                              sizeof(struct tutti_range_node[TUTTI_TOUCH_COUNT]) *
                                  (1 + operation->copies_input + operation->copies_output));
}

static void end_collective(struct writer *writer) {
    struct tutti_encoder *encoder = writer->encoder;
    struct tutti_gpu_collective *record = &writer->record;
    if (encoder->result)
        return;
    if (!record->round_count) {
        encoder->program->size = writer->start;
        return;
    }
    if (record->slices_vary)
        record->largest_frame = writer->largest_slice << record->type_log2;
    record->follows_hazard = writer->may_have_hazards && tutti_hazards_add(&writer->hazards, writer->touches);
    record->bytes = (uint32_t)(encoder->program->size - writer->start);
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

static void add_local_copy(struct writer *writer, const struct tutti_call *call, tutti_gpu_address to,
                           tutti_gpu_address from, size_t bytes) {
    const struct tutti_gpu_kernel *kernel = &writer->gpu->kernel;
    begin_collective(writer, tutti_cut_into_frames(bytes, tutti_channels_for(kernel, call), kernel->slot_bytes), 0);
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
    if (!encoder->result && (!*memory || (*memory)->size < size)) {
        encoder->result = tutti_resources_allocate(writer->gpu->resources, TUTTI_PRIVATE_RESOURCE,
                                                   tutti_max(size, *memory ? 2 * (*memory)->size : 1), memory);
        tutti_resources_set_fate(writer->gpu->resources, encoder->result ? NULL : *memory, TUTTI_MOVES);
    }
    return encoder->result ? 0 : (*memory)->address;
}

/* Returns memory that can stand in for a range, and is aligned as that is. */
static tutti_gpu_address provide_stand_in(struct writer *writer, tutti_gpu_address start, size_t bytes) {
    const size_t skew = start % TUTTI_GPU_VECTOR_BYTES;
    return provide(writer, &writer->gpu->program.overlap_copy, skew + bytes) + skew;
}

/* Copies the input of a call whose buffers overlap. Returns the address to use in place of `input`. */
static tutti_gpu_address copy_input(struct writer *writer, const struct tutti_operation *operation,
                                    tutti_gpu_address input) {
    const struct tutti_call *call = &operation->call;
    struct tutti_touch used = {0};
    tutti_touch_extend(&used, input, tutti_count_bytes(operation), false);
    for (int rank = 0; call->sent.counts && rank < writer->gpu->backend.plans.topology.nranks; rank++)
        tutti_touch_extend(&used, input + call->sent.offsets[rank], call->sent.counts[rank], false);
    const tutti_gpu_address copy = provide_stand_in(writer, used.start, used.end - used.start);
    add_local_copy(writer, call, copy, used.start, used.end - used.start);
    return copy - (used.start - input);
}

static void describe_arithmetic(struct writer *writer, const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    struct tutti_gpu_collective *record = &writer->record;
    const struct tutti_gpu_type type = tutti_gpu_describe_type(call->type, writer->gpu->device.fnuz);
    record->element = type.element;
    record->is_signed = type.is_signed;
    record->format = type.format;
    record->type_log2 = (uint8_t)tutti_type_log2(call->type);
    bool has_partials = tutti_reduces(call->collective) && writer->plan->algorithm > TUTTI_TWO_SHOT;
    record->partial_log2 = (uint8_t)(has_partials ? writer->plan->widest_log2 : tutti_partial_log2(call->type));
    record->fold = (uint8_t)call->op;
    record->divisor = call->op == ncclAvg ? (uint32_t)writer->gpu->backend.plans.topology.nranks : 0;
    record->scalar = record->divisor
                         ? tutti_gpu_average_scale(call->type, (int)record->divisor, record->partial_log2 == 1)
                         : operation->scalar;
    record->scalar_at = (uintptr_t)operation->scalar_at;
    tutti_touch_extend(&writer->touches[TUTTI_SCALAR_TOUCH], record->scalar_at,
                       record->scalar_at ? 1u << record->type_log2 : 0, false);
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
        input = copy_input(writer, operation, input);
    if (operation->copies_output)
        output = provide_stand_in(writer, output, tutti_count_bytes(operation));
    writer->plan = plan;
    writer->call = call;
    const struct tutti_cut cut = tutti_cut_collective(&gpu->kernel, &gpu->backend.plans.topology, call, plan);
    begin_collective(writer, cut.framing, plan->widest_log2);
    writer->takes_shots = cut.takes_shots;
    writer->zero_copy_rounds = tutti_count_zero_copy_rounds(gpu, call, plan);
    writer->piece_channels = cut.piece_channels;
    writer->signature = tutti_operation_signature(operation);
    writer->signature.algorithm = plan->algorithm;
    struct tutti_signature relative = writer->signature;
    relative.sequence -= writer->encoder->arguments->collective_sequence;
    memcpy(writer->record.signature, &relative, sizeof relative);
    writer->record.slices_vary = uneven && !plan->depth;
    writer->record.counts_vary = uneven;
    writer->record.max_lag = plan->max_lag;
    writer->record.scratch_copies = (uint32_t)plan->scratch_copies;
    describe_arithmetic(writer, operation);
    writer->buffers[TUTTI_INPUT] = input;
    writer->buffers[TUTTI_OUTPUT] = output;
    writer->buffers[TUTTI_BIAS] = (uintptr_t)operation->bias;
    bool carries = tutti_reduces(call->collective) && (uint32_t)plan->widest_round > writer->encoder->width;
    writer->scratch_slots = plan->scratch_slots + carries;
    if (is_two_shot_in_host(call, plan) && !cut.takes_shots)
        add_pipelined_two_shot(writer);
    else
        add_rounds(writer, 0);
    end_collective(writer);
    if (operation->copies_output)
        add_local_copy(writer, call, (uintptr_t)operation->output, output, tutti_count_bytes(operation));
}

bool tutti_encode_collectives(struct tutti_encoder *encoder, struct tutti_gpu *gpu, struct tutti_gpu_layout *layout) {
    const struct tutti_operation *first = TAILQ_FIRST(&gpu->submission.operations);
    bool has_messages = false;
    struct writer writer = {.encoder = encoder, .gpu = gpu, .layout = layout};
    writer.may_have_hazards = TAILQ_NEXT(first, in_backend) || first->copies_input || first->copies_output;
    layout->collectives = tutti_encoder_add_work(encoder, gpu);
    if (writer.may_have_hazards)
        make_room_for_touches(encoder, gpu);
    writer.hazards.nodes = (struct tutti_range_node *)encoder->scratch->data;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        tutti_gpu_address input = (uintptr_t)operation->input, output = (uintptr_t)operation->output;
        if (encoder->result)
            return false;
        if (tutti_is_collective(operation))
            add_collective(&writer, operation, input, output);
        else if (operation->peer == gpu->backend.plans.rank)
            add_local_copy(&writer, &operation->call, output, input, tutti_count_bytes(operation));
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
