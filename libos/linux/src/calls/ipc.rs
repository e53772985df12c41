//! Shared segments, semaphores and message queues.

use crate::ipc::{messages, posix, segments, semaphores};
use crate::user::UserPtr;

calls! {
    __NR_shmget => segments::open,
    __NR_shmat => segments::attach,
    __NR_shmdt => segments::detach,
    __NR_shmctl => segments::control,
    __NR_semget => semaphores::open,
    __NR_semop => |id, operations, count| semaphores::operate(id, operations, count, UserPtr::new(0)),
    __NR_semtimedop => semaphores::operate,
    __NR_semctl => semaphores::control,
    __NR_msgget => messages::open,
    __NR_msgsnd => messages::send,
    __NR_msgrcv => messages::receive,
    __NR_msgctl => messages::control,
    __NR_mq_open => posix::open,
    __NR_mq_unlink => posix::unlink,
    __NR_mq_timedsend => posix::send,
    __NR_mq_timedreceive => posix::receive,
    __NR_mq_notify => posix::notify,
    __NR_mq_getsetattr => posix::exchange_attributes,
}
