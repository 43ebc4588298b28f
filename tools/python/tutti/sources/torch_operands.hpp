// The tensors of a work, and the copies that stand in for those that the library cannot use as they are.
#ifndef TUTTI_PYTHON_TORCH_OPERANDS_HPP
#define TUTTI_PYTHON_TORCH_OPERANDS_HPP

#include "torch_ranges.hpp"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

namespace tutti {

using Tensors = std::vector<at::Tensor>;

// On any thread, whatever its modes are.
inline void overwrite(const at::Tensor &tensor, const at::Tensor &value) {
    c10::InferenceMode inference(tensor.is_inference());
    c10::NoGradGuard no_gradients;
    tensor.copy_(value);
}

class Operands {
  public:
    virtual ~Operands() = default;

    // These give contiguous memory that stays alive: the tensor's own if it can serve, and otherwise a copy. Where
    // tensors overlap, the outcome is Gloo's: as if all inputs were read first, and the outputs then written in order.
    at::Tensor read(const at::Tensor &tensor) {
        at::Tensor input = take_input(tensor);
        claimed.add(input);
        return input;
    }

    at::Tensor write(const at::Tensor &tensor, at::ScalarType type) {
        admit(tensor, false);
        bool serves = is_plain(tensor) && type == tensor.scalar_type() && !claimed.overlaps(tensor);
        add_result(tensor);
        if (serves)
            return tensor;
        return copies.emplace_back(tensor, at::empty(tensor.sizes(), tensor.options().dtype(type))).second;
    }

    // For a call that the library can make in place, if the input starts so many elements into the output.
    std::pair<at::Tensor, at::Tensor> read_and_write(const at::Tensor &input, const at::Tensor &output,
                                                     int64_t offset) {
        at::Tensor from = take_input(input);
        admit(output, false);
        auto address = [](const at::Tensor &tensor) { return reinterpret_cast<intptr_t>(tensor.const_data_ptr()); };
        if (address(from) - address(output) != offset * from.element_size())
            claimed.add(from);
        at::Tensor to = write(output, from.scalar_type());
        claimed.add(from);
        return {from, to};
    }

    // A buffer for each output. They are copied back part by part: the first of all, and then the second.
    Tensors write_in_parts(const Tensors &outputs, int64_t parts) {
        Tensors buffers;
        for (const at::Tensor &output : outputs) {
            admit(output, false);
            add_result(output);
            buffers.push_back(kept.emplace_back(at::empty(output.sizes(), output.options())));
        }
        for (int64_t part = 0; part < parts; part++)
            for (size_t i = 0; i < outputs.size(); i++) {
                int64_t rows = outputs[i].size(0), first = rows * part / parts, end = rows * (part + 1) / parts;
                copies.emplace_back(outputs[i].slice(0, first, end), buffers[i].slice(0, first, end));
            }
        return buffers;
    }

    // For an output that the library does not write.
    void keep_result(const at::Tensor &tensor) {
        results.push_back(tensor);
    }

    // One buffer for a list of tensors, in their order.
    at::Tensor write_joined(const Tensors &tensors) {
        int64_t count = 0;
        for (const at::Tensor &tensor : tensors)
            count += tensor.numel();
        at::Tensor joined = kept.emplace_back(at::empty({count}, tensors.front().options()));
        count = 0;
        for (const at::Tensor &tensor : tensors) {
            admit(tensor, false);
            add_result(tensor);
            copies.emplace_back(tensor, joined.narrow(0, count, tensor.numel()).view(tensor.sizes()));
            count += tensor.numel();
        }
        return joined;
    }

    void note_device(const at::Tensor &tensor) {
        TORCH_CHECK_VALUE(!device || tensor.device() == *device, "tutti: one call has tensors on ", *device, " and on ",
                          tensor.device());
        device = tensor.device();
    }

    void admit(const at::Tensor &tensor, bool is_copied_now) {
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                                    "tutti does not support nested or quantized tensors, and takes sparse ones only "
                                    "in an all-reduce, with the COO layout");
        note_device(tensor);
        used.add(tensor);
        await_writers(tensor, is_copied_now);
    }

    bool uses_results_of(const Operands &other) const {
        return other.written.overlaps(used);
    }

    bool writes_to(const at::Tensor &tensor) const {
        return written.overlaps(tensor);
    }

    bool has_copies() const {
        return !copies.empty();
    }

    size_t count_bytes() const {
        return used.count_bytes();
    }

    std::optional<at::Device> device;

  protected:
    // Waits for the earlier works that write to the tensor, unless the library's order of calls is enough.
    virtual void await_writers(const at::Tensor &tensor, bool is_copied_now) = 0;

    void copy_results() {
        for (auto &[tensor, copy] : copies)
            overwrite(tensor, copy);
    }

    void release_tensors() {
        results.clear();
        kept.clear();
        copies.clear();
    }

    Tensors results;

  private:
    static bool is_plain(const at::Tensor &tensor) {
        return tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
    }

    at::Tensor take_input(const at::Tensor &tensor) {
        admit(tensor, !is_plain(tensor));
        if (!is_plain(tensor))
            return kept.emplace_back(tensor.resolve_conj().resolve_neg().contiguous());
        if (!written.overlaps(tensor))
            return kept.emplace_back(tensor);
        admit(tensor, true);
        return kept.emplace_back(tensor.clone());
    }

    void add_result(const at::Tensor &tensor) {
        results.push_back(tensor);
        written.add(tensor);
        claimed.add(tensor);
    }

    Ranges used, written;
    Ranges claimed; // what is written, and what the library reads
    Tensors kept;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies; // a result, and where the library puts it
};

} // namespace tutti

#endif
