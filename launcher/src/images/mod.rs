//! The store of images, and the commands `images` and `rmi`.

mod format;
mod name;
mod sandbox;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use blk_client::size::Size;
pub use format::Config;
pub use name::Name;
pub use sandbox::Sandbox;
use serde_json::json;
use tender_loader::Shown;

use crate::{Error, cannot, home, say};

const FOLDER: &str = "images";
pub const LISTING_HINT: &str = "`solo5-nabla images` lists them";

pub struct Image {
    pub name: Name,
    pub file: File,
    pub config: Config,
}

fn path_of(name: &Name) -> Result<PathBuf, Error> {
    Ok(home::folder(FOLDER)?.join(name.file_name()))
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Image {
    /// A store that is missing, or is another user's, has no images.
    pub fn open(name: Name) -> Result<Option<Self>, Error> {
        let Ok(path) = path_of(&name) else { return Ok(None) };
        let file = match File::open(&path) {
            Ok(file) => file,
            Err(_) if !path.exists() => return Ok(None),
            Err(cause) => return Err(cannot("open", path)(cause)),
        };
        let config = Config::read(&file).map_err(|problem| format!("the image {name} {problem}"))?;
        Ok(Some(Self { name, file, config }))
    }
}

/// Turns the EROFS file at `root` into the image `name`.
pub fn store(name: &Name, root: &Path, config: &Config) -> Result<(), Error> {
    home::make_folder(&home::folder(FOLDER)?)?;
    let path = path_of(name)?;
    let finish = || -> io::Result<()> {
        let file = File::options().write(true).open(root)?;
        config.append_to(&file)?;
        rustix::fs::fchmod(&file, 0o444.into())?;
        file.sync_all()?;
        fs::rename(root, &path)?;
        home::sync_folder_of(&path)
    };
    finish().map_err(cannot("write", &path))
}

/// As Docker does, it goes on after a name that fails.
pub fn remove_all(words: &[OsString]) -> Result<u8, Error> {
    let remove = |word: &OsString| -> Result<(), Error> {
        let name = Name::require(word)?;
        let path = path_of(&name)?;
        fs::remove_file(&path).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => format!("there is no image {name}; {LISTING_HINT}").into(),
            _ => cannot("remove", &path)(cause),
        })
    };
    if words.is_empty() {
        return Err(format!("name the images to remove; {LISTING_HINT}").into());
    }
    Ok((words.iter().filter_map(|word| remove(word).err()).map(say).count() > 0).into())
}

pub fn listing(json: bool) -> Result<String, Error> {
    let folder = home::folder(FOLDER)?;
    let mut names: Vec<_> = match fs::read_dir(&folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        entries => {
            entries.map_err(cannot("read", &folder))?.filter_map(|it| Name::of_file(&it.ok()?.file_name())).collect()
        }
    };
    names.sort();
    let images = names.into_iter().filter_map(|name| Image::open(name).map_err(say).ok()?);
    let images = images.map(|image| (image.file.metadata().map_or(0, |it| it.len()), image));
    if json {
        let entry = |(size, Image { name, config, .. })| {
            json!({
                "repository": name.repository, "tag": name.tag, "created": config.created, "size": size,
                "command": config.command, "environment": config.environment,
                "working_folder": config.working_folder, "user": config.user,
            })
        };
        return Ok(format!("{:#}\n", images.map(entry).collect::<serde_json::Value>()));
    }
    let mut rows = vec![["REPOSITORY", "TAG", "CREATED", "SIZE", "COMMAND"].map(String::from)];
    rows.extend(images.map(|(size, Image { name, config, .. })| {
        let command = Shown(config.command.join(" ")).to_string();
        [name.repository, name.tag, age(now().saturating_sub(config.created)), Size(size).to_string(), command]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0) + 3;
    let line = |row: &[String; 5]| (0..4).map(|it| format!("{:1$}", row[it], width(it))).collect::<String>() + &row[4];
    Ok(rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect())
}

fn age(seconds: u64) -> String {
    let units = [(86400, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "second"));
    let count = seconds / length;
    format!("{count} {unit}{} ago", if count == 1 { "" } else { "s" })
}
