//! Replaces a process's program.

pub mod command;
mod elf;
mod processes;
mod script;
pub mod service;
mod session;
mod stack;

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;

use elf::Elf;
use linux_raw_sys::general::{AT_FDCWD, PROT_EXEC, RLIMIT_STACK, SIGCHLD, SIGSEGV};
use solo5_abi::nabla::Registers;

use crate::fs::log;
use crate::memory::PAGE;
use crate::memory::user::Sink;
use crate::mm::{Commit, EVERYTHING, Place, READ_WRITE, Request, Traits};
use crate::platform::arch::SavedState;
use crate::security::Limit;
use crate::task::{Program, Thread, ptrace, signal};
use crate::tty::Context;
use crate::{Errno, Result, fs, task};

/// As on Linux: how many scripts may be each other's interpreters, and the longest argument.
const MOST_SCRIPTS: usize = 5;
pub const LONGEST_ARGUMENT: usize = 128 << 10;
/// A program that can lie anywhere goes a random way above this. Its heap follows it, then the stack, then mappings.
/// It is where Linux puts one, and the sanitizers have other uses for nearly all other addresses.
const BASE: u64 = 85 << 40;
const ROOM_FOR_HEAP: u64 = 256 << 30;
/// As on Linux, the stack starts with this much beyond the arguments. It grows as it is used.
const FIRST_STACK: u64 = 128 << 10;
/// A program that gains rights doesn't take a larger limit from its caller.
const MOST_SECURE_STACK: u64 = 8 << 20;

