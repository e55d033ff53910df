/* cli/command.h: the subcommands of `thinwire`. */
#pragma once
#include "base/arguments.h"

/* Each takes its full name, such as "thinwire run", as argv[0], and returns the exit status. */
int tw_command_run(int argc, char **argv);
