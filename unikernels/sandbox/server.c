/*
 * A web server that holds a secret, and parses each request in a child which can only read
 * from the descriptors that it has. With the argument --no-sandbox the child is an ordinary one.
 */
#include <fcntl.h>
#include <nabla_sandbox.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/wait.h>

enum { PORT = 8080, PAGE = 4096, PATIENCE_SECONDS = 5 };

/* What the child makes of a request. The parent takes it for hostile. */
struct parsed {
    char method[16], path[2048];
};

static unsigned long long *secret;

/* Stands for a bug through which a client takes the child over, and sends itself what it can get. */
static void be_taken_over(struct parsed *parsed)
{
    if (strcmp(parsed->path, "/attack/secret") == 0) {
        snprintf(parsed->path, sizeof parsed->path, "the secret %016llx", *secret);
    } else if (strcmp(parsed->path, "/attack/file") == 0) {
        memset(parsed->path, 0, sizeof parsed->path);
        if (read(open("/etc/passwd", O_RDONLY), parsed->path, sizeof parsed->path - 1) < 0)
            _exit(EXIT_FAILURE);
    }
}

static int parse(int client, struct parsed *parsed)
{
    char head[8192] = "";
    for (size_t length = 0; !strstr(head, "\r\n\r\n");) {
        ssize_t more = read(client, head + length, sizeof head - 1 - length);
        if (more <= 0)
            return EXIT_FAILURE;
        length += more;
    }
    int minor;
    if (sscanf(head, "%15[A-Z] %2047s HTTP/1.%d", parsed->method, parsed->path, &minor) != 3)
        return EXIT_FAILURE;
    be_taken_over(parsed);
    return EXIT_SUCCESS;
}

static void respond(int client, const char *status, const char *text)
{
    dprintf(client, "HTTP/1.1 %s\r\nContent-Type: text/plain\r\nContent-Length: %zu\r\nConnection: close\r\n\r\n%s\n",
            status, strlen(text) + 1, text);
}

static void interrupt(int signal)
{
    (void)signal;
}

/* Whether the child succeeded in time. */
static int succeeds(pid_t child)
{
    int status;
    alarm(PATIENCE_SECONDS);
    while (waitpid(child, &status, 0) < 0)
        kill(child, SIGKILL);
    alarm(0);
    return status == 0;
}

static void require(int holds, const char *what)
{
    if (!holds) {
        perror(what);
        exit(EXIT_FAILURE);
    }
}

int main(int count, char **words)
{
    int is_sandboxed = count < 2 || strcmp(words[1], "--no-sandbox") != 0;
    secret = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct parsed *parsed = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(secret != MAP_FAILED && parsed != MAP_FAILED && getrandom(secret, sizeof *secret, 0) > 0, "memory");

    struct nabla_memory memory[] = {{secret, PAGE, NABLA_MEMORY_NOTHING}, {parsed, PAGE, NABLA_MEMORY_SHARE}};
    struct nabla_sandbox sandbox = {.memory = memory, .memory_count = 2};
    require(!is_sandboxed || nabla_sandbox_deny(&sandbox, "@all,-read") == 0, "a sandbox needs solo5-nabla");

    int listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    require(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 64) == 0, "listen");
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL);
    signal(SIGPIPE, SIG_IGN);
    dprintf(STDOUT_FILENO, "ready on port %d\n", PORT);

    for (int client;; close(client)) {
        require((client = accept(listener, NULL, NULL)) >= 0, "accept");
        memset(parsed, 0, PAGE);
        pid_t child = is_sandboxed ? nabla_sandbox_fork(&sandbox) : fork();
        if (child == 0)
            _exit(parse(client, parsed));
        if (child > 0 && succeeds(child)) {
            char text[PAGE];
            snprintf(text, sizeof text, "you asked to %.15s %.2047s", parsed->method, parsed->path);
            respond(client, "200 OK", text);
            explicit_bzero(text, sizeof text); /* The next child gets a copy of this stack. */
        } else {
            respond(client, child > 0 ? "400 Bad Request" : "503 Service Unavailable", "the request wasn't parsed");
        }
    }
}
