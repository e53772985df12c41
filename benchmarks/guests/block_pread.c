/* As much of solo5.h as block.c needs, on Linux: one pread for each request. The arguments are FILE and one line. */
#include <fcntl.h>
#include <solo5.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int file;

int main(int count, char **words)
{
    if (count != 3 || (file = open(words[1], O_RDONLY)) < 0)
        return 1;
    return solo5_app_main(&(struct solo5_start_info){.cmdline = words[2]});
}

solo5_result_t solo5_block_acquire(const char *name, solo5_handle_t *handle, struct solo5_block_info *info)
{
    (void)name;
    *handle = file;
    *info = (struct solo5_block_info){.capacity = lseek(file, 0, SEEK_END), .block_size = 512};
    return SOLO5_R_OK;
}

solo5_result_t solo5_block_read(solo5_handle_t handle, solo5_off_t offset, uint8_t *buf, size_t size)
{
    return pread(handle, buf, size, offset) == (ssize_t)size ? SOLO5_R_OK : SOLO5_R_EUNSPEC;
}

solo5_time_t solo5_clock_monotonic(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* block.c only takes a seed from it. */
solo5_time_t solo5_clock_wall(void)
{
    return solo5_clock_monotonic();
}

void solo5_yield(solo5_time_t deadline, solo5_handle_set_t *ready_set)
{
    (void)deadline, (void)ready_set;
    pause();
}

void solo5_console_write(const char *buf, size_t size)
{
    fwrite(buf, 1, size, stdout);
}

void solo5_exit(int status)
{
    exit(status);
}

void solo5_abort(void)
{
    abort();
}
