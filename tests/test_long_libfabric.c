/* The OFI plugin with libfabric 2, and under older versions of the ABI. libfabric 2 has a small leak of its own. */
#include "core/util/terms.h"
#include "tests/support/command.h"
#include "tests/support/network_trials.h"
#include "tests/support/ofi.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define LIBFABRIC_2 "build/libfabric2/lib" /* where tools/setup puts it */

static void with_libfabric_2(void **state) {
    static const char *const providers[] = {"tcp", "tcp;ofi_rxm", "shm"};
    char folder[PATH_MAX];
    if (!realpath(LIBFABRIC_2, folder))
        skip();
    setenv("LD_LIBRARY_PATH", folder, 1);
    for (size_t i = 0; i < TUTTI_LENGTH(providers); i++) {
        use_provider(providers[i]);
        assert_contains(run_with_tutti("NCCL_DEBUG=INFO tutti info").err,
                        format_text("provider %s, in libfabric 2.", providers[i]));
        /* This release's shm crashes if a message that came early is larger than its receive. */
        const char *all_but_that =
            "ofi $(tutti check-net -h | sed '1,/The rules:/d; /^$/d; /smaller-/d; s/^ *\\([^ ]*\\).*/-r \\1/')";
        assert_contains(assert_conforms(strcmp(providers[i], "shm") == 0 ? all_but_that : "ofi"), "ok   receiver-loss");
        assert_matrix_passes(1 << 20);
    }
}

static void with_the_systems_libfabric_in_a_pipeline_and_a_failover(void **state) {
    use_provider("tcp;ofi_rxm");
    assert_contains(assert_conforms("ofi -r window -r independence -r registration -r threads -r abandoned-setup "
                                    "-r completed-sends -r closed-buffers"),
                    "\n7 passed");
}

static void under_older_versions(void **state) {
    use_provider("tcp;ofi_rxm");
    for (int version = 8; version <= 11; version++)
        assert_contains(assert_conforms(format_text("ofi --abi %d -r starts -r larger-receive", version)),
                        format_text("OFI, ABI %d", version));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        OFI_TEST(with_libfabric_2),
        OFI_TEST(with_the_systems_libfabric_in_a_pipeline_and_a_failover),
        OFI_TEST(under_older_versions),
    };
    return RUN_TESTS(tests, argc, argv);
}
