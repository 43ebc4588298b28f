/* Config files, as people type them and as editors save them. */
#include "core/util/config_file.h"
#include "core/util/log.h"
#include "core/util/terms.h"
#include "tests/support/forked.h"
#include "tests/support/harness.h"

/* Gives "NAME=[VALUE]" for each assignment, in the file's order. */
static const char *read_with(__typeof__(tutti_config_file_read) *read, const char *path, ncclResult_t wanted) {
    struct tutti_assignments list = TAILQ_HEAD_INITIALIZER(list);
    ncclResult_t result = read(path, &list);
    const char *listing = "";
    TUTTI_FOR_EACH (entry, &list, node)
        listing = format_text("%s=[%s]%s%s", entry->name, entry->value, *listing ? " " : "", listing);
    TUTTI_FREE_ALL(&list, node);
    assert_int_equal(result, wanted);
    return listing;
}

static const char *read_path(const char *path, ncclResult_t wanted) {
    return read_with(tutti_config_file_read, path, wanted);
}

static const char *read_text(const char *text, ncclResult_t wanted) {
    write_file(scratch_path("rccl.conf"), text);
    return read_path(scratch_path("rccl.conf"), wanted);
}

static void read_every_spelling(void *unused) {
    static const char *const spellings[] = {
        "NCCL_NET=Socket\nTUTTI_TIMEOUT=5\n",
        "NCCL_NET=Socket\nTUTTI_TIMEOUT=5",
        "NCCL_NET=Socket\r\nTUTTI_TIMEOUT=5\r\n",
        "NCCL_NET=Socket\rTUTTI_TIMEOUT=5\r",
        "\ufeffNCCL_NET=Socket\r\nTUTTI_TIMEOUT=5\r\n",
        "\ufeffNCCL_NET=Socket\n\ufeffTUTTI_TIMEOUT=5\n",
        "  NCCL_NET = Socket  \n\tTUTTI_TIMEOUT\t=\t5\t\n",
        "NCCL_NET=\"Socket\"\nTUTTI_TIMEOUT = '5' \n",
        "export NCCL_NET=Socket\n  export\t TUTTI_TIMEOUT=\"5\"\r\n",
        "export NCCL_NET=Socket;\nexport TUTTI_TIMEOUT='5'; # as in a script\n",
        "#!/bin/sh\n\n  # NCCL_NET=IB\n; NCCL_NET=OFI\nNCCL_NET=Socket\n \t\nTUTTI_TIMEOUT=5\n\n",
        "NCCL_NET=Socket # it's \"safe\"\nTUTTI_TIMEOUT=\"5\"# seconds\n",
        "# caf\xe9, in Latin-1\nNCCL_NET=Socket\nTUTTI_TIMEOUT=5\n",
        "NCCL_NET=\u201cSocket\u201d\nTUTTI_TIMEOUT=\u20185\u2019\n",
        "export\u00a0NCCL_NET\u00a0=\u00a0Socket\u200b\nTUTTI_TIMEOUT=5\u00a0# pasted\n",
    };
    for (size_t i = 0; i < TUTTI_LENGTH(spellings); i++)
        assert_string_equal(read_text(spellings[i], ncclSuccess), "NCCL_NET=[Socket] TUTTI_TIMEOUT=[5]");
}

static void all_spellings_mean_the_same_and_get_no_warning(void **state) {
    assert_string_equal(run_child(read_every_spelling, NULL), "");
}

static void values_keep_what_belongs_to_them(void **state) {
    static const char *const cases[][2] = {
        {"A==eth0,eth1", "A=[=eth0,eth1]"},
        {"A=^docker, lo", "A=[^docker, lo]"},
        {"A=Direct;AllReduce:Ring", "A=[Direct;AllReduce:Ring]"},
        {"A=k#y", "A=[k#y]"},
        {"A=#key", "A=[#key]"},
        {"A=a2V5==", "A=[a2V5==]"},
        {"A=\"two words # B=1;\"", "A=[two words # B=1;]"},
        {"A=\"it's\"", "A=[it's]"},
        {"A=it's", "A=[it's]"},
        {"A=/home/zo\u00eb/my logs/%h", "A=[/home/zo\u00eb/my logs/%h]"},
        {"A='$HOME\\n'", "A=[$HOME\\n]"},
        {"A=", "A=[]"},
        {"A=\"\"", "A=[]"},
        {"A= # none", "A=[]"},
        {"exported=1", "exported=[1]"},
        {"", ""},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++)
        assert_string_equal(read_text(cases[i][0], ncclSuccess), cases[i][1]);
}

