//! System V's semaphores.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::timespec;

use super::table::{IPC_INFO, IPC_NOWAIT, IPC_RMID, IPC_SET, IPC_STAT, Object, Permissions, Table, now};
use super::wait_list::WaitList;
use super::{Context, Tunable, limit};
use crate::fs::permission::{READ, WRITE};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::sched::{KernelRef, Lock, time};
use crate::{Errno, Result, memory};

const HIGHEST: i32 = i16::MAX as i32;
const SEM_UNDO: u32 = 0x1000;
const GETPID: i32 = 11;
const GETVAL: i32 = 12;
const GETALL: i32 = 13;
const GETNCNT: i32 = 14;
const GETZCNT: i32 = 15;
const SETVAL: i32 = 16;
const SETALL: i32 = 17;
const SEM_STAT: i32 = 18;
const SEM_INFO: i32 = 19;
const SEM_STAT_ANY: i32 = 20;

/// Linux's `struct sembuf`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operation {
    number: u16,
    change: i16,
    flags: u16,
}

impl Operation {
    fn has(self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

/// Linux's `struct semid64_ds`. Each time has an unused word after it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Status {
    permissions: Permissions,
    used_at: [i64; 2],
    changed_at: [i64; 2],
    count: usize,
    unused: [u64; 2],
}
plain!(Operation, Status);

#[derive(Clone, Copy, Default)]
struct Semaphore {
    value: i16,
    last_process: i32,
}

/// Whom the operations with `SEM_UNDO` are booked to. The threads that `CLONE_SYSVSEM` joins have one between them, and
/// when the last has let go of it, the operations are undone.
pub struct Undo {
    kernel: KernelRef,
    /// The process that last had something booked.
    process: Cell<Option<i32>>,
}

/// The address of an [`Undo`], and a semaphore's number.
type Booking = (usize, u16);

struct Request {
    operations: Vec<Operation>,
    process: i32,
    undo: usize,
    /// The operation that it last couldn't get past.
    conflict: Cell<Operation>,
}

impl Request {
    fn alters(&self) -> bool {
        self.operations.iter().any(|operation| operation.change != 0)
    }
}

#[derive(Default)]
pub(super) struct Set {
    semaphores: Vec<Cell<Semaphore>>,
    /// What is to be added to undo the operations. None is 0.
    adjustments: Lock<BTreeMap<Booking, i16>>,
    used_at: Cell<i64>,
    waiting: WaitList<Request>,
}

fn sets(cx: &Context) -> Rc<Table<Set>> {
    super::objects(cx).sets.clone()
}

impl Set {
    /// Adds `change` to the semaphore, and books its opposite if the operation asks for that.
    fn step(&self, operation: Operation, change: i32, undo: usize, cx: &Context) -> Result<()> {
        let semaphore = &self.semaphores[usize::from(operation.number)];
        let value = i32::from(semaphore.get().value) + change;
        if value < 0 || change == 0 && value != 0 {
            return Err(Errno::EAGAIN);
        }
        let value = value.try_into().or(Err(Errno::ERANGE))?;
        if operation.has(SEM_UNDO) {
            let (mut adjustments, booking) = (self.adjustments.write(cx), (undo, operation.number));
            match i32::from(adjustments.get(&booking).copied().unwrap_or(0)) - change {
                0 => adjustments.remove(&booking),
                sum => adjustments.insert(booking, sum.try_into().or(Err(Errno::ERANGE))?),
            };
        }
        semaphore.update(|old| Semaphore { value, ..old });
        Ok(())
    }

    /// Does all of the operations or none. `ETIMEDOUT` says that the one in the way is not to be waited for.
    fn attempt(&self, request: &Request, cx: &Context) -> Result<()> {
        for (done, &operation) in request.operations.iter().enumerate() {
            if let Err(error) = self.step(operation, operation.change.into(), request.undo, cx) {
                for &earlier in request.operations[..done].iter().rev() {
                    _ = self.step(earlier, -i32::from(earlier.change), request.undo, cx);
                }
                request.conflict.set(operation);
                return Err(if error == Errno::EAGAIN && operation.has(IPC_NOWAIT) { Errno::ETIMEDOUT } else { error });
            }
        }
        for operation in &request.operations {
            self.semaphores[usize::from(operation.number)]
                .update(|it| Semaphore { last_process: request.process, ..it });
        }
        self.used_at.set(now(cx));
        Ok(())
    }

    /// Those who only wait for zero go first, so that they miss none.
    fn serve(&self, cx: &Context) {
        let watchers =
            |request: &Request| if request.alters() { Err(Errno::EAGAIN) } else { self.attempt(request, cx) };
        while self.waiting.serve(cx, watchers) || self.waiting.serve(cx, |request| self.attempt(request, cx)) {}
    }

