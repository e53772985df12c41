//! `solo5-nabla load`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use launcher::flag::Flag;
use launcher::images::{self, Config, Name, Unikernel};
use launcher::linux::{DEFAULT_PATH, environment};
use launcher::{Error, cannot, print};
use nabla_host::progress::Meter;
use nabla_host::text::Size;
use nabla_pack::{Content, Extent, Writer};
use sha2::{Digest as _, Sha256};

use crate::archive::Archive;
use crate::compression::{Allowance, Compression, Watched};
use crate::digest::Digest;
use crate::layer::Root;
use crate::manifest::{self, Found, Layer};
use crate::{naming, read_options};

const LONGEST_USER_LIST: u64 = 8 << 20;

pub struct Options {
    pub is_quiet: bool,
    pub max_size: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { is_quiet: false, max_size: 64 << 30 }
    }
}

impl Options {
    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        match flag.option {
            "-q" | "--quiet" => self.is_quiet = flag.switch()?,
            "--max-size" => self.max_size = flag.read("a size such as 100G", |text| text.parse::<Size>().ok())?.0,
            "--platform" => flag.choice(&[("linux/amd64", ())])?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

pub struct Progress {
    meter: Option<Meter>,
    done: u64,
    total: Option<u64>,
}

impl Progress {
    pub fn new(verb: &'static str, total: Option<u64>, options: &Options) -> Self {
        Self { meter: (!options.is_quiet).then(|| Meter::new(verb)), done: 0, total }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        self.meter.iter_mut().for_each(|meter| meter.show_part(self.done, self.total));
    }
}

pub fn command(words: &[OsString]) -> Result<u8, Error> {
    let (mut options, mut inputs, mut tags) = (Options::default(), Vec::new(), Vec::new());
    let others = read_options(words, &["-i", "--input", "-t", "--tag", "--max-size", "--platform"], |flag| {
        match flag.option {
            "-i" | "--input" => inputs.push(flag.value()?),
            "-t" | "--tag" => tags.push(Name::require(flag.value()?)?),
            _ => return options.add(flag),
        }
        Ok(true)
    })?;
    inputs.extend(others.into_iter().map(OsString::as_os_str));
    let path = match inputs[..] {
        [] if io::stdin().is_terminal() => return Err("name an archive, or pipe one in".to_owned().into()),
        [] => None,
        [only] => (only != "-").then(|| Path::new(only)),
        _ => return Err("load takes one archive".to_owned().into()),
    };
    let failed = || cannot("load", path.unwrap_or("the standard input".as_ref()));
    let file = path.map_or_else(|| io::stdin().as_fd().try_clone_to_owned().map(File::from), File::open);
    let (file, scratch) = (file.map_err(failed())?, images::scratch()?);
    let archive = match path.filter(|path| path.is_dir()) {
        Some(folder) => Archive::Folder(folder.into()),
        None => Archive::of_file(file, &scratch, &options).map_err(failed())?,
    };
    let found = manifest::find(&archive).map_err(failed())?;
    if !tags.is_empty() && found.len() > 1 {
        return Err(format!("the archive holds {} images, and -t names one; load it, and use tag", found.len()).into());
    }

    // Nothing is stored until all is verified.
    let (mut allowance, mut packed) = (Allowance::new(options.max_size), Vec::new());
    for (number, image) in found.into_iter().enumerate() {
        let (root, given) = (scratch.path.join(number.to_string()), image.names.clone());
        packed.push((pack(&archive, image, &root, &mut allowance, &options).map_err(failed())?, root, given));
    }
    for (config, root, given) in packed {
        let names = if tags.is_empty() { naming::choose(&given, path, &config.id) } else { tags.clone() };
        for name in naming::store(&names, &root, config)? {
            print(&format!("Loaded image{}: {name}\n", if name.is_id() { " ID" } else { "" }))?;
        }
    }
    Ok(0)
}

/// Writes the image's root to `path`.
pub fn pack(
    archive: &Archive,
    image: Found,
    path: &Path,
    allowance: &mut Allowance,
    options: &Options,
) -> io::Result<Config> {
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    let (mut writer, mut root) = (Writer::new(&file)?, Root::default());
    let total = image.layers.iter().map(|layer| Ok(archive.open(&layer.file)?.limit())).sum::<io::Result<u64>>()?;
    let mut progress = Progress::new("unpacked", Some(total), options);
    for (layer, number) in image.layers.iter().zip(1..) {
        // Each file takes whole pages, so the image can be larger than its layers.
        let check_length = |length| Allowance::new(options.max_size).check(length);
        let unpack = |mut stream: &mut dyn io::Read| root.add_layer(&mut stream, &mut writer, check_length);
        read_layer(archive, layer, allowance, &mut progress, unpack)
            .map_err(|cause| io::Error::new(cause.kind(), format!("layer {number}: {cause}")))?;
    }

    let mut config = image.settings.into_config(&image.id);
    config.digests = image.digests.iter().map(Digest::to_string).collect();
    for (path, text) in [("/etc/passwd", &mut config.passwd), ("/etc/group", &mut config.group)] {
        let bytes = writer.read(file_at(&root, path).unwrap_or_default(), LONGEST_USER_LIST)?;
        *text = String::from_utf8_lossy(&bytes).into();
    }
    writer.finish(&root.tree)?;
    config.unikernel = find_unikernel(&root, &config, &file);
    Ok(config)
}

/// Hands over the layer's tar stream, and then verifies it.
fn read_layer(
    archive: &Archive,
    layer: &Layer,
    allowance: &mut Allowance,
    progress: &mut Progress,
    unpack: impl FnOnce(&mut dyn io::Read) -> io::Result<()>,
) -> io::Result<()> {
    let compression = Compression::of(BufReader::new(archive.open(&layer.file)?).fill_buf()?);
    let (mut stored, mut unpacked) = (Sha256::new(), Sha256::new());
    let is_hashed_twice = compression != Compression::None && layer.stored.is_some();
    let watch_stored = |piece: &[u8]| {
        progress.advance(piece.len());
        stored.update(if is_hashed_twice { piece } else { &[] });
        Ok(())
    };
    let mut source = BufReader::with_capacity(1 << 17, Watched(archive.open(&layer.file)?, watch_stored));
    let watch_unpacked = |piece: &[u8]| {
        unpacked.update(piece);
        allowance.spend(piece.len() as u64)
    };
    let mut stream = BufReader::with_capacity(1 << 17, Watched(compression.undo(&mut source)?, watch_unpacked));
    let outcome = unpack(&mut stream).and_then(|()| io::copy(&mut stream, &mut io::sink()));
    drop(stream);
    // Damage shows first as bad compressed data, and the digest says it better.
    if is_hashed_twice && !outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::FileTooLarge) {
        io::copy(&mut source, &mut io::sink())?;
        layer.stored.iter().try_for_each(|digest| digest.check(&stored.clone().into()))?;
    }
    outcome?;
    let unpacked = Digest::from(unpacked);
    layer.stored.iter().filter(|_| !is_hashed_twice).chain([&layer.unpacked]).try_for_each(|it| it.check(&unpacked))
}

fn file_at(root: &Root, path: &str) -> Option<Extent> {
    if let Content::File(extent) = root.find(path.as_bytes())?.content { Some(extent) } else { None }
}

fn find_unikernel(root: &Root, config: &Config, image: &File) -> Option<Unikernel> {
    let program = config.entrypoint.iter().chain(&config.command).next()?;
    let settings: Vec<_> = config.environment.iter().map(|setting| setting.clone().into_bytes()).collect();
    let path = environment::value(&settings, "PATH").map_or(DEFAULT_PATH.into(), String::from_utf8_lossy);
    let here = if program.starts_with('/') { "" } else { config.working_folder.as_deref().unwrap_or_default() };
    let mut folders = path.split(':').filter(|_| !program.contains('/')).chain([here]);
    let Extent { offset, size } = folders.find_map(|folder| file_at(root, &format!("{folder}/{program}")))?;
    let unikernel = Unikernel { program: program.clone(), offset, size };
    let has_notes = solo5_image::Notes::read(&unikernel.within(image)).is_ok();
    has_notes.then_some(unikernel)
}
