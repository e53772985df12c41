/* Keys, in a session keyring of its own. */
#include "children.h"
#include <linux/keyctl.h>
#include <sys/syscall.h>

#define KEYCTL(operation, ...) syscall(SYS_keyctl, KEYCTL_##operation, __VA_ARGS__)
#define SESSION KEY_SPEC_SESSION_KEYRING

static long add(const char *type, const char *name, const char *payload, int keyring)
{
    return syscall(SYS_add_key, type, name, payload, payload ? strlen(payload) : 0, keyring);
}

static void print(int operation, long key)
{
    char text[100] = "";
    SHOW(syscall(SYS_keyctl, operation, key, text, sizeof text));
    puts(text);
    fflush(stdout);
}

int main(void)
{
    long session = KEYCTL(JOIN_SESSION_KEYRING, 0), key = add("user", "a", "first", SESSION);
    SHOW(KEYCTL(GET_KEYRING_ID, SESSION, 0) == session);
    SHOW(KEYCTL(GET_KEYRING_ID, KEY_SPEC_THREAD_KEYRING, 0));
    print(KEYCTL_DESCRIBE, session);
    print(KEYCTL_DESCRIBE, key);
    SHOW(add("user", "a", "second", SESSION) == key);
    print(KEYCTL_READ, key);
    SHOW(KEYCTL(UPDATE, key, "third", 5));
    status_of(CHILD(print(KEYCTL_READ, syscall(SYS_request_key, "user", "a", 0, 0))), 0);
    status_of(CHILD(KEYCTL(JOIN_SESSION_KEYRING, 0); print(KEYCTL_READ, key)), 0);
    print(KEYCTL_READ, add("logon", "b:c", "secret", SESSION));
    SHOW(add("logon", "b", "secret", SESSION));
    SHOW(add("user", "b", 0, SESSION));
    SHOW(add("keyring", "b", "x", SESSION));
    SHOW(add("nothing", "b", "x", SESSION));
    SHOW(add("user", "b", "x", key));
    SHOW(syscall(SYS_request_key, "user", "b", 0, 0));

    long inner = add("keyring", "inner", 0, SESSION);
    SHOW(KEYCTL(LINK, key, inner));
    SHOW(KEYCTL(LINK, SESSION, inner));
    SHOW(KEYCTL(UNLINK, key, SESSION));
    SHOW(KEYCTL(UNLINK, key, SESSION));
    SHOW(KEYCTL(SEARCH, SESSION, "user", "a", 0) == key);
    SHOW(KEYCTL(READ, inner, 0, 0));
    SHOW(KEYCTL(SETPERM, key, 0x40));
    SHOW(KEYCTL(SETPERM, key, 0x3b000000));
    SHOW(KEYCTL(UPDATE, key, "fourth", 6));
    SHOW(KEYCTL(REVOKE, key));
    print(KEYCTL_READ, key);
    SHOW(syscall(SYS_request_key, "user", "a", 0, 0));
    SHOW(KEYCTL(CLEAR, inner));
    SHOW(KEYCTL(READ, inner, 0, 0));
    SHOW(KEYCTL(SET_REQKEY_KEYRING, KEY_REQKEY_DEFL_SESSION_KEYRING));
    SHOW(KEYCTL(SET_REQKEY_KEYRING, KEY_REQKEY_DEFL_NO_CHANGE));

    key = add("user", "brief", "x", SESSION);
    SHOW(KEYCTL(SET_TIMEOUT, key, 1));
    while (KEYCTL(READ, key, 0, 0) == 1)
        usleep(50000);
    SHOW(KEYCTL(READ, key, 0, 0));
}
