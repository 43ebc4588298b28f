/* Recursive doubling and halving-doubling: all-reduces between partners whose places differ in one bit. If the
 * subgroup's size is not a power of two, its first members pair up beforehand, and one of each pair stands for both. */
#include "core/plan/algorithms.h"
#include "core/plan/subgroup.h"

struct cube {
    const struct tutti_subgroup *group;
    int size, pairs;
    int place; /* this rank's, or -1 if another stands for it */
};

static struct cube find_place(const struct tutti_subgroup *group) {
    int size = tutti_power_of_two_up_to(group->size), pairs = group->size - size, index = group->index;
    return (struct cube){group, size, pairs, index >= 2 * pairs ? index - pairs : index % 2 ? -1 : index / 2};
}

static int rank_at(const struct cube *cube, int place) {
    return tutti_member(cube->group, place < cube->pairs ? 2 * place : place + cube->pairs);
}

/* Both partners fold in one order, so that they get the same bits. */
static void fold_pair(struct tutti_builder *b, struct tutti_range to, size_t count, struct tutti_range own, int peer,
                      bool peer_is_partial) {
    struct tutti_source mine = {TUTTI_LOCAL, own}, theirs = {peer, {.partial = peer_is_partial}};
    tutti_add_fold(b, to, count,
                   (struct tutti_source[]){peer < b->rank ? theirs : mine, peer < b->rank ? mine : theirs}, 2);
}

/* Returns the range that holds this rank's data afterwards. */
static struct tutti_range merge_pairs(struct tutti_builder *b, const struct cube *cube, struct tutti_portion portion) {
    if (cube->place >= cube->pairs)
        return portion.from;
    int other = tutti_member(cube->group, cube->group->index ^ 1);
    tutti_begin_round(b, false);
    if (cube->place < 0)
        tutti_add_contribution(b, other, portion.from, portion.count);
    else
        fold_pair(b, tutti_scratch(0, true), portion.count, portion.from, other, portion.from.partial);
    return tutti_scratch(0, true);
}

static void inform_pairs(struct tutti_builder *b, const struct cube *cube, struct tutti_portion portion) {
    if (cube->place >= cube->pairs)
        return;
    tutti_begin_round(b, false);
    (cube->place < 0 ? tutti_add_receive : tutti_add_send)(b, tutti_member(cube->group, cube->group->index ^ 1),
                                                           portion.to, portion.count);
}

void tutti_add_recursive_doubling(struct tutti_builder *b, const struct tutti_subgroup *group,
                                  struct tutti_portion portion) {
    struct cube cube = find_place(group);
    struct tutti_range held = merge_pairs(b, &cube, portion);
    for (int bit = 1; cube.place >= 0 && bit < cube.size; bit *= 2) {
        int partner = cube.place ^ bit;
        bool is_last = 2 * bit == cube.size;
        struct tutti_range to = is_last ? portion.to : tutti_scratch(held.partial && !held.offset, true);
        tutti_begin_round(b, is_last && !held.partial && b->call->in_place);
        tutti_add_contribution(b, rank_at(&cube, partner), held, portion.count);
        fold_pair(b, to, portion.count, held, rank_at(&cube, partner),
                  bit > 1 || partner < cube.pairs || portion.from.partial);
        held = to;
    }
    inform_pairs(b, &cube, portion);
}

void tutti_all_reduce_recursive_doubling(struct tutti_builder *b) {
    struct tutti_subgroup all = tutti_everyone(b);
    tutti_add_recursive_doubling(b, &all, tutti_portion_of(tutti_part(b, 0, 1)));
    tutti_add_bias_round(b, 1);
}

/* Returns the parts that belong to the aligned run of `width` places around `place`. */
static struct tutti_block parts_around(const struct tutti_builder *b, const struct cube *cube, int place, int width) {
    size_t start = tutti_part(b, place / width * width, cube->size).offset;
    return (struct tutti_block){start, tutti_part(b, (place / width + 1) * width, cube->size).offset - start};
}

static struct tutti_range moved_to(struct tutti_range range, size_t offset) {
    range.offset = offset;
    return range;
}

static void halve(struct tutti_builder *b, const struct cube *cube, struct tutti_range held) {
    for (int bit = cube->size / 2; bit; bit /= 2) {
        int partner = cube->place ^ bit;
        struct tutti_block kept = parts_around(b, cube, cube->place, bit), given = parts_around(b, cube, partner, bit);
        struct tutti_range to = bit == 1 ? tutti_output(kept.offset) : tutti_scratch(kept.offset, true);
        tutti_begin_round(b, false);
        tutti_add_contribution(b, rank_at(cube, partner), moved_to(held, given.offset), given.count);
        fold_pair(b, to, kept.count, moved_to(held, kept.offset), rank_at(cube, partner),
                  2 * bit < cube->size || partner < cube->pairs);
        held = to;
    }
}

void tutti_all_reduce_halving_doubling(struct tutti_builder *b) {
    struct tutti_subgroup all = tutti_everyone(b);
    struct tutti_portion whole = tutti_portion_of(tutti_part(b, 0, 1));
    struct cube cube = find_place(&all);
    struct tutti_range held = merge_pairs(b, &cube, whole);
    if (cube.place >= 0)
        halve(b, &cube, held);
    for (int bit = 1; cube.place >= 0 && bit < cube.size; bit *= 2) {
        int partner = cube.place ^ bit;
        struct tutti_block own = parts_around(b, &cube, cube.place, bit), other = parts_around(b, &cube, partner, bit);
        tutti_begin_round(b, false);
        tutti_add_send(b, rank_at(&cube, partner), tutti_output(own.offset), own.count);
        tutti_add_receive(b, rank_at(&cube, partner), tutti_output(other.offset), other.count);
    }
    inform_pairs(b, &cube, whole);
    tutti_add_bias_round(b, 1);
}
