//! System V's semaphores.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::timespec;

use super::line::Line;
use super::table::{IPC_INFO, IPC_NOWAIT, IPC_RMID, IPC_SET, IPC_STAT, Object, Permissions, Table, now};
use crate::fs::permission::{READ, WRITE};
use crate::user::{Plain, UserPtr};
use crate::{Errno, Result, kernel, memory, task, time};

/// The four numbers of Linux's `kernel.sem`.
pub const LIMITS: [i32; 4] = [MOST_IN_A_SET, MOST_IN_A_SET * MOST_SETS, MOST_OPERATIONS, MOST_SETS];
const MOST_IN_A_SET: i32 = 32000;
const MOST_OPERATIONS: i32 = 500;
const MOST_SETS: i32 = 32000;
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
crate::plain!(Operation, Status);

#[derive(Clone, Copy, Default)]
struct Semaphore {
    value: i16,
    last_process: i32,
}

/// Whom the operations with `SEM_UNDO` are booked to. The threads that `CLONE_SYSVSEM` joins have one between them, and
/// when the last has let go of it, the operations are undone.
#[derive(Default)]
pub struct Undo {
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
    obstacle: Cell<Operation>,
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
    adjustments: RefCell<BTreeMap<Booking, i16>>,
    used_at: Cell<i64>,
    waiting: Line<Request>,
}

fn sets() -> &'static Table<Set> {
    &kernel().ipc.sets
}

impl Set {
    /// Adds `change` to the semaphore, and books its opposite if the operation asks for that.
    fn step(&self, operation: Operation, change: i32, undo: usize) -> Result<()> {
        let semaphore = &self.semaphores[usize::from(operation.number)];
        let value = i32::from(semaphore.get().value) + change;
        if value < 0 || change == 0 && value != 0 {
            return Err(Errno::EAGAIN);
        }
        let value = value.try_into().or(Err(Errno::ERANGE))?;
        if operation.has(SEM_UNDO) {
            let (mut adjustments, booking) = (self.adjustments.borrow_mut(), (undo, operation.number));
            match i32::from(adjustments.get(&booking).copied().unwrap_or(0)) - change {
                0 => adjustments.remove(&booking),
                sum => adjustments.insert(booking, sum.try_into().or(Err(Errno::ERANGE))?),
            };
        }
        semaphore.update(|old| Semaphore { value, ..old });
        Ok(())
    }

    /// Does all of the operations or none. `ETIMEDOUT` says that the one in the way is not to be waited for.
    fn attempt(&self, request: &Request) -> Result<()> {
        for (done, &operation) in request.operations.iter().enumerate() {
            if let Err(error) = self.step(operation, operation.change.into(), request.undo) {
                for &earlier in request.operations[..done].iter().rev() {
                    _ = self.step(earlier, -i32::from(earlier.change), request.undo);
                }
                request.obstacle.set(operation);
                return Err(if error == Errno::EAGAIN && operation.has(IPC_NOWAIT) { Errno::ETIMEDOUT } else { error });
            }
        }
        for operation in &request.operations {
            self.semaphores[usize::from(operation.number)]
                .update(|it| Semaphore { last_process: request.process, ..it });
        }
        self.used_at.set(now());
        Ok(())
    }

    /// Those who only wait for zero go first, so that they miss none.
    fn serve(&self) {
        let watchers = |request: &Request| if request.alters() { Err(Errno::EAGAIN) } else { self.attempt(request) };
        while self.waiting.serve(watchers) || self.waiting.serve(|request| self.attempt(request)) {}
    }

    fn semaphore(&self, number: i32) -> Result<Semaphore> {
        self.semaphores.get(number as usize).map(Cell::get).ok_or(Errno::EINVAL)
    }

    fn count_waiters(&self, number: i32, for_zero: bool) -> Result<i32> {
        self.semaphore(number)?;
        let is_it = |obstacle: Operation| i32::from(obstacle.number) == number && (obstacle.change == 0) == for_zero;
        Ok(self.waiting.count(|request| is_it(request.obstacle.get())) as i32)
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let (Some(last_process), address) = (self.process.get(), core::ptr::from_mut(self).addr()) else { return };
        for set in sets().all() {
            let ours = (address, 0)..=(address, u16::MAX);
            let due: Vec<_> = set.adjustments.borrow_mut().extract_if(ours, |_, _| true).collect();
            for &((_, number), adjustment) in &due {
                let undone = |old: Semaphore| old.value.saturating_add(adjustment).max(0);
                set.semaphores[usize::from(number)].update(|old| Semaphore { value: undone(old), last_process });
            }
            if !due.is_empty() {
                set.used_at.set(now());
                set.serve();
            }
        }
    }
}

/// The current thread's.
pub fn undo() -> Rc<Undo> {
    task::thread().semaphore_undo.borrow_mut().get_or_insert_default().clone()
}

pub fn open(key: i32, count: i32, flags: u32) -> Result<i32> {
    if !(0..=MOST_IN_A_SET).contains(&count) {
        return Err(Errno::EINVAL);
    }
    let count = count as usize;
    let make = || match count {
        0 => Err(Errno::EINVAL),
        _ => memory::ensure_room(count * size_of::<Semaphore>())
            .map(|()| Set { semaphores: alloc::vec![Cell::default(); count], ..Set::default() }),
    };
    sets().open(key, flags, MOST_SETS, |set| count <= set.semaphores.len(), make)
}

