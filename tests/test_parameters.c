/* The ncclParam* functions and ncclResetDebugInit. They configure the process's log, so they run in children. */
#include "core/util/log.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/job.h"
#include "tests/support/variables.h"

void ncclResetDebugInitInternal(void);

static ncclParamHandle_t bind_key(const char *key) {
    ncclParamHandle_t handle = NULL;
    assert_ok(ncclParamBind(&handle, key));
    return handle;
}

static const char *text_of(const char *key) {
    const char *text = NULL;
    int length = -1;
    assert_ok(ncclParamGetParameter(key, &text, &length));
    assert_int_equal(length, strlen(text));
    return text;
}

#define ASSERT_GETS(getter, type, handle, wanted)                                                                      \
    do {                                                                                                               \
        type got[2] = {0, 1};                                                                                          \
        assert_ok(getter(handle, got));                                                                                \
        assert_true(got[0] == (wanted) && got[1] == 1);                                                                \
    } while (0)

static void read_numbers(void *unused) {
    ncclParamHandle_t timeout = bind_key("NCCL_IB_TIMEOUT"), unset = bind_key("NCCL_MAX_CTAS");
    ASSERT_GETS(ncclParamGetI8, int8_t, timeout, 20);
    setenv("NCCL_IB_TIMEOUT", "300", 1);
    ASSERT_GETS(ncclParamGetI16, int16_t, timeout, 31);
    ASSERT_GETS(ncclParamGetU8, uint8_t, timeout, 31);
    ASSERT_GETS(ncclParamGetU16, uint16_t, bind_key("TUTTI_TIMEOUT"), 1800);
    ASSERT_GETS(ncclParamGetU32, uint32_t, bind_key("TUTTI_PULL_FROM"), 65536);
    ASSERT_GETS(ncclParamGetU64, uint64_t, bind_key("NCCL_SHM_DISABLE"), 0);
    ASSERT_GETS(ncclParamGetI32, int32_t, bind_key("NCCL_DEBUG"), NCCL_LOG_WARN);
    ASSERT_GETS(ncclParamGetI64, int64_t, unset, -1);
    assert_error(ncclParamGetU64(unset, &(uint64_t){0}), ncclInvalidArgument,
                 "NCCL_MAX_CTAS is -1, which does not fit");
    assert_error(ncclParamGetI8(bind_key("TUTTI_TIMEOUT"), &(int8_t){0}), ncclInvalidArgument, "does not fit");
    assert_error(ncclParamGetI32(bind_key("NCCL_NET"), &(int32_t){0}), ncclInvalidArgument, "NCCL_NET is text");
    assert_error(ncclParamGetI32(NULL, &(int32_t){0}), ncclInvalidArgument, "the handle is null");
    assert_error(ncclParamGetI32(timeout, NULL), ncclInvalidArgument, "is null");
    int number, length;
    assert_ok(ncclParamGet(timeout, &number, sizeof number, &length));
    assert_true(number == 31 && length == sizeof number);
}

static void a_number_comes_in_any_type_that_holds_it(void **state) {
    run_child(read_numbers, NULL);
}

static void read_texts(void *unused) {
    const char *text = NULL;
    char bytes[8];
    int length;
    write_file(scratch_path(".nccl.conf"), "NCCL_NET=Socket\nNCCL_DEBUG=error\nNCCL_IB_TC=0x29\n");
    assert_ok(ncclParamGetStr(bind_key("NCCL_NET"), &text));
    assert_string_equal(text_of("NCCL_DEBUG"), "WARN");
    assert_string_equal(text_of("NCCL_IB_TC"), "41");
    assert_string_equal(text_of("NCCL_DEBUG_FILE"), "");
    assert_string_equal(text, "Socket");
    assert_ptr_equal(text_of("NCCL_NET"), text);
    assert_error(ncclParamGetStr(bind_key("NCCL_IB_TC"), &text), ncclInvalidArgument, "NCCL_IB_TC is a number");
    assert_error(ncclParamGet(bind_key("NCCL_NET"), bytes, 6, &length), ncclInvalidArgument, "has 7 bytes");
    assert_int_equal(length, 0);
    assert_ok(ncclParamGet(bind_key("NCCL_NET"), bytes, 7, &length));
    assert_int_equal(length, 7);
    assert_string_equal(bytes, "Socket");
    assert_error(ncclParamGetParameter("NCCL_NOTHING", &text, &length), ncclInvalidArgument, "NCCL_NOTHING is not a");
    assert_true(!text && !length);
    setenv("TUTTI_TIMEOUT", "soon", 1);
    assert_error(ncclParamGetParameter("TUTTI_TIMEOUT", &text, &length), ncclInvalidArgument, "is not valid");
}

static void text_is_the_value_in_force(void **state) {
    assert_lacks(run_child(read_texts, NULL), "NCCL_NOTHING");
}

static void list_and_dump(void *unused) {
    const char **keys;
    int count = 0;
    set_variables("TUTTI_JOB_KEY=sesame NCCL_HOSTID=here");
    assert_non_null(freopen(scratch_path("dump"), "w", stdout));
    ncclParamDumpAll();
    fflush(stdout);
    const char *dump = read_file(scratch_path("dump"));
    assert_contains(dump, "\nNCCL_HOSTID=here (environment)\n");
    assert_lacks(dump, "sesame");
    assert_ok(ncclParamGetAllParameterKeys(&keys, &count));
    assert_int_equal(count_occurrences(dump, "\n"), 2 * count);
    for (int i = 0; i < count; i++)
        assert_contains(dump, format_text("%s=%s (", keys[i], text_of(keys[i])));
    assert_int_equal(ncclParamBind(&(ncclParamHandle_t){NULL}, "TUTTI_JOB_KEY"), ncclInvalidArgument);
}

static void all_settings_but_secrets_are_listed_and_dumped(void **state) {
    run_child(list_and_dump, NULL);
}

static void change_the_log(void *unused) {
    ncclResetDebugInit();
    setenv("NCCL_DEBUG", "INFO", 1);
    tutti_log(NCCL_LOG_INFO, "first");
    ncclResetDebugInit();
    tutti_log(NCCL_LOG_INFO, "second");
    setenv("NCCL_DEBUG_FILE", scratch_path("log"), 1);
    ncclResetDebugInitInternal();
    tutti_log(NCCL_LOG_INFO, "third");
}

static void a_reset_reads_the_logs_settings_again(void **state) {
    assert_string_equal(strstr(run_child(change_the_log, NULL), "INFO"), "INFO: second\n");
    assert_contains(read_file(scratch_path("log")), "INFO: third");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_number_comes_in_any_type_that_holds_it),
        TEST(text_is_the_value_in_force),
        TEST(all_settings_but_secrets_are_listed_and_dumped),
        TEST(a_reset_reads_the_logs_settings_again),
    };
    return RUN_TESTS(tests, argc, argv);
}
