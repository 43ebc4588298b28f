/* `tutti bcast` among pretended nodes, each with its own working directory: node0, node1 and so on. */
#include "tests/support/command.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Two ranks to a node. `before` is for each rank's shell. */
static struct outcome broadcast(int nranks, const char *before, const char *arguments) {
    write_file(scratch_path("rank"), format_text("export NCCL_HOSTID=node$((TUTTI_RANK / 2))\n"
                                                 "mkdir -p $NCCL_HOSTID && cd $NCCL_HOSTID || exit\n"
                                                 "%s\n"
                                                 "tutti bcast %s\n"
                                                 "echo $TUTTI_RANK:$?",
                                                 before, arguments));
    return run_with_tutti("tutti run -n %d -- sh rank | sort | xargs", nranks);
}

static const char *shell(const char *command) {
    struct outcome outcome = run_with_tutti("%s", command);
    assert_succeeded(outcome);
    return outcome.out;
}

static void assert_copied(struct outcome outcome) {
    assert_string_equal(outcome.err, "");
    assert_contains(outcome.out, "0:0");
    assert_int_equal(count_occurrences(outcome.out, ":0"), count_occurrences(outcome.out, ":"));
}

static void assert_refused(struct outcome outcome, const char *message) {
    assert_contains(outcome.err, message);
    assert_int_equal(count_occurrences(outcome.out, ":1"), count_occurrences(outcome.out, ":"));
    assert_string_equal(shell("find . -name '.tutti-*'"), "");
}

static const char *describe(const char *folder) {
    return shell(format_text("cd %s && find . -printf '%%p %%y %%m %%l\\n' -type f -printf '%%p %%T@\\n' "
                             "-exec cksum {} + | LC_ALL=C sort",
                             folder));
}

static void a_file_reaches_every_node_with_its_mode(void **state) {
    static const char *const sizes[] = {"0", "1", "1048576", "3145733"};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        shell(format_text("rm -f data; head -c %s /dev/urandom >data && chmod 451 data", sizes[i]));
        assert_copied(broadcast(5, "", "../data copy"));
        assert_string_equal(shell("for node in node?; do cmp data $node/copy && stat -c %a $node/copy; done | xargs"),
                            "451 451 451\n");
    }
    assert_copied(broadcast(4, "[ $TUTTI_RANK = 3 ] && source=../data", "--root 3 -- ${source-nothing} new/folder/"));
    shell("cmp data node0/new/folder/data && cmp data node1/new/folder/data");
    assert_copied(broadcast(4, "", "copy copy"));
    assert_string_equal(shell("cmp data node0/copy && ls -A node0 | xargs"), "copy new\n");
}

static void ranks_that_do_not_write_return_after_their_nodes_writer(void **state) {
    shell("head -c 20000000 /dev/urandom >data");
    assert_copied(broadcast(4, "", "../data copy && cmp ../data copy"));
}

/* Runs each rank's `tutti` under strace, which leaves its log in the scratch folder. LeakSanitizer cannot run there. */
static const char *traced(const char *ranks, const char *options) {
    return format_text("case $TUTTI_RANK in %s) tutti() {\n"
                       "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 strace -qq -o ~/trace$TUTTI_RANK %s tutti \"$@\"\n"
                       "} ;; esac",
                       ranks, options);
}

static void each_folder_has_one_writer_whatever_the_hosts_are_called(void **state) {
    shell("echo new >data && mkdir even odd");
    const char *before = format_text("%s; cd ~/$([ $((TUTTI_RANK %% 2)) = 0 ] && echo even || echo odd)",
                                     traced("*", "-e trace=utimensat"));
    assert_copied(broadcast(4, before, "../data copy"));
    assert_string_equal(shell("cat even/copy odd/copy && grep -l utimensat trace? | xargs"),
                        "new\nnew\ntrace0 trace1\n");
}

/* Rank 1 gets a mount of its own. */
static struct outcome broadcast_with_mount(const char *mount, const char *arguments, const char *check) {
    return broadcast(2,
                     format_text("[ $TUTTI_RANK = 1 ] && tutti() { unshare -m sh -c 'mount %s && tutti \"$@\" && %s' "
                                 "sh \"$@\"; }",
                                 mount, check),
                     arguments);
}

