// Error messages. The shim reports and returns; it never exits the program.
#include <stdarg.h>
#include <stdio.h>

#include "base.h"

static _Thread_local char last_error[768];

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return false;
}

const char *rayquota_error(void) { return last_error; }

void say(const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "rayquota: %s\n", line);
}

struct text size_text(uint64_t bytes) {
    struct text text;
    bool large = bytes >= 1024 * MIB;
    snprintf(text.chars, sizeof text.chars, "%.2f %s", (double)bytes / (large ? 1024 * MIB : MIB),
             large ? "GiB" : "MiB");
    return text;
}

// A name is the user's text: keep control characters, UTF-8's C1 included, off the terminal.
struct text name_text(const char *name) {
    struct text text = {0};
    const unsigned char *in = (const unsigned char *)name;
    for (size_t out = 0; *in && out < sizeof text.chars - 1; in++) {
        bool c1 = in[0] == 0xc2 && in[1] >= 0x80 && in[1] < 0xa0;
        text.chars[out++] = c1 || *in < ' ' || *in == 0x7f ? '?' : (char)*in;
        in += c1;
    }
    return text;
}
