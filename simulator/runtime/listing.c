/* Being the runtime that a program finds when it looks for the one already loaded.
 *
 * Wheels open their own copies of NVIDIA's runtime by path, so those are mapped beside this one,
 * though no symbol binds to them. A program that takes the first libcudart in /proc/self/maps would
 * get one of them. That file is sorted by address, so a page of this library goes below them all.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define BELOW_ANY_PROGRAM ((void *)0x100000)

__attribute__((constructor)) static void list_first(void) {
    Dl_info self;
    int file = dladdr(list_first, &self) ? open(self.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return;
    mmap(BELOW_ANY_PROGRAM, 1, PROT_NONE, MAP_PRIVATE, file, 0);
    close(file);
}
