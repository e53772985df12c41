//! Turns an instance's record back into a guest.

use std::env::set_current_dir;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;

use launcher::images::{Config, Image, LISTING_HINT, Name};
use launcher::run_options::{self, Request};
use launcher::{Error, Guest, Settings};

use crate::instance::Instance;
use crate::kept_image;
use crate::record::Word;

impl Instance {
    pub fn words(&self) -> Vec<OsString> {
        self.record.words.iter().map(Word::to_os_string).collect()
    }

    /// It gives this process, which must have one thread, the working folder and storage server that `run` had.
    pub fn settings(&self) -> Result<Settings, Error> {
        let record = &self.record;
        if set_current_dir(record.folder.to_os_string()).is_err() {
            self.enter_removed_folder().map_err(self.cannot("start"))?;
        }
        let server = record.storage_server.clone().unwrap_or_default().to_os_string();
        // SAFETY: there is one thread.
        unsafe { std::env::set_var("SOLO5_BLKSERVER", server) };
        let Request::Guest(mut settings) = run_options::parse(&self.words())? else {
            return Err(format!("the record of {} names no guest; remove it", self.name).into());
        };
        settings.linux.process.from_files = record.environment.iter().map(|it| it.to_os_string().into_vec()).collect();
        settings.linux.host_name = Some(record.summary.host_name.clone()).filter(|name| !name.is_empty());
        Ok(*settings)
    }

    /// There a relative path is an error. In any other it would name the wrong thing: `-v .:/app` would share `/`.
    fn enter_removed_folder(&self) -> io::Result<()> {
        let folder = self.path("removed");
        fs::create_dir_all(&folder)?;
        set_current_dir(&folder)?;
        fs::remove_dir(&folder)
    }

    /// `accounts` take the place of the image's `/etc/passwd` and `/etc/group`.
    pub fn guest(&self, settings: Settings, accounts: Option<[String; 2]>) -> Result<Guest, Error> {
        let Some(name) = &self.record.image_name else { return Guest::of_file(settings) };
        let mut image = self.image(Name::require(name.as_ref())?)?;
        if let Some(accounts) = accounts {
            [image.config.passwd, image.config.group] = accounts;
        }
        Guest::of_image(image, settings)
    }

    fn image(&self, name: Name) -> Result<Image, Error> {
        let Ok(file) = kept_image::open(&self.path("")) else {
            let gone = format!("the image {name} has gone; {LISTING_HINT}");
            return Ok(Image::open(name)?.ok_or(gone)?);
        };
        let config = Config::read(&file).map_err(|problem| format!("the image {name} {problem}"))?;
        Ok(Image { name, file, config })
    }
}
