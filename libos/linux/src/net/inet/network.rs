//! Joins the TCP/IP stack to the device, the clock and the sockets' wait queues.

use alloc::boxed::Box;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::net::{IpAddr, SocketAddrV4};

use libos_net::{Device, Error, Family, Interface, LONGEST_FRAME, NEVER, SocketId, Stack, Subnet, flow_of};
use linux_raw_sys::general::{POLLIN, POLLOUT};
use linux_raw_sys::net::AF_INET6;

use super::Inet;
use crate::net::Context;
use crate::platform::convert::to_usize;
use crate::platform::{Handles, NetDevice};
use crate::sched;
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::time::{self, MILLISECOND, Nanos, SECOND};
use crate::sched::vcpu::outbox::{self, Outboxes};
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::sched::{KernelRef, Lock};

/// Sockets' buffers keep to this fraction of the guest's memory.
const BUDGET_DIVISOR: u64 = 4;
const SMALLEST_BUDGET: u64 = 1 << 20;
/// The most frames that are read before the program gets a turn.
const BATCH: usize = 256;
/// At the end, data that is still under way gets this long, if some arrives in each [`DRAIN_STALL`].
const DRAIN_LIMIT: Nanos = 30 * SECOND;
const DRAIN_STALL: Nanos = 2 * SECOND;

pub struct Network {
    stack: Lock<Stack>,
    /// By [`SocketId`].
    sockets: Lock<Vec<Option<Rc<Inet>>>>,
    device: Lock<Option<Rc<dyn NetDevice>>>,
    /// A server that can drive `device` in our place.
    server: Lock<Option<Rc<dyn NetDevice>>>,
    frame: Lock<Vec<u8>>,
    /// The last look at the device found several frames.
    busy: Cell<bool>,
}

struct Port {
    outboxes: Rc<Lock<Outboxes>>,
    has_offloads: bool,
    kernel: KernelRef,
}

impl Device for Port {
    fn transmit(&mut self, frame: &[u8]) {
        let (outboxes, has_offloads) = (self.outboxes.clone(), self.has_offloads);
        self.kernel.enter(frame, move |frame, cx: &sched::Context| {
            outboxes.write(cx).send(frame, || flow_of(frame, has_offloads), cx);
        });
    }
}

pub fn network(cx: &Context) -> &'static Network {
    cx.net().network.get_or_init(|| {
        let mut secret = [0; 16];
        cx.platform().entropy(&mut secret);
        let budget = SMALLEST_BUDGET.max(cx.machine().launch.memory_limit / BUDGET_DIVISOR);
        let network = Rc::new(Network {
            stack: Lock::new(Stack::new(secret, to_usize(budget))),
            sockets: Lock::default(),
            device: Lock::default(),
            server: Lock::default(),
            frame: Lock::default(),
            busy: Cell::new(false),
        });
        driver::register(network.clone(), cx);
        network
    })
}

/// Brings the interface up. An error is a line for the user.
pub fn start(cx: &Context) -> Result<(), String> {
    let machine = &cx.machine();
    let Some(wanted) = &machine.launch.network else { return Ok(()) };
    let find = |name: &str| {
        let device = machine.nets.iter().find(|device| device.name() == name);
        device.ok_or_else(|| format!("the network device '{name}' isn't attached"))
    };
    let (device, server) = (find(&wanted.device)?, wanted.server_device.as_deref().map(find).transpose()?);
    let subnet = |libos_launch::Subnet { address, prefix }| Subnet { address, prefix };
    let gateways =
        [wanted.ipv4.and_then(|it| it.gateway).map(IpAddr::V4), wanted.ipv6.and_then(|it| it.gateway).map(IpAddr::V6)];
    let interface = Interface {
        mac: device.mac(),
        mtu: device.mtu(),
        offloads: device.has_offloads(),
        subnets: wanted.subnets().map(subnet).collect(),
        gateways: gateways.into_iter().flatten().collect(),
        routes: wanted.routes.iter().map(|route| (subnet(route.to), route.gateway)).collect(),
        neighbours: wanted.neighbours.iter().map(|it| (it.address, it.mac)).collect(),
        is_new: wanted.is_new,
        proxy: wanted.proxy_port.and_then(|port| Some(SocketAddrV4::new(wanted.ipv4?.gateway?, port.try_into().ok()?))),
        has_router: wanted.has_server,
        is_shared: wanted.sidecar_ports.is_some() || wanted.claims_ports,
        claims_ports: wanted.claims_ports,
    };
    let network = network(cx);
    let port = |device: &Rc<dyn NetDevice>| {
        let (outboxes, has_offloads) = (Rc::new(Lock::new(Outboxes::new(device.clone()))), device.has_offloads());
        Box::new(Port { outboxes, has_offloads, kernel: cx.kernel_ref() })
    };
    network.device.replace(Some(device.clone()));
    network.server.replace(server.cloned());
    network.frame.write(cx).reserve_exact(LONGEST_FRAME);
    network.act(cx, |stack| {
        wanted.sidecar_ports.inspect(|ports| stack.set_ephemeral_ports(ports.first, ports.count));
        stack.attach(interface, port(device));
        server.inspect(|server| stack.attach_server(port(server)));
    });
    Ok(())
}

