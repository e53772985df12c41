//! A small executor. It runs every task that can run, and only then turns to the devices, so the requests of tasks
//! that each do one thing at a time go to the storage server in batches.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};
use core::time::Duration;

use crate::one_thread::OneThread;
use crate::{reactor, time};

static TASKS: OneThread<Tasks> =
    OneThread::new(Tasks { slots: Vec::new(), free: Vec::new(), runnable: VecDeque::new(), is_running: false });

struct Tasks {
    slots: Vec<Slot>,
    free: Vec<usize>,
    runnable: VecDeque<usize>,
    is_running: bool,
}

#[derive(Default)]
struct Slot {
    /// Empty while it is being polled, once it has ended, and for the future of [`block_on`].
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    is_runnable: bool,
}

impl Tasks {
    fn add(&mut self, future: Option<Pin<Box<dyn Future<Output = ()>>>>) -> usize {
        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        self.slots[id].future = future;
        self.wake(id);
        id
    }

    fn wake(&mut self, id: usize) {
        if !core::mem::replace(&mut self.slots[id].is_runnable, true) {
            self.runnable.push_back(id);
        }
    }

    fn next(&mut self) -> Option<usize> {
        self.runnable.pop_front().inspect(|&id| self.slots[id].is_runnable = false)
    }
}

/// Runs the future, and all spawned tasks meanwhile, until it ends. A task must not call this.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let main = TASKS.with(|tasks| {
        assert!(!core::mem::replace(&mut tasks.is_running, true), "block_on was called from a task; use await");
        tasks.add(None)
    });
    let mut woken = Vec::new();
    loop {
        // Only those that are runnable now: a task that keeps waking itself mustn't hold up the devices.
        for _ in 0..TASKS.with(|tasks| tasks.runnable.len()) {
            let Some(id) = TASKS.with(Tasks::next) else { break };
            if id != main {
                run(id);
            } else if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker(main))) {
                TASKS.with(|tasks| {
                    tasks.free.push(main);
                    tasks.is_running = false;
                });
                return value;
            }
        }
        reactor::turn(TASKS.with(|tasks| tasks.runnable.is_empty()), &mut woken);
        woken.drain(..).for_each(Waker::wake);
    }
}

fn run(id: usize) {
    let Some(mut future) = TASKS.with(|tasks| tasks.slots[id].future.take()) else { return };
    match future.as_mut().poll(&mut Context::from_waker(&waker(id))) {
        Poll::Ready(()) => TASKS.with(|tasks| tasks.free.push(id)),
        Poll::Pending => TASKS.with(|tasks| tasks.slots[id].future = Some(future)),
    }
}

/// A waker is just a task's number. One that outlives its task wakes the slot's next tenant for nothing.
fn waker(id: usize) -> Waker {
    const TABLE: &RawWakerVTable = &RawWakerVTable::new(clone, wake, wake, |_| {});
    fn clone(id: *const ()) -> RawWaker {
        RawWaker::new(id, TABLE)
    }
    fn wake(id: *const ()) {
        TASKS.with(|tasks| tasks.wake(id.addr()));
    }
    // SAFETY: the pointer is never followed, and a guest has no other thread to send the waker to.
    unsafe { Waker::new(core::ptr::without_provenance(id), TABLE) }
}

/// Starts a task, which runs inside [`block_on`]. Await the result for the task's value, or drop it to let the task
/// run on alone.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    let outcome = Rc::new(Outcome { value: Cell::new(None), waiter: Cell::new(None) });
    let task = Task(outcome.clone());
    let body = Box::pin(async move {
        outcome.value.set(Some(future.await));
        outcome.waiter.take().into_iter().for_each(Waker::wake);
    });
    TASKS.with(|tasks| tasks.add(Some(body)));
    task
}

pub struct Task<T>(Rc<Outcome<T>>);

struct Outcome<T> {
    value: Cell<Option<T>>,
    waiter: Cell<Option<Waker>>,
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        self.0.waiter.set(Some(context.waker().clone()));
        self.0.value.take().map_or(Poll::Pending, Poll::Ready)
    }
}

pub async fn sleep(duration: Duration) {
    let timer = reactor::Timer::new(time::monotonic().saturating_add(duration));
    poll_fn(|context| timer.poll(context.waker())).await;
}
