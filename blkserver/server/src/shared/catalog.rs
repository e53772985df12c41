//! The shared server's volumes: who may attach which, and how they are made, changed and removed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use blk_client::backing::{SMALLEST_SECTOR, choose_sector_size};
use blk_client::control::{Attach, Grant, ServerStatus, Settings, StoreStatus, VolumeStatus};
use blk_client::ring::Ends;
use nabla_host::channel::Channel;
use nabla_host::text::Size;
use rustix::rand::{GetRandomFlags, getrandom};

use super::peer::Peer;
use crate::extents::Extents;
use crate::foreign::Foreign;
use crate::ledger::ACCOUNTS;
use crate::orders::{Medium, View};
use crate::store::table::{DATA_START, Record};
use crate::store::{Progress, Store, ram};
use crate::supervisor::{Disk, Supervisor, Tenant, Visitor, lock};

const LONGEST_NAME: usize = 128;
const MOST_PRINCIPALS: usize = 64;
const MOST_TENANTS: usize = 2048;
/// For a user who is no administrator.
const MOST_TENANTS_OF_A_USER: usize = 1024;
/// How long to wait for the last I/O of a guest that has ended.
const DRAIN: Duration = Duration::from_secs(30);

/// A refusal that a reconnector must not outwait, because the volume's bytes may no longer be those that its guest left.
#[derive(Debug)]
pub struct Lasting(String);

impl fmt::Display for Lasting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Lasting {}

#[derive(Clone)]
struct Volume {
    record: Record,
    disk: Arc<Disk>,
    alignment: u32,
    account: usize,
    /// Being shrunk or removed.
    withdrawn: bool,
}

impl Volume {
    fn is_ram(&self) -> bool {
        self.disk.traits.medium == Medium::Ram
    }
}

type Volumes = BTreeMap<String, Volume>;

pub struct Catalog {
    supervisor: &'static Supervisor,
    /// Held for the whole of a change, however long, so changes come one at a time. Attaching doesn't need it.
    store: Mutex<Option<Store>>,
    /// Never held across I/O.
    volumes: Mutex<Volumes>,
    /// The store's path, disk and room for volumes.
    summary: Option<(PathBuf, Arc<Disk>, u64)>,
}

impl Catalog {
    pub fn new(supervisor: &'static Supervisor, store: Option<(PathBuf, Store)>) -> Self {
        let mut volumes = Volumes::new();
        if let Some((_, Store { table, disk, alignment, .. })) = &store {
            for (account, record) in table.volumes.iter().cloned().enumerate() {
                let volume = Volume { record, disk: disk.clone(), alignment: *alignment, account, withdrawn: false };
                volumes.insert(volume.record.name.clone(), volume);
            }
        }
        let summary =
            store.as_ref().map(|(path, it)| (path.clone(), it.disk.clone(), it.table.size.saturating_sub(DATA_START)));
        Self { supervisor, store: Mutex::new(store.map(|(_, store)| store)), volumes: Mutex::new(volumes), summary }
    }

    pub fn attach(
        &self,
        request: &Attach,
        ends: Foreign<Ends>,
        peer: &Peer,
        client: &Arc<Foreign<Channel>>,
    ) -> Result<Grant> {
        let &Attach { volume: ref name, read_only, guest, resume, .. } = request;
        let (volumes, Volume { record, disk, alignment, account, withdrawn }) = self.settled(name)?;
        ensure!(
            peer.may_read(&record),
            "user {} has no access to volume '{name}'; see `solo5-blkserver volume set --help`",
            peer.user
        );
        ensure!(
            read_only || peer.may_write(&record),
            "user {} may only read volume '{name}'; attach it read-only",
            peer.user
        );
        ensure!(!withdrawn, "volume '{name}' is being shrunk or removed");
        let capacity = resume.map_or(record.size, |earlier| earlier.capacity);
        if resume.is_some_and(|earlier| earlier.id != record.id) || capacity > record.size {
            bail!(Lasting(format!("volume '{name}' has been replaced or shrunk")));
        }
        let sector_size = choose_sector_size(request.sector_size, alignment, capacity)
            .map_err(|problem| anyhow!("volume '{name}' {problem}"))?;

        let tenants = self.supervisor.tenants();
        if let Some(rival) = tenants.iter().find(|it| it.view.account == account && !(read_only && it.view.read_only)) {
            bail!(Lasting(format!("{}, or attach both read-only", in_use(name, rival))));
        }
        let own = tenants.iter().filter(|it| it.visitor.as_ref().is_some_and(|it| it.user == peer.user)).count();
        ensure!(
            tenants.len() < MOST_TENANTS,
            "the storage server has its limit of {MOST_TENANTS} attachments; stop a guest"
        );
        ensure!(
            own < MOST_TENANTS_OF_A_USER || peer.is_administrator(),
            "user {} has the limit of {own} attachments; stop a guest",
            peer.user
        );

        let grant = Grant { id: record.id, capacity, sector_size, ram: disk.traits.medium == Medium::Ram };
        let view = View { extents: record.extents, capacity, sector_size, read_only, account };
        let visitor = Some(Visitor { user: peer.user, guest, _connection: client.clone() });
        self.supervisor.add(Tenant { label: format!("volume '{name}'"), disk, view, ends, visitor }, record.limits);
        drop(volumes);
        Ok(grant)
    }