static void a_rank_with_mounts_of_its_own_has_the_copy_or_the_job_fails(void **state) {
    if (run_shell("unshare -m true").status)
        skip();
    shell("mkdir -p tree/sub node0/into/tree/sub other && echo new >tree/sub/file && "
          "echo old | tee other/file node0/into/tree/sub/file");
    static const char *const mounts[] = {"-t tmpfs none into/tree", "--bind ~/other into/tree/sub",
                                         "--bind ~/other/file into/tree/sub/file"};
    for (size_t i = 0; i < sizeof mounts / sizeof *mounts; i++)
        assert_refused(broadcast_with_mount(mounts[i], "../tree into/", ":"), "another file system is mounted there");
    assert_string_equal(shell("cat other/file node0/into/tree/sub/file"), "old\nold\n");
    assert_copied(broadcast_with_mount("-t tmpfs none into", "../tree/. into/", "cmp ../tree/sub/file into/sub/file"));
    shell("head -c 100000 /dev/urandom >large");
    assert_refused(broadcast_with_mount("-t tmpfs -o size=8k none into", "../large into/", ":"), "No space left");
    shell("test ! -e node0/into/large");
}

static void make_tree(void) {
    shell("mkdir -p tree/a/b tree/empty tree/closed && cd tree && head -c 2500000 /dev/urandom >a/b/large && "
          "for i in $(seq 300); do echo $i >a/$i; done && : >nothing && echo odd >'-it is\n$odd' && "
          "echo in >closed/file && ln -s ../../outside a/link && ln -s nowhere dangling && chmod 4755 a/1 && "
          "chmod 555 closed && chmod 700 empty");
}

static void a_tree_is_copied_whole_and_merges_with_what_is_there(void **state) {
    make_tree();
    assert_copied(broadcast(4, "", "../tree/ into/"));
    assert_string_equal(describe("node1/into/tree"), describe("tree"));
    assert_copied(broadcast(4, "", "../tree named"));
    assert_string_equal(describe("node1/named"), describe("tree"));

    shell("echo new >tree/closed/file && echo mine >node1/named/a/mine && echo mine >node1/into/tree/a/mine");
    assert_copied(broadcast(4, "", "../tree named"));
    assert_copied(broadcast(4, "", "../tree into/"));
    assert_string_equal(shell("cat node1/named/a/mine && rm node1/named/a/mine node1/into/tree/a/mine"), "mine\n");
    assert_string_equal(describe("node1/named"), describe("tree"));
    assert_string_equal(describe("node1/into/tree"), describe("tree"));
    shell("chmod -R u+w .");
}

static void nodes_may_share_a_file_system(void **state) {
    make_tree();
    for (int turn = 0; turn < 2; turn++) {
        assert_copied(broadcast(6, "", "../tree ../common/"));
        assert_string_equal(describe("common/tree"), describe("tree"));
        assert_string_equal(shell("chmod u+w tree/closed && ls -A common"), "tree\n");
    }
    shell("chmod -R u+w .");
}

static void the_source_is_never_replaced_by_its_copy(void **state) {
    make_tree();
    const char *inodes = "ls -i tree/a/b/large tree/nothing", *before = shell(inodes);
    assert_copied(broadcast(6, "[ $TUTTI_RANK -lt 4 ] && cd ..", "~/tree ./"));
    assert_copied(broadcast(4, "", "../tree ../tree"));
    assert_copied(broadcast(4, "", "../tree/a/b/large ../tree/a/b/"));
    assert_string_equal(shell(inodes), before);
    assert_string_equal(describe("node2/tree"), describe("tree"));
    shell("chmod -R u+w .");
}

