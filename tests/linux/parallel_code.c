/* One thread runs code while another runs it too, or changes it. */
#include "parallel.h"

#include "faults.h"
#include <sys/syscall.h>

#define ALL_RIGHTS (READ_WRITE | PROT_EXEC)

/* Sites as the C library has them, whose `cmp` a guest moves when they get hot. Each is 32 bytes long. */
#define SITES 512
asm(".text; .p2align 12; sites: .rept 512; .p2align 5; .fill 16, 1, 0x90; mov %edi, %eax; syscall; cmp $-4096, %rax;"
    "ret; .endr");
extern char sites[];
static pid_t own_id;
static atomic_int site;

static void call_at_site(void)
{
    wrong += ((long (*)(int))(sites + site % SITES * 32))(SYS_getpid) != own_id;
}

static void *call_at_each_site(void *unused)
{
    for (; site < SITES; site++)
        for (int i = 0; i < 50; i++)
            call_at_site();
    return unused;
}

static long heat_sites(void)
{
    own_id = getpid();
    /* So that the host takes the cores from the threads now and then. */
    pid_t load[] = {CHILD(for (;;) usleep(50)), CHILD(for (;;) usleep(70))};
    site = SITES;
    pthread_t rival = start_rival(call_at_site);
    site = 0;
    call_at_each_site(0);
    end_rival(rival);
    for (int i = 0; i < 2; i++) {
        kill(load[i], SIGKILL);
        status_of(load[i], 0);
    }
    return wrong;
}

static unsigned char *code;

/* With the bytes of `wrpkru` in its page, a guest that has keys runs it from a translation. */
static void generate(const char *bytes, size_t size, int has_key_bytes, int sharing)
{
    code = mmap(0, PAGE, ALL_RIGHTS, sharing | MAP_ANONYMOUS, -1, 0);
    memcpy(code, bytes, size);
    for (int i = 0; i < 3 * has_key_bytes; i++)
        ((volatile unsigned char *)code)[PAGE / 2 + i] = "\x0e\x00\xee"[i] + 1;
}
#define GENERATE(bytes, ...) generate(bytes, sizeof bytes - 1, __VA_ARGS__)

/* mov ecx, 10000; 1: mov eax, [rip]; cmp rsi, rdi; jne 2f; dec ecx; jnz 1b; 2: mov eax, ecx; ret */
#define KEEP_REGISTERS "\xb9\x10\x27\0\0\x8b\x05\0\0\0\0\x48\x39\xfe\x75\x04\xff\xc9\x75\xf1\x89\xc8\xc3"

static void keep_registers(void)
{
    wrong += ((int (*)(pthread_t, pthread_t))code)(pthread_self(), pthread_self()) != 0;
}

/*
 * 1: mov edx, [rdi]; test edx, edx; js 2f; nop; mov eax, VERSION; cmp eax, edx; jae 1b; ret; 2: xor eax, eax; ret
 * It returns VERSION if that is older than the one that it has been told of.
 */
#define FOLLOW_VERSION "\x8b\x17\x85\xd2\x78\x0b\x90\xb8\1\0\0\0\x39\xd0\x73\xf0\xc3\x31\xc0\xc3"
static atomic_int version;

static void follow_version(void)
{
    wrong += ((int (*)(atomic_int *))code)(&version) != 0;
}

static long change_versions(void)
{
    wrong = version = 0;
    pthread_t rival = start_rival(follow_version);
    for (int next = 2; next < 100; next++) {
        /* The pause lets the other thread get back into the code, and the calls are barriers for it. */
        compute(1);
        *(atomic_int *)(code + 8) = next;
        mprotect(code, PAGE, PROT_READ | PROT_EXEC);
        mprotect(code, PAGE, ALL_RIGHTS);
        version = next;
    }
    version = -1;
    end_rival(rival);
    return wrong;
}

/* 1: inc qword ptr [rdi]; jmp 1b */
#define COUNT "\x48\xff\x07\xeb\xfb"
static atomic_long count;

static void count_until_fault(void)
{
    FAULT(((void (*)(atomic_long *))code)(&count));
}

static long forbid_running(void)
{
    wrong = 0;
    pthread_t rival = start_rival(count_until_fault);
    for (int i = 0; i < 30; i++) {
        mprotect(code, PAGE, PROT_READ | PROT_EXEC);
        compute(1);
        mprotect(code, PAGE, PROT_READ);
        long before = count;
        compute(1);
        wrong += count != before;
    }
    end_rival(rival);
    return wrong;
}

/* mov eax, 7; ret */
#define SEVEN "\xb8\7\0\0\0\xc3"
static long stores;

static void run_seven(void)
{
    wrong += ((int (*)(void))code)() != 7;
}

static void store_beside(void)
{
    wrong += ((atomic_long *)code)[64]++ != stores++;
}

/* The other thread's store comes while this one gets a copy of the shared page to run. */
static void run_and_store(void)
{
    atomic_long *words = (atomic_long *)code;
    long value = ask_for_store(words + 65, 100000);
    run_seven();
    wait_for_store();
    words[64]++;
    wrong += words[65] != value;
}

int main(void)
{
    SHOW(heat_sites());
    catch_faults();
    for (int has_key_bytes = 0; has_key_bytes < 2; has_key_bytes++) {
        GENERATE(KEEP_REGISTERS, has_key_bytes, MAP_PRIVATE);
        SHOW(race(keep_registers, keep_registers));
        GENERATE(FOLLOW_VERSION, has_key_bytes, MAP_PRIVATE);
        SHOW(change_versions());
        GENERATE(COUNT, has_key_bytes, MAP_PRIVATE);
        SHOW(forbid_running());
        for (int is_shared = 0; is_shared < 2; is_shared++) {
            GENERATE(SEVEN, has_key_bytes, is_shared ? MAP_SHARED : MAP_PRIVATE);
            stores = 0;
            SHOW(race(store_beside, run_seven));
        }
        SHOW(race(run_and_store, store_when_asked));
    }
}
