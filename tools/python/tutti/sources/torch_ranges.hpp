// Finds tensors that overlap by their addresses, since two that share memory need not share a storage.
#ifndef TUTTI_PYTHON_TORCH_RANGES_HPP
#define TUTTI_PYTHON_TORCH_RANGES_HPP

#include <ATen/core/Tensor.h>

#include <map>

namespace tutti {

// A tensor counts with the gaps between its elements.
class Ranges {
  public:
    void add(const at::Tensor &tensor) {
        auto [begin, end] = extent(tensor);
        if (begin == end)
            return;
        for (auto each = begins.lower_bound(begin); each != begins.end() && each->second <= end;
             each = begins.erase(each)) {
            begin = std::min(begin, each->second);
            end = std::max(end, each->first);
        }
        begins.emplace(end, begin);
    }

    bool overlaps(const at::Tensor &tensor) const {
        return overlaps(extent(tensor));
    }

    bool overlaps(const Ranges &other) const {
        return std::any_of(other.begins.begin(), other.begins.end(), [this](const auto &each) {
            return overlaps(Extent{each.second, each.first});
        });
    }

    size_t count_bytes() const {
        size_t bytes = 0;
        for (auto [end, begin] : begins)
            bytes += end - begin;
        return bytes;
    }

  private:
    using Extent = std::pair<uintptr_t, uintptr_t>;

    static Extent extent(const at::Tensor &tensor) {
        if (!tensor.numel())
            return {};
        int64_t last = 0;
        for (int64_t axis = 0; axis < tensor.dim(); axis++)
            last += (tensor.size(axis) - 1) * tensor.stride(axis);
        auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
        return {begin, begin + (last + 1) * tensor.element_size()};
    }

    bool overlaps(Extent range) const {
        auto next = begins.upper_bound(range.first);
        return next != begins.end() && next->second < range.second;
    }

    std::map<uintptr_t, uintptr_t> begins; // by their ends. They lie apart.
};

} // namespace tutti

#endif
