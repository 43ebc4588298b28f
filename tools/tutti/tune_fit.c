/* Finds the link figures with which the cost model is near the measured times, and picks the fastest algorithms. */
#include "tools/tutti/tune.h"

#include <math.h>

/* A pick that is 10% slow weighs as much as times that are all out by a factor of about 4. */
#define WEIGHT_OF_PICKS 200.0

enum tutti_algorithm fastest_algorithm(const struct tuning_case *measured) {
    enum tutti_algorithm best = TUTTI_DIRECT;
    for (enum tutti_algorithm other = 0; other < TUTTI_ALGORITHM_COUNT; other++)
        if (measured->times[other] > 0 &&
            (measured->times[best] <= 0 || measured->times[other] < measured->times[best]))
            best = other;
    return best;
}

static double squared_log(double ratio) {
    return log(ratio) * log(ratio);
}

static double misfit(const struct tuning *tuning, const struct tutti_topology *topology, double weight_of_picks) {
    double sum = 0;
    for (const struct tuning_case *measured = tuning->cases; measured < tuning->cases + tuning->case_count;
         measured++) {
        double errors = 0, count = 0;
        for (enum tutti_algorithm algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++) {
            if (measured->times[algorithm] <= 0)
                continue;
            errors += squared_log(tutti_plan_cost(&measured->call, topology, algorithm) / measured->times[algorithm]);
            count++;
        }
        enum tutti_algorithm pick = tutti_plan_choose(&measured->call, topology, &tuning->comm->host->plans.policy);
        sum += errors / count +
               weight_of_picks * squared_log(measured->times[pick] / measured->times[fastest_algorithm(measured)]);
    }
    return sum;
}

/* Scales one figure at a time, up and down, in ever finer steps. */
static void search(const struct tuning *tuning, struct tutti_topology *topology, double weight_of_picks) {
    static const double factors[] = {8, 4, 2, 1.4, 1.15, 1.05};
    static const double smallest[] = {1e-3, 1e-3, 1e-6}, largest[] = {1e6, 1e6, 1};
    struct tutti_link_figures *shared = &topology->shared_memory, *network = &topology->network;
    double *figures[] = {&shared->round,  &shared->message,  &shared->byte,
                         &network->round, &network->message, &network->byte};
    double least = misfit(tuning, topology, weight_of_picks);
    for (size_t step = 0; step < TUTTI_LENGTH(factors);) {
        bool improved = false;
        for (size_t move = 0; move < 2 * TUTTI_LENGTH(figures); move++) {
            double *figure = figures[move / 2], before = *figure;
            *figure = fmin(fmax(move % 2 ? before * factors[step] : before / factors[step], smallest[move / 2 % 3]),
                           largest[move / 2 % 3]);
            double now = misfit(tuning, topology, weight_of_picks);
            if (now < least - 1e-3) {
                least = now;
                improved = true;
            } else {
                *figure = before;
            }
        }
        step += !improved;
    }
}

void fit_links(const struct tuning *tuning, struct tutti_topology *topology) {
    search(tuning, topology, 0);
    search(tuning, topology, WEIGHT_OF_PICKS);
}
