#include "plugins/net-ib/ports.h"

#include "plugins/common/host.h"
#include "plugins/common/pci_address.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each field has one bit set. */
static int speed_in_mbps(uint8_t active_width, uint32_t active_speed) {
    static const int lanes[] = {1, 4, 8, 12, 2},
                     lane_speeds[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 200000};
    enum { WIDTHS = sizeof lanes / sizeof *lanes, SPEEDS = sizeof lane_speeds / sizeof *lane_speeds };
    int width = ffs(active_width), speed = ffs((int)active_speed);
    return width && width <= WIDTHS && speed ? lanes[width - 1] * lane_speeds[(speed < SPEEDS ? speed : SPEEDS) - 1]
                                             : 0;
}

/* Speeds from XDR up are in active_speed_ex, which older headers lack. The library is told the struct's size, and
 * zeroes what it does not know, so this gets the field whichever header the plugin was built with. */
int ib_port_query(struct ibv_context *context, uint8_t number, struct ibv_port_attr *attributes, int *speed) {
    union {
        struct ibv_port_attr known;
        struct {
            char before[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
            uint32_t active_speed_ex;
        };
    } port;
    memset(&port, 0, sizeof port);
    struct verbs_context *extended = verbs_get_ctx_op(context, query_port);
    int error = extended ? extended->query_port(context, number, &port.known, sizeof port)
                         : ibv_query_port(context, number, &port.known);
    *attributes = port.known;
    *speed =
        speed_in_mbps(port.known.active_width, port.active_speed_ex ? port.active_speed_ex : port.known.active_speed);
    return error;
}

bool ib_port_is_up(const struct ibv_port_attr *attributes) {
    return attributes->state == IBV_PORT_ACTIVE || attributes->state == IBV_PORT_ACTIVE_DEFER;
}

char *ib_card_pci_path(const struct ibv_device *card) {
    char path[IBV_SYSFS_PATH_MAX + sizeof "/device"];
    snprintf(path, sizeof path, "%s/device", card->ibdev_path);
    return realpath(path, NULL);
}

/* The rest of the path is of no use: under Hyper-V it has random ids. A subfunction's folder is inside its card's. */
uint64_t ib_card_pci_address(const struct ibv_device *card) {
    uint64_t address = UINT64_MAX;
    char *path = ib_card_pci_path(card);
    for (const char *slash = path; slash; slash = strchr(slash + 1, '/'))
        tutti_pci_address_parse(slash + 1, strcspn(slash + 1, "/"), &address);
    free(path);
    return address;
}

static bool are_alike(const struct ib_port *a, const struct ib_port *b) {
    return a->is_roce == b->is_roce && a->speed == b->speed;
}

static int64_t bandwidth_of_group(const struct ib_port *member, const struct ib_port *ports, size_t count) {
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += are_alike(member, &ports[i]) ? member->speed : 0;
    return sum;
}

/* On a tie, an Ethernet port beside InfiniBand is more likely to be the front-end network. */
static bool has_faster_group(const struct ib_port *a, const struct ib_port *b, const struct ib_port *ports,
                             size_t count) {
    int64_t lead = bandwidth_of_group(a, ports, count) - bandwidth_of_group(b, ports, count);
    return lead ? lead > 0 : a->is_roce != b->is_roce ? b->is_roce : a->speed > b->speed;
}

size_t ib_ports_keep_fastest(struct ib_port *ports, size_t count) {
    struct ib_port best = count ? *ports : (struct ib_port){0};
    for (size_t i = 1; i < count; i++)
        if (has_faster_group(&ports[i], &best, ports, count))
            best = ports[i];
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (are_alike(&ports[i], &best))
            ports[kept++] = ports[i];
        else
            TUTTI_PLUGIN_LOG(NCCL_LOG_INFO,
                             "%s port %d (%s, %d Mbit/s) is not in the fastest group of ports. NCCL_IB_HCA can name it",
                             ibv_get_device_name(ports[i].card), ports[i].number,
                             ports[i].is_roce ? "RoCE" : "InfiniBand", ports[i].speed);
    }
    return kept;
}

static int compare_places(const void *first, const void *second) {
    const struct ib_port *a = first, *b = second;
    if (a->pci_address != b->pci_address)
        return a->pci_address < b->pci_address ? -1 : 1;
    int order = strverscmp(ibv_get_device_name(a->card), ibv_get_device_name(b->card));
    return order ? order : a->number - b->number;
}

static int compare_subnets(const void *first, const void *second) {
    const struct ib_port *a = first, *b = second;
    int order = memcmp(a->subnet.base.raw, b->subnet.base.raw, sizeof a->subnet.base.raw);
    return order ? order : compare_places(a, b);
}

/* Ports that no router leads from can only work with peers on the same subnets, so those peers sort them alike. Behind
 * routers, each host or rack has subnets of its own, whose order need not follow the rails. */
void ib_ports_sort(struct ib_port *ports, size_t count) {
    bool all_confined = true;
    for (size_t i = 0; i < count; i++)
        all_confined &= ports[i].is_confined;
    if (count)
        qsort(ports, count, sizeof *ports, all_confined ? compare_subnets : compare_places);
}
