/* GCC's limits.h defines everything itself, but insists on including a C library's as well. This stands in. */
