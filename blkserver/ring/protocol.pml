/*
 * A model, for Spin, of the ring's wake-up and replay protocol, with a server that may be killed between any two steps.
 *
 * The client writes versions 1, 2, ... to two cells in turn, with one write in flight for each. Spin checks that it
 * never sleeps for good, and that a cell holds a write's version from its reply on. On x86 a store may wait in a
 * buffer while later loads go ahead; each end has such a buffer here, which a fence or a system call drains.
 * Each -D option named below takes one defence away, and must make the check fail.
 */
#define SLOTS 3
#define REQUESTS 3
#define KILLS 2
#define SLOT(sequence) (((sequence) - 1) % SLOTS)
#define CELL(sequence) ((sequence) % 2)

/* The shared words. */
#define REQUEST(slot) (slot)
#define REPLY(slot) (SLOTS + (slot))
#define CLIENT_ASLEEP (2 * SLOTS)
#define SERVER_ASLEEP (2 * SLOTS + 1)
byte memory[2 * SLOTS + 2];

#define CLIENT 0
#define SERVER 1
chan buffer[2] = [2] of { byte, byte };
bool doorbell[2];

byte disk[2], acknowledged[2];
/* The write that the kernel is doing for the server, and the one that it is still doing for a dead server. */
byte in_flight, orphan;
byte kills;

inline store(who, word, value) { buffer[who]!word, value }
inline fence(who) { empty(buffer[who]) }

inline wake(who, peer, flag) {
    if
    :: memory[flag] -> atomic { fence(who); memory[flag] = 0 }; doorbell[peer] = true
    :: else
    fi
}

inline sleep(who) { atomic { empty(buffer[who]) && doorbell[who] -> doorbell[who] = false } }

active [2] proctype processor() {
    byte word, value;
end:
    do
    :: d_step { buffer[_pid]?word, value; memory[word] = value; word = 0; value = 0 }
    od
}

active proctype kernel() {
end:
    do
    :: d_step { in_flight -> disk[CELL(in_flight)] = in_flight; in_flight = 0 }
    :: d_step { orphan -> disk[CELL(orphan)] = orphan; assert(orphan >= acknowledged[CELL(orphan)]); orphan = 0 }
    od
}

#ifdef NO_CLIENT_FENCE
#define client_fence() skip
#else
#define client_fence() fence(CLIENT)
#endif
#ifdef NO_SERVER_FENCE
#define server_fence() skip
#else
#define server_fence() fence(SERVER)
#endif

active proctype client() {
    byte sent, seen;
    do
    :: sent < REQUESTS && sent < seen + 2 ->
        sent++;
        store(CLIENT, REQUEST(SLOT(sent)), sent);
        client_fence();
        wake(CLIENT, SERVER, SERVER_ASLEEP)
    :: seen < sent ->
        do
        :: memory[REPLY(SLOT(seen + 1))] == seen + 1 -> break
        :: else ->
            store(CLIENT, CLIENT_ASLEEP, 1);
            client_fence();
            if
            :: memory[REPLY(SLOT(seen + 1))] == seen + 1
            :: else -> sleep(CLIENT)
            fi;
            store(CLIENT, CLIENT_ASLEEP, 0)
        od;
        atomic { seen++; acknowledged[CELL(seen)] = seen; assert(disk[CELL(seen)] == seen) }
    :: seen == REQUESTS -> break
    od
}

inline serve(sequence) {
    in_flight = sequence;
    !in_flight;
    store(SERVER, REPLY(SLOT(sequence)), sequence);
    server_fence();
    wake(SERVER, CLIENT, CLIENT_ASLEEP)
}

bool killed;

active proctype supervisor() {
end:
    do
    :: d_step { kills < KILLS && !killed -> kills++; killed = true }
    od
}

active proctype server() {
    byte newest, slot, seen, backlog, sequence;
    do
    :: {
        /* Server::resume: find the newest request, then all that are pending up to it. */
        for (slot : 0 .. SLOTS - 1) {
            d_step {
                seen = memory[REQUEST(slot)];
                newest = (seen > newest -> seen : newest);
#ifdef ONE_PASS_SCAN
                backlog = (seen != memory[REPLY(slot)] -> backlog | 1 << seen : backlog);
#endif
                seen = 0
            }
        }
#ifndef ONE_PASS_SCAN
        for (slot : 0 .. SLOTS - 1) {
            d_step {
                seen = memory[REQUEST(slot)];
                backlog = (seen <= newest && seen != memory[REPLY(slot)] -> backlog | 1 << seen : backlog);
                seen = 0
            }
        }
#endif
#ifndef NO_RING_AT_START
        doorbell[CLIENT] = true;
#endif
        for (sequence : 1 .. REQUESTS) {
            if
            :: backlog & 1 << sequence -> serve(sequence)
            :: else
            fi
        }
        backlog = 0;
        do
        :: memory[REQUEST(SLOT(newest + 1))] == newest + 1 -> newest++; serve(newest)
        :: else ->
            store(SERVER, SERVER_ASLEEP, 1);
            server_fence();
            if
            :: memory[REQUEST(SLOT(newest + 1))] == newest + 1
            :: else ->
end:            sleep(SERVER)
            fi;
            store(SERVER, SERVER_ASLEEP, 0)
        od
    } unless {
        d_step {
            killed;
            orphan = (in_flight -> in_flight : orphan);
            in_flight = 0; newest = 0; slot = 0; backlog = 0; sequence = 0
        };
        fence(SERVER);
#ifndef NO_IO_FENCE
        !orphan;
#endif
        killed = false
    }
    od
}
