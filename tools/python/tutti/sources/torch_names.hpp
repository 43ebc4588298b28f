// What messages call a group and its ranks.
#ifndef TUTTI_PYTHON_TORCH_NAMES_HPP
#define TUTTI_PYTHON_TORCH_NAMES_HPP

#include "torch_errors.hpp"

#include <vector>

namespace tutti {

struct Names {
    // Descriptions need not be unique, so PyTorch's own name for the group follows, cut short if it is a hash.
    std::string title() const {
        constexpr size_t hash_length = 40, kept_of_hash = 8;
        std::string group = "group " + uid.substr(0, uid.size() == hash_length ? kept_of_hash : uid.size());
        return description == "default_pg"                         ? description
               : description.empty() || description == "undefined" ? group
                                                                   : description + " (" + group + ")";
    }

    std::string describe_group() const {
        return "'" + title() + "'";
    }

    // Takes ranks of the group, and gives their numbers in the job.
    std::string describe_ranks(const std::vector<int> &ranks) const {
        constexpr size_t most_listed = 64;
        std::string text = ranks.size() == 1 ? "rank" : "ranks";
        for (size_t i = 0; i < std::min(ranks.size(), most_listed); i++)
            text += (i ? ", " : " ") + std::to_string(job_ranks.at(ranks[i]));
        return ranks.size() > most_listed ? c10::str(text, " and ", ranks.size() - most_listed, " more") : text;
    }

    bool has_job_order() const {
        return job_ranks.back() == int(job_ranks.size()) - 1 && std::is_sorted(job_ranks.begin(), job_ranks.end());
    }

    // For a group of some of these ranks.
    Names select(const std::vector<int> &ranks, const char *origin) const {
        Names names{description + origin, uid, {}};
        for (int rank : ranks)
            names.job_ranks.push_back(job_ranks.at(rank));
        return names;
    }

    ncclResult_t give_to(ncclComm_t comm) const {
        return api->tuttiCommSetNames(comm, title().c_str(), job_ranks.data());
    }

    std::string description, uid;
    std::vector<int> job_ranks; // by rank
};

} // namespace tutti

#endif
