//! Holds the C headers to the Rust types, by having the C compiler check each size, offset and constant.

extern crate std;

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};
use std::string::String;
use std::{format, vec};

use solo5_abi::nabla::{self, BlockCompletion, BlockRequest, BootInfo, Reply, call, clock, operation, status};
use solo5_abi::{domain, manifest, note};

use crate::sys::{BlockInfo, NetInfo, StartInfo};

fn equal(c: &str, rust: impl std::fmt::Display) -> String {
    format!("_Static_assert({c} == {rust}, \"{c}\");\n")
}

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! layout {
    ($c:literal = $rust:ty: $($field:ident $(as $c_field:literal)?),*) => {
        equal(concat!("sizeof(struct ", $c, ")"), size_of::<$rust>()) $(+ &{
            let name = [$($c_field,)? stringify!($field)][0];
            equal(&format!("offsetof(struct {}, {name})", $c), offset_of!($rust, $field))
                + &equal(&format!("sizeof ((struct {} *)0)->{name}", $c), size_of_field(|it: &$rust| &it.$field))
        })*
    };
}

macro_rules! constants {
    ($prefix:literal = $module:ident: $($name:ident),*) => {
        String::new() $(+ &equal(concat!($prefix, stringify!($name)), $module::$name))*
    };
}

#[test]
fn c_headers_match_the_rust_types() {
    let properties = offset_of!(manifest::Entry, properties);
    let in_device = |field: &str, offset| equal(&format!("offsetof(struct nabla_device, properties.{field})"), offset);
    let checks = vec![
        layout!("solo5_start_info" = StartInfo: cmdline, heap_start, heap_size),
        layout!("solo5_net_info" = NetInfo: mac_address, mtu),
        layout!("solo5_block_info" = BlockInfo: capacity, block_size),
        layout!("solo5_block_request" = BlockRequest: tag, offset, buffer as "buf", length as "size", operation, reserved),
        layout!("solo5_block_completion" = BlockCompletion: tag, status as "result", reserved),
        layout!("nabla_reply" = Reply: status, value),
        layout!("nabla_boot_info" = BootInfo:
            gate, clock_gettime, command_line, manifest, heap_start, heap_size, stack_start, stack_size),
        layout!("nabla_manifest" = manifest::Header: version, entries),
        layout!("nabla_device" = manifest::Entry: name, kind, properties, token, attached),
        layout!("solo5_domain" = domain::Domain:
            rights, stack_top, thread_pointer, faults, data_start, data_end, stack_size, heap_size, placement, name),
        equal("offsetof(struct solo5_domain_table, gate)", offset_of!(domain::Table, gate)),
        equal("offsetof(struct solo5_domain_table, exchange)", offset_of!(domain::Table, exchange)),
        equal("sizeof(struct solo5_domain_table)", offset_of!(domain::Table, data_size)),
        in_device("block.capacity", properties + offset_of!(manifest::Block, capacity)),
        in_device("block.block_size", properties + offset_of!(manifest::Block, block_size)),
        in_device("net.mac", properties + offset_of!(manifest::Net, mac)),
        in_device("net.mtu", properties + offset_of!(manifest::Net, mtu)),
        constants!("NABLA_" = call: EXIT, CONSOLE_WRITE, CLOCK, POLL, NET_READ, NET_WRITE, BLOCK_READ, BLOCK_WRITE,
            BLOCK_FLUSH, ENTROPY, BLOCK_SUBMIT, BLOCK_COLLECT, SET_TRAP_HANDLER),
        constants!("NABLA_CLOCK_" = clock: WALL, MONOTONIC),
        constants!("SOLO5_BLOCK_" = operation: READ, WRITE, FLUSH, DISCARD, PING),
        constants!("SOLO5_R_" = status: OK, AGAIN),
        equal("SOLO5_R_EINVAL", status::INVALID),
        equal("SOLO5_R_EUNSPEC", status::FAILED),
        equal("sizeof(solo5_result_t)", size_of::<crate::sys::Status>()),
        equal("SOLO5_BLOCK_QUEUE_DEPTH", nabla::QUEUE_DEPTH),
        equal("SOLO5_BLOCK_MAX_QUEUED_SIZE", nabla::MAX_QUEUED_LENGTH),
        equal("NABLA_DEVICE_BLOCK", manifest::KIND_BLOCK),
        equal("NABLA_DEVICE_NET", manifest::KIND_NET),
        equal("NABLA_ABI_TARGET", note::Target::Nabla as u32),
        equal("NABLA_ABI_VERSION", nabla::VERSION),
        equal("NABLA_ABI_NOTE_TYPE", note::ABI_TYPE),
    ];

    let mut compiler = Command::new("cc")
        .args(["-I../include", "-includesolo5_nabla.h", "-includesolo5_nabla_abi.h", "-includesolo5_domain.h"])
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(checks.concat().as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the compiler's messages name what differs");
}
