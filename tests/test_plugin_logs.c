/* Log levels under NCCL's numbering and under RCCL's since ROCm 7.2: of Tutti's plugins in either library, which find
 * them by their short names, and of either's plugins in Tutti. */
#include "core/transport/plugin/logger.h"
#include "tests/support/command.h"

#include <unistd.h>

static void build_stock_library(void) {
    assert_succeeded(run_shell("cc %s -rdynamic -I. -Iinclude tests/fixtures/stock_library.c -o \"$HOME/stock\" -ldl",
                               SANITIZER_FLAG));
}

static const char *run_stock_library(const char *setup, const char *arguments) {
    struct outcome outcome =
        run_with_tutti("%s LD_LIBRARY_PATH='%s' ./stock %s", setup, built_path("lib/tutti"), arguments);
    assert_succeeded(outcome);
    return outcome.out;
}

static void both_libraries_find_each_plugin_by_its_short_name(void **state) {
    static const char *const names[][2] = {{"socket", "Socket gave"}, {"ib", "IB gave"}, {"ofi", "OFI gave"}};
    build_stock_library();
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (access(built_path(format_text("lib/tutti/librccl-net-%s.so", names[i][0])), F_OK) != 0)
            skip();
        assert_contains(run_stock_library("FI_PROVIDER=tcp", format_text("libnccl %s 12 2", names[i][0])), names[i][1]);
        assert_contains(run_stock_library("FI_PROVIDER=tcp", format_text("librccl %s 10 3", names[i][0])), names[i][1]);
    }
}

static void tuttis_plugins_log_by_their_librarys_numbers(void **state) {
    build_stock_library();
    for (int warn = 2; warn <= 3; warn++) {
        for (int version = 8; version <= 12; version++) {
            const char *arguments = format_text("librccl socket %d %d", version, warn);
            const char *log = run_stock_library("", arguments);
            assert_int_equal(count_occurrences(log, "INFO: "), count_occurrences(log, "\n") - 1);
            assert_contains(log, "INFO: ");
            assert_contains(log, "gave 0, and the last error is: an earlier error\n");
            log = run_stock_library("NCCL_SOCKET_IFNAME=nosuch", arguments);
            assert_int_equal(count_occurrences(log, "WARN: "), 1);
            assert_int_equal(count_occurrences(log, "nosuch"), 2);
        }
    }
}

static char levels[16];

static void note_level(ncclDebugLogLevel level, const char *text) {
    const char *letter = level == NCCL_LOG_WARN ? "W" : level == NCCL_LOG_INFO ? "I" : "T";
    levels[strlen(levels)] = *letter;
}

/* The plugins take turns, so each must be understood apart from the others. */
static void each_plugins_levels_are_read_by_its_own_numbers(void **state) {
    static const struct {
        const char *talk, *levels; /* as for the plugin `talkative` */
    } plugins[] = {
        {"3n2a3a5n6a", "IWITI"}, /* NCCL's, where 6 is ATTN */
        {"2a3a3n1a2n", "WIIIW"}, /* a warning, and the trace that follows it */
        {"1a3n2a3a5n", "IIWIT"}, /* it begins with its version */
        {"4n3a3n1a6n", "IWWWT"}, /* RCCL's */
        {"3a3a4a2a6n", "WWIIT"}, /* it begins with warnings */
        {"3n4n3n4n3a", "IIWIW"}, /* a wrong guess is mended */
    };
    for (size_t message = 0; message < strlen(plugins->levels); message++) {
        for (size_t i = 0; i < sizeof plugins / sizeof *plugins; i++) {
            const char *pair = plugins[i].talk + 2 * message;
            memset(levels, 0, sizeof levels);
            tutti_logger_for(&plugins[i], note_level)(
                (ncclDebugLogLevel)(pair[0] - '0'), pair[1] == 'a' ? (unsigned long)NCCL_ALL : NCCL_NET, "", 0, "text");
            assert_string_equal(format_text("%s at %zu: %s", plugins[i].talk, message, levels),
                                format_text("%s at %zu: %c", plugins[i].talk, message, plugins[i].levels[message]));
        }
    }
}

static void a_failure_has_its_reason_under_both_numberings(void **state) {
    static const char *const cases[][2] = {
        {"3n2a3a!", "said 2a"}, {"4n3a4a!", "said 3a"}, {"3a!", "said 3a"}, {"3n!", "gave no reason"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_contains(run_with_tutti("NCCL_TALK='%s' tutti check-net '%s' -r starts", cases[i][0],
                                       built_path("tests/librccl-net-talkative.so"))
                            .out,
                        cases[i][1]);
}

static void tutti_does_not_show_its_plugins_probe(void **state) {
    struct outcome outcome = run_with_tutti("NCCL_DEBUG=TRACE NCCL_NET_PLUGIN=socket tutti run -n 1 -- '%s'",
                                            built_path("examples/all_reduce"));
    assert_succeeded(outcome);
    assert_contains(outcome.err, "librccl-net-socket.so");
    assert_lacks(outcome.err, "WARN");
    assert_lacks(outcome.err, "Which level");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(both_libraries_find_each_plugin_by_its_short_name),
        TEST(tuttis_plugins_log_by_their_librarys_numbers),
        TEST(each_plugins_levels_are_read_by_its_own_numbers),
        TEST(a_failure_has_its_reason_under_both_numberings),
        TEST(tutti_does_not_show_its_plugins_probe),
    };
    return RUN_TESTS(tests, argc, argv);
}