    fn semaphore(&self, number: i32) -> Result<Semaphore> {
        usize::try_from(number).ok().and_then(|number| self.semaphores.get(number)).map(Cell::get).ok_or(Errno::EINVAL)
    }

    fn count_waiters(&self, number: i32, for_zero: bool, cx: &Context) -> Result<i32> {
        self.semaphore(number)?;
        let is_it = |conflict: Operation| i32::from(conflict.number) == number && (conflict.change == 0) == for_zero;
        Ok(self.waiting.count(cx, |request| is_it(request.conflict.get())).saturate::<i32>())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.kernel.enter(&*self, Self::apply);
    }
}

impl Undo {
    fn apply(&self, cx: &Context) {
        let (Some(last_process), address) = (self.process.get(), core::ptr::from_ref(self).addr()) else { return };
        for set in sets(cx).all(cx) {
            let ours = (address, 0)..=(address, u16::MAX);
            let due: Vec<_> = set.adjustments.write(cx).extract_if(ours, |_, _| true).collect();
            for &((_, number), adjustment) in &due {
                let undone = |old: Semaphore| old.value.saturating_add(adjustment).max(0);
                set.semaphores[usize::from(number)].update(|old| Semaphore { value: undone(old), last_process });
            }
            if !due.is_empty() {
                set.used_at.set(now(cx));
                set.serve(cx);
            }
        }
    }
}

/// The current thread's.
pub fn undo(cx: &Context) -> Rc<Undo> {
    let new = || Rc::new(Undo { kernel: cx.kernel_ref(), process: Cell::new(None) }) as _;
    let undo = cx.thread().semaphore_undo.write(cx).get_or_insert_with(new).clone();
    undo.downcast().expect("only this function makes one")
}

/// The usual limit is that of all sets at their largest, and then none needs counting.
fn exceeds_total(more: usize, cx: &Context) -> bool {
    let [total, sets_allowed, in_a_set]: [usize; 3] =
        [Tunable::MostSemaphores, Tunable::MostSets, Tunable::MostInASet].map(|it| limit(it, cx));
    total < sets_allowed * in_a_set
        && sets(cx).all(cx).iter().map(|set| set.semaphores.len()).sum::<usize>() + more > total
}

pub fn open(key: i32, count: i32, flags: u32, cx: &mut Context) -> Result<i32> {
    if !(0..=limit(Tunable::MostInASet, cx)).contains(&count) {
        return Err(Errno::EINVAL);
    }
    let count = count.saturate::<usize>();
    let make = |cx: &mut Context| match count {
        0 => Err(Errno::EINVAL),
        _ if exceeds_total(count, cx) => Err(Errno::ENOSPC),
        _ => memory::ensure_room(count * size_of::<Semaphore>(), cx)
            .map(|()| Set { semaphores: alloc::vec![Cell::default(); count], ..Set::default() }),
    };
    sets(cx).open(key, flags, limit(Tunable::MostSets, cx), cx, |set| count <= set.semaphores.len(), make)
}

pub fn operate(
    id: i32,
    operations: UserPtr<Operation>,
    count: u32,
    timeout: UserPtr<timespec>,
    cx: &mut Context,
) -> Result<()> {
    if count > limit(Tunable::MostOperations, cx) {
        return Err(Errno::E2BIG);
    }
    let operations = operations.read_vec(count as usize, cx)?;
    let conflict = Cell::new(*operations.first().ok_or(Errno::EINVAL)?);
    let deadline =
        timeout.read_unless_null(cx)?.map(time::from_timespec).transpose()?.and_then(|it| time::after(it, cx));
    let (set, process, undo) = (sets(cx).get(id, 0, cx)?, cx.process_id(), undo(cx));
    if operations.iter().any(|operation| usize::from(operation.number) >= set.semaphores.len()) {
        return Err(Errno::EFBIG);
    } else if operations.iter().any(|operation| operation.has(SEM_UNDO)) {
        memory::ensure_room_for_records(0, cx)?;
        undo.process.set(Some(process));
    }
    let request = Request { operations, process, undo: Rc::as_ptr(&undo).addr(), conflict };
    set.check(if request.alters() { WRITE } else { READ }, cx)?;
    let outcome = match set.attempt(&request, cx) {
        Err(Errno::EAGAIN) => set.waiting.wait(request, cx, |_| deadline),
        outcome => outcome.inspect(|()| set.serve(cx)),
    };
    outcome.map_err(|error| if error == Errno::ETIMEDOUT { Errno::EAGAIN } else { error.without_restart() })
}

/// Sets the semaphores from `first` on, and forgets what was to be undone on them.
fn assign(set: &Object<Set>, first: usize, values: &[i16], cx: &Context) -> Result<i32> {
    if values.iter().any(|&value| value < 0) {
        return Err(Errno::ERANGE);
    }
    let (numbers, last_process) = (first..first + values.len(), cx.process_id());
    set.semaphores[first..].iter().zip(values).for_each(|(it, &value)| it.set(Semaphore { value, last_process }));
    set.adjustments.write(cx).retain(|&(_, number), _| !numbers.contains(&number.into()));
    set.changed_at.set(now(cx));
    set.serve(cx);
    Ok(0)
}

fn write_status(set: &Object<Set>, to: u64, cx: &Context) -> Result<i32> {
    let (used_at, changed_at) = ([set.used_at.get(), 0], [set.changed_at.get(), 0]);
    let (permissions, count) = (set.permissions.get(), set.semaphores.len());
    UserPtr::new(to).write(Status { permissions, used_at, changed_at, count, ..Status::zeroed() }, cx).map(|()| set.id)
}

/// Linux's `struct seminfo`, two of whose fields depend on the command.
fn write_summary([size_or_sets, highest_or_count]: [i32; 2], to: u64, cx: &Context) -> Result<i32> {
    let [in_a_set, in_all, operations, most_sets] =
        [Tunable::MostInASet, Tunable::MostSemaphores, Tunable::MostOperations, Tunable::MostSets]
            .map(|it| limit(it, cx));
    let summary =
        [in_all, most_sets, in_all, in_all, in_a_set, operations, operations, size_or_sets, HIGHEST, highest_or_count];
    UserPtr::new(to).write(summary, cx).map(|()| sets(cx).highest_index(cx))
}

pub fn control(id: i32, number: i32, command: i32, argument: u64, cx: &Context) -> Result<i32> {
    /// Linux's `SEMUSZ`.
    const UNDO_SIZE: i32 = 20;
    let readable = || sets(cx).get(id, READ, cx);
    match command {
        _ if id < 0 => Err(Errno::EINVAL),
        IPC_INFO => write_summary([UNDO_SIZE, HIGHEST], argument, cx),
        SEM_INFO => {
            let all = sets(cx).all(cx);
            write_summary(
                [all.len().saturate::<i32>(), all.iter().map(|set| set.semaphores.len().saturate::<i32>()).sum()],
                argument,
                cx,
            )
        }
        IPC_STAT => write_status(&*readable()?, argument, cx).and(Ok(0)),
        SEM_STAT => write_status(&*sets(cx).readable_at(id, cx)?, argument, cx),
        SEM_STAT_ANY => write_status(&*sets(cx).at(id, cx)?, argument, cx),
        IPC_SET => {
            let Status { permissions, .. } = UserPtr::new(argument).read(cx)?;
            sets(cx).owned(id, cx)?.set_permissions(permissions, cx).and(Ok(0))
        }
        IPC_RMID => {
            let set = sets(cx).owned(id, cx)?;
            sets(cx).remove(&set, cx);
            set.waiting.fail_all(cx);
            Ok(0)
        }
        GETVAL => Ok(readable()?.semaphore(number)?.value.into()),
        GETPID => Ok(readable()?.semaphore(number)?.last_process),
        GETNCNT | GETZCNT => readable()?.count_waiters(number, command == GETZCNT, cx),
        GETALL => {
            let values: Vec<_> = readable()?.semaphores.iter().map(|semaphore| semaphore.get().value).collect();
            UserPtr::new(argument).write_slice(&values, cx).and(Ok(0))
        }
        SETVAL => {
            let (value, set) =
                (argument.low_bits::<i32>().try_into().or(Err(Errno::ERANGE))?, sets(cx).get(id, WRITE, cx)?);
            set.semaphore(number).and_then(|_| assign(&set, number.saturate::<usize>(), &[value], cx))
        }
        SETALL => {
            let set = sets(cx).get(id, WRITE, cx)?;
            assign(&set, 0, &UserPtr::new(argument).read_vec(set.semaphores.len(), cx)?, cx)
        }
        _ => Err(Errno::EINVAL),
    }
}

/// `/proc/sysvipc/sem`
pub fn report(cx: &Context) -> String {
    let head = "       key      semid perms      nsems   uid   gid  cuid  cgid      otime      ctime\n";
    sets(cx).all(cx).iter().fold(head.into(), |report, set| {
        let (permissions @ Permissions { key, mode, .. }, id) = (set.permissions.get(), set.id);
        let (count, used_at, changed_at) = (set.semaphores.len(), set.used_at.get(), set.changed_at.get());
        report
            + &format!("{key:10} {id:10}  {mode:4o} {count:10}{} {used_at:10} {changed_at:10}\n", permissions.columns())
    })
}