    pub fn create(&self, name: &str, size: u64, in_ram: bool, settings: Settings, progress: Progress) -> Result<()> {
        check_name(name)?;
        let mut record = Record { name: name.to_owned(), id: random_id()?, ..Record::default() };
        apply(settings, &mut record)?;
        let mut store = lock(&self.store);
        let account = {
            let volumes = lock(&self.volumes);
            ensure!(!volumes.contains_key(name), "volume '{name}' exists; remove it, or choose another name");
            let taken: BTreeSet<_> = volumes.values().map(|volume| volume.account).collect();
            let free = (0..ACCOUNTS).find(|account| !taken.contains(account));
            free.with_context(|| format!("the server has its limit of {ACCOUNTS} volumes; remove one"))?
        };
        let (disk, alignment) = match &*store {
            _ if in_ram => (Arc::new(Disk::in_memory(ram::create()?)), SMALLEST_SECTOR),
            Some(store) => (store.disk.clone(), store.alignment),
            None => bail!("the server has no store; add --ram, or start it with --store"),
        };
        self.supervisor.ledger.account(account).reset();
        self.give_size(&mut store, Volume { record, disk, alignment, account, withdrawn: false }, size, progress)
    }

    /// A guest that has the volume attached goes on seeing the old size.
    pub fn resize(&self, name: &str, size: u64, shrink: bool, progress: Progress) -> Result<()> {
        let mut store = lock(&self.store);
        let volume = self.find(name)?;
        let old = volume.record.size;
        if size >= old {
            return self.give_size(&mut store, volume, size, progress);
        }
        ensure!(
            shrink,
            "volume '{name}' has {}, and would lose all beyond {}; add --shrink to allow that",
            Size(old),
            Size(size)
        );
        self.withdraw(name, || self.give_size(&mut store, volume, size, progress))
    }

    pub fn set(&self, name: &str, settings: Settings) -> Result<()> {
        let mut store = lock(&self.store);
        let mut volume = self.find(name)?;
        apply(settings, &mut volume.record)?;
        let (account, limits) = (volume.account, volume.record.limits);
        self.publish(&mut store, volume)?;
        self.supervisor.set_limits(account, limits);
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let mut store = lock(&self.store);
        let volume = self.find(name)?;
        self.withdraw(name, || {
            store.as_mut().filter(|_| !volume.is_ram()).map_or(Ok(()), |store| store.record(name, None))?;
            lock(&self.volumes).remove(name);
            Ok(())
        })
    }

    pub fn record_flush_failure(&self) {
        if let Some(Err(error)) = lock(&self.store).as_mut().map(|store| store.record_flush_failure(true)) {
            crate::say(format!("the next server will not know of the failed flush: {error:#}"));
        }
    }

    pub fn status(&self, peer: &Peer) -> (ServerStatus, Vec<VolumeStatus>) {
        let volumes: Vec<_> = lock(&self.volumes).values().cloned().collect();
        let used: u64 = volumes.iter().map(|volume| volume.record.extents.length()).sum();
        let store = self.summary.as_ref().map(|(path, disk, size)| StoreStatus {
            path: path.to_string_lossy().into_owned(),
            size: *size,
            free: size - used,
            direct: disk.traits.medium == Medium::Uncached,
            flush_failed: disk.flush_failed.load(Relaxed),
        });
        let mut guests = BTreeMap::<_, Vec<_>>::new();
        for tenant in self.supervisor.tenants().iter().filter(|tenant| !tenant.ends.guest_is_gone()) {
            guests.entry(tenant.view.account).or_default().extend(tenant.visitor.as_ref().map(|visitor| visitor.guest));
        }
        let describe = |volume: Volume| VolumeStatus {
            ram: volume.is_ram(),
            name: volume.record.name,
            size: volume.record.size,
            sector_size: volume.alignment,
            limits: volume.record.limits,
            writers: volume.record.writers,
            readers: volume.record.readers,
            guests: guests.remove(&volume.account).unwrap_or_default(),
            counts: self.supervisor.ledger.account(volume.account).read(),
        };
        let (worker_pid, restarts) = self.supervisor.worker();
        let visible = volumes.into_iter().filter(|volume| peer.may_read(&volume.record));
        (ServerStatus { pid: std::process::id(), worker_pid, restarts, store }, visible.map(describe).collect())
    }