pub struct Command {
    /// These three are as for `execveat`.
    pub directory: i32,
    pub path: Vec<u8>,
    pub flags: u32,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

/// How many bytes the arguments and the environment may take, with their pointers.
pub fn room_for_arguments(cx: &Context) -> usize {
    (cx.limit(RLIMIT_STACK) / 4).clamp(128 << 10, 6 << 20) as usize
}

impl Command {
    /// What its strings take of the stack, with their pointers.
    fn size(&self) -> usize {
        self.arguments.iter().chain(&self.environment).map(|text| text.len() + 9).sum()
    }
}

/// On success, the current thread goes back to the new program, or ends if that turned out not to fit.
pub fn execute(mut command: Command, cx: &mut Context) -> Result<()> {
    task::check_user_limit_for_program(cx)?;
    if command.arguments.is_empty() {
        command.arguments.push(Vec::new());
    }
    let program = find_program(&mut command, cx)?;
    let interpreter = match program.interpreter(cx)? {
        Some(path) => Some(Elf::open(fs::open_executable(AT_FDCWD, &path, 0, cx)?, cx).or(Err(Errno::ELIBBAD))?),
        None => None,
    };
    if command.size() > room_for_arguments(cx) {
        return Err(Errno::E2BIG);
    }
    let grant = program.file.grant(cx)?;
    cx.credentials().for_program(grant)?;
    let is_secret = interpreter.iter().chain([&program]).any(|it| it.file.is_secret(cx));

    task::end_other_threads(cx)?;
    task::end_borrowers(&cx.process(), cx);
    // Until now, another thread could still give this one a seccomp filter.
    let credentials = cx.credentials().for_program(grant)?;
    let without_gain = cx.credentials().for_traced_program(grant)?;
    let (thread, former_id) = (cx.thread(), cx.thread().id.get());
    task::release_futexes(&thread, cx);
    let commit = || {
        let credentials = if thread.has_unprivileged_tracer() { without_gain } else { credentials };
        thread.take_programs_credentials(credentials, is_secret);
        let name = command.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        thread.name.replace(name[..name.len().min(task::LONGEST_NAME)].into());
        thread.process.program.replace(Program { file: Some(program.file.clone()), ..Program::default() });
    };
    task::leave_shared_vcpu(commit, cx)?;
    leave_old_program(&thread, cx);
    if let Err(error) = load(&thread, &command, program, interpreter, cx)
        && !thread.signals.is_ending()
    {
        let advice = if error == Errno::ENOMEM { "; raise its memory limit" } else { "" };
        log!(cx, "{} could not be loaded: {error:?}{advice}", command.path.escape_ascii());
        task::end_process(&thread.process, task::Ending::Killed(SIGSEGV), cx);
    }
    ptrace::stops::at_new_program(former_id, cx);
    Ok(())
}

/// Follows `#!` lines, and puts their words before the arguments.
fn find_program(command: &mut Command, cx: &mut Context) -> Result<Elf> {
    let mut file = fs::open_executable(command.directory, &command.path, command.flags, cx)?;
    if command.directory != AT_FDCWD && !command.path.starts_with(b"/") {
        let slash = if command.path.is_empty() { "" } else { "/" };
        command.path.splice(..0, format!("/dev/fd/{}{slash}", command.directory).into_bytes());
    }
    let mut path = command.path.clone();
    for _ in 0..=MOST_SCRIPTS {
        let mut head = [0; script::HEAD];
        let length = file.file.read_at(&file, &mut Sink::slice(&mut head), 0, cx)?;
        let Some((interpreter, argument)) = script::parse(&head[..length])? else { return Elf::open(file, cx) };
        let words = [Some(interpreter), argument, Some(&path)];
        command.arguments.splice(..1, words.into_iter().flatten().map(Vec::from));
        path = interpreter.into();
        file = fs::open_executable(AT_FDCWD, &path, 0, cx)?;
    }
    Err(Errno::ELOOP)
}

fn leave_old_program(thread: &Thread, cx: &mut Context) {
    thread.process.unshare_all();
    thread.process.family.has_executed.set(true);
    thread.process.family.exit_signal.set(SIGCHLD);
    ptrace::forget_ended_leader(&thread.process, cx);
    thread.id.set(thread.process.id);
    thread.process.memory.unmap(&EVERYTHING, cx);
    thread.process.aio.clear();
    thread.process.keyring.take();
    thread.keyrings.own.take();
    signal::reset_for_exec(thread, cx);
    for descriptor in cx.descriptors().all(cx) {
        if cx.descriptors().closes_on_exec(descriptor, cx) == Ok(true) {
            _ = cx.descriptors().close(descriptor, cx);
        }
    }
}

fn load(thread: &Thread, command: &Command, program: Elf, interpreter: Option<Elf>, cx: &mut Context) -> Result<()> {
    let space = &thread.process.memory;
    let mut random = [0; 2];
    if thread.process.settings.personality.get().randomizes_addresses() {
        cx.platform().entropy(&mut random);
    }
    let base = BASE + (u64::from(u16::from_le_bytes(random)) << 21) + (1 << 20);
    let top = base + ROOM_FOR_HEAP - (512 << 10);
    space.floor.set(top);
    if cx.credentials().is_secure {
        let limit = thread.process.limits.get(RLIMIT_STACK)?;
        thread.process.limits.impose(RLIMIT_STACK, Limit { current: limit.current.min(MOST_SECURE_STACK), ..limit });
    }
    let allowed = thread.process.limits.current(RLIMIT_STACK) & !(PAGE - 1);
    let strings = (command.size() + command.path.len()) as u64;
    let size = (strings + FIRST_STACK).min(allowed).max(strings + PAGE).next_multiple_of(PAGE);
    let rights = READ_WRITE | if program.wants_executable_stack() { PROT_EXEC } else { 0 };
    let traits = Traits { grows_down: true, ..Traits::default() };
    let request = Request::anonymous(Place::Exactly(top - size), size, rights);
    space.map(Request { commit: Commit::OnTouch, label: "[stack]", traits, ..request }, cx)?;

    let loaded = program.load(space, base, cx)?;
    space.heap.set((loaded.end, loaded.end));
    let linker = interpreter.as_ref().map(|interpreter| interpreter.load(space, 0, cx)).transpose()?;
    // Only the program itself is kept from writers while it runs.
    interpreter.as_ref().and_then(|interpreter| interpreter.file.file.handle()).inspect(|it| it.give_up_role());
    let stack = stack::build(top, command, &loaded, linker.as_ref().map_or(0, |linker| linker.bias), cx)?;

    let stack::Stack { pointer, arguments, environment, auxiliary } = stack;
    let program = Program { file: Some(program.file), arguments, environment, auxiliary, ..Program::default() };
    thread.process.program.replace(program);
    let rip = linker.unwrap_or(loaded).entry;
    thread.frame.registers.set(Registers { rip, rsp: pointer, rflags: 0x202, ..Registers::default() });
    thread.frame.xmm.take();
    let fresh = Box::new(SavedState::initial());
    fresh.load();
    thread.sched.saved.replace(Some(fresh));
    Ok(())
}
