//! Detects whether the host is using a function, in which case unbinding its driver would disrupt the host.

use std::io;
use std::net::IpAddr;

use super::sysfs::{list_directory, parse_hex, read_line};
use super::{Function, HostUsage};

impl Function {
    /// Finds a use of the function, or of one of its virtual functions, that binding it would end.
    pub(super) fn find_usage(&self) -> io::Result<Option<HostUsage>> {
        let addresses = if_addrs::get_if_addrs()?;
        let find_virtual_usage = |function: &Function| {
            let usage = Box::new(function.find_driver_usage(&addresses)?);
            Some(HostUsage::VirtualFunction { address: function.address(), usage })
        };
        Ok(self
            .find_driver_usage(&addresses)
            .or_else(|| self.virtual_functions().iter().find_map(find_virtual_usage)))
    }

    fn find_driver_usage(&self, addresses: &[if_addrs::Interface]) -> Option<HostUsage> {
        self.driver()?;
        if self.is_bound() {
            return Some(HostUsage::Vfio);
        }
        if !self.is_network() {
            return Some(HostUsage::NonNetworkDevice);
        }
        // Sysfs hides the interfaces of other namespaces, and leaves their directory empty.
        if self.net_directories().iter().any(|directory| list_directory(directory).is_empty()) {
            return Some(HostUsage::OtherNamespace);
        }
        let (interface, ip) = self.interfaces().iter().find_map(|name| self.find_ip(name, addresses))?;
        Some(HostUsage::InterfaceUp { interface, ip })
    }

    /// Finds an address in use on interface `name`, or on a VLAN, bond or bridge that is stacked on it.
    fn find_ip(&self, name: &str, addresses: &[if_addrs::Interface]) -> Option<(String, IpAddr)> {
        let directory = self.host.path("sys/class/net").join(name);
        let flags = parse_hex(&read_line(&directory.join("flags"))?)?;
        if flags & libc::IFF_UP as u64 == 0 {
            return None;
        }
        // An address may carry a label such as `eth0:1`.
        let own_address = addresses.iter().find(|entry| entry.name.split(':').next() == Some(name));
        own_address.map(|entry| (name.into(), entry.ip())).or_else(|| {
            list_directory(&directory).iter().find_map(|entry| {
                let (upper, ip) = self.find_ip(entry.strip_prefix("upper_")?, addresses)?;
                Some((format!("{name} under {upper}"), ip))
            })
        })
    }
}
