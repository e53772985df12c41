//! Makes the spec from the flags, the files that they name, and the image's defaults.

use std::ffi::OsString;
use std::mem::take;
use std::path::Path;

use nabla_host::text::Shown;
use nabla_image::{Config, Image, Name};
use nabla_spec::environment::{self, DEFAULT_PATH, DEFAULT_TERMINAL};
use nabla_spec::{BlockSource, Bytes, GuestSpec, HostPath, Linux, Privileges, Process, Program, Restrictions};
use nabla_spec::{DEFAULT_MEMORY, Source, Unikernel, User, Version};

use crate::{Error, Options, Shell, files, mounts};

/// That of a guest without a name.
const HOST_NAME: &str = "nabla";

impl Options {
    /// Finds or pulls the image, and resolves the options with it. The image is None for a unikernel's file.
    pub fn into_spec(mut self, shell: &Shell) -> Result<(GuestSpec, Option<Image>), Error> {
        let image = self.find_image()?;
        if let Some(path) = self.required_sources.iter().find(|it| matches!(it.shortest().try_exists(), Ok(false))) {
            return Err(Error::NoSource(path.shortest().into()));
        }
        // It isn't part of `resolve`, since an instance of the first release has no such volumes.
        image.iter().try_for_each(|image| mounts::add_image_volumes(&mut self.mounts, &image.config.volumes))?;
        let has_no_memory_flag = self.memory.is_none();
        let mut spec = self.resolve(image.as_ref().map(|image| (&image.name, &image.config)), shell)?;
        // Such an instance also keeps its 512 MiB.
        if has_no_memory_flag && spec.linux().is_some() {
            (spec.memory, spec.has_default_memory) = (None, true);
        }
        Ok((spec, image))
    }

    /// Without an image, the word after the flags names a unikernel's file.
    pub fn resolve(mut self, image: Option<(&Name, &Config)>, shell: &Shell) -> Result<GuestSpec, Error> {
        if self.network.has_policy() && !self.nets.is_empty() {
            return Err(Error::NotInMode { flag: "--allow-out", mode: "--net, whose frames nothing checks" });
        }
        self.network.allow_known_hosts(&self.hosts);
        let program = match image {
            Some((name, config)) => self.program_of(name, config, shell)?,
            None => {
                let arguments = self.arguments.drain(..).map(Bytes::new).collect();
                Program::Unikernel(self.unikernel(Source::File(host_path(self.guest.as_ref(), shell)?), arguments)?)
            }
        };
        Ok(GuestSpec {
            version: Version,
            memory: self.memory.unwrap_or(Some(DEFAULT_MEMORY)),
            has_default_memory: false,
            keys: self.keys,
            executable_heap: self.executable_heap,
            storage_server: self.storage_server(&program, shell)?,
            cpus: self.cpus,
            dump_folder: self.dump_folder,
            network: self.network.resolve(image.map(|(_, config)| &config.exposed_ports[..]))?,
            program,
        })
    }

    /// The shared storage server that a Linux guest would have.
    pub fn chosen_storage_server(&self, shell: &Shell) -> Result<Option<HostPath>, Error> {
        let default = || shell.storage_server.as_ref().map(|socket| host_path(socket, shell));
        self.storage_server.clone().map(Ok).or_else(default).transpose()
    }

    /// A disk that is a server's volume implies the server. `-v` does not, as its volumes can be files.
    fn storage_server(&mut self, program: &Program, shell: &Shell) -> Result<Option<HostPath>, Error> {
        let is_implied = matches!(program, Program::Unikernel(unikernel)
            if unikernel.blocks.iter().any(|disk| matches!(disk.source, BlockSource::Volume(_))));
        let default = || shell.storage_server.clone().or_else(|| is_implied.then(blk_client::control::usual_socket));
        match self.storage_server.take() {
            None => default().map(|socket| host_path(&socket, shell)).transpose(),
            chosen => Ok(chosen),
        }
    }

    fn program_of(&mut self, name: &Name, config: &Config, shell: &Shell) -> Result<Program, Error> {
        let mut command = self.command(config);
        let source = Source::Image(name.to_string());
        if config.unikernel.as_ref().zip(command.first()).is_some_and(|(it, first)| it.program.as_bytes() == first.0) {
            let unikernel = self.unikernel(source, command.split_off(1));
            return unikernel.map(Program::Unikernel).map_err(|it| Error::InUnikernelImage(name.clone(), it.into()));
        }
        if !self.nets.is_empty() || !self.blocks.is_empty() || self.stack.is_some() {
            return Err(Error::OnlyForUnikernels(name.clone()));
        }
        if command.is_empty() {
            return Err(Error::NoCommand(name.clone()));
        }
        self.linux(source, command, config, shell).map(|linux| Program::Linux(linux.into()))
    }

