/* The report of `tutti perf` as JSON, with a result on each line. */
#include "tools/tutti/escape.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_library.h"
#include "tools/tutti/perf_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <tutti.h>

static void print_given_settings(const struct tutti_settings *settings) {
    const char *separator = "";
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        const struct tutti_assignment *given = tutti_settings_find(settings, setting->name);
        if (!given)
            continue;
        printf("%s\"%s\": ", separator, setting->name);
        print_json_string(setting->kind == TUTTI_SECRET ? HIDDEN_VALUE : given->value);
        separator = ", ";
    }
}

static void begin(const struct report *report) {
    const struct perf_options *options = report->options;
    printf("{\n  \"version\": \"" TUTTI_VERSION "\",\n  \"library\": \"%s\",\n", library.name);
    printf("  \"nranks\": %d,\n  \"hosts\": [", report->nranks);
    for (int rank = 0; rank < report->nranks; rank++) {
        fputs(rank ? ", " : "", stdout);
        print_json_string(report->hosts[rank].text);
    }
    fputs("],\n  \"settings\": {", stdout);
    print_given_settings(report->settings);
    fputs("},\n  \"gpu\": ", stdout);
    if (report->gpu) {
        fputs("{\"target\": ", stdout);
        print_json_string(report->gpu);
        printf(", \"copy_gb_s\": %g}", report->copy_bandwidth);
    } else {
        fputs("null", stdout);
    }
    printf(",\n  \"mapped\": %s,\n  \"warmups\": %d,\n  \"iterations\": %d,\n  \"checks\": %d,\n  \"results\": [",
           options->mapped ? "true" : "false", options->warmups, options->iterations, options->checks);
}

static void print_wrong(const struct report *report, uint64_t wrong) {
    if (report->options->checks)
        printf("\"wrong\": %" PRIu64, wrong);
    else
        fputs("\"wrong\": null", stdout);
}

static void print_measurement(const struct report *report, const char *name, const struct measurement *measurement) {
    printf(", \"%s\": ", name);
    if (!measurement->made) {
        fputs("null", stdout);
        return;
    }
    printf("{\"time_us\": %g, \"algbw_gb_s\": %g, \"busbw_gb_s\": %g, ", measurement->microseconds,
           measurement->algorithm_bandwidth, measurement->bus_bandwidth);
    print_wrong(report, measurement->wrong);
    putchar('}');
}

static void add_row(const struct report *report, const struct row *row) {
    printf("%s\n    {\"collective\": \"%s\", \"size\": %zu, \"count\": %zu, \"type\": \"%s\", \"redop\": \"%s\", "
           "\"root\": %d",
           report->last_collective ? "," : "", row->collective, row->bytes, row->count, row->type, row->op, row->root);
    print_measurement(report, "out_of_place", &row->out_of_place);
    print_measurement(report, "in_place", &row->in_place);
    putchar('}');
}

static void end(const struct report *report, const char *error) {
    fputs("\n  ],\n  ", stdout);
    print_wrong(report, report->wrong);
    printf(",\n  \"avg_busbw_gb_s\": %g,\n  \"error\": ", report->mean_bus_bandwidth);
    if (error)
        print_json_string(error);
    else
        fputs("null", stdout);
    puts("\n}");
}

const struct report_format json_format = {begin, add_row, end};
