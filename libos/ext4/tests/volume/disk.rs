//! A disk that finishes requests in any order and can lose power, and e2fsprogs to make and judge it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Output};
use std::rc::Rc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use libos_dirty::{Damaged, Memory, Table};
use libos_ext4::{BLOCK, BlockCompletion, BlockRequest, Error, Host, Result, Time, Volume};
use rustix::fs::{SeekFrom, seek};
use solo5_abi::nabla::{operation, status};
use tempfile::NamedTempFile;

/// By byte offset. Blocks that are missing are zeroes.
pub type Blocks = BTreeMap<u64, Rc<[u8]>>;

#[derive(Clone)]
pub struct Image {
    pub size: u64,
    pub blocks: Blocks,
}

fn tool(name: &str, words: &[&str], path: &Path) -> Output {
    Command::new(name).env("PATH", "/usr/sbin:/sbin").args(words).arg(path).output().expect("e2fsprogs is installed")
}

/// The tools flush, which is slow anywhere but in memory.
fn temporary_file() -> NamedTempFile {
    NamedTempFile::new_in("/dev/shm").or_else(|_| NamedTempFile::new()).unwrap()
}

impl Image {
    pub fn new(mebibytes: u64, options: &[&str]) -> Self {
        let words = [&["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-O", "^orphan_file"], options].concat();
        Self::blank(mebibytes << 20).after("mke2fs", &words, &[0])
    }

    pub fn blank(size: u64) -> Self {
        Self { size, blocks: Blocks::new() }
    }

    /// What `debugfs` makes of it with these commands.
    pub fn edited(&self, commands: &str) -> Self {
        let script = temporary_file();
        std::fs::write(&script, commands).unwrap();
        self.after("debugfs", &["-w", "-f", script.path().to_str().unwrap()], &[0])
    }

    fn to_file(&self) -> NamedTempFile {
        let file = temporary_file();
        file.as_file().set_len(self.size).unwrap();
        self.blocks.iter().for_each(|(offset, bytes)| file.as_file().write_all_at(bytes, *offset).unwrap());
        file
    }

    fn of_file(file: &File) -> Self {
        let (mut blocks, mut offset) = (Blocks::new(), 0);
        while let Ok(start) = seek(file, SeekFrom::Data(offset)) {
            let mut block = vec![0; BLOCK];
            file.read_exact_at(&mut block, start).unwrap();
            blocks.extend((block != [0; BLOCK]).then(|| (start, block.into())));
            offset = start + BLOCK as u64;
        }
        Self { size: file.metadata().unwrap().len(), blocks }
    }

    /// What a tool makes of it.
    pub fn after(&self, name: &str, words: &[&str], statuses: &[i32]) -> Self {
        let file = self.to_file();
        let output = tool(name, words, file.path());
        assert!(statuses.contains(&output.status.code().unwrap()), "{output:?}");
        Self::of_file(file.as_file())
    }

    fn needs_recovery(&self) -> bool {
        self.blocks.get(&0).is_some_and(|block| block[1024 + 0x60] & 4 != 0)
    }

    pub fn debugfs(&self, request: &str) -> Vec<u8> {
        tool("debugfs", &["-R", request], self.to_file().path()).stdout
    }

    /// `e2fsck` has nothing at all to ask.
    pub fn assert_clean(&self) {
        let output = tool("e2fsck", &["-fn"], self.to_file().path());
        let text = String::from_utf8_lossy(&output.stdout).into_owned() + &String::from_utf8_lossy(&output.stderr);
        let questions = text.lines().filter(|line| line.contains("? no") && !line.contains("Optimize?"));
        assert!(output.status.success() && questions.count() == 0 && !text.contains("journal"), "{text}");
    }

    /// Lets `e2fsck` replay the journal and free the orphans, and nothing else.
    pub fn replayed(&self) -> Self {
        let file = self.to_file();
        let output = tool("e2fsck", &["-p"], file.path());
        let text = String::from_utf8_lossy(&output.stdout);
        let is_routine =
            |line: &str| ["recovering journal", "Clearing orphaned", ": clean,"].iter().any(|it| line.contains(it));
        assert!(output.status.success() && text.lines().all(is_routine), "{output:?}");
        Self::of_file(file.as_file())
    }
}

/// This process's own memory, from a page that stands for the start of a guest's.
pub struct OwnMemory(*mut u8);

impl Memory for OwnMemory {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged> {
        let address = self.0.addr().wrapping_add(offset.try_into().unwrap());
        // SAFETY: what a table refers to is kept alive, if the driver is right.
        unsafe { bytes.as_mut_ptr().copy_from(std::ptr::with_exposed_provenance(address), bytes.len()) };
        Ok(())
    }
}

