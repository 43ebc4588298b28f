/* What the compiler has made of the kernels for AMD's GPUs. */
#include "core/util/terms.h"
#include "kernels/hip/images.h"
#include "kernels/hip/kernels.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    KERNELS = TUTTI_GPU_KERNEL_COUNT,
    MOST_REGISTERS = 128,
    MOST_ARGUMENT_BYTES = 128,
    MOST_INSTRUCTIONS = 300,
    MOST_BARRIERS = 2
};

static const char *const small_kernels[] = {"tutti_one_shot", "tutti_two_shot", "tutti_all_gather"};

/* A kernel's instructions. */
struct code {
    char *text, **lines;
    unsigned long *addresses;
    int count;
};

static void save_image(const struct tutti_gpu_image *image) {
    const Elf64_Ehdr *header = image->code;
    FILE *file = fopen(scratch_path("image"), "w");
    assert_memory_equal(header->e_ident, ELFMAG, SELFMAG);
    assert_int_equal(fwrite(header, header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr), 1, file), 1);
    fclose(file);
}

static struct code disassemble(const char *kernel) {
    struct code code = {
        .text = strdup(run_shell("llvm-objdump-22 --disassemble-symbols=%s '%s'", kernel, scratch_path("image")).out)};
    const size_t most = count_occurrences(code.text, "\n") + 1;
    code.lines = calloc(most, sizeof *code.lines);
    code.addresses = calloc(most, sizeof *code.addresses);
    for (char *rest, *line = strtok_r(code.text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        const char *comment = strstr(line, "// ");
        if (*line != '\t' || !comment)
            continue;
        code.addresses[code.count] = strtoul(comment + 3, NULL, 16);
        code.lines[code.count++] = line + 1;
    }
    assert_true(code.count > 0);
    return code;
}

static void free_code(struct code *code) {
    free(code->text);
    free(code->lines);
    free(code->addresses);
}

/* The words are separated by bars. */
static bool has_any(const char *line, const char *words) {
    for (size_t length; *words; words += length + (words[length] == '|'))
        if (memmem(line, strlen(line), words, length = strcspn(words, "|")))
            return true;
    return false;
}

static int count_lines(const struct code *code, const char *words) {
    int count = 0;
    for (int i = 0; i < code->count; i++)
        count += has_any(code->lines[i], words);
    return count;
}

/* Returns the next line from `first` on that has any of the words, or the count. */
static int find_line(const struct code *code, int first, const char *words) {
    while (first < code->count && !has_any(code->lines[first], words))
        first++;
    return first;
}

#define WIDE_LOAD "_load_dwordx4 v|_load_b128 v"
#define WIDE_STORE "_store_dwordx4|_store_b128"
#define LOAD_WAIT "vmcnt|s_wait_loadcnt"

/* Counts the places where this many 128-bit loads from global memory are in flight at once. */
static int count_bursts(const struct code *code, int loads) {
    int bursts = 0, in_flight = 0;
    for (int i = 0; i < code->count; i++) {
        in_flight += has_any(code->lines[i], WIDE_LOAD) && !has_any(code->lines[i], "ds_");
        if (has_any(code->lines[i], LOAD_WAIT)) {
            bursts += in_flight == loads;
            in_flight = 0;
        }
    }
    return bursts;
}

/* Counts the places with four loads and then four stores, with no wait or branch among them. Where one counter serves
 * both, the wait that follows must leave the stores in flight. */
static int count_pipelined_copies(const struct code *code, bool has_one_counter) {
    const char *events = "buffer_load|buffer_store|branch|storecnt|vscnt|" LOAD_WAIT;
    int copies = 0;
    for (int first = 0; (first = find_line(code, first, "buffer_load")) < code->count; first++) {
        int matched = 0, line = first;
        while (line < code->count && matched < 8 && has_any(code->lines[line], matched < 4 ? WIDE_LOAD : WIDE_STORE)) {
            matched++;
            line = find_line(code, line + 1, events);
        }
        copies +=
            matched == 8 && (!has_one_counter || has_any(code->lines[line], "vmcnt(4)|vmcnt(5)|vmcnt(6)|vmcnt(7)"));
    }
    return copies;
}

static void assert_write_backs_are_awaited(const struct code *code, const char *write_back, const char *its_wait) {
    for (int line = 0; (line = find_line(code, line, write_back)) < code->count; line++)
        assert_true(find_line(code, line, its_wait) < find_line(code, line, "global_store|buffer_store|global_atomic"));
}

/* Returns a bit for each of the line's cache bits. */
static unsigned read_cache_bits(const char *line) {
    static const char *const bits[] = {" glc", " slc", " dlc", " scc", " sc0", " sc1", " nt", "SCOPE_SYS", "SCOPE_DEV"};
    unsigned found = 0;
    for (size_t i = 0; i < TUTTI_LENGTH(bits); i++)
        found |= (unsigned)has_any(line, bits[i]) << i;
    return found;
}

static unsigned collect_cache_bits(const struct code *code, const char *words) {
    unsigned found = 0;
    for (int i = 0; i < code->count; i++)
        found |= has_any(code->lines[i], words) ? read_cache_bits(code->lines[i]) : 0;
    return found;
}

/* A small kernel's buffer accesses are all polls and posts. Its global ones include the compiler's own atomics. */
static void assert_vectors_are_at_system_scope(const struct code *code) {
    const unsigned polls = collect_cache_bits(code, "global_load"), posts = collect_cache_bits(code, "global_store");
    assert_true(polls && count_lines(code, "buffer_load") > 0);
    for (int i = 0; i < code->count; i++)
        if (has_any(code->lines[i], "buffer_load|buffer_store"))
            assert_int_equal(read_cache_bits(code->lines[i]), has_any(code->lines[i], "_load") ? polls : posts);
}

static void assert_each_note_is_within(const char *notes, const char *name, long least, long most) {
    assert_int_equal(count_occurrences(notes, name), KERNELS);
    for (const char *found = notes; (found = strstr(found, name));)
        assert_in_range(strtol(found += strlen(name), NULL, 10), least, most);
}

static void check_notes(const char *target) {
    const char *notes = run_shell("llvm-readelf-22 --notes '%s'", scratch_path("image")).out;
    const long wave = target[3] == '9' ? 64 : 32;
    assert_contains(notes, format_text("amdgcn-amd-amdhsa--%s\n", target));
    assert_each_note_is_within(notes, ".private_segment_fixed_size:", 0, 0);
    assert_each_note_is_within(notes, ".vgpr_count:", 1, MOST_REGISTERS);
    assert_each_note_is_within(notes, ".kernarg_segment_size:", 1, MOST_ARGUMENT_BYTES);
    assert_each_note_is_within(notes, ".wavefront_size:", wave, wave);
}

static void check_any_kernel(const struct code *code) {
    assert_int_equal(count_lines(code, "flat_load"), 0);
    assert_write_backs_are_awaited(code, "buffer_wbl2", "vmcnt(0)");
    assert_write_backs_are_awaited(code, "global_wb", "s_wait_storecnt 0x0");
    for (int line = 0; (line = find_line(code, line, "_atomic")) < code->count; line++)
        assert_false(has_any(code->lines[line], " sc1|SCOPE_SYS")); /* which would need atomics from PCIe */
}

static void check_interpreter(const char *target) {
    enum { ELEMENTS = 8, TERMS_AT_ONCE = 8 };
    struct code code = disassemble("tutti_interpreter");
    check_any_kernel(&code);
    assert_int_equal(count_pipelined_copies(&code, target[3] == '9'), 2); /* of collectives and of messages */
    assert_true(count_bursts(&code, TERMS_AT_ONCE) >= ELEMENTS);
    free_code(&code);
}

static void check_small_kernel(const char *name) {
    struct code code = disassemble(name);
    check_any_kernel(&code);
    assert_vectors_are_at_system_scope(&code);
    assert_int_equal(count_lines(&code, "buffer_wbl2"), 0);
    assert_true(count_bursts(&code, strstr(name, "gather") ? 4 : 8) > 0);
    free_code(&code);
}

static void skip_without_tools(void) {
    if (!has_gpu_kernel("gfx942") || run_shell("command -v llvm-objdump-22").status)
        skip();
}

static void the_code_is_lean_and_wide_on_every_target(void **state) {
    int checked = 0;
    skip_without_tools();
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++) {
        if (strncmp(image->target, "gfx", 3) != 0)
            continue;
        print_message("%s\n", image->target);
        save_image(image);
        check_notes(image->target);
        check_interpreter(image->target);
        for (size_t i = 0; i < TUTTI_LENGTH(small_kernels); i++)
            check_small_kernel(small_kernels[i]);
        checked++;
    }
    assert_int_equal(checked, SANITIZED ? 2 : 13);
}

