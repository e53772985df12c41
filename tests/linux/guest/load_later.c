/* Runs a library's `main` after dlopen, and again after each other way to have its code mapped anew. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>

#include "../check.h"

static char *code;
static size_t size;

static int find_code(struct dl_phdr_info *library, size_t room, void *path)
{
    (void)room;
    for (const Elf64_Phdr *it = library->dlpi_phdr; it < library->dlpi_phdr + library->dlpi_phnum; it++) {
        if (strcmp(library->dlpi_name, path) == 0 && it->p_type == PT_LOAD && it->p_flags & PF_X)
            code = (char *)library->dlpi_addr + it->p_vaddr, size = it->p_memsz;
    }
    return 0;
}

int main(int count, char **words)
{
    void *library = dlopen(words[count - 1], RTLD_LAZY);
    if (!library)
        return puts("refused"), 1;
    int (*run)(void) = (int (*)(void))dlsym(library, "main");
    dl_iterate_phdr(find_code, words[count - 1]);
    run();
    SHOW(mprotect(code, size, PROT_READ | PROT_WRITE));
    SHOW(mprotect(code, size, PROT_READ | PROT_EXEC));
    run();
    SHOW(madvise(code, size, MADV_DONTNEED));
    run();
}
