/* base/arguments.h: how the programs read their flags. Not for the library: it prints and exits. */
#pragma once
#include <argp.h>

#include "base/error.h"

enum { TW_EXIT_OK, TW_EXIT_FAILED, TW_EXIT_USAGE };

typedef struct {
    const struct argp_option *options; /* keys are above 255, unless a flag has a short form */
    const char *arguments;             /* for the usage line; NULL if it takes none */
    const char *help;
    tw_status (*read_flag)(void *settings, int key, const char *text, tw_error *err);
} tw_syntax;

/* Reads flags up to the first argument, and returns that one's index (`argc` if there is none).
 * After a mistake, prints one line and returns -1. Exits after --help. */
int tw_arguments_parse(const tw_syntax *syntax, int argc, char **argv, void *settings);
