//! Linux's error numbers.

use core::fmt;

pub type Result<T, E = Errno> = core::result::Result<T, E>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub u16);

macro_rules! errors {
    ($($name:ident)*) => {
        impl Errno {
            $(pub const $name: Self = Self((linux_raw_sys::errno::$name & 0xfff) as u16);)*
        }
        const NAMES: &str = concat!($(stringify!($name), " "),*);
        const NUMBERS: &[Errno] = &[$(Errno::$name),*];
    };
}

errors! {
    EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT ENOTBLK EBUSY EEXIST EXDEV
    ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG ENOSPC ESPIPE EROFS EMLINK EPIPE EDOM ERANGE EDEADLK
    ENAMETOOLONG ENOLCK ENOSYS ENOTEMPTY ELOOP ENOMSG EIDRM ECHRNG EL2NSYNC EL3HLT EL3RST ELNRNG EUNATCH ENOCSI EL2HLT
    EBADE EBADR EXFULL ENOANO EBADRQC EBADSLT EBFONT ENOSTR ENODATA ETIME ENOSR ENONET ENOPKG EREMOTE ENOLINK EADV
    ESRMNT ECOMM EPROTO EMULTIHOP EDOTDOT EBADMSG EOVERFLOW ENOTUNIQ EBADFD EREMCHG ELIBACC ELIBBAD ELIBSCN ELIBMAX
    ELIBEXEC EILSEQ ERESTART ESTRPIPE EUSERS ENOTSOCK EDESTADDRREQ EMSGSIZE EPROTOTYPE ENOPROTOOPT EPROTONOSUPPORT
    ESOCKTNOSUPPORT EOPNOTSUPP EPFNOSUPPORT EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH ENETRESET
    ECONNABORTED ECONNRESET ENOBUFS EISCONN ENOTCONN ESHUTDOWN ETOOMANYREFS ETIMEDOUT ECONNREFUSED EHOSTDOWN
    EHOSTUNREACH EALREADY EINPROGRESS ESTALE EUCLEAN ENOTNAM ENAVAIL EISNAM EREMOTEIO EDQUOT ENOMEDIUM EMEDIUMTYPE
    ECANCELED ENOKEY EKEYEXPIRED EKEYREVOKED EKEYREJECTED EOWNERDEAD ENOTRECOVERABLE ERFKILL EHWPOISON
}

impl Errno {
    /// A signal interrupted a wait. The call starts again if the handler has `SA_RESTART`, and else gives `EINTR`.
    pub const RESTART: Self = Self(512);

    /// As [`Self::RESTART`], whatever the handler's flags.
    pub const ALWAYS_RESTART: Self = Self(513);

    /// For a traced thread: the call starts again unless a handler runs.
    pub const RESTART_UNLESS_HANDLED: Self = Self(514);

    /// The same, and it goes on as `restart_syscall`.
    pub const RESUME: Self = Self(516);

    pub fn to_register(self) -> u64 {
        u64::from(self.0).wrapping_neg()
    }

    /// For the calls that Linux never restarts after a handler: those with a time limit, `poll` and its kin.
    pub fn without_restart(self) -> Self {
        if self == Self::RESTART { Self::EINTR } else { self }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match NUMBERS.iter().zip(NAMES.split(' ')).find(|(number, _)| *number == self) {
            Some((_, name)) => formatter.write_str(name),
            None if self.0 >= Self::RESTART.0 => formatter.write_str("ERESTARTSYS"),
            None => write!(formatter, "error {}", self.0),
        }
    }
}