pub fn operate(id: i32, operations: UserPtr<Operation>, count: u32, timeout: UserPtr<timespec>) -> Result<()> {
    if count > MOST_OPERATIONS as u32 {
        return Err(Errno::E2BIG);
    }
    let operations = operations.read_vec(count as usize)?;
    let obstacle = Cell::new(*operations.first().ok_or(Errno::EINVAL)?);
    let deadline = timeout.read_unless_null()?.map(time::from_timespec).transpose()?.and_then(time::after);
    let (set, process, undo) = (sets().get(id, 0)?, task::process().id, undo());
    if operations.iter().any(|operation| usize::from(operation.number) >= set.semaphores.len()) {
        return Err(Errno::EFBIG);
    } else if operations.iter().any(|operation| operation.has(SEM_UNDO)) {
        memory::ensure_room_for_records(0)?;
        undo.process.set(Some(process));
    }
    let request = Request { operations, process, undo: Rc::as_ptr(&undo).addr(), obstacle };
    set.check(if request.alters() { WRITE } else { READ })?;
    let outcome = match set.attempt(&request) {
        Err(Errno::EAGAIN) => set.waiting.wait(request, || deadline),
        outcome => outcome.inspect(|()| set.serve()),
    };
    outcome.map_err(|error| if error == Errno::ETIMEDOUT { Errno::EAGAIN } else { error.without_restart() })
}

/// Sets the semaphores from `first` on, and forgets what was to be undone on them.
fn assign(set: &Object<Set>, first: usize, values: &[i16]) -> Result<i32> {
    if values.iter().any(|&value| value < 0) {
        return Err(Errno::ERANGE);
    }
    let (numbers, last_process) = (first..first + values.len(), task::process().id);
    set.semaphores[first..].iter().zip(values).for_each(|(it, &value)| it.set(Semaphore { value, last_process }));
    set.adjustments.borrow_mut().retain(|&(_, number), _| !numbers.contains(&number.into()));
    set.changed_at.set(now());
    set.serve();
    Ok(0)
}

fn write_status(set: &Object<Set>, to: u64) -> Result<i32> {
    let (used_at, changed_at) = ([set.used_at.get(), 0], [set.changed_at.get(), 0]);
    let (permissions, count) = (set.permissions.get(), set.semaphores.len());
    UserPtr::new(to).write(Status { permissions, used_at, changed_at, count, ..Status::zeroed() }).map(|()| set.id)
}

/// Linux's `struct seminfo`, two of whose fields depend on the command.
fn write_summary([size_or_sets, highest_or_count]: [i32; 2], to: u64) -> Result<i32> {
    let [in_a_set, in_all, operations, most_sets] = LIMITS;
    let summary =
        [in_all, most_sets, in_all, in_all, in_a_set, operations, operations, size_or_sets, HIGHEST, highest_or_count];
    UserPtr::new(to).write(summary).map(|()| sets().highest_index())
}

pub fn control(id: i32, number: i32, command: i32, argument: u64) -> Result<i32> {
    /// Linux's `SEMUSZ`.
    const UNDO_SIZE: i32 = 20;
    let readable = || sets().get(id, READ);
    match command {
        _ if id < 0 => Err(Errno::EINVAL),
        IPC_INFO => write_summary([UNDO_SIZE, HIGHEST], argument),
        SEM_INFO => {
            let all = sets().all();
            write_summary([all.len() as i32, all.iter().map(|set| set.semaphores.len() as i32).sum()], argument)
        }
        IPC_STAT => write_status(&*readable()?, argument).and(Ok(0)),
        SEM_STAT => write_status(&*sets().readable_at(id)?, argument),
        SEM_STAT_ANY => write_status(&*sets().at(id)?, argument),
        IPC_SET => {
            let Status { permissions, .. } = UserPtr::new(argument).read()?;
            sets().owned(id)?.set_permissions(permissions).and(Ok(0))
        }
        IPC_RMID => {
            let set = sets().owned(id)?;
            sets().remove(&set);
            set.waiting.dismiss();
            Ok(0)
        }
        GETVAL => Ok(readable()?.semaphore(number)?.value.into()),
        GETPID => Ok(readable()?.semaphore(number)?.last_process),
        GETNCNT | GETZCNT => readable()?.count_waiters(number, command == GETZCNT),
        GETALL => {
            let values: Vec<_> = readable()?.semaphores.iter().map(|semaphore| semaphore.get().value).collect();
            UserPtr::new(argument).write_slice(&values).and(Ok(0))
        }
        SETVAL => {
            let (value, set) = ((argument as i32).try_into().or(Err(Errno::ERANGE))?, sets().get(id, WRITE)?);
            set.semaphore(number).and_then(|_| assign(&set, number as usize, &[value]))
        }
        SETALL => {
            let set = sets().get(id, WRITE)?;
            assign(&set, 0, &UserPtr::new(argument).read_vec(set.semaphores.len())?)
        }
        _ => Err(Errno::EINVAL),
    }
}

/// `/proc/sysvipc/sem`
pub fn report() -> String {
    let head = "       key      semid perms      nsems   uid   gid  cuid  cgid      otime      ctime\n";
    sets().all().iter().fold(head.into(), |report, set| {
        let (permissions @ Permissions { key, mode, .. }, id) = (set.permissions.get(), set.id);
        let (count, used_at, changed_at) = (set.semaphores.len(), set.used_at.get(), set.changed_at.get());
        report
            + &format!("{key:10} {id:10}  {mode:4o} {count:10}{} {used_at:10} {changed_at:10}\n", permissions.columns())
    })
}