/// Sends what the last write has left to gather with the next.
pub fn flush(cx: &Context) {
    if let Some(network) = cx.net().network.get()
        && network.look(cx, |stack| stack.is_gathering())
    {
        network.act(cx, Stack::flush);
    }
}

/// Reads frames without asking the host whether there are any, if there probably are. True if there were.
pub fn receive_if_busy(cx: &Context) -> bool {
    cx.net()
        .network
        .get()
        .is_some_and(|network| network.busy.get() && network.act(cx, |stack| network.receive(stack, Handles::MAX, cx)))
}

/// For `/proc/net`. The inode and the user are 0 unless the program holds the socket.
pub struct Listed {
    pub socket: libos_net::Listed,
    pub is_v6: bool,
    pub inode: u64,
    pub user: u32,
}

pub fn list(cx: &Context) -> Vec<Listed> {
    let describe = |socket: libos_net::Listed| {
        let held = socket.id.and_then(|id| network(cx).socket(id, cx));
        let is_v6 = held.as_ref().map_or(socket.local.is_ipv6(), |it| it.common.family == AF_INET6);
        let (inode, user) = held.map_or((0, 0), |it| (it.common.inode, it.common.owner.0));
        Listed { socket, is_v6, inode, user }
    };
    super::close_shortcuts(cx);
    network(cx).act(cx, |stack| stack.list()).into_iter().map(describe).collect()
}

/// Adds `POLLRDNORM` and `POLLWRNORM`.
pub fn widen(events: Events) -> Events {
    events | if events & POLLIN != 0 { READABLE } else { 0 } | if events & POLLOUT != 0 { WRITABLE } else { 0 }
}

impl Network {
    /// For what sends nothing and wakes nobody.
    pub fn look<T>(&self, cx: &sched::Context, action: impl FnOnce(&mut Stack) -> T) -> T {
        action(&mut self.stack.write(cx))
    }

    pub fn act<T>(&self, cx: &sched::Context, action: impl FnOnce(&mut Stack) -> T) -> T {
        self.act_on(&mut self.stack.write(cx), cx, action)
    }

    fn act_on<T>(&self, stack: &mut Stack, cx: &sched::Context, action: impl FnOnce(&mut Stack) -> T) -> T {
        stack.set_time(time::monotonic(cx));
        let outcome = action(stack);
        while let Some((SocketId(index), events)) = stack.take_event() {
            if let Some(Some(socket)) = self.sockets.read(cx).get(index) {
                socket.common.queue.wake(widen(events), cx);
                if socket.common.signals.is_watched(cx) {
                    socket.signal(stack, events, cx);
                }
            }
        }
        if stack.is_gathering() {
            Context::of(cx).net().may_hold_back.set(true);
        }
        if stack.is_capturing() {
            crate::net::packet::deliver(stack.take_captured(), None, Context::of(cx));
        }
        outcome
    }

    /// The most that the device carries.
    pub fn largest_mtu(&self, cx: &Context) -> usize {
        self.device.read(cx).as_ref().map_or(0, |device| device.mtu())
    }

    pub fn mac(&self, cx: &Context) -> [u8; 6] {
        self.device.read(cx).as_ref().map_or([0; 6], |device| device.mac())
    }

    pub(super) fn socket(&self, SocketId(index): SocketId, cx: &Context) -> Option<Rc<Inet>> {
        self.sockets.read(cx).get(index).cloned()?
    }

    pub(super) fn all_sockets(&self, cx: &Context) -> Vec<Rc<Inet>> {
        self.sockets.read(cx).iter().flatten().cloned().collect()
    }

