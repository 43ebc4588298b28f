// Turns PyTorch's operations into the library's calls, which it adds to a Work.
#ifndef TUTTI_PYTHON_TORCH_CALLS_HPP
#define TUTTI_PYTHON_TORCH_CALLS_HPP

#include "torch_reductions.hpp"

namespace tutti {

inline std::optional<ncclDataType_t> native_type(at::ScalarType type) {
    static constexpr std::pair<at::ScalarType, ncclDataType_t> types[] = {
        {at::kFloat, ncclFloat32}, {at::kBFloat16, ncclBfloat16}, {at::kHalf, ncclFloat16},  {at::kDouble, ncclFloat64},
        {at::kLong, ncclInt64},    {at::kInt, ncclInt32},         {at::kChar, ncclInt8},     {at::kByte, ncclUint8},
        {at::kBool, ncclUint8},    {at::kUInt32, ncclUint32},     {at::kUInt64, ncclUint64},
    };
    for (auto [theirs, ours] : types)
        if (theirs == c10::toRealValueType(type))
            return ours;
    return std::nullopt;
}

// A tensor's memory as the library sees it. A type that it lacks moves as bytes.
struct Buffer {
    explicit Buffer(const at::Tensor &tensor)
        : data(tensor.data_ptr()), type(native_type(tensor.scalar_type()).value_or(ncclUint8)),
          per_element(native_type(tensor.scalar_type()) ? 1 + tensor.is_complex() : tensor.element_size()),
          count(tensor.numel() * per_element), bytes(tensor.nbytes()) {
    }

    void *data;
    ncclDataType_t type;
    size_t per_element, count, bytes;
};

struct Reduction {
    Reduction(const c10d::ReduceOp &given, at::ScalarType element) : type(element) {
        using Op = c10d::ReduceOp;
        static constexpr const char *names[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                                "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
        Op::RedOpType kind = given.op_;
        TORCH_CHECK_VALUE(kind <= Op::PREMUL_SUM, "tutti: ", int(kind), " is no ReduceOp");
        bool adds = kind == Op::SUM || kind == Op::AVG || kind == Op::PREMUL_SUM;
        bool is_bitwise = kind == Op::BAND || kind == Op::BOR || kind == Op::BXOR;
        bool supported = element == at::kBool           ? kind != Op::AVG && kind != Op::PREMUL_SUM
                         : c10::isComplexType(element)  ? adds
                         : c10::isFloatingType(element) ? !is_bitwise
                                                        : kind != Op::PREMUL_SUM;
        TORCH_CHECK_NOT_IMPLEMENTED(supported, "tutti does not support ReduceOp.", names[kind], " on ", element);
        if (element == at::kBool)
            op = kind == Op::SUM || kind == Op::MAX || kind == Op::BOR ? ncclMax : ncclMin;
        else
            op = kind == Op::AVG       ? ncclAvg
                 : adds                ? ncclSum
                 : kind == Op::PRODUCT ? ncclProd
                 : kind == Op::MIN     ? ncclMin
                                       : ncclMax;
        if (is_bitwise && (element != at::kBool || kind == Op::BXOR))
            bitwise = kind;
        else if (!native_type(element))
            type = c10::isFloatingType(element) ? at::kFloat : at::kInt;
        if (kind == Op::PREMUL_SUM)
            factor = static_cast<const c10d::NCCLPreMulSumSupplement *>(given.supplement_.get());
    }

    at::Tensor prepare(Work &work, const at::Tensor &tensor) const {
        work.admit(tensor, factor || type != tensor.scalar_type());
        at::Tensor widened = type == tensor.scalar_type() ? tensor : tensor.to(type);
        if (factor)
            widened =
                widened * (factor->tensor_factor.defined() ? factor->tensor_factor.item() : factor->double_factor);
        return widened;
    }

    at::ScalarType type; // in which it is done
    ncclRedOp_t op;
    std::optional<c10d::ReduceOp::RedOpType> bitwise; // in place of `op`
    const c10d::NCCLPreMulSumSupplement *factor = nullptr;
};

inline void check_types(const at::Tensor &model, const Tensors &tensors) {
    for (const at::Tensor &tensor : tensors)
        TORCH_CHECK_TYPE(tensor.scalar_type() == model.scalar_type(), "tutti: one call has tensors of ",
                         model.scalar_type(), " and of ", tensor.scalar_type());
}

inline void check_count(const at::Tensor &tensor, int64_t count) {
    TORCH_CHECK_VALUE(tensor.numel() == count, "tutti: a tensor has ", tensor.numel(), " elements, and needs ", count);
}

inline void check_pairs(size_t outputs, size_t inputs) {
    TORCH_CHECK_VALUE(outputs == inputs, "tutti: there are ", outputs, " outputs for ", inputs, " inputs");
}

inline bool are_even(const Tensors &tensors) {
    return std::all_of(tensors.begin(), tensors.end(),
                       [&](const at::Tensor &tensor) { return tensor.numel() == tensors.front().numel(); });
}

inline at::Tensor join(Work &work, const Tensors &tensors) {
    Tensors flat;
    for (const at::Tensor &tensor : tensors) {
        work.admit(tensor, true);
        flat.push_back(tensor.reshape({-1}));
    }
    return at::cat(flat);
}

struct Calls {
    Work &work;
    int rank, size;

