/* The report of `tutti perf` as JSON, with a result on each line. */
#include "core/util/json.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_library.h"
#include "tools/tutti/perf_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>
#include <tutti.h>

static void print_given_settings(const struct tutti_settings *settings, FILE *file) {
    const char *separator = "";
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        const struct tutti_assignment *given = tutti_settings_find(settings, setting->name);
        if (!given)
            continue;
        fprintf(file, "%s\"%s\": ", separator, setting->name);
        tutti_json_write_text(file, setting->kind == TUTTI_SECRET ? HIDDEN_VALUE : given->value);
        separator = ", ";
    }
}

static void begin(const struct report *report, FILE *file) {
    const struct perf_options *options = report->options;
    fprintf(file, "{\n  \"version\": \"" TUTTI_VERSION "\",\n  \"library\": \"%s\",\n", library.name);
    fprintf(file, "  \"nranks\": %d,\n  \"group_ranks\": %d,\n  \"hosts\": [", report->nranks, report->group_ranks);
    for (int rank = 0; rank < report->nranks; rank++) {
        fputs(rank ? ", " : "", file);
        tutti_json_write_text(file, host_of(report, rank));
    }
    fputs("],\n  \"settings\": {", file);
    print_given_settings(report->settings, file);
    fputs("},\n  \"gpu\": ", file);
    if (report->gpu) {
        fputs("{\"target\": ", file);
        tutti_json_write_text(file, report->gpu);
        fprintf(file, ", \"copy_gb_s\": %g}", report->copy_bandwidth);
    } else {
        fputs("null", file);
    }
    fprintf(file,
            ",\n  \"mapped\": %s,\n  \"warmups\": %d,\n  \"iterations\": %d,\n  \"checks\": %d,\n  \"results\": [",
            options->mapped ? "true" : "false", options->warmups, options->iterations, options->checks);
}

static void print_wrong(const struct report *report, uint64_t wrong, FILE *file) {
    if (report->options->checks)
        fprintf(file, "\"wrong\": %" PRIu64, wrong);
    else
        fputs("\"wrong\": null", file);
}

static void print_measurement(const struct report *report, const char *name, const struct measurement *measurement,
                              FILE *file) {
    fprintf(file, ", \"%s\": ", name);
    if (!measurement->made) {
        fputs("null", file);
        return;
    }
    fprintf(file, "{\"time_us\": %g, \"algbw_gb_s\": %g, \"busbw_gb_s\": %g, ", measurement->microseconds,
            measurement->algorithm_bandwidth, measurement->bus_bandwidth);
    print_wrong(report, measurement->wrong, file);
    const struct spread *spread = &measurement->spread;
    if (report->options->times_iterations)
        fprintf(file, ", \"min_us\": %g, \"max_us\": %g, \"p99_us\": %g, \"cv_percent\": %g", spread->shortest,
                spread->longest, spread->percentile_99, spread->variation);
    fputc('}', file);
}

static void add_row(const struct report *report, const struct row *row, FILE *file) {
    fprintf(file,
            "%s\n    {\"collective\": \"%s\", \"size\": %zu, \"count\": %zu, \"type\": \"%s\", \"redop\": \"%s\", "
            "\"root\": %d",
            report->last_collective ? "," : "", row->collective, row->bytes, row->count, row->type, row->op, row->root);
    print_measurement(report, "out_of_place", &row->out_of_place, file);
    print_measurement(report, "in_place", &row->in_place, file);
    if (row->algorithm.name) {
        fputs(", \"algorithm\": ", file);
        tutti_json_write_text(file, row->algorithm.name);
        fputs(", \"protocol\": ", file);
        tutti_json_write_text(file, row->algorithm.protocol);
        fprintf(file, ", \"channels\": %d", row->algorithm.channels);
    }
    if (report->options->reports_timestamps)
        fprintf(file, ", \"unix_time\": %jd", (intmax_t)time(NULL));
    fputc('}', file);
}

static void end(const struct report *report, const char *error, FILE *file) {
    fputs("\n  ],\n  ", file);
    print_wrong(report, report->wrong, file);
    if (report->options->reports_memory && !error)
        fprintf(file, ",\n  \"peak_host_bytes\": %" PRIu64 ",\n  \"gpu_bytes\": %" PRIu64, report->peak_host_bytes,
                report->gpu_bytes);
    fprintf(file, ",\n  \"avg_busbw_gb_s\": %g,\n  \"error\": ", report->mean_bus_bandwidth);
    if (error)
        tutti_json_write_text(file, error);
    else
        fputs("null", file);
    fputs("\n}\n", file);
}

const struct report_format json_format = {begin, add_row, end};
