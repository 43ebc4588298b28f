/* `tutti check-net` passes sound plugins, and each of its rules fails a plugin that breaks it. */
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <stdlib.h>

#define BROKEN built_path("tests/librccl-net-broken.so")

static void the_socket_plugin_conforms_under_every_version_that_it_exports(void **state) {
    for (int version = 8; version <= 12; version++) {
        const char *report = assert_conforms(format_text("socket --abi %d", version));
        assert_contains(report, format_text("Socket, ABI %d, on device 0 of 1, lo\n", version));
        assert_contains(report, "skip grouped-receives        maxRecvs is 1\n");
        assert_contains(report, " GB/s at 256 KiB");
        assert_contains(report, "\n21 passed");
    }
}

static void the_example_plugin_conforms_and_carries_collectives(void **state) {
    assert_succeeded(
        run_shell("cc -Wall -Werror -shared -fPIC -I'%s' docs/examples/plugin/unix.c -o \"$HOME/librccl-net-unix.so\"",
                  built_path("include")));
    assert_conforms("./librccl-net-unix.so");
    use_network(scratch_path("librccl-net-unix.so"), "Unix");
    assert_matrix_passes(3 << 20);
}

static void the_test_plugin_conforms_when_it_has_no_fault(void **state) {
    assert_contains(assert_conforms(BROKEN), "\n23 passed");
}

static const struct {
    const char *fault, *rule, *message;
} faults[] = {
    {"no-receives", "starts", "maxRecvs 0"},
    {"long-handle", "connects", "the receiver: listen wrote byte 128"},
    {"exits", "connects", "the receiver exited with status 0 in listen"},
    {"accept-blocks", "setup-does-not-block", "the receiver hangs in accept"},
    {"test-blocks", "transfers-do-not-block", "the receiver hangs in test"},
    {"no-empty-messages", "sizes", "the sender: isend failed with result 4: empty"},
    {"reports-capacity", "larger-receive", "test gave 262144 as the size of a message of 0 bytes"},
    {"overruns", "smaller-receive", "a receive of 1000 bytes wrote outside its buffer"},
    {"hides-errors", "smaller-receive", "gave no error at either end"},
    {"reorders", "order", "the receiver: message 2,"},
    {"ignores-tags", "grouped-receives", "the receiver: message 0,"},
    {"shallow", "requests-in-flight", "kept answering \"not yet\""},
    {"small-window", "window", "the receiver: irecv failed with result 2: its bounce buffer is full"},
    {"shares-a-queue", "independence", "never completed while another connection waited for its peer"},
    {"keeps-one-range", "registration", "the key is stale"},
    {"stays-on-its-thread", "threads", "the connection is another thread's"},
    {"one-device-at-a-time", "devices", "listen failed with result 2: device 0 is open"},
    {"never-stops-accepting", "abandoned-setup", "the receiver crashed in closeListen"},
    {"completes-early", "completed-sends", "the receiver: test failed"},
    {"writes-after-close", "closed-buffers", "a receive wrote to its buffer after closeRecv"},
    {"reads-after-close", "closed-buffers", "a send read its buffer after closeSend"},
    {"crashes-in-close", "closing", "the receiver crashed in closeRecv: Aborted"},
    {"leaks-descriptors", "leaks", "20 connections left 20 descriptors behind"},
    {SANITIZED ? NULL : "leaks-memory", "leaks", "bytes of heap behind"}, /* a sanitizer has a heap of its own */
    {"hides-errors", "sender-loss", "a receive completed though its sender had died"},
    {"raises-sigpipe", "receiver-loss", "the sender crashed in test: Broken pipe"},
    {"exits", "speed", "exited with status 0"},
};

static void every_rule_fails_a_plugin_that_breaks_it(void **state) {
    const char *unproven = run_with_tutti("tutti check-net --help | sed '1,/The rules:/d; /^$/d' | cut -c3-26").out;
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        if (!faults[i].fault)
            continue;
        struct outcome outcome =
            run_with_tutti("FAULT=%s tutti check-net '%s' -t 3 -r %s", faults[i].fault, BROKEN, faults[i].rule);
        assert_contains(outcome.out, format_text("FAIL %s ", faults[i].rule));
        assert_contains(outcome.out, faults[i].message);
        assert_contains(outcome.out, "0 passed, 1 failed\n");
        assert_status(outcome, 1);
        unproven = run_shell("printf %%s '%s' | grep -v '^%s '", unproven, faults[i].rule).out;
    }
    assert_string_equal(unproven, "gpu-memory              \n"); /* which the next test proves */
}

