/* Where settings come from, and what values they take. Loading changes the process's logging, so it is done in
 * children. */
#include "core/util/log.h"
#include "core/util/settings.h"
#include "core/util/system.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static struct tutti_settings settings;

static void load(void *unused) {
    tutti_settings_free(&settings);
    assert_int_equal(tutti_settings_load(&settings), ncclSuccess);
}

static void load_with(const char *name, const char *value) {
    setenv(name, value, 1);
    load(NULL);
    unsetenv(name);
}

static void fail_to_load(void *unused) {
    assert_int_equal(tutti_settings_load(&settings), ncclInvalidArgument);
    assert_true(TAILQ_EMPTY(&settings.assignments));
}

static void load_and_export(void) {
    load(NULL);
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    tutti_settings_export(&settings);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
}

static void write_config(const char *text) {
    write_file(scratch_path(".rccl.conf"), text);
}

static void read_defaults(void *unused) {
    load(NULL);
    assert_int_equal(settings.debug, NCCL_LOG_WARN);
    assert_int_equal(settings.timeout, 1800);
    assert_int_equal(settings.shm_pull, 1);
    assert_int_equal(settings.shm_disable, 0);
    assert_int_equal(settings.blocking, -1);
    assert_int_equal(settings.rank, -1);
    assert_int_equal(tutti_settings_family(&settings), AF_UNSPEC);
    assert_null(settings.net);

    const struct tutti_settings defaults = settings;
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        if (!setting->fallback || setting->kind == TUTTI_TEXT)
            continue;
        load_with(setting->name, setting->fallback);
        assert_memory_equal((char *)&settings + setting->offset, (char *)&defaults + setting->offset, sizeof(int));
    }
}

static void defaults_are_valid_values(void **state) {
    assert_string_equal(run_child(read_defaults, NULL), "");
}

static void read_good_values(void *unused) {
    static const struct {
        const char *name, *value;
        const int *field;
        int wanted;
    } cases[] = {
        {"NCCL_SHM_DISABLE", "1", &settings.shm_disable, 1},
        {"NCCL_P2P_DISABLE", "True", &settings.p2p_disable, 1},
        {"TUTTI_SHM_PULL", "off", &settings.shm_pull, 0},
        {"TUTTI_SHM_MAP", "NO", &settings.shm_map, 0},
        {"TUTTI_DETERMINISTIC", "yes", &settings.deterministic, 1},
        {"NCCL_COMM_BLOCKING", "0", &settings.blocking, 0},
        {"TUTTI_TIMEOUT", "0", &settings.timeout, 0},
        {"TUTTI_TIMEOUT", " 010\r", &settings.timeout, 10},
        {"TUTTI_TIMEOUT", "", &settings.timeout, 1800},
        {"TUTTI_TIMEOUT", "2147483647", &settings.timeout, INT_MAX},
        {"TUTTI_RANK", "3", &settings.rank, 3},
        {"TUTTI_NRANKS", "4", &settings.nranks, 4},
        {"NCCL_DEBUG", "info", &settings.debug, NCCL_LOG_INFO},
        {"TUTTI_FP8", "FNUZ", &settings.fp8, 1},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        load_with(cases[i].name, cases[i].value);
        assert_int_equal(*cases[i].field, cases[i].wanted);
    }
    load_with("NCCL_SOCKET_FAMILY", "af_inet6");
    assert_int_equal(tutti_settings_family(&settings), AF_INET6);
    load_with("TUTTI_CPU_KERNELS", "portable");
    assert_string_equal(tutti_cpu_kernel_choices[settings.cpu_kernels], "portable");
    load_with("NCCL_ALGO", "Ring");
    assert_int_equal(settings.algorithms[TUTTI_ALL_GATHER], 1 << TUTTI_RING);
    load_with("TUTTI_JOB_KEY", "a key");
    assert_string_equal(settings.job_key, "a key");
}

static void each_kind_of_value_reaches_its_field(void **state) {
    assert_string_equal(run_child(read_good_values, NULL), "");
}