pub struct Disk {
    pub memory: OwnMemory,
    /// One in this many calls from the volume, many of which come in the middle of a change, first records the disk on
    /// which a flusher has finished what a kill at that moment would leave.
    pub kill_odds: Cell<u32>,
    pub kills: RefCell<Vec<Rc<Disk>>>,
    /// On a flusher's disk: how far it has come, and what its own death at one in this many calls would leave.
    pub progress: AtomicU8,
    pub interruption_odds: Cell<u32>,
    pub interruptions: RefCell<Vec<Rc<Disk>>>,
    /// It finishes a request only when it is waited for.
    pub is_slow: Cell<bool>,
    /// The blocks that take room on the host, and how many more may.
    allocated: RefCell<BTreeSet<u64>>,
    pub room: Cell<usize>,
    /// An image doesn't tell which holes were allocated for the blocks in its journal.
    knows_room: Cell<bool>,
    pub allocations: Cell<usize>,
    pub durable: RefCell<Image>,
    /// Completed but not flushed, in order.
    volatile: RefCell<Vec<(u64, Rc<[u8]>)>>,
    latest: RefCell<Blocks>,
    /// Each with the number of volatile writes that had completed when it came.
    queued: RefCell<Vec<(BlockRequest, usize)>>,
    finished: RefCell<Vec<BlockCompletion>>,
    random: RefCell<Rng>,
    /// One in this many completions first records what a power cut would leave.
    pub cut_odds: Cell<u32>,
    pub cuts: RefCell<Vec<Image>>,
    pub is_broken: Cell<bool>,
    pub flushes: Cell<usize>,
    pub reads: Cell<usize>,
    pub reports: RefCell<Vec<Error>>,
    clock: Cell<u32>,
}

impl Disk {
    pub fn new(image: &Image, seed: u64) -> Rc<Self> {
        #[repr(align(4096))]
        struct Start([u8; BLOCK]);
        Rc::new(Self {
            memory: OwnMemory(Box::leak(Box::new(Start([0; BLOCK]))).0.as_mut_ptr()),
            kill_odds: Cell::new(0),
            kills: RefCell::default(),
            progress: AtomicU8::new(0),
            interruption_odds: Cell::new(0),
            interruptions: RefCell::default(),
            is_slow: Cell::new(false),
            allocated: RefCell::new(image.blocks.keys().copied().collect()),
            room: Cell::new(usize::MAX / 2),
            knows_room: Cell::new(!image.needs_recovery()),
            allocations: Cell::new(0),
            durable: RefCell::new(image.clone()),
            volatile: RefCell::default(),
            latest: RefCell::new(image.blocks.clone()),
            queued: RefCell::default(),
            finished: RefCell::default(),
            random: RefCell::new(Rng::with_seed(seed)),
            cut_odds: Cell::new(0),
            cuts: RefCell::default(),
            is_broken: Cell::new(false),
            flushes: Cell::new(0),
            reads: Cell::new(0),
            reports: RefCell::default(),
            clock: Cell::new(0),
        })
    }

    /// With the smallest cache, so that blocks are evicted all the time.
    pub fn mount(self: &Rc<Self>) -> Volume {
        Volume::mount(self.clone(), false, 0).unwrap()
    }

    /// Keeps a random part of what wasn't flushed, block by block.
    pub fn power_cut(&self) -> Image {
        let (mut image, mut random) = (self.durable.borrow().clone(), self.random.borrow_mut());
        let kept = [2, 5, 9, 10][random.usize(..4)];
        image.blocks.extend(self.volatile.borrow().iter().filter(|_| random.u8(..10) < kept).cloned());
        image
    }

    /// A second disk, in the state that a kill would leave this one in. Some of the queued writes have been done.
    pub fn after_kill(&self) -> Rc<Self> {
        let mut random = self.random.borrow_mut();
        let disk = Self::new(&self.durable.borrow(), random.u64(..));
        disk.volatile.replace(self.volatile.borrow().clone());
        disk.latest.replace(self.latest.borrow().clone());
        disk.allocated.replace(self.allocated.borrow().clone());
        disk.room.set(self.room.get());
        disk.progress.store(self.progress.load(SeqCst), SeqCst);
        disk.knows_room.set(self.knows_room.get());
        let queued = self.queued.borrow();
        disk.queued
            .borrow_mut()
            .extend(queued.iter().filter(|(it, _)| it.operation != operation::READ && random.bool()));
        while !disk.queued.borrow().is_empty() {
            disk.finish_one();
        }
        disk.finished.take();
        disk
    }

    /// What a flusher makes of a kill now. `cut_odds` are the flusher's.
    pub fn flushed_after_kill(&self, cut_odds: u32) -> Rc<Self> {
        let disk = self.after_kill();
        disk.cut_odds.set(cut_odds);
        self.flush_to(&disk);
        disk
    }

    /// Runs a flusher on `disk`, with the table of the guest that has this one.
    pub fn flush_to(&self, disk: &Rc<Self>) {
        let records = libos_dirty::read(&self.memory, 0).unwrap();
        if !records.is_empty() {
            libos_ext4::finish(disk.clone(), &records, &self.memory, u64::MAX, &disk.progress).unwrap();
        }
    }

    fn happens(&self, odds: &Cell<u32>) -> bool {
        odds.get() > 0 && self.random.borrow_mut().u32(..odds.get()) == 0
    }