    Buffer read(const at::Tensor &tensor) const {
        return Buffer(work.read(tensor));
    }

    Buffer write(const at::Tensor &tensor) const {
        return Buffer(work.write(tensor, tensor.scalar_type()));
    }

    std::pair<Buffer, Buffer> read_and_write(const at::Tensor &input, const at::Tensor &output,
                                             int64_t offset_in_place = 0) const {
        auto [from, to] = work.read_and_write(input, output, offset_in_place);
        return {Buffer(from), Buffer(to)};
    }

    // For a rank on which the library ignores the other buffer.
    std::pair<Buffer, Buffer> read_only(const at::Tensor &input) const {
        Buffer both = read(input);
        return {both, both};
    }

    std::pair<Buffer, Buffer> write_only(const at::Tensor &output) const {
        Buffer both = write(output);
        return {both, both};
    }

    void check_list(const Tensors &tensors, const at::Tensor &model) const {
        TORCH_CHECK_VALUE(tensors.size() == size_t(size), "tutti: a list has ", tensors.size(), " tensors for ", size,
                          " ranks");
        check_types(model, tensors);
    }

    BitwiseReduction bitwise(const Reduction &reduction) const {
        return {work, rank, size, *reduction.bitwise, reduction.type};
    }

    void all_reduce(const at::Tensor &tensor, const c10d::ReduceOp &given) const {
        if (tensor.is_sparse())
            return SparseSum::add_to(work, size, tensor, given);
        Reduction reduction(given, tensor.scalar_type());
        auto [from, to] = read_and_write(reduction.prepare(work, tensor), tensor);
        if (reduction.bitwise)
            return bitwise(reduction).reduce(from.data, to.data, from.bytes, BitwiseReduction::EVERY_RANK);
        work.add([from = from, to = to, op = reduction.op](auto... where) {
            return api->ncclAllReduce(from.data, to.data, to.count, to.type, op, where...);
        });
    }

    void reduce(const at::Tensor &output, const at::Tensor &input, const c10d::ReduceOp &given, int root) const {
        Reduction reduction(given, input.scalar_type());
        at::Tensor ready = reduction.prepare(work, input);
        auto [from, to] = rank == root ? read_and_write(ready, output) : read_only(ready);
        if (reduction.bitwise) {
            TORCH_CHECK_VALUE(root >= 0 && root < size, "tutti: the root is ", root, ", in a group of ", size);
            return bitwise(reduction).reduce(from.data, to.data, from.bytes, root);
        }
        work.add([from = from, to = to, op = reduction.op, root](auto... where) {
            return api->ncclReduce(from.data, to.data, from.count, from.type, op, root, where...);
        });
    }

    void broadcast(const at::Tensor &output, const at::Tensor &input, int root, bool root_writes) const {
        bool only_sends = rank == root && !root_writes;
        if (only_sends)
            work.keep_result(output);
        auto [from, to] = only_sends     ? read_only(input)
                          : rank == root ? read_and_write(input, output)
                                         : write_only(output);
        work.add([from = from, to = to, root](auto... where) {
            return api->ncclBroadcast(from.data, to.data, to.count, to.type, root, where...);
        });
    }

    void all_gather(void *to, Buffer from) const {
        work.add([=](auto... where) { return api->ncclAllGather(from.data, to, from.count, from.type, where...); });
    }

