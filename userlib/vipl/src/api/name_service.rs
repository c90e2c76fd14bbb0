//! The name service, and the discovery of other nodes.

use std::ffi::{OsStr, c_int, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use lanai_hal::lock_mutex;
use lanai_userlib::{Adapter, MacAddr};

use crate::abi::{Handle, ReturnCode};
use crate::call::{Result, log_failure, reject_parameter, require, run_entry_point};
use crate::hosts::HostTable;
use crate::objects::NICS;
use crate::pointers::{DiscoveryList, HOST_ADDRESS_LEN, NetAddress, StringPtr};

const VIP_SMI_AUTODISCOVERY: c_ulong = 1;
const PING_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_CONCURRENT_PINGS: usize = 64;

fn find_host_table(nic: Handle) -> Result<Arc<HostTable>> {
    let hosts = lock_mutex(&NICS.get(nic)?.hosts).clone();
    hosts.ok_or_else(|| log_failure(ReturnCode::NameService, "VipNSInit has not been called"))
}

#[unsafe(no_mangle)]
extern "C" fn VipNSInit(nic: Handle, hosts_file: StringPtr) -> c_int {
    run_entry_point(|| {
        let nic = NICS.get(nic)?;
        let path = hosts_file.as_c_str().map(|path| OsStr::from_bytes(path.to_bytes()).into());
        *lock_mutex(&nic.hosts) = Some(Arc::new(HostTable::load(&nic.name, nic.address, path)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipNSShutdown(nic: Handle) -> c_int {
    run_entry_point(|| lock_mutex(&NICS.get(nic)?.hosts).take().map(drop).ok_or(ReturnCode::NameService))
}

#[unsafe(no_mangle)]
extern "C" fn VipNSGetHostByName(nic: Handle, name: StringPtr, address: NetAddress, index: c_ulong) -> c_int {
    run_entry_point(|| {
        let (hosts, name, capacity) = (find_host_table(nic)?, name.to_str()?, address.host_len()?);
        // Programs for cLAN pass a zeroed address, so 0 is accepted.
        if (1..HOST_ADDRESS_LEN).contains(&capacity) {
            let reason =
                format_args!("HostAddressLen is {capacity}; expected 0 or at least {HOST_ADDRESS_LEN}");
            return Err(reject_parameter(reason));
        }
        let host = hosts.find_addresses(name).chain(name.parse().ok()).nth(index as usize);
        address.write_host(host.ok_or(ReturnCode::NameService)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipNSGetHostByAddr(
    nic: Handle,
    address: NetAddress,
    name_out: StringPtr,
    length: Option<&mut c_ulong>,
) -> c_int {
    run_entry_point(|| {
        let (hosts, host, length) = (find_host_table(nic)?, address.host()?, require(length)?);
        let name = hosts.find_name(host).ok_or(ReturnCode::NameService)?;
        let result = name_out.write_str(name, *length as usize);
        // After a failure, the length is the required capacity, which includes the NUL.
        *length = name.len() as c_ulong + c_ulong::from(result.is_err());
        result
    })
}

/// Returns the other nodes in `hosts` that respond to a ping.
fn discover_nodes(adapter: &Adapter, hosts: &HostTable) -> Vec<MacAddr> {
    let mut nodes = Vec::from_iter(hosts.addresses().filter(|node| *node != adapter.mac()));
    nodes.sort_unstable();
    nodes.dedup();
    let ping_node = |node| adapter.ping(node, 1, PING_TIMEOUT).ok().map(|_| node);
    let ping_concurrently = |nodes: &[MacAddr]| {
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(nodes.iter().map(|node| scope.spawn(|| ping_node(*node))));
            Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().ok()?))
        })
    };
    nodes.chunks(MAX_CONCURRENT_PINGS).flat_map(ping_concurrently).collect()
}

#[unsafe(no_mangle)]
extern "C" fn VipQuerySystemManagementInfo(
    nic: Handle,
    kind: c_ulong,
    list: Option<&mut DiscoveryList>,
) -> c_int {
    run_entry_point(|| {
        let (nic, list) = (NICS.get(nic)?, require(list.filter(|_| kind == VIP_SMI_AUTODISCOVERY))?);
        let loaded_hosts = lock_mutex(&nic.hosts).clone();
        let hosts = match loaded_hosts {
            Some(hosts) => hosts,
            None => Arc::new(HostTable::load(&nic.name, nic.address, None)?),
        };
        list.write_nodes(&discover_nodes(&nic.adapter, &hosts))
    })
}