    /// Says where a socket's events go.
    pub fn direct_events(&self, SocketId(index): SocketId, socket: Option<Rc<Inet>>, cx: &Context) {
        let mut sockets = self.sockets.write(cx);
        if sockets.len() <= index {
            sockets.resize(index + 1, None);
        }
        sockets[index] = socket;
    }

    /// The device that frames come from.
    fn in_use(&self, stack: &Stack, cx: &sched::Context) -> Option<Rc<dyn NetDevice>> {
        let is_served = stack.interface().is_some_and(|it| it.has_router);
        self.server.read(cx).clone().filter(|_| is_served).or_else(|| self.device.read(cx).clone())
    }

    fn receive(&self, stack: &mut Stack, ready: Handles, cx: &sched::Context) -> bool {
        let Some(device) = self.in_use(stack, cx).filter(|device| ready >> device.handle() & 1 != 0) else {
            return false;
        };
        let take =
            if stack.interface().is_some_and(|it| it.has_router) { Stack::receive_from_server } else { Stack::receive };
        let count = self.read(&*device, |frame| take(stack, frame), cx);
        stack.send_bundle();
        self.busy.set(count > 1);
        count > 0
    }

    fn read(&self, device: &dyn NetDevice, mut take: impl FnMut(&[u8]), cx: &sched::Context) -> usize {
        let mut frame = self.frame.write(cx);
        frame.resize(LONGEST_FRAME, 0);
        (0..BATCH)
            .map_while(|_| device.receive(&mut frame).map(|length| take(&frame[..length.min(LONGEST_FRAME)])))
            .count()
    }

    /// Waits until the server has taken a socket's port in the namespace that the guest shares, if it does.
    pub fn claim(&self, id: SocketId, family: Family, cx: &mut Context) -> libos_net::Result<()> {
        let start = time::monotonic(cx);
        loop {
            let (outcome, waited) = (self.act(cx, |stack| stack.claim(id)), time::monotonic(cx) - start);
            match outcome {
                Ok(()) => return Ok(()),
                Err(Error::WouldBlock) if waited < DRAIN_LIMIT => nap(waited, cx),
                Err(error) => {
                    self.act(cx, |stack| stack.undo_claim(id, family));
                    return Err(if error == Error::WouldBlock { Error::NoNetwork } else { error });
                }
            }
        }
    }
}

/// For a while that grows with the time that the network server has taken so far.
fn nap(waited: Nanos, cx: &mut Context) {
    sched::sleep_uninterruptibly(time::after((waited / 4).clamp(MILLISECOND / 10, 10 * MILLISECOND), cx), cx);
}

impl Driver for Network {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let mut stack = self.stack.write(cx);
        if stack.is_gathering() {
            self.act_on(&mut stack, cx, Stack::flush);
        }
        let devices = [self.in_use(&stack, cx), self.server.read(cx).clone()];
        let handles = devices.iter().flatten().fold(0, |handles, device| handles | 1 << device.handle());
        Interest { handles, deadline: Some(stack.deadline()).filter(|&deadline| deadline != NEVER) }
    }

    fn service(&self, ready: Handles, cx: &sched::Context) {
        let mut stack = self.stack.write(cx);
        self.act_on(&mut stack, cx, |stack| {
            self.receive(stack, ready, cx);
            if let Some(server) = self.server.read(cx).as_ref().filter(|it| ready >> it.handle() & 1 != 0)
                && stack.interface().is_some_and(|it| !it.has_router)
            {
                self.read(&**server, |datagram| stack.receive_from_server(datagram), cx);
            }
            stack.run_timers();
            stack.send_bundle();
        });
    }

    /// On Linux the kernel outlives the program, and delivers what it wrote.
    fn finish(&self, cx: &mut sched::Context) {
        let cx = Context::of_mut(cx);
        let start = time::monotonic(cx);
        let (mut least, mut since) = (usize::MAX, start);
        loop {
            let (left, now) = (self.look(cx, |stack| stack.undelivered()), time::monotonic(cx));
            outbox::send_own(cx);
            let is_kept = !self.act(cx, Stack::bid_farewell);
            if left < least {
                (least, since) = (left, now);
            }
            if left == 0 && !is_kept || left != 0 && now - since > DRAIN_STALL || now - start > DRAIN_LIMIT {
                return;
            }
            nap(now - start, cx);
        }
    }
}
