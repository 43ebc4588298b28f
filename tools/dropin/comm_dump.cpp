// RCCL's one function with C++ linkage, which PyTorch's ROCm builds import. Each value in the map is JSON.
#include <tutti.h>

#include <cstdlib>
#include <memory>
#include <new>

ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string> &map) {
    char *json = nullptr;
    ncclResult_t result = tuttiCommDump(comm, &json);
    std::unique_ptr<char, void (*)(void *)> owner(json, std::free);
    try {
        if (result == ncclSuccess)
            map["tutti"] = json;
    } catch (const std::bad_alloc &) {
        result = ncclSystemError;
    }
    return result;
}
