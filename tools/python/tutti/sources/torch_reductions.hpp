// The reductions that the library lacks: with bitwise operators, and of sparse tensors. The library moves their data,
// and a work's steps combine it. They are for host memory.
#ifndef TUTTI_PYTHON_TORCH_REDUCTIONS_HPP
#define TUTTI_PYTHON_TORCH_REDUCTIONS_HPP

#include "torch_work.hpp"

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace tutti {

// Gives a tensor with a row for each rank, which is filled when the work's next step runs.
inline at::Tensor gather_rows(Work &work, int size, const at::Tensor &row) {
    at::Tensor rows = at::empty({size, row.numel()}, row.options());
    work.add([=](auto... where) {
        return api->ncclAllGather(row.const_data_ptr(), rows.data_ptr(), row.nbytes(), ncclUint8, where...);
    });
    return rows;
}

// The library sees only bytes here, so it cannot compare the ranks' operators, types or shapes.
inline void compare_terms(Work &work, int size, const std::vector<int64_t> &terms, const char *what) {
    at::Tensor own = at::tensor(terms), all = gather_rows(work, size, own);
    work.then([=, &work] {
        for (int rank = 1; rank < size; rank++)
            TORCH_CHECK_WITH(DistBackendError, all[rank].equal(all[0]), "tutti: the calls differ in ",
                             work.names->describe_group(), ": ", work.names->describe_ranks({0, rank}), " disagree on ",
                             what);
    });
}

// No byte depends on another, so all types are treated as bytes.
class BitwiseReduction {
  public:
    static constexpr int EVERY_RANK = -1;

    BitwiseReduction(Work &work, int rank, int size, c10d::ReduceOp::RedOpType op, at::ScalarType type)
        : work(work), rank(rank), size(size), op(op), type(type) {
        TORCH_CHECK_NOT_IMPLEMENTED(work.device->is_cpu(), "tutti has this bitwise operator only for CPU tensors");
    }

    // With little data, every rank combines it all. Otherwise each combines a share, and hands that out.
    void reduce(void *from, void *to, size_t bytes, int root) const {
        constexpr size_t most_gathered = 64 << 10;
        compare(root);
        const bool receives = root == EVERY_RANK || root == rank;
        if (bytes * size <= most_gathered) {
            at::Tensor rows = gather_rows(work, size, view(from, bytes));
            return work.then([=, self = *this] {
                if (receives)
                    self.combine(rows, to);
            });
        }
        Layout shares;
        for (int peer = 0; peer < size; peer++)
            shares.add(bytes * peer / size, bytes * (peer + 1) / size - bytes * peer / size);
        at::Tensor rows = collect_share(from, shares);
        work.then([=, self = *this] {
            self.combine(rows, rows.data_ptr());
            Layout sent, received;
            for (int peer = 0; peer < self.size; peer++) {
                sent.add(0, root == EVERY_RANK || root == peer ? rows.size(1) : 0);
                received.add(shares.starts[peer], receives ? shares.counts[peer] : 0);
            }
            self.exchange(rows, sent, view(to, receives ? bytes : 0), received);
        });
    }

    void reduce_scatter(void *from, void *to, size_t share_bytes) const {
        compare(SCATTERED);
        work.then([to, rows = collect_share(from, even_layout(share_bytes)), self = *this] { self.combine(rows, to); });
    }

  private:
    static constexpr int SCATTERED = -2;

    void compare(int receiver) const {
        compare_terms(work, size, {int64_t(op), int64_t(type), receiver},
                      "the operator, the type or the root of a bitwise reduction");
    }

    struct Layout {
        void add(size_t start, size_t count) {
            starts.push_back(start);
            counts.push_back(count);
        }

        std::vector<size_t> starts, counts;
    };

    Layout even_layout(size_t bytes) const {
        Layout layout;
        for (int peer = 0; peer < size; peer++)
            layout.add(peer * bytes, bytes);
        return layout;
    }

    static at::Tensor view(void *data, size_t bytes) {
        return at::from_blob(data, {int64_t(bytes)}, at::kByte);
    }

    void exchange(const at::Tensor &from, const Layout &sent, const at::Tensor &to, const Layout &received) const {
        work.add([=](auto... where) {
            return api->ncclAllToAllv(from.const_data_ptr(), sent.counts.data(), sent.starts.data(), to.data_ptr(),
                                      received.counts.data(), received.starts.data(), ncclUint8, where...);
        });
    }

    // Gives this rank's share of every rank's data, a row for each.
    at::Tensor collect_share(void *from, const Layout &shares) const {
        at::Tensor rows = at::empty({size, int64_t(shares.counts[rank])}, at::kByte);
        exchange(view(from, shares.starts.back() + shares.counts.back()), shares, rows, even_layout(rows.size(1)));
        return rows;
    }

    void combine(const at::Tensor &rows, void *to) const {
        at::Tensor result = view(to, rows.size(1));
        if (to != rows.const_data_ptr())
            result.copy_(rows[0]);
        for (int peer = 1; peer < size; peer++)
            op == c10d::ReduceOp::BAND  ? result.bitwise_and_(rows[peer])
            : op == c10d::ReduceOp::BOR ? result.bitwise_or_(rows[peer])
                                        : result.bitwise_xor_(rows[peer]);
    }

    Work &work;
    int rank, size;
    c10d::ReduceOp::RedOpType op;
    at::ScalarType type;
};

// Every rank gets all ranks' entries, and sums them in rank order.
class SparseSum {
  public:
    // An earlier work may have yet to write the tensor. So it is read only after a first collective, which the library
    // puts behind the earlier ones, and after their copies.
    static void add_to(Work &work, int size, const at::Tensor &tensor, const c10d::ReduceOp &op) {
        TORCH_CHECK_NOT_IMPLEMENTED(op.op_ == c10d::ReduceOp::SUM && tensor.is_cpu(),
                                    "tutti reduces sparse tensors only with ReduceOp.SUM, and on the CPU");
        work.note_device(tensor);
        work.keep_result(tensor);
        gather_rows(work, size, at::zeros({1}, at::kByte));
        work.then_await_earlier_copies();
        then(work, tensor, [&work, size, tensor] { SparseSum(work, size, tensor).gather_counts(); });
    }

  private:
    // A step may run on a thread with other modes than the caller's.
    template <typename Step> static void then(Work &work, const at::Tensor &tensor, Step step) {
        work.then([step, is_inference = tensor.is_inference()] {
            c10::InferenceMode inference(is_inference);
            c10::NoGradGuard no_gradients;
            step();
        });
    }

    SparseSum(Work &work, int size, const at::Tensor &tensor)
        : work(work), size(size), tensor(tensor), own(tensor.coalesce()) {
    }

    void gather_counts() const {
        const auto shape = int64_t(std::hash<std::string>()(c10::str(own.sizes())));
        compare_terms(work, size, {shape, own.sparse_dim(), int64_t(own.scalar_type())},
                      "the shape, the sparse dimensions or the type of a sparse tensor");
        at::Tensor counts = gather_rows(work, size, at::full({1}, own._nnz(), at::kLong));
        then(work, tensor, [counts, self = *this] { self.gather_entries(counts.const_data_ptr<int64_t>()); });
    }

    void gather_entries(const int64_t *counts) const {
        at::Tensor indices = gather_uneven(own._indices().t(), counts), values = gather_uneven(own._values(), counts);
        then(work, tensor, [indices, values, tensor = tensor] {
            overwrite(tensor,
                      at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), tensor.options()).coalesce());
        });
    }

    // Joins the ranks' entries along the first dimension. A broadcast from each needs no room for padding.
    at::Tensor gather_uneven(const at::Tensor &entries, const int64_t *counts) const {
        std::vector<int64_t> shape = entries.sizes().vec();
        shape[0] = std::accumulate(counts, counts + size, int64_t(0));
        at::Tensor all = at::empty(shape, entries.options());
        at::Tensor from = entries.resolve_conj().resolve_neg().contiguous();
        int64_t first = 0;
        for (int root = 0; root < size; first += counts[root++])
            work.add([from, root, to = all.narrow(0, first, counts[root])](auto... where) {
                return api->ncclBroadcast(from.const_data_ptr(), to.data_ptr(), to.nbytes(), ncclUint8, root, where...);
            });
        return all;
    }

    Work &work;
    int size;
    at::Tensor tensor, own;
};

} // namespace tutti

#endif