    void check_gathering(const at::Tensor &output, const at::Tensor &input) const {
        check_types(input, {output});
        check_count(output, size * input.numel());
    }

    void all_gather(const at::Tensor &output, const at::Tensor &input) const {
        check_gathering(output, input);
        auto [from, to] = read_and_write(input, output, rank * input.numel());
        all_gather(to.data, from);
    }

    void all_gather(const Tensors &outputs, const at::Tensor &input) const {
        check_list(outputs, input);
        check_count(outputs[rank], input.numel());
        if (are_even(outputs)) {
            Buffer from = read(input);
            return all_gather(work.write_joined(outputs).data_ptr(), from);
        }
        for (int root = 0; root < size; root++)
            broadcast(outputs[root], input, root, true);
    }

    // Where outputs overlap each other, their order matters, and Gloo writes them rank by rank.
    void all_gather_each(const Tensors &outputs, const Tensors &inputs) const {
        check_pairs(outputs.size(), inputs.size());
        Ranges earlier;
        bool overlap = false;
        for (const at::Tensor &output : outputs) {
            work.admit(output, false);
            overlap |= earlier.overlaps(output);
            earlier.add(output);
        }
        Tensors buffers = overlap && size > 1 ? work.write_in_parts(outputs, size) : Tensors{};
        for (size_t i = 0; i < inputs.size(); i++) {
            check_gathering(outputs[i], inputs[i]);
            if (buffers.empty())
                all_gather(outputs[i], inputs[i]);
            else
                all_gather(buffers[i].data_ptr(), read(inputs[i]));
        }
    }

    // Each rank's inputs go to one list of the outputs.
    void all_gather(const std::vector<Tensors> &outputs, const Tensors &inputs) const {
        TORCH_CHECK_VALUE(outputs.size() == size_t(size) && !inputs.empty(), "tutti: there are ", outputs.size(),
                          " lists of outputs for ", size, " ranks, and ", inputs.size(), " inputs");
        check_types(inputs[0], inputs);
        Tensors all;
        for (const Tensors &list : outputs) {
            check_pairs(list.size(), inputs.size());
            check_types(inputs[0], list);
            for (size_t i = 0; i < list.size(); i++)
                check_count(all.emplace_back(list[i]), inputs[i].numel());
        }
        Buffer from = read(join(work, inputs));
        all_gather(work.write_joined(all).data_ptr(), from);
    }

    void reduce_scatter(const at::Tensor &output, const at::Tensor &input, const c10d::ReduceOp &given) const {
        check_types(input, {output});
        check_count(input, size * output.numel());
        Reduction reduction(given, input.scalar_type());
        auto [from, to] = read_and_write(reduction.prepare(work, input), output, -rank * output.numel());
        if (reduction.bitwise)
            return bitwise(reduction).reduce_scatter(from.data, to.data, to.bytes);
        work.add([from = from, to = to, op = reduction.op](auto... where) {
            return api->ncclReduceScatter(from.data, to.data, to.count, to.type, op, where...);
        });
    }

    void reduce_scatter(const at::Tensor &output, const Tensors &inputs, const c10d::ReduceOp &given) const {
        check_list(inputs, output);
        check_count(output, inputs[rank].numel());
        if (are_even(inputs))
            return reduce_scatter(output, join(work, inputs), given);
        for (int root = 0; root < size; root++)
            reduce(output, inputs[root], given, root);
    }

    // The list is the root's alone.
    void check_shares(const Tensors &shares, const at::Tensor &model) const {
        check_list(shares, model);
        for (const at::Tensor &share : shares)
            check_count(share, model.numel());
    }

    void gather(const std::vector<Tensors> &outputs, const at::Tensor &input, int root) const {
        if (rank == root)
            check_shares(outputs.at(0), input);
        Buffer from = read(input);
        void *to = rank == root ? work.write_joined(outputs[0]).data_ptr() : nullptr;
        work.add([=](auto... where) { return api->ncclGather(from.data, to, from.count, from.type, root, where...); });
    }

    void gather(const at::Tensor &output, const at::Tensor &input, int root) const {
        if (rank == root)
            check_gathering(output, input);
        auto [from, to] = rank == root ? read_and_write(input, output, rank * input.numel()) : read_only(input);
        work.add([from = from, to = to, root](auto... where) {
            return api->ncclGather(from.data, to.data, from.count, from.type, root, where...);
        });
    }