static void the_last_assignment_wins_and_knows_its_line(void **state) {
    const char *path = scratch_path("rccl.conf");
    struct tutti_assignments list = TAILQ_HEAD_INITIALIZER(list);
    write_file(path, "A=1\r\n\r\n# B=2\r\nA=3\r\nAB=4\r\n");
    assert_int_equal(tutti_config_file_read(path, &list), ncclSuccess);
    assert_string_equal(tutti_assignment_find(&list, "A")->value, "3");
    assert_string_equal(tutti_assignment_find(&list, "A")->source, format_text("%s:4", path));
    assert_null(tutti_assignment_find(&list, "B"));
    TUTTI_FREE_ALL(&list, node);
}

static void read_stray_lines(void *unused) {
    assert_string_equal(read_text("[nccl]\nNCCL_DEBUG: INFO\nA=1\n=2\nexport A\n", ncclSuccess), "A=[1]");
}

static void a_line_that_assigns_nothing_gets_a_warning(void **state) {
    const char *printed = run_child(read_stray_lines, NULL);
    for (int line = 1; line <= 5; line++)
        check_contains(printed, format_text("rccl.conf:%d: this line is not NAME=VALUE", line), line != 3, __FILE__,
                       __LINE__);
}

static void read_leniently(void *path) {
    assert_lacks(read_path(path, ncclSuccess), "NCCL");
}

/* NCCL runs with such a file, and so does Tutti, unless the file is one that only Tutti reads. */
static void assert_refused(const char *path, const char *problem) {
    assert_contains(run_child(read_leniently, (void *)path), problem);
    read_with(tutti_config_file_read_strictly, path, ncclInvalidArgument);
    assert_contains(tutti_last_error(), problem);
}

static void a_value_with_no_clear_end_is_left_out_or_for_tutti_is_an_error(void **state) {
    static const char *const cases[][2] = {
        {"A=\"open\nB=\"", "rccl.conf:1: the quotes of A must enclose its whole value"},
        {"\nKEY='mixed\"", "rccl.conf:2: the quotes of KEY must"},
        {"A=\"eth0\",\"eth1\"", "rccl.conf:1: the quotes of A must"},
        {"export NCCL_HOSTID=a NCCL_NET=IB", "rccl.conf:1: the value of NCCL_HOSTID holds another assignment"},
        {"NCCL_HOSTID=a;NCCL_NET=IB", "rccl.conf:1: the value of NCCL_HOSTID holds another assignment"},
        {"NCCL_HOSTID=a RCCL_MSCCL_ENABLE=0", "rccl.conf:1: the value of NCCL_HOSTID holds another assignment"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        write_file(scratch_path("rccl.conf"), cases[i][0]);
        assert_refused(scratch_path("rccl.conf"), cases[i][1]);
    }
    assert_string_equal(read_text("NCCL_NET='IB\nA=1", ncclSuccess), "A=[1]");
    read_text("NCCL_HOSTID=a; export TUTTI_TIMEOUT=5", ncclInvalidArgument);
    read_text("TUTTI_JOB_KEY='open", ncclInvalidArgument);
}

static void a_file_that_is_not_there_is_empty(void **state) {
    assert_string_equal(read_path(scratch_path("none.conf"), ncclSuccess), "");
    assert_string_equal(read_path("/dev/null/rccl.conf", ncclSuccess), "");
}

static void what_is_not_a_config_file_is_named(void **state) {
    const char *path = scratch_path("rccl.conf");
    assert_succeeded(run_shell("echo A=1 | iconv -t UTF-16 >'%s'", path));
    assert_refused(path, format_text("%s is UTF-16 or not text: save it as UTF-8", path));
    assert_refused("/dev/zero", "is over 1 MiB");
    assert_refused(scratch_path(""), "is a directory");
}

static void long_lines_are_not_cut(void **state) {
    const char *value = format_text("%0100000d", 7);
    assert_string_equal(read_text(format_text("A=%s\nB=2", value), ncclSuccess), format_text("A=[%s] B=[2]", value));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(all_spellings_mean_the_same_and_get_no_warning),
        TEST(values_keep_what_belongs_to_them),
        TEST(the_last_assignment_wins_and_knows_its_line),
        TEST(a_line_that_assigns_nothing_gets_a_warning),
        TEST(a_value_with_no_clear_end_is_left_out_or_for_tutti_is_an_error),
        TEST(a_file_that_is_not_there_is_empty),
        TEST(what_is_not_a_config_file_is_named),
        TEST(long_lines_are_not_cut),
    };
    return RUN_TESTS(tests, argc, argv);
}
