#include "base/arguments.h"

#include "base/log.h"

typedef struct {
    const tw_syntax *syntax;
    void *settings;
    int first_argument;
} parser;

static error_t on_key(int key, char *text, struct argp_state *state)
{
    parser *self = state->input;

    if (key == ARGP_KEY_INIT) {
        state->err_stream = NULL; /* or argp would follow getopt's line with another */
        return 0;
    }
    if (key == ARGP_KEY_ARG && !self->syntax->arguments) {
        tw_log(TW_LOG_ERROR, "unexpected argument '%s'", text);
        return EINVAL;
    }
    if (key == ARGP_KEY_ARG) {
        self->first_argument = state->next - 1;
        state->next = state->argc;
        return 0;
    }
    for (const struct argp_option *option = self->syntax->options; option->name || option->doc;
         option++) {
        tw_error err;
        if (option->key != key)
            continue;
        if (self->syntax->read_flag(self->settings, key, text, &err) == TW_OK)
            return 0;
        tw_log(TW_LOG_ERROR, "--%s: %s", option->name, err.message);
        return EINVAL;
    }
    return ARGP_ERR_UNKNOWN;
}

int tw_arguments_parse(const tw_syntax *syntax, int argc, char **argv, void *settings)
{
    const struct argp argp = {.options = syntax->options,
                              .parser = on_key,
                              .args_doc = syntax->arguments,
                              .doc = syntax->help};
    parser self = {syntax, settings, argc};
    return argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, &self) ? -1 : self.first_argument;
}
