//! Shared segments, semaphores and message queues.

use crate::ipc::{messages, posix, segments, semaphores};
use crate::memory::user::UserPtr;

calls! {
    __NR_shmget => |task, key, size, flags| segments::open(key, size, flags, task),
    __NR_shmat => |task, id, address, flags| segments::attach(id, address, flags, task),
    __NR_shmdt => |task, address| segments::detach(address, task),
    __NR_shmctl => |task, id, command, buffer| segments::control(id, command, buffer, task),
    __NR_semget => |task, key, count, flags| semaphores::open(key, count, flags, task),
    __NR_semop => |task, id, operations, count| semaphores::operate(id, operations, count, UserPtr::new(0), task),
    __NR_semtimedop => |task, id, operations, count, timeout| semaphores::operate(id, operations, count, timeout, task),
    __NR_semctl => |task, id, number, command, argument| semaphores::control(id, number, command, argument, task),
    __NR_msgget => |task, key, flags| messages::open(key, flags, task),
    __NR_msgsnd => |task, id, from, length, flags| messages::send(id, from, length, flags, task),
    __NR_msgrcv => |task, id, to, room, kind, flags| messages::receive(id, to, room, kind, flags, task),
    __NR_msgctl => |task, id, command, buffer| messages::control(id, command, buffer, task),
    __NR_mq_open => |task, name, flags, mode, attributes| posix::open(name, flags, mode, attributes, task),
    __NR_mq_unlink => |task, name| posix::unlink(name, task),
    __NR_mq_timedsend => |task, queue, text, length, priority, limit| {
        posix::send(queue, text, length, priority, limit, task)
    },
    __NR_mq_timedreceive => |task, queue, to, room, priority, limit| {
        posix::receive(queue, to, room, priority, limit, task)
    },
    __NR_mq_notify => |task, queue, event| posix::notify(queue, event, task),
    __NR_mq_getsetattr => |task, queue, new, old| posix::exchange_attributes(queue, new, old, task),
}