/* Returns the line that a branch goes to. Its operand counts words from the next instruction. */
static int find_target(const struct code *code, int branch) {
    const unsigned long address =
        code->addresses[branch] + 4 + 4 * (unsigned long)(int16_t)strtol(strchr(code->lines[branch], ' '), NULL, 10);
    int line = 0;
    while (line < code->count && code->addresses[line] != address)
        line++;
    assert_true(line < code->count);
    return line;
}

struct path {
    int instructions, barriers;
};

/* Finds the shortest way through the kernel that passes the landmarks in order, by a breadth-first search. */
static struct path find_shortest_path(const struct code *code, const char *const *landmarks, int landmark_count) {
    const size_t states = (size_t)code->count * (size_t)landmark_count + 1;
    struct path *paths = calloc(states, sizeof *paths), found = {0};
    int *queue = calloc(states, sizeof *queue), queued = 1;
    paths[0].instructions = 1;
    for (int taken = 0; code->count && taken < queued && !found.instructions; taken++) {
        const int line = queue[taken] % code->count;
        const char *text = code->lines[line];
        const int passed = queue[taken] / code->count + has_any(text, landmarks[queue[taken] / code->count]);
        const struct path path = paths[queue[taken]];
        const int nexts[] = {has_any(text, "s_branch|s_endpgm") ? -1 : line + 1,
                             has_any(text, "branch") ? find_target(code, line) : -1};
        if (passed == landmark_count)
            found = path;
        for (int i = 0; i < 2 && !found.instructions; i++) {
            const int next = passed * code->count + nexts[i];
            if (nexts[i] < 0 || nexts[i] >= code->count || paths[next].instructions)
                continue;
            paths[next] = (struct path){path.instructions + 1, path.barriers + has_any(text, "s_barrier")};
            queue[queued++] = next;
        }
    }
    free(paths);
    free(queue);
    return found;
}

