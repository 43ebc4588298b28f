/* `tutti check-net`: its options and its reports. */
#include "tools/tutti/arguments.h"
#include "tools/tutti/check_trial.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/escape.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RULES = 32, DEFAULT_TIMEOUT = 30 };

static const char help[] =
    "Usage: tutti check-net PLUGIN [OPTION...]\n"
    "\n"
    "Holds a network plugin to the rules of NCCL's ABI, between two processes on this host, and\n"
    "times it. PLUGIN is a path, or a name as in NCCL_NET_PLUGIN.\n"
    "\n"
    "  -r, --rule NAME       try only this rule; may be given again\n"
    "  -d, --device N        the device (the first)\n"
    "      --sender-device N the sender's, if it is another\n"
    "      --abi N           the newest ABI version to look for (TUTTI_NET_ABI)\n"
    "  -t, --timeout SECONDS for each rule (30)\n"
    "      --junit FILE      also write JUnit XML\n"
    "  -h, --help            show this text\n"
    "\n"
    "The exit status is 1 if a rule fails. The rules:\n";

struct request {
    struct check_options options;
    const char *junit;
    int abi;
    unsigned chosen; /* a bit per rule; 0 for all */
};

static int print_help(void) {
    puts(help);
    for (const struct rule *rule = rules; rule->name; rule++)
        printf("  %-24s%s\n", rule->name, rule->demand);
    return EXIT_SUCCESS;
}

static bool choose_rule(const char *name, unsigned *chosen) {
    for (int i = 0; rules[i].name; i++) {
        if (strcmp(rules[i].name, name) == 0) {
            *chosen |= 1u << i;
            return true;
        }
    }
    return !usage_error("there is no rule \"%s\"", name);
}

static bool name_plugin(const char *word, struct check_options *options) {
    if (options->plugin)
        return !usage_error("unexpected \"%s\"", word);
    options->plugin = word;
    return true;
}

static int count_verdicts(const struct finding *findings, int count, unsigned verdict) {
    int found = 0;
    for (int i = 0; i < count; i++)
        found += findings[i].verdict == verdict;
    return found;
}

static void print_finding(const struct finding *finding) {
    static const char *const words[] = {[PASSED] = "ok", [FAILED] = "FAIL", [SKIPPED] = "skip"};
    if (*finding->remark)
        print_escaped_line("%-5s%-24s%s", words[finding->verdict], finding->rule->name, finding->remark);
    else
        printf("%-5s%s\n", words[finding->verdict], finding->rule->name);
    if (finding->verdict == FAILED)
        printf("     The rule: %s.\n", finding->rule->demand);
    for (const char *line = finding->output; finding->verdict == FAILED && *line; line += *line == '\n') {
        size_t length = strcspn(line, "\n");
        print_escaped_line("     | %.*s", (int)length, line);
        line += length;
    }
    flush_output();
}

static void write_element(FILE *file, const char *before, const char *text, const char *after) {
    fputs(before, file);
    write_xml_text(file, text);
    fputs(after, file);
}

static void write_junit(FILE *file, const char *plugin, const struct finding *findings, int count) {
    write_element(file, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"", plugin, "\"");
    fprintf(file, " tests=\"%d\" failures=\"%d\" errors=\"0\" skipped=\"%d\">\n", count,
            count_verdicts(findings, count, FAILED), count_verdicts(findings, count, SKIPPED));
    for (const struct finding *finding = findings; finding < findings + count; finding++) {
        fprintf(file, "  <testcase classname=\"check-net\" name=\"%s\" time=\"%.3f\">\n", finding->rule->name,
                finding->seconds);
        if (finding->verdict == FAILED) {
            write_element(file, "    <failure message=\"", finding->remark, "\">");
            write_element(file, "", finding->rule->demand, "</failure>\n");
        } else if (*finding->remark) {
            bool skipped = finding->verdict == SKIPPED;
            write_element(file, skipped ? "    <skipped message=\"" : "    <system-out>", finding->remark,
                          skipped ? "\"/>\n" : "</system-out>\n");
        }
        if (*finding->output)
            write_element(file, "    <system-err>", finding->output, "</system-err>\n");
        fputs("  </testcase>\n", file);
    }
    fputs("</testsuite>\n</testsuites>\n", file);
}

static int check(const struct request *request, FILE *junit) {
    static struct finding findings[MAX_RULES];
    int count = 0;
    for (int i = 0; rules[i].name; i++) {
        if (request->chosen && !(request->chosen >> i & 1))
            continue;
        struct finding *finding = &findings[count++];
        finding->rule = &rules[i];
        if (findings->rule == rules && findings->verdict == FAILED)
            *finding = (struct finding){&rules[i], SKIPPED, .remark = "the plugin does not start"};
        else
            try_rule(&request->options, finding);
        print_finding(finding);
    }
    int failed = count_verdicts(findings, count, FAILED);
    printf("%d passed, %d failed\n", count_verdicts(findings, count, PASSED), failed);
    if (junit)
        write_junit(junit, request->options.plugin, findings, count);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int check_with_settings(struct request *request) {
    struct tutti_settings settings;
    if (tutti_settings_load(&settings) != ncclSuccess)
        return library_error();
    request->options.settings = &settings;
    settings.net_abi = request->abi ? request->abi : settings.net_abi;
    FILE *junit = request->junit ? fopen(request->junit, "we") : NULL;
    bool written = junit || !request->junit;
    int status = written ? check(request, junit) : EXIT_FAILURE;
    if (junit)
        written = !(ferror(junit) | fclose(junit));
    if (!written)
        complain("cannot write %s: %s", request->junit, strerror(errno));
    request->options.settings = NULL;
    tutti_settings_free(&settings);
    return written ? status : EXIT_FAILURE;
}

int check_net_command(int argc, char **argv) {
    enum { OPTION_SENDER_DEVICE = OPTION_LONG_ONLY, OPTION_ABI, OPTION_JUNIT };
    static const struct option options[] = {{"rule", required_argument, NULL, 'r'},
                                            {"device", required_argument, NULL, 'd'},
                                            {"sender-device", required_argument, NULL, OPTION_SENDER_DEVICE},
                                            {"abi", required_argument, NULL, OPTION_ABI},
                                            {"timeout", required_argument, NULL, 't'},
                                            {"junit", required_argument, NULL, OPTION_JUNIT},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct request request = {.options = {.devices = {-1, -1}, .timeout = DEFAULT_TIMEOUT}};
    int *devices = request.options.devices;
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h')
            return print_help();
        if (option == OPTION_JUNIT)
            request.junit = optarg;
        else if (!(option == 'r'                    ? choose_rule(optarg, &request.chosen)
                   : option == 'd'                  ? parse_number("--device", optarg, 0, INT_MAX, &devices[0])
                   : option == OPTION_SENDER_DEVICE ? parse_number("--sender-device", optarg, 0, INT_MAX, &devices[1])
                   : option == OPTION_ABI
                       ? parse_number("--abi", optarg, TUTTI_OLDEST_ABI, TUTTI_NEWEST_ABI, &request.abi)
                   : option == 't' ? parse_number("--timeout", optarg, 1, INT_MAX, &request.options.timeout)
                                   : option == OPTION_WORD && name_plugin(optarg, &request.options)))
            return EXIT_USAGE;
    }
    while (optind < argc)
        if (!name_plugin(argv[optind++], &request.options))
            return EXIT_USAGE;
    if (!request.options.plugin || !*request.options.plugin)
        return usage_error("the plugin is missing");
    devices[1] = devices[1] < 0 ? devices[0] : devices[1];
    return check_with_settings(&request);
}
