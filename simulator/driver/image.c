#include "image.h"

#include <elf.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static const uint32_t FAT_BINARY_MAGIC = 0xba55ed50, WRAPPER_MAGIC = 0x466243b1;

/* The size of an array declared as in ".align 4 .b8 name[4096];", or 0. */
static size_t declared_bytes(const char *text) {
    char line[256];
    snprintf(line, sizeof line, "%.*s", (int)strcspn(text, ";\n"), text);
    const char *type = strrchr(line, '.');
    size_t bits, count;
    return type && sscanf(type, ".%*[bsuf]%zu %*[^[][%zu]", &bits, &count) == 2 ? bits / 8 * count
                                                                                : 0;
}

static struct image measure_ptx(const char *text) {
    struct image image = {.bytes = strlen(text)};
    for (const char *at = text; (at = strstr(at, ".global ")); at++)
        image.bytes += declared_bytes(at);
    for (const char *at = text; (at = strstr(at, ".local ")); at++)
        image.stack_bytes = MAX(image.stack_bytes, declared_bytes(at));
    return image;
}

struct image image_measure(const void *code) {
    if (strncmp(code, ELFMAG, SELFMAG) == 0) {
        Elf64_Ehdr header;
        memcpy(&header, code, sizeof header);
        return (struct image){.bytes = header.e_shoff + header.e_shnum * header.e_shentsize};
    }
    if (strncmp(code, (const char *)&FAT_BINARY_MAGIC, 4) == 0) {
        uint64_t header[2];
        memcpy(header, code, sizeof header);
        return (struct image){.bytes = header[1]};
    }
    /* The runtime's wrapper around kernels built into the program, which the context's cost covers.
     */
    if (strncmp(code, (const char *)&WRAPPER_MAGIC, 4) == 0) return (struct image){0};
    return measure_ptx(code);
}