static void a_bad_tutti_value_names_the_setting_and_what_it_takes(void **state) {
    static const char *const cases[][3] = {
        {"TUTTI_SHM_MAP", "2", "0 or 1"},
        {"TUTTI_FP8", "oc", "ocp or fnuz"},
        {"TUTTI_TIMEOUT", "30s", "a whole number from 0 to 2147483647"},
        {"TUTTI_TIMEOUT", "1.5", "a whole number"},
        {"TUTTI_TIMEOUT", "1,800", "a whole number"},
        {"TUTTI_TIMEOUT", "-1", "a whole number"},
        {"TUTTI_TIMEOUT", "4294967297", "a whole number"},
        {"TUTTI_TIMEOUT", "99999999999999999999", "a whole number"},
        {"TUTTI_NRANKS", "0", "a whole number from 1 to "},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        const char *name = cases[i][0], *value = cases[i][1], *takes = cases[i][2];
        setenv(name, value, 1);
        assert_contains(run_child(fail_to_load, NULL),
                        format_text("%s=%s (environment) is not valid: it takes %s", name, value, takes));
        unsetenv(name);
    }
}

static void a_bad_value_in_a_file_names_its_line_unless_overridden(void **state) {
    write_config("# slow site\nTUTTI_TIMEOUT=long\n");
    assert_contains(run_child(fail_to_load, NULL),
                    format_text("TUTTI_TIMEOUT=long (%s:2)", scratch_path(".rccl.conf")));
    setenv("TUTTI_TIMEOUT", "5", 1);
    assert_string_equal(run_child(load, NULL), "");
}

static void load_twice(void *unused) {
    load(NULL);
    load(NULL);
}

struct typed {
    const char *name, *value, *counts_as; /* the last is null for "not set" */
    bool warns;
};

static void read_typed_value(void *argument) {
    const struct typed *typed = argument;
    const struct tutti_setting *setting = tutti_setting_table;
    char digits[TUTTI_DIGITS_BYTES], remark[TUTTI_REMARK_BYTES];
    while (strcmp(setting->name, typed->name) != 0)
        setting++;
    load_twice(NULL);
    const char *text = tutti_setting_text(&settings, setting, digits), *log = read_own_stderr();
    bool warns = setting->plugin_warns ? !tutti_setting_parse(&settings, setting, typed->value, remark)
                                       : count_occurrences(log, format_text("WARN: %s=", typed->name)) == 1;
    if (strcmp(text ? text : "", typed->counts_as ? typed->counts_as : "") != 0 || warns != typed->warns ||
        (*log && (!warns || setting->plugin_warns)))
        fail_msg("%s=%s counts as %s, and gave: %s", typed->name, typed->value, text ? text : "not set", log);
}

static void an_nccl_value_is_clamped_or_ignored_with_one_warning(void **state) {
    struct typed cases[] = {
        {"NCCL_DEBUG", "ERROR", "WARN", false},
        {"NCCL_DEBUG", "Warning", "WARN", false},
        {"NCCL_DEBUG", "noinfo", "WARN", true},
        {"NCCL_DEBUG", "0", "WARN", true},
        {"NCCL_SOCKET_FAMILY", "IPv6", "AF_UNSPEC", true},
        {"NCCL_MAX_CTAS", "0", NULL, true},
        {"NCCL_MAX_CTAS", "0x10", "16", false},
        {"NCCL_MAX_CTAS", "+16", "16", false},
        {"NCCL_MAX_CTAS", "16.0", "16", true},
        {"NCCL_MAX_CTAS", "99999999999999999999", "2147483647", true},
        {"NCCL_CROSS_NIC", "3", "2", true},
        {"NCCL_SHM_DISABLE", "2", "0", true},
        {"NCCL_P2P_DISABLE", "1;", "1", true},
        {"NCCL_COMM_BLOCKING", "-1", NULL, false},
        {"NCCL_GRAPH_REGISTER", "maybe", "1", true},
        {"NCCL_NET_GDR_LEVEL", "3", "PHB", false},
        {"NCCL_NET_GDR_LEVEL", "5", "SYS", false},
        {"NCCL_NET_GDR_LEVEL", "10", "SYS", true},
        {"NCCL_NET_GDR_LEVEL", "PXN", "PXB", false},
        {"NCCL_NET_GDR_LEVEL", "NVL", "LOC", false},
        {"NCCL_NET_GDR_LEVEL", "-1", "PXB", true},
        {"NCCL_IB_TIMEOUT", "300", "31", true},
        {"NCCL_IB_TIMEOUT", " 22\r", "22", false},
        {"NCCL_IB_TIMEOUT", "22 # for flaps", "22", true},
        {"NCCL_IB_TIMEOUT", "022", "22", true},
        {"NCCL_IB_TIMEOUT", "soon", "20", true},
        {"NCCL_IB_RETRY_CNT", "13", "7", true},
        {"NCCL_IB_QPS_PER_CONNECTION", "32", "16", true},
        {"NCCL_IB_QPS_PER_CONNECTION", "0", "1", true},
        {"NCCL_IB_GID_INDEX", "-1", NULL, false},
        {"NCCL_IB_TC", "256", NULL, true},
        {"NCCL_IB_PCI_RELAXED_ORDERING", "2", "2", false},
        {"NCCL_IB_ECE_ENABLE", "False", "0", false},
        {"NCCL_IB_DISABLE", "2", "1", true},
        {"NCCL_IB_DISABLE", "false", "0", false},
        {"NCCL_IB_DISABLE", "true", "0", true},
        {"NCCL_NET", "'AWS Libfabric'", "AWS Libfabric", false},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        setenv(cases[i].name, cases[i].value, 1);
        run_child(read_typed_value, &cases[i]);
        unsetenv(cases[i].name);
        write_config(format_text("%s=%s\n", cases[i].name, cases[i].value));
        cases[i].warns &= !strchr(cases[i].value, ';'); /* a file's lines may end in one */
        run_child(read_typed_value, &cases[i]);
        write_config("");
    }
}