/* Root would not notice these. */
static void a_user_may_copy_a_read_only_tree_again_and_not_replace_anothers_file(void **state) {
    const char *as_user = "tutti() { setpriv --reuid=12345 --regid=12345 --clear-groups ~/tutti \"$@\"; }";
    if (geteuid() != 0)
        skip();
    make_tree();
    shell("cp \"$(command -v tutti)\" . && mkdir -m 1777 node0 node1 node2 node3 && chmod 1777 . && "
          "chmod -R a-w,a+rX tree && echo old >node1/file");
    for (int turn = 0; turn < 2; turn++)
        assert_copied(broadcast(8, as_user, "../tree ../common"));
    assert_string_equal(shell("stat -c %a common common/closed common/a/1 | xargs"), "555 555 555\n");
    assert_refused(broadcast(4, as_user, "../tree/nothing file"), "it is another user's");
    assert_string_equal(shell("ls node0"), "");
}

static void no_link_leads_out_of_the_destination(void **state) {
    shell("mkdir -p tree/sub outside node1/into/tree && echo new >tree/sub/file && echo new >tree/file && "
          "echo old >outside/file && cd node1/into/tree && ln -s ~/outside sub && ln -s ~/outside/file file");
    assert_refused(broadcast(4, "", "../tree into/"), "cannot write into/tree/sub on ");
    assert_string_equal(shell("ls -A node0/into; rm node1/into/tree/sub"), "");
    assert_copied(broadcast(4, "", "../tree into/"));
    assert_string_equal(shell("cat outside/* node1/into/tree/file"), "old\nnew\n");
}

static void a_failure_on_one_node_leaves_the_old_file_on_all(void **state) {
    shell("head -c 9000000 /dev/urandom >data && mkdir node0 node1 && echo old | tee node0/copy node1/copy");
    assert_refused(broadcast(4, "[ $TUTTI_RANK = 2 ] && ulimit -f 8000", "../data copy"), "File too large");
    assert_refused(broadcast(4, "", "../absent copy"), "cannot read ../absent: No such file or directory");
    assert_refused(broadcast(4, "[ $TUTTI_RANK = 2 ] && at=absent/", "../data ${at}copy"), "cannot write absent/ on ");
    assert_refused(broadcast(4, "", "../data ../node0"), "end DEST in a slash");
    assert_refused(broadcast(4, "", "/dev/zero copy"), "it is not a file, a directory or a symbolic link");
    setenv("NCCL_NET_PLUGIN", built_path("tests/librccl-net-corrupt.so"), 1);
    assert_refused(broadcast(4, "", "../data copy"), "arrived with a wrong checksum");
    assert_string_equal(shell("cat node?/*"), "old\nold\n");
}

/* Runs `action` once the writer has begun on a file that would take long. */
static struct outcome interrupt(const char *action) {
    return run_with_tutti("truncate -s 1G data && mkdir -p into && echo old >into/data\n"
                          "tutti bcast data into/ & until ls -l /proc/$!/fd | grep -q tutti-bcast.*/ && "
                          "ls -l /proc/$!/fd | grep -q /data$; do :; done\n"
                          "%s; wait $!",
                          action);
}

static void an_interrupted_copy_leaves_no_part_of_a_file(void **state) {
    assert_status(interrupt("kill $!"), 128 + 15);
    assert_string_equal(shell("ls -A into"), "data\n");
    assert_status(interrupt("kill -KILL $!"), 128 + 9);
    assert_string_equal(shell("find into -type f -exec cat {} +"), "old\n");
    assert_contains(interrupt("truncate -s 1 data").err, "it changed during the copy");
    assert_string_equal(shell("ls -A into && cat into/data"), "data\nold\n");
}

static void errors_that_show_only_at_the_sync_replace_nothing(void **state) {
    shell(
        "mkdir -p tree node0/tree node1/tree && echo new >tree/file && echo old | tee node0/tree/file node1/tree/file");
    const char *before = traced("2", "-e inject=fsync,syncfs:error=EIO");
    assert_refused(broadcast(3, before, "../tree/file tree/"), "Input/output error");
    assert_refused(broadcast(3, before, "../tree ./"), "Input/output error");
    assert_string_equal(shell("cat node?/tree/*"), "old\nold\n");
}

