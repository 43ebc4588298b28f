#include "tools/tutti/perf_report.h"

#include "core/util/log.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <string.h>

#define FOR_EACH_OUTPUT(output, report)                                                                                \
    for (struct output * (output) = (report)->outputs; (output) < (report)->outputs + (report)->output_count;          \
         (output)++)

static ncclResult_t add_output(struct report *report, const struct report_format *format, const char *path) {
    FILE *file = path ? fopen(path, "we") : stdout;
    if (!file)
        return TUTTI_FAIL(ncclSystemError, "cannot write %s: %s", path, strerror(errno));
    report->outputs[report->output_count++] = (struct output){format, file, path, 0};
    format->begin(report, file);
    return ncclSuccess;
}

ncclResult_t begin_report(struct report *report) {
    const struct perf_options *options = report->options;
    const struct report_format *chosen = options->output_format == CSV_OUTPUT ? &csv_format : &json_format;
    const struct report_format *printed = options->output_format != PERF_UNSET && !options->output_file ? chosen
                                          : options->json                                               ? &json_format
                                                                                                        : &table_format;
    ncclResult_t result = add_output(report, printed, NULL);
    if (!result && options->json_file)
        result = add_output(report, &json_format, options->json_file);
    return result || !options->output_file ? result : add_output(report, chosen, options->output_file);
}

static void count_in(struct report *report, const struct measurement *measurement) {
    if (!measurement->made)
        return;
    report->wrong += measurement->wrong;
    report->mean_bus_bandwidth += (measurement->bus_bandwidth - report->mean_bus_bandwidth) / ++report->measurements;
}

void report_row(struct report *report, const struct row *row) {
    count_in(report, &row->out_of_place);
    count_in(report, &row->in_place);
    FOR_EACH_OUTPUT (output, report) {
        output->format->add_row(report, row, output->file);
        if (output->path && fflush(output->file) != 0)
            output->error = errno;
    }
    flush_output();
    report->last_collective = row->collective;
}

bool end_report(struct report *report, const char *error) {
    bool is_stored = true;
    FOR_EACH_OUTPUT (output, report) {
        output->format->end(report, error, output->file);
        if (output->path && fclose(output->file) != 0)
            output->error = errno;
        if (output->error)
            complain("cannot write %s: %s", output->path, strerror(output->error));
        is_stored &= !output->error;
    }
    flush_output();
    return is_stored;
}