static void load_each_with_nonsense(void *unused) {
    static const char *const values[] = {"?", "-7", "4294967296", "1e3", "\"", "%s%n", "a:b:c;;^"};
    assert_int_equal(chdir(scratch_path(".")), 0); /* for NCCL_DEBUG_FILE */
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++)
        for (size_t i = 0; i < TUTTI_LENGTH(values) && !tutti_is_own_setting(setting->name); i++)
            load_with(setting->name, values[i]);
    load_with("NCCL_ALGO", "AllReduce:Ring;Sum:Tree");
    assert_int_equal(settings.algorithms[TUTTI_ALL_REDUCE], (1 << TUTTI_ALGORITHM_COUNT) - 1);
}

static void no_nccl_value_fails_the_load(void **state) {
    assert_contains(run_child(load_each_with_nonsense, NULL),
                    "NCCL_ALGO=AllReduce:Ring;Sum:Tree (environment) is ignored: it takes [COLLECTIVE:]");
}

static void an_unknown_name_gets_the_nearest_spelling_once(void **state) {
    static const char *const cases[][2] = {
        {"TUTTI_TIMOUT", "TUTTI_TIMEOUT"},  {"TUTTI_DETERMINSITIC", "TUTTI_DETERMINISTIC"},
        {"TUTTI_DEBUG", "NCCL_DEBUG"},      {"TUTTI_JOBKEY", "TUTTI_JOB_KEY"},
        {"TUTTI_shm_map", "TUTTI_SHM_MAP"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        setenv(cases[i][0], "hush", 1);
        assert_string_equal(
            strstr(run_child(load_twice, NULL), "WARN"),
            format_text("WARN: %s (environment) is not a setting. Did you mean %s?\n", cases[i][0], cases[i][1]));
        unsetenv(cases[i][0]);
    }
    write_config("NCCL_IB_HCA=mlx5\nFI_PROVIDER=tcp\nPLAIN=1\n");
    assert_string_equal(run_child(load, NULL), "");
    write_config("nccl_debug=info\n");
    assert_contains(run_child(load, NULL), ".rccl.conf:1) is not a setting. Did you mean NCCL_DEBUG?");
}

static void expect_host_id(const char *value, const char *source) {
    load(NULL);
    assert_string_equal(settings.host_id, value);
    assert_contains(tutti_settings_find(&settings, "NCCL_HOSTID")->source, source);
}

static void set_host_id_in(const char *path) {
    write_file(path, format_text("NCCL_HOSTID=%s\n", path));
    expect_host_id(path, format_text("%s:1", path));
}

static void climb_from_home_to_environment(void *unused) {
    write_file(scratch_path(".nccl.conf"), "NCCL_HOSTID=first\nNCCL_NET=Socket\n");
    expect_host_id("first", ".nccl.conf:1");
    set_host_id_in(scratch_path(".rccl.conf"));
    assert_string_equal(settings.net, "Socket");

    setenv("NCCL_CONF_FILE", format_text("%s\r", scratch_path("chosen")), 1);
    set_host_id_in(scratch_path("chosen"));
    assert_null(settings.net);

    setenv("NCCL_HOSTID", "mine", 1);
    expect_host_id("mine", "environment");
    load_with("NCCL_HOSTID", "");
    assert_null(settings.host_id);
}

static void the_more_personal_source_wins(void **state) {
    assert_string_equal(run_child(climb_from_home_to_environment, NULL), "");
}

static void climb_from_private_etc(void *unused) {
    assert_true(isolate_network());
    assert_int_equal(unshare(CLONE_NEWNS), 0);
    assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
    assert_int_equal(mount(scratch_path("etc"), "/etc", NULL, MS_BIND, NULL), 0);
    expect_host_id("nccl", "/etc/nccl.conf:1");
    write_file(scratch_path("etc/rccl.conf"), "NCCL_HOSTID=rccl\n");
    expect_host_id("rccl", "/etc/rccl.conf:1");
    set_host_id_in(scratch_path(".nccl.conf"));
    setenv("NCCL_CONF_FILE", scratch_path("chosen"), 1);
    set_host_id_in(scratch_path("chosen"));
    assert_int_equal(settings.timeout, 7);
}

static void the_files_in_etc_lie_under_all_others(void **state) {
    if (!isolation_available())
        skip();
    assert_int_equal(mkdir(scratch_path("etc"), 0700), 0);
    write_file(scratch_path("etc/nccl.conf"), "NCCL_HOSTID=nccl\nTUTTI_TIMEOUT=7\n");
    assert_string_equal(run_child(climb_from_private_etc, NULL), "");
}

static void a_missing_chosen_file_gets_a_warning(void **state) {
    setenv("NCCL_CONF_FILE", scratch_path("none"), 1);
    assert_contains(run_child(load, NULL), format_text("NCCL_CONF_FILE=%s does not exist", scratch_path("none")));
}

static void load_around_export(void *unused) {
    load_and_export();
    expect_host_id("home", ".rccl.conf:1");
    assert_null(settings.conf_file);
}

static void a_file_cannot_choose_another_file(void **state) {
    write_file(scratch_path("other"), "NCCL_HOSTID=other\n");
    write_config(format_text("NCCL_HOSTID=home\nNCCL_CONF_FILE=%s\n", scratch_path("other")));
    assert_contains(run_child(load_around_export, NULL), ".rccl.conf:2: NCCL_CONF_FILE works only in the environment");
}

static void export_and_edit(void *unused) {
    setenv("PLUGIN_MINE", "environment", 1);
    write_config("NCCL_HOSTID=old\nPLUGIN_KEY=1\nPLUGIN_KEY=2\nPLUGIN_MINE=file\nTUTTI_JOB_KEY=secret\nNCCL_NET=IB\n");
    load(NULL);
    assert_null(getenv("PLUGIN_KEY"));
    load_and_export();
    assert_string_equal(getenv("PLUGIN_KEY"), "2");
    assert_string_equal(getenv("PLUGIN_MINE"), "environment");
    assert_null(getenv("TUTTI_JOB_KEY"));

    setenv("NCCL_NET", "Socket", 1);
    write_config("NCCL_HOSTID=new\n");
    expect_host_id("new", ".rccl.conf:1");
    load_and_export();
    assert_string_equal(getenv("NCCL_HOSTID"), "new");
    assert_string_equal(getenv("NCCL_NET"), "Socket");
    assert_null(getenv("PLUGIN_KEY"));

    setenv("NCCL_HOSTID", "mine", 1);
    load_and_export();
    expect_host_id("mine", "environment");
}

static void plugins_see_file_settings_which_stay_file_settings(void **state) {
    assert_string_equal(run_child(export_and_edit, NULL), "");
}

static void load_and_inform(void *unused) {
    load(NULL);
    tutti_log(NCCL_LOG_INFO, "loaded");
}

static void nccl_debug_applies_from_the_environment_or_a_file(void **state) {
    assert_string_equal(run_child(load_and_inform, NULL), "");
    write_config("NCCL_DEBUG=INFO\n");
    assert_contains(run_child(load_and_inform, NULL), "INFO: loaded");
    write_config("NCCL_DEBUG=INFO\nstray\nTUTTI_TIMOUT=1\n");
    setenv("NCCL_DEBUG", "NONE", 1);
    assert_string_equal(run_child(load_and_inform, NULL), "");
}

static void nccl_debug_file_takes_what_is_said_about_settings(void **state) {
    setenv("NCCL_DEBUG_FILE", scratch_path("log"), 1);
    write_config("stray\nTUTTI_TIMOUT=1\n");
    assert_string_equal(run_child(load, NULL), "");
    assert_contains(read_file(scratch_path("log")), "this line is not NAME=VALUE");
    assert_contains(read_file(scratch_path("log")), "Did you mean TUTTI_TIMEOUT?");
    setenv("NCCL_DEBUG", "LOUD", 1);
    assert_string_equal(run_child(load, NULL), "");
    assert_contains(read_file(scratch_path("log")), "NCCL_DEBUG=LOUD");
}

enum { DIRECT = 1 << TUTTI_DIRECT, TWO_SHOT = 1 << TUTTI_TWO_SHOT, RING = 1 << TUTTI_RING };
enum { ALL = (1 << TUTTI_ALGORITHM_COUNT) - 1 };

static void parse_algorithm_lists(void *unused) {
    static const struct {
        const char *text;
        int all_reduce, others;
    } cases[] = {
        {NULL, ALL, ALL},
        {"ring", RING, RING},
        {"Direct,TWOSHOT", DIRECT | TWO_SHOT, DIRECT | TWO_SHOT},
        {"^Ring", ALL & ~RING, ALL & ~RING},
        {"allreduce:Ring", RING, ALL},
        {"Direct;AllReduce:TwoShot,Ring", TWO_SHOT | RING, DIRECT},
        {" AllReduce : ^ Direct , Ring ; Direct ; ", ALL & ~(DIRECT | RING), DIRECT},
        {"CollNet,Ring", RING, RING},
        {"Tree,pat", 1 << TUTTI_TREE | 1 << TUTTI_BRUCK, 1 << TUTTI_TREE | 1 << TUTTI_BRUCK},
        {"TwoLevelTree", 1 << TUTTI_TREE, 1 << TUTTI_TREE},
        {"^NVLS", ALL, ALL},
        {",Ring,;;", RING, RING},
        {"^", ALL, ALL},
        {"Rin,Direct", DIRECT, DIRECT},
        {"CollNet", ALL, ALL},
        {"Ring;AllReduce:CollNet", ALL, RING},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        uint16_t allowed[TUTTI_COLLECTIVE_COUNT];
        assert_true(tutti_algorithm_list_parse(cases[i].text, allowed));
        for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
            bool has_pat = (collective == TUTTI_ALL_GATHER || collective == TUTTI_REDUCE_SCATTER) && cases[i].text &&
                           strstr(cases[i].text, "pat");
            assert_int_equal(allowed[collective],
                             (collective == TUTTI_ALL_REDUCE ? cases[i].all_reduce : cases[i].others) |
                                 has_pat << TUTTI_TWO_LEVEL);
        }
    }
}

