// Stands in for libtorch_hip.so: gives a CPU build of PyTorch one device with one stream, on the simulated GPU. It has
// no operators, so its tensors can only be passed around.
#include <Python.h>

#include <ATen/core/TensorBase.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <hip/hip_runtime_api.h>

PyObject *THPVariable_Wrap(const at::TensorBase &tensor);

namespace {

const c10::Device gpu(c10::kCUDA, 0);

hipStream_t only_stream() {
    static hipStream_t stream = [] {
        hipStream_t made;
        TORCH_CHECK(hipStreamCreateWithFlags(&made, hipStreamNonBlocking) == hipSuccess);
        return made;
    }();
    return stream;
}

// The simulator can be asked only about streams, so an event is one that waits for the work before it.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    c10::Device getDevice() const override {
        return gpu;
    }

    c10::Stream getStream(c10::Device) const noexcept override {
        return c10::Stream(c10::Stream::DEFAULT, gpu);
    }

    void record(void **event, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {
        hipEvent_t mark;
        hipStream_t follower;
        TORCH_CHECK(!hipEventCreateWithFlags(&mark, hipEventDisableTiming) && !hipEventRecord(mark, only_stream()) &&
                    !hipStreamCreateWithFlags(&follower, hipStreamNonBlocking) &&
                    !hipStreamWaitEvent(follower, mark, 0));
        *event = follower;
    }

    bool queryEvent(void *event) const override {
        return hipStreamQuery(static_cast<hipStream_t>(event)) == hipSuccess;
    }

    void block(void *, const c10::Stream &) const override {
    }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

} // namespace

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, void **stream) {
    *stream = only_stream();
    return 0;
}

extern "C" PyObject *make_int(int value) {
    void *memory;
    TORCH_CHECK(!hipMalloc(&memory, sizeof value) &&
                !hipMemcpyAsync(memory, &value, sizeof value, hipMemcpyHostToDevice, only_stream()) &&
                !hipStreamSynchronize(only_stream()));
    c10::Storage storage(c10::Storage::use_byte_size_t(), sizeof value, c10::DataPtr(memory, gpu));
    at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), caffe2::TypeMeta::Make<int>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({1});
    return THPVariable_Wrap(tensor);
}

// Blocks on the stream, as Tensor.item does.
extern "C" int read_int(void *memory) {
    int value;
    TORCH_CHECK(!hipMemcpyAsync(&value, memory, sizeof value, hipMemcpyDeviceToHost, only_stream()) &&
                !hipStreamSynchronize(only_stream()));
    return value;
}