    fn give_size(&self, store: &mut Option<Store>, mut volume: Volume, size: u64, progress: Progress) -> Result<()> {
        let sector = u64::from(volume.alignment);
        ensure!(
            size != 0 && size.is_multiple_of(sector),
            "a volume can't have {size} bytes; choose a multiple of the sector size, {sector}"
        );
        volume.record.extents = match store.as_ref().filter(|_| !volume.is_ram()) {
            Some(store) => store.make_room(&volume.record, size, progress)?,
            None => ram::resize(&volume.disk.file, volume.record.size, size, progress).map(|()| Extents::default())?,
        };
        volume.record.size = size;
        self.publish(store, volume)
    }

    /// Records a volume, and only then lets guests attach it.
    fn publish(&self, store: &mut Option<Store>, volume: Volume) -> Result<()> {
        if let Some(store) = store.as_mut().filter(|_| !volume.is_ram()) {
            store.record(&volume.record.name, Some(&volume.record))?;
        }
        lock(&self.volumes).insert(volume.record.name.clone(), volume);
        Ok(())
    }

    /// Runs a change that gives up space, with no tenant on the volume and none of its I/O in flight.
    /// If the change fails, the table on the disk may hold it all the same, so the volume stays as it was only here.
    fn withdraw(&self, name: &str, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = |volumes: &mut Volumes, withdrawn| volumes.get_mut(name).map(|volume| volume.withdrawn = withdrawn);
        let (mut volumes, volume) = self.settled(name)?;
        if let Some(tenant) = self.supervisor.tenants().iter().find(|tenant| tenant.view.account == volume.account) {
            bail!(in_use(name, tenant));
        }
        mark(&mut volumes, true);
        drop(volumes);
        let result = change();
        mark(&mut lock(&self.volumes), false);
        result
    }

    fn find(&self, name: &str) -> Result<Volume> {
        look_up(&lock(&self.volumes), name)
    }

    /// A volume, once the guests that have ended are off it, and the lock that keeps others from coming.
    fn settled(&self, name: &str) -> Result<(MutexGuard<'_, Volumes>, Volume)> {
        self.supervisor.await_departures(self.find(name)?.account, DRAIN);
        let volumes = lock(&self.volumes);
        look_up(&volumes, name).map(|volume| (volumes, volume))
    }
}

fn look_up(volumes: &Volumes, name: &str) -> Result<Volume> {
    check_name(name)?;
    volumes
        .get(name)
        .cloned()
        .with_context(|| format!("there is no volume '{name}'; `solo5-blkserver volume ls` lists them"))
}

fn in_use(name: &str, tenant: &Tenant) -> String {
    format!(
        "volume '{name}' is in use by process {}; stop it",
        tenant.visitor.as_ref().map_or(0, |visitor| visitor.guest)
    )
}

fn check_name(name: &str) -> Result<()> {
    ensure!(name.len() <= LONGEST_NAME, "a volume's name can have at most {LONGEST_NAME} characters");
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    ensure!(is_plain, "'{name}' is no volume name; use ASCII letters and digits, and after the first also . _ -");
    Ok(())
}

fn apply(settings: Settings, record: &mut Record) -> Result<()> {
    let Record { limits, writers, readers, .. } = record;
    limits.bytes_per_second = settings.bytes_per_second.unwrap_or(limits.bytes_per_second);
    limits.operations_per_second = settings.operations_per_second.unwrap_or(limits.operations_per_second);
    for (list, new) in [(writers, settings.writers), (readers, settings.readers)] {
        *list = new.unwrap_or_else(|| list.clone());
        ensure!(
            list.len() <= MOST_PRINCIPALS,
            "a volume can name at most {MOST_PRINCIPALS} writers and as many readers; use a group"
        );
    }
    Ok(())
}

fn random_id() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(bytes))
}