static void nccl_algo_takes_nccls_syntax(void **state) {
    const char *log = run_child(parse_algorithm_lists, NULL);
    assert_contains(log, "WARN: NCCL_ALGO names CollNet, which Tutti does not have; it is ignored\n");
    assert_contains(log, "WARN: NCCL_ALGO names Rin, which");
    assert_int_equal(count_occurrences(log, "WARN"), 2);
}

static void malformed_algorithm_lists_are_refused(void **state) {
    static const char *const cases[] = {"Ring Direct", ":Ring", "Sum:Ring", "AllReduce:Ring:Tree"};
    uint16_t allowed[TUTTI_COLLECTIVE_COUNT];
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++)
        if (tutti_algorithm_list_parse(cases[i], allowed))
            fail_msg("NCCL_ALGO=%s was accepted", cases[i]);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(defaults_are_valid_values),
        TEST(each_kind_of_value_reaches_its_field),
        TEST(a_bad_tutti_value_names_the_setting_and_what_it_takes),
        TEST(a_bad_value_in_a_file_names_its_line_unless_overridden),
        TEST(an_nccl_value_is_clamped_or_ignored_with_one_warning),
        TEST(no_nccl_value_fails_the_load),
        TEST(an_unknown_name_gets_the_nearest_spelling_once),
        TEST(the_more_personal_source_wins),
        TEST(the_files_in_etc_lie_under_all_others),
        TEST(a_missing_chosen_file_gets_a_warning),
        TEST(a_file_cannot_choose_another_file),
        TEST(plugins_see_file_settings_which_stay_file_settings),
        TEST(nccl_debug_applies_from_the_environment_or_a_file),
        TEST(nccl_debug_file_takes_what_is_said_about_settings),
        TEST(nccl_algo_takes_nccls_syntax),
        TEST(malformed_algorithm_lists_are_refused),
    };
    return RUN_TESTS(tests, argc, argv);
}