/* Stops a job of one rank after its Nth call of these. It goes on when `action` has run in the scratch folder. */
static struct outcome pause_broadcast(const char *calls, int number, const char *action, const char *arguments) {
    const char *options = format_text("-e 'trace=%s' -e 'inject=%s:signal=STOP:when=%d' "
                                      "sh -c 'echo $$ >~/pid; exec \"$@\"' sh",
                                      calls, calls, number);
    return broadcast(1,
                     format_text("rm -f ~/trace0; %s\n(cd; until grep -qs 'stopped by' trace0; do sleep 0.01; done\n"
                                 "%s; kill -CONT $(cat pid)) &",
                                 traced("0", options), action),
                     arguments);
}

/* The first file gets its mode after the one frame has been read. */
static void a_source_that_changes_after_it_was_read_is_an_error(void **state) {
    static const char *const changes[] = {"echo more >>tree/empty", "echo >tree/added", "rm tree/file",
                                          "cp -p tree/file was && echo two >tree/file && touch -r was tree/file"};
    for (size_t i = 0; i < sizeof changes / sizeof *changes; i++) {
        shell("rm -rf tree && mkdir tree && echo one >tree/file && : >tree/empty");
        assert_refused(pause_broadcast("fchmod", 1, changes[i], "../tree copy"), "it changed during the copy");
    }
    assert_refused(broadcast(1, "", "/proc/version copy"), "its size is given as 0, but it is not empty");
    assert_string_equal(shell("ls -A node0"), "");
}

/* What a program finds in node0/into, through any links. */
#define READ_COPY "(cd node0/into && find -L . -name '.tutti-*' -prune -o -type f -exec cksum {} + | LC_ALL=C sort)"
#define RESET_COPY "chmod -R u+w node0; rm -rf node0 && mkdir node0 && cp -a old node0/into"
#define CHANGING_CALLS "mkdirat,?renameat,renameat2,linkat,symlinkat,unlinkat,fchmod,fchmodat,utimensat"

/* Gives "NAME N" for the Nth call of that name, of the renames and of those that are not within the stage. */
static const char *list_calls(const char *arguments) {
    shell(RESET_COPY);
    assert_copied(broadcast(1, traced("0", "-y -e 'trace=" CHANGING_CALLS "'"), arguments));
    return shell("awk -F '(' '/^[a-z]/ && ++n[$1] && (/^rename/ || !/<[^>]*tutti-bcast/) { print $1, n[$1] }' trace0");
}

/* The folder `old` is what the destination has at first. After each fault, another file is broadcast there. */
static void update_with_a_fault_at_each_call(const char *arguments, const char *fault) {
    const char *calls = list_calls(arguments);
    char name[32];
    const char *listing = "cd node0/into && find . -mindepth 1 ! -name next -printf '%p %y %m %l\\n' | LC_ALL=C sort";
    const char *new_view = shell(READ_COPY), *new_listing = shell(listing);
    const char *old_view = shell(RESET_COPY " && echo >next && " READ_COPY), *old_listing = shell(listing);
    int number, length, olds = 0, news = 0;
    for (; sscanf(calls, "%31s %d%n", name, &number, &length) == 2; calls += length) {
        const char *before =
            traced("0", format_text("-e trace=syncfs,%s -e inject=syncfs:retval=0 -e inject=%s:%s:when=%d", name, name,
                                    fault, number));
        struct outcome outcome = broadcast(1, before, arguments);
        const char *view = shell(READ_COPY);
        bool is_new = strcmp(view, new_view) == 0;
        if (!is_new && (strcmp(view, old_view) != 0 || strcmp(outcome.out, "0:0\n") == 0))
            fail_msg("after %s at %s %d, with status %sthere is:\n%s", fault, name, number, outcome.out, view);
        ++*(is_new ? &news : &olds);
        assert_string_equal(shell(format_text("tutti bcast next node0/into/ && (%s) && " RESET_COPY, listing)),
                            is_new ? new_listing : old_listing);
    }
    assert_true(olds > 0 && news > 0);
}

static void make_two_versions(void) {
    shell(
        "mkdir -p old/tree/closed old/tree/own tree/closed tree/added && echo mine | tee old/mine old/tree/own/mine && "
        "echo old | tee old/tree/file old/tree/closed/file && ln -s own/mine old/tree/link && "
        "echo new | tee tree/file tree/closed/file tree/added/file && ln -s ../mine tree/link && "
        "chmod 555 old/tree/closed tree/closed");
}