    fn risk_a_kill(&self) {
        if self.happens(&self.kill_odds) {
            self.kills.borrow_mut().push(self.flushed_after_kill(100));
        }
        if self.happens(&self.interruption_odds) {
            self.interruptions.borrow_mut().push(self.after_kill());
        }
    }

    pub fn allocate_all(&self) {
        self.take_room(0, self.capacity());
    }

    /// All of these blocks, or none.
    fn take_room(&self, offset: u64, length: u64) -> bool {
        let allocated = &mut self.allocated.borrow_mut();
        let holes: Vec<_> = (offset..offset + length).step_by(BLOCK).filter(|it| !allocated.contains(it)).collect();
        let Some(left) = self.room.get().checked_sub(holes.len()) else { return false };
        self.room.set(left);
        allocated.extend(holes);
        true
    }

    fn finish_one(&self) {
        let at = self.random.borrow_mut().usize(..self.queued.borrow().len());
        let (request, covered) = self.queued.borrow_mut().remove(at);
        if self.happens(&self.cut_odds) {
            self.cuts.borrow_mut().push(self.power_cut());
        }
        let bytes = std::ptr::slice_from_raw_parts_mut(request.buffer as *mut u8, request.length.try_into().unwrap());
        match request.operation {
            _ if self.is_broken.get() => {}
            // SAFETY: the promise of `submit`.
            operation::READ => self.read(request.offset, unsafe { &mut *bytes }).unwrap(),
            operation::WRITE => {
                assert!(request.offset + request.length <= self.capacity());
                let room = self.room.replace(0);
                let has_room = self.take_room(request.offset, request.length);
                assert!(has_room || !self.knows_room.get(), "no room was taken for {request:?}");
                self.room.set(room);
                // SAFETY: as above.
                for (offset, block) in (request.offset..).step_by(BLOCK).zip(unsafe { &*bytes }.chunks(BLOCK)) {
                    let block = Rc::<[u8]>::from(block);
                    self.latest.borrow_mut().insert(offset, block.clone());
                    self.volatile.borrow_mut().push((offset, block));
                }
            }
            operation::DISCARD => {
                for offset in (request.offset..request.offset + request.length).step_by(BLOCK) {
                    self.room.set(self.room.get() + usize::from(self.allocated.borrow_mut().remove(&offset)));
                    if self.latest.borrow_mut().remove(&offset).is_some() {
                        self.volatile.borrow_mut().push((offset, Rc::from([0; BLOCK])));
                    }
                }
            }
            _ => {
                self.flushes.set(self.flushes.get() + 1);
                self.durable.borrow_mut().blocks.extend(self.volatile.borrow_mut().drain(..covered));
            }
        }
        let status = if self.is_broken.get() { status::FAILED } else { status::OK };
        self.finished.borrow_mut().push(BlockCompletion {
            tag: request.tag,
            status: status.try_into().unwrap(),
            reserved: 0,
        });
    }
}

impl Host for Disk {
    fn capacity(&self) -> u64 {
        self.durable.borrow().size
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.is_broken.get() || offset + buffer.len() as u64 > self.capacity() {
            return Err(Error::Device);
        }
        self.reads.set(self.reads.get() + 1);
        for (offset, block) in (offset..).step_by(BLOCK).zip(buffer.chunks_mut(BLOCK)) {
            block.copy_from_slice(self.latest.borrow().get(&offset).map_or(&[0; BLOCK], |bytes| bytes));
        }
        Ok(())
    }

    fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        self.risk_a_kill();
        self.allocations.set(self.allocations.get() + 1);
        if self.take_room(offset, length) { Ok(()) } else { Err(Error::NoSpace) }
    }

    fn dirty_table(&self) -> Table {
        // SAFETY: the page is for nothing else. A later mount's table hides an earlier one's.
        unsafe { Table::listed(self.memory.0, 0) }
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        self.risk_a_kill();
        let mut queued = self.queued.borrow_mut();
        let taken = requests.len().min(20 - queued.len());
        queued.extend(requests[..taken].iter().map(|request| (*request, self.volatile.borrow().len())));
        Ok(taken)
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        while !self.is_slow.get() && !self.queued.borrow().is_empty() && self.random.borrow_mut().bool() {
            self.finish_one();
        }
        self.risk_a_kill();
        let mut finished = self.finished.borrow_mut();
        completions.iter_mut().map_while(|slot| finished.pop().map(|completion| *slot = completion)).count()
    }

    fn wait(&self) {
        if self.finished.borrow().is_empty() {
            assert!(!self.queued.borrow().is_empty(), "it waits for nothing");
            self.finish_one();
        }
    }

    fn wake(&self) {}

    fn now(&self) -> Time {
        self.risk_a_kill();
        self.clock.set(self.clock.get() + 1);
        Time { seconds: 1_700_000_000, nanoseconds: self.clock.get() }
    }

    fn is_short_of_memory(&self) -> bool {
        self.risk_a_kill();
        false
    }

    fn report(&self, error: Error) {
        self.reports.borrow_mut().push(error);
    }
}
