/* Code that a program makes while it runs, in each kind of memory that JITs use. */
#include "children.h"
#include "faults.h"
#include <pthread.h>
#include <stdint.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, RX = PROT_READ | PROT_EXEC, RWX = RW | PROT_EXEC };

static char *map(int pages, int rights, int flags, int file)
{
    return mmap(0, pages * PAGE, rights, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
}

static __attribute__((noipa)) long run(char *code, void *argument)
{
    return ((long (*)(void *))code)(argument);
}

/* Writes `mov eax, value; ret`. */
static char *emit(char *code, int value)
{
    code[0] = 0xb8, memcpy(code + 1, &value, 4), code[5] = 0xc3;
    return code;
}

#define EMIT(code, bytes) ((char *)memcpy(code, bytes, sizeof bytes - 1))
/* `mov byte [rdi + 4], 7; mov eax, 1; ret`: given its own address, it changes its second instruction. */
#define CHANGES_ITSELF "\xc6\x47\x04\x07\xb8\x01\0\0\0\xc3"

static void show_mapping(char *start)
{
    char line[256], rights[8];
    unsigned long from, to;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &from, &to, rights) == 3 && from == (uintptr_t)start)
            printf("%lu pages, %s\n", (to - from) / PAGE, rights);
    fclose(maps);
}

static void private_memory(void)
{
    char *code = map(6, PROT_NONE, MAP_PRIVATE, -1) + PAGE;
    SHOW(mprotect(code, 4 * PAGE, RWX));
    SHOW(run(emit(code, 1), 0));
    SHOW(run(emit(code, 2), 0));
    SHOW(run(emit(code + 3 * PAGE - 2, 3), 0));
    code[3 * PAGE] = 1;
    SHOW(run(code + 3 * PAGE - 2, 0));
    show_mapping(code);

    int ends[2];
    char bytes[6];
    pipe(ends);
    write(ends[1], emit(bytes, 4), sizeof bytes);
    SHOW(read(ends[0], code + 3 * PAGE - 2, sizeof bytes));
    SHOW(run(code + 3 * PAGE - 2, 0));
    SHOW(status_of(CHILD(int before = run(code, 0); _exit(before * 10 + run(emit(code, 5), 0))), 0) >> 8);
    SHOW(run(code, 0));

    for (char *at = code + 2 * PAGE - 10; at <= code + 2 * PAGE; at++)
        SHOW(run(EMIT(at, CHANGES_ITSELF), at + 1));
    /* `mov ecx, 5000; mov al, 9; rep stosb; movzx eax, byte [rdi - 1]; ret`, over the rest of its page and the next. */
    SHOW(run(EMIT(code + PAGE, "\xb9\x88\x13\0\0\xb0\x09\xf3\xaa\x0f\xb6\x47\xff\xc3"), code + PAGE + 64));

    SHOW(mprotect(code, PAGE, RX) + run(code, 0));
    SHOW(FAULT(*(volatile char *)code = 0));
    SHOW(mprotect(code, PAGE, RWX) + run(emit(code, 6), 0));
    SHOW(mprotect(code, PAGE, RW) + FAULT(run(code, 0)));
    SHOW(mprotect(code, PAGE, RWX) + run(code, 0));
    char *moved = mremap(code, 4 * PAGE, 64 * PAGE, MREMAP_MAYMOVE);
    SHOW(run(moved, 0) * 10 + run(emit(moved + 60 * PAGE, 7), 0));
    SHOW(madvise(moved, PAGE, MADV_DONTNEED) + *moved + run(emit(moved, 8), 0));

    /* An instruction whose end may not be run. */
    emit(moved + PAGE - 2, 9);
    SHOW(mprotect(moved + PAGE, PAGE, RW) + FAULT(run(moved + PAGE - 2, 0)));
    SHOW((char *)fault_address - moved);
}

static void private_file(void)
{
    char bytes[6];
    int file = open("code", O_RDWR | O_CREAT, 0700);
    write(file, emit(bytes, 1), sizeof bytes);
    char *code = map(1, RWX, MAP_PRIVATE, file);
    SHOW(run(code, 0));
    SHOW(run(EMIT(code, CHANGES_ITSELF), code + 1));
    SHOW(run(map(1, RWX, MAP_PRIVATE, file), 0));
}

/* As .NET does. */
static void two_views(void)
{
    int file = memfd_create("code", 0);
    ftruncate(file, 64 * PAGE);
    char *code = map(64, PROT_NONE, MAP_SHARED, file), *view = map(64, RW, MAP_SHARED, file);
    SHOW(mprotect(code, 32 * PAGE, RX));
    emit(view, 0);
    long sum = 0;
    for (int round = 0; round < 20; round++)
        sum += (++*(volatile char *)(view + 1), run(code, 0));
    SHOW(sum);
    SHOW(run((emit(view + PAGE - 2, 2), code + PAGE - 2), 0));
    SHOW(run((EMIT(view, CHANGES_ITSELF), code), view + 1));
    /* `lea rsi, [rip - 7]; mov ecx, 16; rep movsb; ret` copies itself, from one view to the other. */
    run((EMIT(view, "\x48\x8d\x35\xf9\xff\xff\xff\xb9\x10\0\0\0\xf3\xa4\xc3"), code), view + 100);
    SHOW(memcmp(code, code + 100, 16));
    SHOW(status_of(CHILD(emit(view, 3)), 0) + run(code, 0));
    SHOW(pwrite(file, "\4", 1, 1) + run(code, 0));
    SHOW(FAULT(*(volatile char *)code = 0));
    show_mapping(code);
}

static void shared(char *code)
{
    SHOW(run(emit(code, 1), 0));
    SHOW(status_of(CHILD(_exit(run(emit(code, 2), 0))), 0) >> 8);
    SHOW(run(code, 0));
    SHOW(run(EMIT(code, CHANGES_ITSELF), code + 1));
}

static void *spin(void *code)
{
    /* `mov eax, 0; test eax, eax; jz` back; `ret`. Another thread changes the constant. */
    return (void *)run(code, 0);
}

static void threads(void)
{
    pthread_t thread;
    void *result;
    char *code = EMIT(map(1, RWX, MAP_PRIVATE, -1), "\xb8\0\0\0\0\x85\xc0\x74\xf7\xc3");
    pthread_create(&thread, NULL, spin, code);
    usleep(10000);
    *(volatile char *)(code + 1) = 5;
    SHOW(pthread_join(thread, &result) + (long)result);
}

int main(void)
{
    catch_faults();
    private_memory();
    private_file();
    two_views();
    shared(map(1, RWX, MAP_SHARED, -1));
    char *later = map(1, RW, MAP_SHARED, -1);
    SHOW(mprotect(later, PAGE, RWX));
    shared(later);
    int segment = shmget(IPC_PRIVATE, PAGE, 0700);
    char *attached = shmat(segment, 0, SHM_EXEC);
    shmctl(segment, IPC_RMID, 0);
    shared(attached);
    threads();
}