static void a_killed_merge_leaves_the_old_version_or_the_new(void **state) {
    make_two_versions();
    update_with_a_fault_at_each_call("../tree into/", "signal=KILL");
    assert_copied(broadcast(1, "", "../tree into/"));
    assert_string_equal(shell("cd node0/into/tree && cat file */file link own/mine && readlink link && chmod -R u+w ~"),
                        "new\nnew\nnew\nmine\nmine\n../mine\n");
}

static void a_merge_that_fails_leaves_the_old_version_or_the_new(void **state) {
    shell("mkdir -p old tree && echo old | tee old/one old/two && echo new | tee tree/one tree/two");
    update_with_a_fault_at_each_call("../tree/. into/", "error=EIO");
}

static void a_killed_update_leaves_a_program_with_its_own_libraries(void **state) {
    shell("mkdir -p old/program_libs && echo old | tee old/program old/program_libs/libone.so && "
          "echo 'int one;' | cc -shared -xc - -o libone.so && "
          "echo 'extern int one; int main(void) { return one; }' | cc -xc - -L. -lone -Wl,-rpath,$HOME -o program");
    update_with_a_fault_at_each_call("--send-libs ../program into/", "signal=KILL");
}

static void a_new_tree_appears_at_once(void **state) {
    shell("mkdir -p tree/sub && echo new | tee tree/file tree/sub/file");
    assert_copied(broadcast(1, traced("0", "-e 'trace=?renameat,renameat2'"), "../tree/. into/new/"));
    assert_string_equal(shell("grep -c rename trace0 && diff -r tree node0/into/new"), "1\n");
    broadcast(1, traced("0", "-e inject=unlinkat:signal=KILL"), "../tree named");
    assert_copied(broadcast(1, "", "../tree named"));
    assert_string_equal(shell("find . -name '.tutti-*'"), "");
}

static void directories_stay_themselves_and_links_are_not_needed(void **state) {
    make_two_versions();
    const char *inodes = "cd node0/into/tree && ls -id . closed own/mine";
    for (int has_links = 0; has_links < 2; has_links++) {
        const char *before = shell(format_text(RESET_COPY " && %s", inodes));
        const char *options = has_links ? "" : "-e inject=symlinkat:error=EPERM:when=2+";
        assert_copied(broadcast(1, format_text("cd into/tree; %s", traced("0", options)), "~/tree ."));
        assert_string_equal(shell(inodes), before);
        assert_string_equal(shell("cd node0/into/tree && cat file closed/file added/file link && ls -A | xargs"),
                            "new\nnew\nnew\nmine\nadded closed file link own\n");
    }
    shell("chmod -R u+w .");
}

/* The second starts when the first has turned one name into a link, and runs until it ends or waits for a lock. */
static void jobs_that_update_one_tree_take_turns(void **state) {
    shell("mkdir one two copy && echo one | tee one/a one/b && echo two | tee two/a two/b");
    const char *second =
        "{ env -u TUTTI_RANK -u TUTTI_NRANKS -u TUTTI_UNIQUE_ID tutti bcast two copy; echo second:$? | tee ended; } &\n"
        "until [ -e ended ] || grep -q -- \"-> FLOCK.*:$(stat -c %i copy/.*lock* 2>&1) \" /proc/locks; do sleep 0.01; "
        "done";
    assert_copied(pause_broadcast("?renameat,renameat2", 2, second,
                                  "../one ../copy && until [ -s ~/ended ]; do sleep 0.01; done"));
    assert_string_equal(shell("cat ended copy/* && ls -A copy"), "second:0\ntwo\ntwo\na\nb\n");
}

static void memory_does_not_grow_with_the_file(void **state) {
    long kilobytes[2];
    for (int i = 0; i < 2; i++)
        kilobytes[i] = strtol(shell(format_text("truncate -s %dM data && python3 -c 'import os, resource\n"
                                                "assert os.system(\"tutti bcast data copy\") == 0\n"
                                                "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)'",
                                                i ? 200 : 2)),
                              NULL, 10);
    assert_in_range(kilobytes[1], 1, kilobytes[0] + 10000);
}

