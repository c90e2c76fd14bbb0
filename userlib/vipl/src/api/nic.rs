//! Opening, querying and closing NICs.

use std::ffi::{c_int, c_ulong};
use std::sync::Mutex;
use std::time::Duration;

use lanai_hal::lock_mutex;
use lanai_transport::MAX_CHUNK;
use lanai_userlib::provider::AdapterRegistry;
use lanai_userlib::vi::{MAX_DEPTH, MAX_DISCRIMINATOR, MAX_VIS};
use lanai_userlib::{AdapterOptions, Error, MAX_MESSAGE, MAX_REGIONS, MAX_SEGMENTS, Reliability};

use crate::abi::{Handle, NicAttributes};
use crate::call::{Out, Result, reject_parameter, require, run_entry_point};
use crate::error_queue::ErrorQueue;
use crate::objects::{CQS, NICS, Nic, REQUESTS, VIS};
use crate::pointers::{HOST_ADDRESS_LEN, StringPtr};
use crate::ptag::NicPtags;
use crate::regions::RegionTable;

/// The reported maximum of a resource that is limited only by memory. Programs store these values in an `int`.
const UNLIMITED: c_ulong = c_int::MAX as c_ulong;
/// The offset of the revision ID in PCI configuration space.
const PCI_REVISION_OFFSET: usize = 8;

/// The handles of a process share one adapter for each NIC, and so its address.
static ADAPTERS: AdapterRegistry = AdapterRegistry::new();

/// Translates the device names of the standard (`VINIC3`), of M-VIA (`/dev/via3`, `/dev/via_eth3`) and of
/// cLAN (`/dev/clanvi3`). Other names are returned unchanged.
fn resolve_device_name(name: &str) -> String {
    let lowercase = name.to_ascii_lowercase();
    // Programs hard-code the first interface of their host, so interface 0 selects the default device.
    let interface = ["/dev/via_eth", "/dev/clanvi"].iter().find_map(|prefix| lowercase.strip_prefix(prefix));
    let suffix = interface.map(|number| if number == "0" { "" } else { number });
    match suffix.or_else(|| ["vinic", "/dev/via"].iter().find_map(|prefix| lowercase.strip_prefix(prefix))) {
        Some("") => std::env::var("LANAI_DEVICE").unwrap_or_else(|_| "nic0".into()),
        Some(number) if number.parse::<usize>().is_ok() => format!("nic{number}"),
        _ => name.into(),
    }
}

/// Returns the default options, with the peer timeout from `LANAI_PEER_TIMEOUT` if that is set.
fn read_adapter_options() -> Result<AdapterOptions> {
    let Some(text) = std::env::var("LANAI_PEER_TIMEOUT").ok().filter(|text| !text.is_empty()) else {
        return Ok(AdapterOptions::default());
    };
    match text.trim().parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(timeout)) => Ok(AdapterOptions::default().with_peer_timeout(timeout)),
        _ => Err(reject_parameter(format!("LANAI_PEER_TIMEOUT is {text:?}; expected a number of seconds"))),
    }
}

#[unsafe(no_mangle)]
extern "C" fn VipOpenNic(name: StringPtr, nic: Out<Handle>) -> c_int {
    run_entry_point(|| {
        // This fails only if a logger is already installed.
        _ = env_logger::Builder::from_env(env_logger::Env::new().filter_or("LANAI_LOG", "warn")).try_init();
        let (name, nic_out) = (resolve_device_name(name.to_str()?), require(nic)?);
        let adapter = ADAPTERS.open_adapter(&name, &read_adapter_options()?)?;
        nic_out.write(NICS.insert_with(|handle| {
            Ok(Nic {
                handle,
                name,
                regions: RegionTable::default(),
                listeners: Mutex::default(),
                hosts: Mutex::default(),
                ptags: NicPtags::new(handle, &adapter),
                errors: ErrorQueue::default(),
                address: adapter.mac(),
                process_id: std::process::id(),
                adapter,
            })
        })?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipCloseNic(handle: Handle) -> c_int {
    run_entry_point(|| {
        let nic = NICS.remove(handle)?;
        REQUESTS.remove_matching(|request| request.nic == handle);
        CQS.remove_matching(|cq| cq.nic == handle);
        nic.ptags.destroy_all();
        let vis = VIS.remove_matching(|vi| vi.nic.handle == handle);
        if nic.process_id == std::process::id() {
            // Blocked calls may still hold the VIs, but the NIC must stop accessing the caller's memory now.
            vis.iter().for_each(|vi| vi.inner.disconnect());
        }
        drop(vis);
        nic.regions.deregister_all();
        lock_mutex(&nic.listeners).clear();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipQueryNic(nic: Handle, attributes: Out<NicAttributes>) -> c_int {
    run_entry_point(|| {
        let (nic, mut name) = (NICS.get(nic)?, [0; 64]);
        name[..63].iter_mut().zip(nic.name.bytes()).for_each(|(slot, byte)| *slot = byte);
        let revision: u8 = nic.adapter.device().config(PCI_REVISION_OFFSET).map_err(Error::from)?;
        let reliable_levels = Reliability::Delivery as u16 | Reliability::Reception as u16;
        let version = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse().unwrap_or(0));
        require(attributes)?.write(NicAttributes {
            name,
            hardware_version: revision.into(),
            provider_version: version.fold(0, |high, part: c_ulong| high << 8 | part),
            address_len: HOST_ADDRESS_LEN as u16,
            address: nic.address.0.as_ptr(),
            thread_safe: 1,
            max_discriminator_len: MAX_DISCRIMINATOR as u16,
            max_register_bytes: isize::MAX as c_ulong,
            max_register_regions: MAX_REGIONS as c_ulong,
            max_register_block_bytes: isize::MAX as c_ulong,
            max_vis: MAX_VIS as c_ulong,
            max_descriptors_per_queue: MAX_DEPTH as c_ulong,
            max_segments: MAX_SEGMENTS as c_ulong,
            max_cqs: UNLIMITED,
            max_cq_entries: UNLIMITED,
            max_transfer_size: MAX_MESSAGE as c_ulong,
            native_mtu: MAX_CHUNK as c_ulong,
            max_ptags: UNLIMITED,
            reliability_support: reliable_levels | Reliability::Unreliable as u16,
            rdma_read_support: reliable_levels,
        });
        Ok(())
    })
}
