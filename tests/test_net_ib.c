/* The IB plugin's choices of ports and addresses. Soft-RoCE cannot show these GID tables, so the one function that
 * reads them has a stand-in here. tests/test_rdma_guest.c runs the plugin itself. */
#include "plugins/common/host.h"
#include "plugins/net-ib/gid.h"
#include "plugins/net-ib/hca_filter.h"
#include "tests/support/command.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

/* An entry is "1 ADDRESS" or "2 ADDRESS" for RoCE, "i ADDRESS" for InfiniBand, "" if empty or "?" if unreadable. */
static const char *const *table;
static char last_message[512];

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t entry_size) {
    const char *text = table[gid_index];
    if (!*text || *text == '?')
        return *text ? EINVAL : ENODATA;
    *entry = (struct ibv_gid_entry){.gid_index = gid_index,
                                    .gid_type = *text == 'i'   ? IBV_GID_TYPE_IB
                                                : *text == '1' ? IBV_GID_TYPE_ROCE_V1
                                                               : IBV_GID_TYPE_ROCE_V2};
    assert_int_equal(inet_pton(AF_INET6, text + 2, entry->gid.raw), 1);
    return 0;
}

static void remember(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                     ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_message, sizeof last_message, format, arguments);
    va_end(arguments);
}

static void the_gid_that_reaches_furthest_is_chosen_and_logged(void **state) {
    enum { LENGTH = 6 };
    static const struct {
        const char *entries[LENGTH];
        int wanted, chosen;
        const char *message;
    } cases[] = {
        {{"1 fe80::1", "2 fe80::1", "1 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.5", "", ""},
         -1,
         3,
         "card port 1 uses GID 3, 10.0.0.5 (RoCE v2)"},
        {{"?", "?", "", "?", "1 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.5"}, -1, 5, "GID 5"},
        {{"1 fe80::1", "2 fe80::1", "1 2001:db8::5", "2 2001:db8::5", "", ""}, -1, 3, "2001:db8::5 (RoCE v2)"},
        {{"2 ::ffff:169.254.0.1", "2 2001:db8::5", "2 ::", "2 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.6", ""},
         -1,
         3,
         "10.0.0.5"},
        {{"1 ::ffff:10.0.0.5", "2 fe80::1", "", "", "", ""}, -1, 1, "(RoCE v2, link-local)"},
        {{"1 fe80::1", "", "", "", "", ""}, -1, 0, "(RoCE v1)"},
        {{"i fe80::2:c903:1", "i fe80::", "i fe80::", "", "", ""}, -1, 0, "(InfiniBand)"},
        {{"1 fe80::1", "2 fe80::1", "2 ::ffff:10.0.0.5", "", "", ""}, 1, 1, "GID 1"},
        {{"2 ::ffff:10.0.0.5", "", "", "", "", ""}, 4, -1, "NCCL_IB_GID_INDEX=4 is not in use on card port 1"},
        {{"?", "", "2 ::", "", "", ""}, -1, -1, "card port 1 has no GID that can be read"},
    };
    tutti_plugin_set_logger(remember);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct ibv_gid_entry entry;
        table = cases[i].entries;
        ncclResult_t result =
            ib_gid_choose(&(struct ib_device){.name = "card", .port = 1}, LENGTH, cases[i].wanted, &entry);
        assert_contains(last_message, cases[i].message);
        assert_int_equal(result ? -1 : (int)entry.gid_index, cases[i].chosen);
    }
}

static const char *ports_with(const char *filter) {
    static const char *const names[] = {"mlx5_1", "mlx5_10", "rxe0"};
    const char *ports = "";
    assert_true(ib_hca_filter_is_valid(filter));
    for (size_t i = 0; i < 2 * sizeof names / sizeof *names; i++) {
        struct ib_placement placement;
        if (ib_hca_filter_accepts(filter, names[i / 2], (int)i % 2 + 1, &placement))
            ports = format_text("%s %s:%zu%s", ports, names[i / 2], i % 2 + 1,
                                placement.rail < 0 ? "" : format_text(":%d:%d", placement.rail, placement.plane));
    }
    return ports;
}

static void the_hca_filter_takes_prefixes_whole_names_ports_and_rails(void **state) {
    static const char *const malformed[] = {"mlx5:one", ":1", "mlx5:1:2:3:4", "mlx5:99999"};
    assert_string_equal(ports_with(NULL), " mlx5_1:1 mlx5_1:2 mlx5_10:1 mlx5_10:2 rxe0:1 rxe0:2");
    assert_string_equal(ports_with("mlx5_1:2"), " mlx5_1:2 mlx5_10:2");
    assert_string_equal(ports_with("=mlx5_1, rxe0:1,"), " mlx5_1:1 mlx5_1:2 rxe0:1");
    assert_string_equal(ports_with("^mlx5"), " rxe0:1 rxe0:2");
    assert_string_equal(ports_with("^=mlx5_1:1,rxe0"), " mlx5_1:2 mlx5_10:1 mlx5_10:2");
    assert_string_equal(ports_with("=mlx5_1:1:3:4,rxe0::5"), " mlx5_1:1:3:4 rxe0:1:5:-1 rxe0:2:5:-1");
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        assert_false(ib_hca_filter_is_valid(malformed[i]));
}

static void a_bad_setting_is_worth_a_warning_and_a_switch_is_not(void **state) {
    const char *example = built_path("examples/all_reduce");
    assert_contains(run_shell("NCCL_IB_TIMEOUT=soon '%s'", example).err,
                    "WARN: the network plugin ib is not used: NCCL_IB_TIMEOUT=soon is not a whole number from 0 to 31");
    assert_contains(run_shell("NCCL_IB_HCA=a:b '%s'", example).err, "NCCL_IB_HCA=a:b is not");
    assert_string_equal(run_shell("NCCL_IB_DISABLE=1 '%s'", example).err, "");
    assert_contains(run_with_tutti("NCCL_IB_DISABLE=1 tutti info").out, "no devices: NCCL_IB_DISABLE is 1");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_gid_that_reaches_furthest_is_chosen_and_logged),
        TEST(the_hca_filter_takes_prefixes_whole_names_ports_and_rails),
        TEST(a_bad_setting_is_worth_a_warning_and_a_switch_is_not),
    };
    return RUN_TESTS(tests, argc, argv);
}
