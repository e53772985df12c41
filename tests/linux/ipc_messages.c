/* System V's message queues. */
#include "ipc.h"

#include <sys/msg.h>

static int id;
static struct {
    long kind;
    char text[8193];
} message;

static int put(long kind, const char *text, int flags)
{
    message.kind = kind;
    return msgsnd(id, &message, strlen(strcpy(message.text, text)), flags);
}

static long get(long kind, size_t room, int flags)
{
    long length = msgrcv(id, &message, room, kind, flags);
    if (length >= 0)
        printf("%ld: %.*s\n", message.kind, (int)length, message.text);
    return length;
}

static void choosing(void)
{
    SHOW(put(0, "none", 0));
    SHOW(msgsnd(id, NULL, 1, 0));
    SHOW(put(5, "first", 0) + put(3, "second", 0) + put(2, "third", 0) + put(2, "", 0) + put(9, "last", 0));
    SHOW(msgsnd(id, &message, 1 << 30, 0));
    show_row("/proc/sysvipc/msg", id, 22, 29);
    SHOW(get(7, 99, IPC_NOWAIT));
    SHOW(get(-1, 99, IPC_NOWAIT));
    SHOW(get(1, 99, MSG_COPY | MSG_EXCEPT));
    SHOW(get(-4, 99, 0));
    SHOW(get(5, 2, MSG_EXCEPT));
    SHOW(get(5, 2, MSG_EXCEPT | MSG_NOERROR));
    SHOW(get(2, 99, 0));
    SHOW(get(0, 99, 0));
    SHOW(get(0, 99, 0));
    keep_interrupting(1);
    SHOW(get(0, 99, 0));
    keep_interrupting(0);
}

static void filling(void)
{
    struct msqid_ds status;
    SHOW(msgctl(id, IPC_STAT, &status));
    SHOW(status.msg_lspid == getpid() && status.msg_lrpid == getpid() && status.msg_stime && status.msg_rtime);
    status.msg_qbytes = 4;
    status.msg_perm.mode = 0602;
    SHOW(msgctl(id, IPC_SET, &status));
    SHOW(put(1, "abc", 0));
    SHOW(put(1, "de", IPC_NOWAIT));
    pid_t sender = CHILD(_exit(put(1, "de", 0)));
    wait_until_asleep(sender);
    SHOW(get(0, 99, 0));
    SHOW(status_of(sender, 0));
    SHOW(put(1, "", 0) + put(1, "", 0) + put(1, "", 0));
    SHOW(put(1, "", IPC_NOWAIT));
    msgctl(id, IPC_STAT, &status);
    printf("%lu messages, %lu bytes of %lu\n", status.msg_qnum, status.msg_cbytes, status.msg_qbytes);
    SHOW(get(0, 99, 0));
}

static void describing(void)
{
    struct msqid_ds status;
    struct msginfo summary;
    msgctl(0, IPC_INFO, (void *)&summary);
    SHOW(summary.msgpool + summary.msgmap + summary.msgssz + summary.msgtql + summary.msgseg);
    int highest = msgctl(0, MSG_INFO, (void *)&summary), found = 0;
    SHOW(summary.msgpool >= 1 && summary.msgmap >= 3);
    for (int index = 0; index <= highest; index++)
        found += msgctl(index, MSG_STAT, &status) == id;
    SHOW(found);
    status_of(CHILD({
        become_stranger();
        SHOW(put(1, "", 0));
        SHOW(get(0, 99, 0));
        SHOW(msgctl(id, IPC_STAT, &status));
        SHOW(msgctl(id, MSG_STAT_ANY, &status) == id);
        SHOW(msgctl(id, IPC_SET, &status));
    }), 0);
    while (msgrcv(id, &message, 99, 0, IPC_NOWAIT) >= 0) {}
}

int main(void)
{
    const key_t key = 0x53370000 ^ getpid();
    SHOW(msgget(key, 0600));
    id = msgget(key, IPC_CREAT | IPC_EXCL | 0600);
    SHOW(msgget(key, 0) == id);
    SHOW(msgget(key, IPC_CREAT | IPC_EXCL));
    choosing();
    filling();
    describing();

    /* A receiver that waits has its message before the queue goes. */
    pid_t served = CHILD(_exit(msgrcv(id, &message, 99, 7, 0)));
    pid_t dismissed = CHILD(_exit(msgrcv(id, &message, 99, 8, 0) == -1 && errno == EIDRM));
    wait_until_asleep(served);
    wait_until_asleep(dismissed);
    SHOW(put(7, "bye", 0) + msgctl(id, IPC_RMID, NULL));
    SHOW(status_of(served, 0));
    SHOW(status_of(dismissed, 0));
    SHOW(put(1, "", 0));
    return 0;
}
