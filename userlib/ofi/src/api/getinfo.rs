//! `fi_getinfo`: one `fi_info` for each NIC that satisfies the application's hints.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use lanai_userlib::port::{MAX_EAGER, MAX_LEN};
use lanai_userlib::{MAX_REGIONS, MacAddr, PortAddr};

use super::domain::downcast_domain;
use super::returns::return_int;
use crate::av::parse_address;
use crate::devices::select_devices;
use crate::error::{Errno, Result, reject_hints};
use crate::ffi::{borrow_string, write_bytes};
use crate::hints::{Hints, check_equal, hint};
use crate::library::allocate_info;
use crate::limits::*;
use crate::sys::*;

/// The `mem_tag_format` of 64 one-bit fields, which allows any ignore mask.
const ANY_MASK_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

pub(super) unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    output: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the call contract.
    let (node, service, hints) =
        unsafe { (borrow_string(node), borrow_string(service), Hints::from_raw(hints)) };
    return_int(|| {
        hints.validate()?;
        let (caps, mr_mode) = select_caps_and_mr_mode(hints, api_version)?;
        let (source, destination) = resolve_addresses(node.as_deref(), service.as_deref(), flags, hints)?;
        let source_mac = Some(source.node).filter(|mac| *mac != MacAddr::default());
        let export_address =
            |address: PortAddr| (copy_to_c_heap(&address.to_bytes()), address.to_bytes().len());
        let mut list = null_mut();
        for device in select_devices(find_required_domain_name(hints)?, source_mac)?.iter().rev() {
            let info = allocate_info().ok_or(Errno(libc::ENOMEM))?;
            fill_info(info, hints, caps, mr_mode, device);
            (info.src_addr, info.src_addrlen) = export_address(source);
            (info.dest_addr, info.dest_addrlen) = destination.map(export_address).unwrap_or_default();
            info.next = list;
            list = info;
        }
        // SAFETY: the call contract.
        unsafe { output.write(list) };
        Ok(())
    })
}

fn select_caps_and_mr_mode(hints: Hints<'_>, api_version: u32) -> Result<(u64, c_int)> {
    let rma_mode = hints.select_rma_mode(api_version);
    let caps = hints.resolve_caps(rma_mode.is_some());
    let has_rma = caps & FI_RMA != 0;
    match rma_mode {
        None if has_rma => Err(reject_hints("FI_RMA needs FI_MR_PROV_KEY or FI_MR_BASIC in mr_mode")),
        Some(FI_MR_PROV_KEY) if !has_rma => Ok((caps, 0)),
        mode => Ok((caps, mode.unwrap_or(0))),
    }
}

/// Returns the name of the only domain that `hints` allow, if they specify a name or an open domain.
fn find_required_domain_name(hints: Hints<'_>) -> Result<Option<String>> {
    let open_domain = hint!(hints.domain_attr.domain);
    if open_domain.is_null() {
        return Ok(hints.domain_name());
    }
    // SAFETY: every non-null pointer in `hints` is valid.
    let Some(domain) = (unsafe { downcast_domain(open_domain) }) else {
        return Err(reject_hints("domain_attr->domain belongs to another provider"));
    };
    check_equal("domain_attr->name", hints.domain_name().as_deref(), Some(domain.name()))?;
    Ok(Some(domain.name().into()))
}

/// Returns the source and destination addresses. `node` and `service` override one of those in `hints`.
fn resolve_addresses(
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
    hints: Hints<'_>,
) -> Result<(PortAddr, Option<PortAddr>)> {
    let parse_name = || {
        let reason = format_args!(
            "node is {node:?} and service is {service:?}; expected a MAC address and a port number"
        );
        parse_address(node, service).ok_or_else(|| reject_hints(reason))
    };
    // A source address of zeros selects any PCI function of the NIC, and any port.
    let hinted_source = || hints.source_address().map(Option::unwrap_or_default);
    Ok(match (node, service) {
        _ if flags & FI_SOURCE != 0 => (parse_name()?, hints.destination_address()?),
        (Some(_), _) => (hinted_source()?, Some(parse_name()?)),
        (None, Some(_)) => (PortAddr { port: parse_name()?.port, ..hinted_source()? }, None),
        (None, None) => (hinted_source()?, hints.destination_address()?),
    })
}

