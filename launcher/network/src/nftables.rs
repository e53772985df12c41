//! Tables, chains and rules of nftables. A table belongs to the socket that made it, and goes when that closes.

use std::ffi::CStr;
use std::io;

use nabla_netlink::Netlink;
use netlink_bindings::nftables::{
    Chained, CmpOps, CtKeys, FibFlags, IterableChainAttrs, MetaKeys, Nfgenmsg, PayloadBase, PushExprListAttrs,
    Registers, RejectTypes, Request, TableFlags, VerdictCode,
};
use netlink_bindings::traits::Pusher;

/// Messages in one transaction. They and their acknowledgements must fit in the socket's buffers.
const BATCH: usize = 64;
const INET: u8 = 1;
const IPV4: u8 = 2;

#[derive(Clone, Copy)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

/// One expression of a rule. The first four load a value, which the next two work on.
#[derive(Clone)]
pub enum Step {
    /// With the offset and the length.
    Payload(PayloadBase, u32, u32),
    Meta(MetaKeys),
    Tracking(CtKeys),
    /// The destination's `RTN_` number, as the host's routes have it when the packet comes.
    AddressType,
    Mask(u32),
    Compare(CmpOps, Vec<u8>),
    Accept,
    Drop,
    Jump(&'static CStr),
    ResetTcp,
    RefuseByIcmp,
    Masquerade,
    TranslateSource([u8; 4]),
    TranslateDestination([u8; 4], Option<u16>),
}

pub enum Item {
    /// One that only a jump leads to.
    Chain(&'static CStr),
    BaseChain {
        name: &'static CStr,
        kind: &'static CStr,
        hook: Hook,
        priority: i32,
    },
    Rule(&'static CStr, Vec<Step>),
}

const VALUE: u32 = Registers::Reg1 as u32;
const PORT: u32 = Registers::Reg2 as u32;

fn load<P: Pusher>(list: PushExprListAttrs<P>, register: u32, bytes: &[u8]) -> PushExprListAttrs<P> {
    let data = list.nested_elem().nested_data_immediate().push_dreg(register).nested_data();
    data.push_value(bytes).end_nested().end_nested().end_nested()
}

fn verdict<P: Pusher>(list: PushExprListAttrs<P>, code: VerdictCode, chain: Option<&CStr>) -> PushExprListAttrs<P> {
    let data = list.nested_elem().nested_data_immediate().push_dreg(Registers::RegVerdict as u32).nested_data();
    let verdict =
        chain.into_iter().fold(data.nested_verdict().push_code(code as u32), |it, chain| it.push_chain(chain));
    verdict.end_nested().end_nested().end_nested().end_nested()
}

fn translate<P: Pusher>(
    list: PushExprListAttrs<P>,
    kind: i32,
    address: [u8; 4],
    port: Option<u16>,
) -> PushExprListAttrs<P> {
    let list = port.iter().fold(load(list, VALUE, &address), |list, port| load(list, PORT, &port.to_be_bytes()));
    let nat = list.nested_elem().nested_data_nat().push_type(kind.cast_unsigned()).push_family(IPV4.into());
    port.iter().fold(nat.push_reg_addr_min(VALUE), |nat, _| nat.push_reg_proto_min(PORT)).end_nested().end_nested()
}

fn push<P: Pusher>(list: PushExprListAttrs<P>, step: &Step) -> PushExprListAttrs<P> {
    /// `NFT_FIB_RESULT_ADDRTYPE`. The bindings' `FibResult` counts from 0, where the kernel's counts from 1.
    const ADDRESS_TYPE: u32 = 3;
    const PORT_UNREACHABLE: u8 = 3;
    let expression = match *step {
        Step::Payload(base, offset, length) => {
            let payload = list.nested_elem().nested_data_payload().push_dreg(VALUE);
            payload.push_base(base as u32).push_offset(offset).push_len(length).end_nested()
        }
        Step::Meta(key) => list.nested_elem().nested_data_meta().push_dreg(VALUE).push_key(key as u32).end_nested(),
        Step::Tracking(key) => list.nested_elem().nested_data_ct().push_dreg(VALUE).push_key(key as u32).end_nested(),
        Step::AddressType => {
            let fib = list.nested_elem().nested_data_fib().push_dreg(VALUE);
            fib.push_result(ADDRESS_TYPE).push_flags(FibFlags::Daddr as u32).end_nested()
        }
        Step::Mask(mask) => {
            let bitwise = list.nested_elem().nested_data_bitwise().push_sreg(VALUE).push_dreg(VALUE).push_len(4);
            let masked = bitwise.nested_mask().push_value(&mask.to_ne_bytes()).end_nested();
            masked.nested_xor().push_value(&[0; 4]).end_nested().end_nested()
        }
        Step::Compare(operator, ref bytes) => {
            let compare = list.nested_elem().nested_data_cmp().push_sreg(VALUE).push_op(operator as u32);
            compare.nested_data().push_value(bytes).end_nested().end_nested()
        }
        Step::ResetTcp => list.nested_elem().nested_data_reject().push_type(RejectTypes::TcpRst as u32).end_nested(),
        Step::RefuseByIcmp => {
            let reject = list.nested_elem().nested_data_reject().push_type(RejectTypes::IcmpUnreach as u32);
            reject.push_icmp_code(PORT_UNREACHABLE).end_nested()
        }
        Step::Masquerade => return list.nested_elem().push_name(c"masq").end_nested(),
        Step::Accept => return verdict(list, VerdictCode::Accept, None),
        Step::Drop => return verdict(list, VerdictCode::Drop, None),
        Step::Jump(chain) => return verdict(list, VerdictCode::Jump, Some(chain)),
        Step::TranslateSource(address) => return translate(list, libc::NFT_NAT_SNAT, address, None),
        Step::TranslateDestination(address, port) => return translate(list, libc::NFT_NAT_DNAT, address, port),
    };
    expression.end_nested()
}

/// Makes an IPv4 table, and returns the socket that owns it.
pub fn make_table(table: &CStr, items: &[Item]) -> io::Result<Netlink> {
    let (netlink, ipv4) = (Netlink::netfilter()?, Nfgenmsg { nfgen_family: IPV4, ..Nfgenmsg::new() });
    let mut subsystem = Nfgenmsg::new();
    subsystem.set_res_id(libc::NFNL_SUBSYS_NFTABLES.try_into().expect("it is 10"));
    for (number, items) in items.chunks(BATCH).enumerate() {
        let mut batch = Chained::new(0);
        batch.request().op_batch_begin_do(&subsystem);
        if number == 0 {
            let mut request = batch.request().set_create().set_excl().op_newtable_do(&ipv4);
            request.encode().push_name(table).push_flags(TableFlags::Owner as u32);
        }
        for item in items {
            let request = batch.request().set_create();
            match *item {
                Item::Chain(name) => _ = request.op_newchain_do(&ipv4).encode().push_table(table).push_name(name),
                Item::BaseChain { name, kind, hook, priority } => {
                    let mut request = request.op_newchain_do(&ipv4);
                    let chain = request.encode().push_table(table).push_name(name).push_type(kind);
                    chain.nested_hook().push_num(hook as u32).push_priority(priority).end_nested();
                }
                Item::Rule(chain, ref steps) => {
                    let mut request = request.set_append().op_newrule_do(&ipv4);
                    let list = request.encode().push_table(table).push_chain(chain).nested_expressions();
                    steps.iter().fold(list, push).end_nested();
                }
            }
        }
        batch.request().op_batch_end_do(&subsystem);
        netlink.commit(&batch.finalize())?;
    }
    Ok(netlink)
}

/// Whether a table that isn't ours filters the IPv4 packets that the host passes on, or refuses those for itself by
/// default. No table can overrule another's refusal.
pub fn has_firewall(our_prefix: &str) -> io::Result<bool> {
    let if_in_the_way = |(header, chain): (Nfgenmsg, IterableChainAttrs)| {
        let hook = chain.get_hook().ok()?.get_num().ok()?;
        let drops = chain.get_policy().is_ok_and(|policy| policy == VerdictCode::Drop as u32);
        let filters = hook == Hook::Forward as u32 || (hook == Hook::Input as u32 && drops);
        let is_ours = chain.get_table().ok()?.to_bytes().starts_with(our_prefix.as_bytes());
        (matches!(header.nfgen_family, INET | IPV4) && filters && !is_ours).then_some(())
    };
    Ok(!Netlink::netfilter()?.ask(&Request::new().op_getchain_dump(&Nfgenmsg::new()), if_in_the_way)?.is_empty())
}
