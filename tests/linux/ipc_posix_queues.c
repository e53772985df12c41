/* POSIX message queues. */
#include "ipc.h"

#include <mqueue.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/stat.h>

static char name[32], text[64];
static mqd_t queue;
static sem_t told;

static long get(mqd_t from)
{
    unsigned priority;
    long length = mq_receive(from, text, 16, &priority);
    if (length >= 0)
        printf("%u: %.*s\n", priority, (int)length, text);
    return length;
}

static int events(void)
{
    struct pollfd watch = {queue, POLLIN | POLLOUT, 0};
    poll(&watch, 1, 0);
    return watch.revents;
}

static void tell(union sigval value)
{
    sem_post(value.sival_ptr);
}

static void passing(void)
{
    const struct timespec past = {1, 0};
    struct mq_attr attributes;
    SHOW(events());
    SHOW(mq_send(queue, text, 17, 0));
    SHOW(mq_send(queue, text, 1, 32768));
    SHOW(mq_timedreceive(queue, text, 16, NULL, &past));
    SHOW(mq_send(queue, "low", 3, 1) + mq_send(queue, "high", 4, 9) + mq_send(queue, "later", 5, 1));
    SHOW(events());
    SHOW(mq_timedsend(queue, "", 0, 0, &past));
    SHOW(mq_receive(queue, text, 15, NULL));
    printf("%.*s", (int)read(queue, text, sizeof text), text);
    pid_t sender = CHILD(_exit(mq_send(queue, "waited", 6, 5)));
    wait_until_asleep(sender);
    SHOW(get(queue));
    SHOW(status_of(sender, 0));
    SHOW(mq_setattr(queue, &(struct mq_attr){.mq_flags = O_NONBLOCK}, &attributes));
    printf("%ld %ld %ld %ld\n", attributes.mq_flags, attributes.mq_maxmsg, attributes.mq_msgsize, attributes.mq_curmsgs);
    while (SHOW(get(queue)) >= 0) {}
    mq_setattr(queue, &(struct mq_attr){0}, NULL);
}

static void notifying(void)
{
    struct sigevent by_signal = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 7};
    block_signal(SIGUSR1);
    SHOW(mq_notify(queue, &by_signal));
    SHOW(mq_notify(queue, &by_signal));

    /* A receiver that waits comes first, and the request stands. */
    pid_t receiver = CHILD(SHOW(get(queue)));
    wait_until_asleep(receiver);
    SHOW(mq_send(queue, "direct", 6, 0) + status_of(receiver, 0));
    pid_t sender = CHILD(mq_send(queue, "news", 4, 0));
    siginfo_t info = take_signal(SIGUSR1);
    SHOW(info.si_code == SI_MESGQ && info.si_pid == sender && info.si_int == 7);
    SHOW(status_of(sender, 0) + get(queue));

    SHOW(mq_notify(queue, &by_signal));
    close(mq_open(name, O_RDONLY));
    sem_init(&told, 0, 0);
    SHOW(mq_notify(queue,
        &(struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = tell, .sigev_value.sival_ptr = &told}));
    SHOW(mq_send(queue, "thread", 6, 0) + sem_wait(&told));
}

static void as_a_stranger(void)
{
    become_stranger();
    SHOW(mq_open(name, O_WRONLY));
    SHOW(mq_send(mq_open(name, O_RDONLY), "", 0, 0));
    SHOW(mq_unlink(name));
    struct mq_attr size = {.mq_maxmsg = 1, .mq_msgsize = 1000};
    setrlimit(RLIMIT_MSGQUEUE, &(struct rlimit){2000, 2000});
    mqd_t first = mq_open(strcat(name, "x"), O_CREAT | O_RDWR, 0600, &size);
    SHOW(mq_unlink(name));
    SHOW(mq_open(name, O_CREAT | O_RDWR, 0600, &size));
    close(first);
    SHOW(mq_open(name, O_CREAT | O_RDWR, 0600, &size) == first);
    SHOW(mq_unlink(name));
}

int main(void)
{
    struct stat status;
    sprintf(name, "/nabla-test-%d", getpid());
    SHOW(mq_open(name, O_RDWR));
    SHOW(mq_open("/a/b", O_CREAT | O_RDWR, 0600, NULL));
    SHOW(mq_open(name, O_CREAT | O_RDWR, 0600, &(struct mq_attr){.mq_maxmsg = 0, .mq_msgsize = 16}));
    queue = mq_open(name, O_CREAT | O_RDWR, 0666, &(struct mq_attr){.mq_maxmsg = 3, .mq_msgsize = 16});
    SHOW(mq_open(name, O_CREAT | O_EXCL | O_RDWR, 0600, NULL));
    SHOW(fcntl(queue, F_GETFD));
    SHOW(fstat(queue, &status) + status.st_mode);
    SHOW(mq_send(0, "", 0, 0));
    passing();
    notifying();
    status_of(CHILD(as_a_stranger()), 0);
    SHOW(mq_unlink(name));
    SHOW(mq_unlink(name));
    SHOW(get(queue));
    return 0;
}
