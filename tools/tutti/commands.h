/* The subcommands. Each gets the arguments from its own name on, and returns the exit status. */
#ifndef TUTTI_COMMAND_COMMANDS_H
#define TUTTI_COMMAND_COMMANDS_H

int run_command(int argc, char **argv);
int exec_command(int argc, char **argv);
int status_command(int argc, char **argv);
int perf_command(int argc, char **argv);
int stress_command(int argc, char **argv);
int bcast_command(int argc, char **argv);
int tune_command(int argc, char **argv);
int plan_command(int argc, char **argv);
int info_command(int argc, char **argv);
int check_net_command(int argc, char **argv);

#endif