    void scatter(const at::Tensor &output, const std::vector<Tensors> &inputs, int root) const {
        if (rank == root)
            check_shares(inputs.at(0), output);
        void *from = rank == root ? read(join(work, inputs[0])).data : nullptr;
        work.add([=, to = write(output)](auto... where) {
            return api->ncclScatter(from, to.data, to.count, to.type, root, where...);
        });
    }

    // In elements of the tensors.
    void all_to_all(Buffer to, std::vector<size_t> received, Buffer from, std::vector<size_t> sent) const {
        std::vector<size_t> sent_at(size), received_at(size);
        for (int peer = 0; peer < size; peer++) {
            sent[peer] *= from.per_element;
            received[peer] *= from.per_element;
            sent_at[peer] = peer ? sent_at[peer - 1] + sent[peer - 1] : 0;
            received_at[peer] = peer ? received_at[peer - 1] + received[peer - 1] : 0;
        }
        work.add([=](auto... where) {
            return api->ncclAllToAllv(from.data, sent.data(), sent_at.data(), to.data, received.data(),
                                      received_at.data(), from.type, where...);
        });
    }

    // No splits mean even ones.
    std::vector<size_t> count_shares(const at::Tensor &tensor, std::vector<int64_t> splits) const {
        TORCH_CHECK_VALUE(tensor.dim() > 0, "tutti: all_to_all_single needs tensors with a dimension to split");
        int64_t rows = tensor.size(0), total = 0;
        if (splits.empty())
            splits.assign(size, rows / size);
        std::vector<size_t> counts;
        for (int64_t split : splits) {
            TORCH_CHECK_VALUE(split >= 0 && split <= rows, "tutti: a split of ", split, " in ", rows, " rows");
            counts.push_back(split ? tensor.numel() / rows * split : 0);
            total += split;
        }
        TORCH_CHECK_VALUE(total == rows && counts.size() == size_t(size), "tutti: the splits ", splits,
                          " do not share ", rows, " rows among ", size, " ranks");
        return counts;
    }

    // Splits that are even on this rank may be uneven on another, so all make the same general call.
    void all_to_all(const at::Tensor &output, const std::vector<int64_t> &output_splits, const at::Tensor &input,
                    const std::vector<int64_t> &input_splits) const {
        check_types(input, {output});
        Buffer from = read(input);
        all_to_all(write(output), count_shares(output, output_splits), from, count_shares(input, input_splits));
    }

    void all_to_all(const Tensors &outputs, const Tensors &inputs) const {
        check_list(inputs, inputs.at(0));
        check_list(outputs, inputs[0]);
        std::vector<size_t> sent, received;
        for (int peer = 0; peer < size; peer++) {
            sent.push_back(inputs[peer].numel());
            received.push_back(outputs[peer].numel());
        }
        all_to_all(Buffer(work.write_joined(outputs)), received, read(join(work, inputs)), sent);
    }

    void admit_message(const at::Tensor &tensor, int peer, int tag) const {
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_cpu() || (tag == 0 && peer != TUTTI_ANY_SOURCE),
                                    "tutti supports tags, and receiving from any source, only for CPU tensors");
        work.has_messages = true;
    }

    void send(const at::Tensor &tensor, int peer, int tag) const {
        admit_message(tensor, peer, tag);
        work.add([=, is_on_gpu = !tensor.is_cpu(), from = read(tensor)](auto comm, auto stream) {
            return is_on_gpu ? api->ncclSend(from.data, from.count, from.type, peer, comm, stream)
                             : api->tuttiSendTagged(from.data, from.count, from.type, peer, tag, comm);
        });
    }

    void receive(const at::Tensor &tensor, int peer, int tag) const {
        work.may_be_abandoned = true;
        work.source = peer;
        int *source = peer == TUTTI_ANY_SOURCE ? &work.source : nullptr;
        admit_message(tensor, peer, tag);
        work.add([=, is_on_gpu = !tensor.is_cpu(), to = write(tensor)](auto comm, auto stream) {
            return is_on_gpu ? api->ncclRecv(to.data, to.count, to.type, peer, comm, stream)
                             : api->tuttiRecvTagged(to.data, to.count, to.type, peer, tag, source, comm);
        });
    }
};

} // namespace tutti

#endif