/// Returns a NUL-terminated copy of `bytes` that libfabric can `free`, or null if the allocation fails.
fn copy_to_c_heap(bytes: &[u8]) -> *mut c_void {
    // SAFETY: the allocation is one byte longer than `bytes`.
    unsafe {
        let copy = libc::calloc(bytes.len() + 1, 1);
        write_bytes(copy, bytes.len(), bytes);
        copy
    }
}

fn requested_or<T: PartialEq + Default>(requested: T, default: T) -> T {
    if requested == T::default() { default } else { requested }
}

/// Fills in everything but the addresses of `info`, which comes from [`allocate_info`].
fn fill_info(info: &mut fi_info, hints: Hints<'_>, caps: u64, mr_mode: c_int, device: &str) {
    // SAFETY: libfabric has allocated each attribute structure for this `info` alone.
    let (tx, rx, ep, domain, fabric) = unsafe {
        (
            &mut *info.tx_attr,
            &mut *info.rx_attr,
            &mut *info.ep_attr,
            &mut *info.domain_attr,
            &mut *info.fabric_attr,
        )
    };
    info.caps = caps;
    *tx = fi_tx_attr {
        caps: caps & TX_CAPS,
        op_flags: hint!(hints.tx_attr.op_flags),
        msg_order: FI_ORDER_SAS,
        inject_size: MAX_EAGER,
        size: DEFAULT_TX_QUEUE_SIZE.max(hint!(hints.tx_attr.size)),
        iov_limit: MAX_IOV_COUNT,
        rma_iov_limit: 1,
        tclass: hint!(hints.tx_attr.tclass),
        ..*tx
    };
    *rx = fi_rx_attr {
        caps: caps & RX_CAPS,
        op_flags: hint!(hints.rx_attr.op_flags),
        msg_order: FI_ORDER_SAS,
        size: DEFAULT_RX_QUEUE_SIZE.max(hint!(hints.rx_attr.size)),
        iov_limit: MAX_IOV_COUNT,
        ..*rx
    };
    *ep = fi_ep_attr {
        type_: FI_EP_RDM,
        protocol: PROTOCOL,
        protocol_version: PROTOCOL_VERSION,
        max_msg_size: MAX_LEN,
        mem_tag_format: requested_or(hint!(hints.ep_attr.mem_tag_format), ANY_MASK_TAG_FORMAT),
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..*ep
    };
    *domain = fi_domain_attr {
        domain: hint!(hints.domain_attr.domain),
        name: copy_to_c_heap(device.as_bytes()).cast(),
        threading: requested_or(hint!(hints.domain_attr.threading), FI_THREAD_SAFE),
        control_progress: requested_or(hint!(hints.domain_attr.control_progress), FI_PROGRESS_AUTO),
        data_progress: requested_or(hint!(hints.domain_attr.data_progress), FI_PROGRESS_AUTO),
        resource_mgmt: requested_or(hint!(hints.domain_attr.resource_mgmt), FI_RM_ENABLED),
        av_type: requested_or(hint!(hints.domain_attr.av_type), FI_AV_TABLE),
        mr_mode,
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: 2 * MAX_ENDPOINTS,
        ep_cnt: MAX_ENDPOINTS,
        tx_ctx_cnt: MAX_ENDPOINTS,
        rx_ctx_cnt: MAX_ENDPOINTS,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        mr_iov_limit: 1,
        caps: COMM_CAPS,
        max_err_data: hint!(hints.domain_attr.max_err_data),
        mr_cnt: MAX_REGIONS,
        tclass: hint!(hints.domain_attr.tclass),
        ..*domain
    };
    fabric.name = copy_to_c_heap(PROVIDER_NAME.to_bytes()).cast();
}
