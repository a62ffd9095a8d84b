#pragma once

/* Defines a call that succeeds and does nothing. It must take no memory and have no output. The
 * file can't include the call's header, which declares other parameters. */
#define IGNORE(name) \
    __attribute__((visibility("default"))) int name(void) { return 0; }