    fn command(&mut self, config: &Config) -> Vec<Bytes> {
        let texts = |words: &[String]| words.iter().map(OsString::from).collect();
        let (start, arguments): (Vec<_>, _) = match (self.entrypoint.take(), take(&mut self.arguments)) {
            (Some(program), arguments) => (Some(program).into_iter().filter(|it| !it.is_empty()).collect(), arguments),
            (None, arguments) if arguments.is_empty() => (texts(&config.entrypoint), texts(&config.command)),
            (None, arguments) => (texts(&config.entrypoint), arguments),
        };
        start.into_iter().chain(arguments).map(Bytes::new).collect()
    }

    fn unikernel(&mut self, source: Source, arguments: Vec<Bytes>) -> Result<Unikernel, Error> {
        if let Some(flag) = self.linux_flag.take().or(self.network.unused_address().map(Into::into)) {
            return Err(Error::OnlyForLinux(flag));
        }
        let (nets, blocks) = (take(&mut self.nets).into_values(), take(&mut self.blocks).into_values());
        let unikernel = Unikernel::new(source, arguments);
        Ok(Unikernel { stack: self.stack, nets: nets.collect(), blocks: blocks.collect(), ..unikernel })
    }

    fn linux(&mut self, root: Source, arguments: Vec<Bytes>, config: &Config, shell: &Shell) -> Result<Linux, Error> {
        let wanted_user = self.user.as_ref().or(config.user.as_ref()).map_or("0", String::as_str);
        let mut user = User::find(wanted_user, &config.passwd, &config.group)?;
        let added_groups = self.added_groups.iter().map(|wanted| User::find_group(wanted, &config.group));
        let added_groups: Vec<_> = added_groups.collect::<Result<_, _>>()?;
        user.join(&added_groups);
        let host_name = self.host_name.take().unwrap_or_else(|| HOST_NAME.into());
        let working_folder = self.working_folder.take().or(config.working_folder.clone().map(Into::into));
        let process = Process {
            arguments,
            environment: self.environment(&host_name, config, shell)?,
            working_folder: Bytes::new(working_folder.unwrap_or("/".into())),
            privileges: Privileges { no_new_privileges: self.no_new_privileges, ..self.capabilities.for_user(user.id) },
            user,
            umask: None,
            limits: take(&mut self.limits),
            terminal: self.instance.terminal,
        };
        let seccomp = self.seccomp.take().map(files::read_profile).transpose()?;
        Ok(Linux {
            read_only_root: self.read_only_root,
            layer_size: self.layer_size,
            pids_limit: if self.no_fork { Some(1) } else { self.pids_limit },
            hosts: Some(take(&mut self.hosts)),
            mounts: mounts::arrange(take(&mut self.mounts), self.shared_memory)?,
            // As under Docker, any user may bind any port.
            restrictions: Restrictions { seccomp, ..Restrictions::default() },
            trace: self.trace,
            added_groups,
            ..Linux::new(root, process, host_name)
        })
    }

    /// `-e` wins over `--env-file` in whichever order they stand, and both over the image.
    fn environment(&mut self, host_name: &str, config: &Config, shell: &Shell) -> Result<Vec<Bytes>, Error> {
        let defaults = [format!("PATH={DEFAULT_PATH}"), format!("HOSTNAME={host_name}")];
        let terminal = self.instance.terminal.then(|| DEFAULT_TERMINAL.into());
        let defaults = defaults.into_iter().chain(terminal).chain(config.environment.iter().cloned());
        let mut changes: environment::Changes = defaults.map(String::into_bytes).collect();
        for path in &self.env_files {
            changes.extend(files::read_env_file(path.shortest(), shell.variable)?);
        }
        changes.append(&mut self.variables);
        let mut entries = Vec::new();
        environment::apply(&mut entries, changes);
        Ok(entries.into_iter().map(Bytes).collect())
    }
}

fn host_path(path: &Path, shell: &Shell) -> Result<HostPath, Error> {
    shell.path(path).map_err(|problem| Error::Flag { given: Shown(path).to_string(), problem })
}
