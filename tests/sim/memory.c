/* Device memory is a file, so that other processes can map it. It is mapped in the views of the devices that reach it.
 */
#include "tests/sim/sim.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_REGIONS = 4096, PAGE = 4096, MOST_JUNK = 256 * 1024, BUS_VIEW = MAX_DEVICES };
/* Registered memory can have another address in kernels. This one faults on the host. */
#define REGISTERED_BIT ((uintptr_t)1 << 60)

/* Under the lock, except that kernels read host regions: the size is set last, and cleared first. */
static struct entry {
    _Atomic size_t size;
    struct region region;
    int fd;
} entries[MAX_REGIONS];
static atomic_int entry_count;
static bool reaches[MAX_DEVICES][MAX_DEVICES];
uintptr_t sim_span_start;

struct handle {
    int pid, fd, device; /* the last among all of the machine's */
    size_t size;
    ino_t inode;
};

static void *pointer_to(uintptr_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

void memory_start(void) {
    void *span = mmap(NULL, (BUS_VIEW + 2) * SIM_SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (span == MAP_FAILED)
        sim_fault("no room for the address space");
    sim_span_start = (uintptr_t)span;
}

uintptr_t memory_view_of(int device) {
    return (uintptr_t)(device + 1) * SIM_SPAN;
}

static bool is_on_device(const struct region *region) {
    return region->kind <= IMPORTED;
}

static struct entry *find(uintptr_t address, bool as_kernel) {
    for (int i = entry_count - 1; i >= 0; i--) {
        struct entry *entry = &entries[i];
        size_t size = entry->size;
        if (size && entry->region.kind != RESERVED &&
            (address - entry->region.address < size || (!as_kernel && address - entry->region.start < size)))
            return entry;
    }
    return NULL;
}

void *sim_reach_host_memory(uintptr_t address) {
    if (address - sim_lane.arguments >= sim_lane.arguments_size && !find(address, true))
        sim_fault("a kernel touched %#lx, which is not memory that the runtime knows", address);
    return pointer_to(address & ~REGISTERED_BIT);
}

void *sim_bus_address(const void *pointer) {
    return (uintptr_t)pointer - sim_span_start < SIM_SPAN ? (char *)pointer + memory_view_of(BUS_VIEW) : NULL;
}

bool memory_find(const void *pointer, struct region *found) {
    pthread_mutex_lock(&sim_lock);
    const struct entry *entry = find((uintptr_t)pointer, false);
    if (entry)
        *found = entry->region;
    pthread_mutex_unlock(&sim_lock);
    return entry != NULL;
}

void memory_visit(void (*visit)(const struct region *region)) {
    pthread_mutex_lock(&sim_lock);
    for (const struct entry *entry = entries; entry < entries + entry_count; entry++)
        if (entry->size && entry->region.kind <= MANAGED)
            visit(&entry->region);
    pthread_mutex_unlock(&sim_lock);
}

/* Addresses are used again as late as can be, and have a gap between them. */
static uintptr_t find_room(size_t size) {
    static uintptr_t next;
    size = (size / PAGE + 2) * PAGE;
    for (int i = 0; i <= entry_count; i++) {
        if (size > SIM_SPAN - next)
            next = i = 0;
        const struct region *region = &entries[i].region;
        if (entries[i].size && sim_span_start + next <= region->start + region->size &&
            region->start < sim_span_start + next + size) {
            next = (region->start - sim_span_start + region->size) / PAGE * PAGE + (uintptr_t)2 * PAGE;
            i = -1;
        }
    }
    next += size;
    return sim_span_start + next - size;
}

static void map_in_view(const struct entry *entry, int view, bool present) {
    if (mmap(pointer_to(entry->region.start + memory_view_of(view)), entry->region.size,
             present ? PROT_READ | PROT_WRITE : PROT_NONE,
             MAP_FIXED | (present ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE), present ? entry->fd : -1,
             0) == MAP_FAILED)
        sim_fault("cannot map device memory");
}

static void map_in_views(const struct entry *entry, bool present) {
    for (int view = 0; view <= BUS_VIEW && is_on_device(&entry->region); view++)
        if (view == BUS_VIEW || (entry->region.kind == MAPPED ? !present : view == entry->region.device) ||
            (entry->region.kind == DEVICE_MEMORY && reaches[view][entry->region.device]))
            map_in_view(entry, view, present);
}

static void count_region(const struct region *region, long change) {
    machine.counts.held += change;
    machine.counts.imports += region->kind == IMPORTED ? change : 0;
    machine.counts.device_bytes += region->kind == DEVICE_MEMORY ? change * (long)region->size : 0;
    machine.counts.pinned_bytes += region->kind == REGISTERED ? change * (long)region->size : 0;
}

static void *add(struct region region, int fd) {
    pthread_mutex_lock(&sim_lock);
    struct entry *entry = entries;
    while (entry->size)
        if (++entry == entries + MAX_REGIONS - 1)
            sim_fault("too many allocations");
    if (!region.start)
        region.start = region.address = find_room(region.size);
    if (region.kind != MAPPED)
        region.device = current_device;
    entry->region = region;
    entry->fd = fd;
    map_in_views(entry, true);
    entry->size = region.size;
    if (entry == entries + entry_count)
        entry_count++;
    count_region(&region, 1);
    pthread_mutex_unlock(&sim_lock);
    return pointer_to(region.start);
}

hipError_t memory_allocate(enum region_kind kind, size_t size, void **pointer) {
    if (size > SIM_SPAN / 2)
        return hipErrorOutOfMemory;
    *pointer = NULL;
    if (!size)
        return hipSuccess;
    if (kind != DEVICE_MEMORY) {
        void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start != MAP_FAILED)
            *pointer = add((struct region){kind, 0, (uintptr_t)start, (uintptr_t)start, .size = size}, -1);
        return *pointer ? hipSuccess : hipErrorOutOfMemory;
    }
    int fd = memfd_create("sim-gpu", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0)
        sim_fault("cannot make a file for device memory");
    *pointer = add((struct region){.kind = kind, .size = size}, fd);
    /* What was there before looks like the first flagged words. */
    uint64_t *words = sim_bus_address(*pointer);
    for (size_t i = 0; i < size / 8 && i < MOST_JUNK / 8; i++)
        words[i] = 0x1cdcdcdcd;
    return hipSuccess;
}

hipError_t memory_register(void *pointer, size_t size, bool at_own_address) {
    struct region known;
    if (memory_find(pointer, &known))
        return hipErrorHostMemoryAlreadyRegistered;
    add((struct region){REGISTERED, 0, (uintptr_t)pointer, (uintptr_t)pointer | (at_own_address ? 0 : REGISTERED_BIT),
                        .size = size},
        -1);
    return hipSuccess;
}

hipError_t memory_release(void *pointer, unsigned kinds) {
    struct region region;
    if (!memory_find(pointer, &region) || region.start != (uintptr_t)pointer || !(kinds >> region.kind & 1))
        return hipErrorInvalidValue;
    device_await(region.device);
    pthread_mutex_lock(&sim_lock);
    struct entry *entry = find(region.start, false);
    entry->size = 0;
    map_in_views(entry, false);
    machine.counts.early_frees += region.kind == DEVICE_MEMORY && flock(entry->fd, LOCK_EX | LOCK_NB) != 0;
    if (is_on_device(&region))
        close(entry->fd);
    else if (region.kind != REGISTERED)
        munmap(pointer, region.size);
    count_region(&region, -1);
    pthread_mutex_unlock(&sim_lock);
    return hipSuccess;
}

hipError_t memory_export(void *pointer, hipIpcMemHandle_t *handle) {
    struct stat status;
    pthread_mutex_lock(&sim_lock);
    const struct entry *entry = find((uintptr_t)pointer, false);
    bool works = entry && entry->region.kind == DEVICE_MEMORY && entry->region.start == (uintptr_t)pointer &&
                 fstat(entry->fd, &status) == 0;
    if (works)
        memcpy(handle,
               &(struct handle){getpid(), entry->fd, machine.first + entry->region.device, entry->size, status.st_ino},
               sizeof(struct handle));
    pthread_mutex_unlock(&sim_lock);
    return works ? hipSuccess : hipErrorInvalidValue;
}

hipError_t memory_import(const hipIpcMemHandle_t *handle, void **pointer) {
    struct handle given;
    struct stat status;
    char path[64];
    memcpy(&given, handle, sizeof given);
    if (given.pid == getpid())
        return hipErrorInvalidContext;
    if (machine.link == NO_LINK && given.device != machine.first + current_device)
        return hipErrorInvalidDevicePointer;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", given.pid, given.fd);
    int fd = stat(path, &status) == 0 && status.st_ino == given.inode ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return hipErrorInvalidDevicePointer;
    flock(fd, LOCK_SH); /* which tells the owner that it is mapped */
    *pointer = add((struct region){.kind = IMPORTED, .size = given.size}, fd);
    return hipSuccess;
}

hipError_t memory_enable_peer(int peer) {
    if (machine.link == NO_LINK || peer == current_device || peer < 0 || peer >= machine.count)
        return hipErrorInvalidDevice;
    pthread_mutex_lock(&sim_lock);
    bool had = reaches[current_device][peer];
    reaches[current_device][peer] = true;
    machine.counts.peers_enabled += !had;
    for (const struct entry *entry = entries; entry < entries + entry_count && !had; entry++)
        if (entry->size && entry->region.kind == DEVICE_MEMORY && entry->region.device == peer)
            map_in_view(entry, current_device, true);
    pthread_mutex_unlock(&sim_lock);
    return had ? hipErrorPeerAccessAlreadyEnabled : hipSuccess;
}

void *memory_reserve(size_t size) {
    return add((struct region){.kind = RESERVED, .size = size}, -1);
}

/* Returns an entry of that kind which overlaps the range. */
static struct entry *find_overlap(enum region_kind kind, uintptr_t start, size_t size) {
    for (struct entry *entry = entries; entry < entries + entry_count; entry++)
        if (entry->size && entry->region.kind == kind && entry->region.start < start + size &&
            start < entry->region.start + entry->size)
            return entry;
    return NULL;
}

hipError_t memory_unreserve(void *start, size_t size) {
    pthread_mutex_lock(&sim_lock);
    struct entry *entry = find_overlap(RESERVED, (uintptr_t)start, size);
    bool works = entry && entry->region.start == (uintptr_t)start && entry->size == size &&
                 !find_overlap(MAPPED, (uintptr_t)start, size);
    if (works)
        entry->size = 0;
    machine.counts.held -= works;
    pthread_mutex_unlock(&sim_lock);
    return works ? hipSuccess : hipErrorInvalidValue;
}

hipError_t memory_map(struct region region, int fd) {
    pthread_mutex_lock(&sim_lock);
    const struct entry *room = find_overlap(RESERVED, region.start, 1);
    bool works = room && region.start + region.size <= room->region.start + room->size &&
                 !find_overlap(MAPPED, region.start, region.size);
    pthread_mutex_unlock(&sim_lock);
    return works && add(region, fd) ? hipSuccess : hipErrorInvalidValue;
}

void memory_set_access(const void *start, int device, bool allowed) {
    pthread_mutex_lock(&sim_lock);
    map_in_view(find((uintptr_t)start, false), device, allowed);
    pthread_mutex_unlock(&sim_lock);
}

void memory_unmap(const void *start) {
    pthread_mutex_lock(&sim_lock);
    struct entry *entry = find((uintptr_t)start, false);
    entry->size = 0;
    map_in_views(entry, false);
    machine.counts.held--;
    pthread_mutex_unlock(&sim_lock);
}
