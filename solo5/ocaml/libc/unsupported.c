/*
 * What OCaml's runtime refers to, and a guest can't do. Each fails with ENOSYS, which OCaml raises as Sys_error.
 * Any other function that needs a kernel is missing, so a program that uses it doesn't link.
 */
#include "shim.h"

/* The arguments are never read, so they needn't be declared. */
#define RETURNING(type, failure, name)                                                                                 \
    type name(void)                                                                                                    \
    {                                                                                                                  \
        errno = ENOSYS;                                                                                                \
        return (type)failure;                                                                                          \
    }
#define MINUS_ONE(name) RETURNING(long, -1, name)
#define NULL_POINTER(name) RETURNING(void *, NULL, name)

/* Files */
MINUS_ONE(chdir)
MINUS_ONE(closedir)
MINUS_ONE(ioctl)
MINUS_ONE(mkdir)
MINUS_ONE(readlink)
MINUS_ONE(rename)
MINUS_ONE(rmdir)
MINUS_ONE(stat64)
MINUS_ONE(unlink)
NULL_POINTER(getcwd)
NULL_POINTER(opendir)
NULL_POINTER(readdir64)
NULL_POINTER(__map_file) /* musl looks for a locale's file with it. */

/* Processes and signals */
MINUS_ONE(fork)
MINUS_ONE(kill)
MINUS_ONE(sigaction)
MINUS_ONE(sigaltstack)
MINUS_ONE(sigprocmask)
MINUS_ONE(sysconf)
MINUS_ONE(system)
MINUS_ONE(waitpid)

/* Mappings */
MINUS_ONE(mmap64)
MINUS_ONE(munmap)
MINUS_ONE(shmat)
MINUS_ONE(__munmap)