static void progress_is_shown_on_a_terminal(void **state) {
    assert_contains(shell("echo >data && script -qec 'tutti bcast data copy' /dev/null"), "\r100%  0.0 of 0.0 MB");
    assert_contains(run_with_tutti("tutti bcast --progress data copy").err, "\r100%");
}

static void a_programs_libraries_go_along(void **state) {
    shell(
        "mkdir 'my libs' && echo 'int seven(void) { return 7; }' | cc -shared -fPIC -xc - -o 'my libs/libseven.so' && "
        "echo 'int seven(void); int main(void) { return seven(); }' | cc -xc - -L'my libs' -lseven -o program");
    assert_refused(broadcast(4, "", "--send-libs ../program into/"), "needs libseven.so, which is not found");
    const char *with_path = "export LD_LIBRARY_PATH=\"$HOME/my libs\"";
    assert_copied(broadcast(4, with_path, "--send-libs ../program into/"));
    assert_string_equal(shell("ls node1/into/program_libs"), "libseven.so\n");
    assert_status(run_with_tutti("LD_LIBRARY_PATH=node1/into/program_libs node1/into/program"), 7);
    with_path = "export LD_LIBRARY_PATH=\"$HOME/node0/../my libs\"";
    assert_copied(broadcast(4, with_path, "--send-libs --exclude \"/nothing,$HOME/my libs/\" ../program named"));
    assert_string_equal(shell("ls node1/named_libs"), "libc.so.6\n");
    shell("echo 'int seven(void); int main(void) { return seven(); }' | cc -xc - -xnone ~/my*/libseven.so -o fixed");
    assert_refused(broadcast(2, "", "--send-libs ../fixed into/"), "asks for it by that path");
    assert_copied(broadcast(2, "", "--send-libs --exclude ~/my* ../fixed into/"));
}

static void bad_arguments_are_refused(void **state) {
    static const struct misuse cases[] = {
        {"", "SOURCE and DEST are missing"}, {"a", "DEST is missing"},
        {"a b c", "\"c\" is too many"},      {"a ''", "a path is empty"},
        {"--root 1 a b", "is not a rank"},   {"--exclude /lib a b", "--exclude is for the libraries"},
    };
    assert_usage_errors("bcast", cases, sizeof cases / sizeof *cases);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_file_reaches_every_node_with_its_mode),
        TEST(ranks_that_do_not_write_return_after_their_nodes_writer),
        TEST(each_folder_has_one_writer_whatever_the_hosts_are_called),
        TEST(a_rank_with_mounts_of_its_own_has_the_copy_or_the_job_fails),
        TEST(a_tree_is_copied_whole_and_merges_with_what_is_there),
        TEST(nodes_may_share_a_file_system),
        TEST(the_source_is_never_replaced_by_its_copy),
        TEST(a_user_may_copy_a_read_only_tree_again_and_not_replace_anothers_file),
        TEST(no_link_leads_out_of_the_destination),
        TEST(a_failure_on_one_node_leaves_the_old_file_on_all),
        TEST(an_interrupted_copy_leaves_no_part_of_a_file),
        TEST(errors_that_show_only_at_the_sync_replace_nothing),
        TEST(a_source_that_changes_after_it_was_read_is_an_error),
        TEST(a_killed_merge_leaves_the_old_version_or_the_new),
        TEST(a_merge_that_fails_leaves_the_old_version_or_the_new),
        TEST(a_killed_update_leaves_a_program_with_its_own_libraries),
        TEST(a_new_tree_appears_at_once),
        TEST(directories_stay_themselves_and_links_are_not_needed),
        TEST(jobs_that_update_one_tree_take_turns),
        TEST(memory_does_not_grow_with_the_file),
        TEST(progress_is_shown_on_a_terminal),
        TEST(a_programs_libraries_go_along),
        TEST(bad_arguments_are_refused),
    };
    return RUN_TESTS(tests, argc, argv);
}