static void gpu_memory_is_checked_in_each_way_that_it_can_be_registered(void **state) {
    static const struct {
        const char *setup, *report;
    } cases[] = {
        {"", "ok   gpu-memory              by regMr\n"},
        {"NCCL_DMABUF_ENABLE=1", "ok   gpu-memory              by regMr and regMrDmaBuf\n"},
        {"NCCL_DMABUF_ENABLE=1 DIRECT_SUPPORT=5", "ok   gpu-memory              by regMrDmaBuf\n"},
        {"DIRECT_SUPPORT=5", "skip gpu-memory              it takes GPU memory only as a dma-buf"},
        {"DIRECT_SUPPORT=1", "skip gpu-memory              it takes no GPU memory"},
        {"TUTTI_GPU=none", "skip gpu-memory              there is no GPU"},
        {"DIRECT_NO_FLUSH=1", "FAIL gpu-memory              the receiver: message 0, of 262144 bytes, is wrong"},
        {"DIRECT_REFUSES=1", ": regMr failed with result 2"},
    };
    use_simulator("hip7");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_contains(run_with_tutti("%s tutti check-net '%s' -r gpu-memory", cases[i].setup,
                                       built_path("tests/librccl-net-direct.so"))
                            .out,
                        cases[i].report);
}

static void the_other_rules_still_run_after_a_crash(void **state) {
    assert_contains(run_with_tutti("FAULT=crashes-in-close tutti check-net '%s' -r closing -r leaks", BROKEN).out,
                    "ok   leaks\n1 passed, 1 failed");
}

static const char *query_report(const char *expression) {
    struct outcome outcome = run_with_tutti("python3 -c 'import xml.etree.ElementTree as x; suite = "
                                            "x.parse(\"report.xml\").find(\"testsuite\"); print(ascii(%s))'",
                                            expression);
    assert_succeeded(outcome);
    return outcome.out;
}

static void the_junit_report_is_xml_whatever_the_plugin_says(void **state) {
    assert_status(
        run_with_tutti("cp '%s' 'a&<\"b.so' && FAULT=babbles tutti check-net './a&<\"b.so' --junit report.xml", BROKEN),
        1);
    assert_string_equal(query_report("[suite.get(k) for k in (\"name\", \"tests\", \"failures\", \"skipped\")]"),
                        "['./a&<\"b.so', '24', '1', '23']\n");
    assert_contains(query_report("suite.find(\"testcase/failure\").get(\"message\")"), "<\"&\\ufffd\\ufffd>");
    assert_contains(query_report("suite.findtext(\"testcase/system-err\")"),
                    "<a href=\"&\">]]> caf\\xe9 \\ufffd \\ufffd\\ufffd[31m\\n");
    assert_conforms("socket -r order -r speed --junit report.xml");
    assert_string_equal(query_report("[(c.get(\"name\"), [e.tag for e in c]) for c in suite]"),
                        "[('order', []), ('speed', ['system-out'])]\n");
}

static void mistakes_are_named(void **state) {
    static const struct misuse cases[] = {{"", "the plugin is missing"},
                                          {"socket more", "unexpected \"more\""},
                                          {"socket -r nosuch", "no rule \"nosuch\""},
                                          {"socket --abi 5", "--abi"},
                                          {"socket -t 0", "--timeout"}};
    assert_usage_errors("check-net", cases, sizeof cases / sizeof *cases);
    struct outcome outcome = run_with_tutti("tutti check-net nosuch");
    assert_status(outcome, 1);
    assert_contains(outcome.out, "no such file: librccl-net-nosuch.so");
    assert_contains(run_with_tutti("tutti check-net socket -d 5").out, "it has no device 5 among its 1");
    outcome = run_with_tutti("tutti check-net socket -r starts --junit /dev/full");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "cannot write /dev/full: No space left");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_socket_plugin_conforms_under_every_version_that_it_exports),
        TEST(the_example_plugin_conforms_and_carries_collectives),
        TEST(the_test_plugin_conforms_when_it_has_no_fault),
        TEST(every_rule_fails_a_plugin_that_breaks_it),
        TEST(gpu_memory_is_checked_in_each_way_that_it_can_be_registered),
        TEST(the_other_rules_still_run_after_a_crash),
        TEST(the_junit_report_is_xml_whatever_the_plugin_says),
        TEST(mistakes_are_named),
    };
    return RUN_TESTS(tests, argc, argv);
}