/* The path is that of the first wave in a sum of floats, if it need not wait. Its length is a lower bound, since the
 * search does not know which way the branches go. Work that the compiler moves out of rare branches lengthens it. */
static void a_small_all_reduce_is_short_on_gfx942(void **state) {
    static const char *const landmarks[] = {"global_load_dword ",
                                            "buffer_load_dwordx4",
                                            "buffer_load_dwordx4",
                                            "s_barrier",
                                            "v_pk_add_f32|v_add_f32",
                                            "global_store_dwordx2",
                                            "s_endpgm"};
    const struct tutti_gpu_image *image = tutti_gpu_images;
    skip_without_tools();
    while (strcmp(image->target, "gfx942") != 0)
        image++;
    save_image(image);
    struct code code = disassemble("tutti_one_shot");
    const struct path path = find_shortest_path(&code, landmarks, TUTTI_LENGTH(landmarks));
    print_message("%d instructions, %d barriers\n", path.instructions, path.barriers);
    assert_in_range(path.instructions, 1, MOST_INSTRUCTIONS);
    assert_in_range(path.barriers, 1, MOST_BARRIERS);
    free_code(&code);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_code_is_lean_and_wide_on_every_target),
        TEST(a_small_all_reduce_is_short_on_gfx942),
    };
    return RUN_TESTS(tests, argc, argv);
}
