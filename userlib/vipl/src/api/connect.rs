//! Connecting VIs, as client and server or as peers.

use std::ffi::{c_int, c_ulong};
use std::sync::{Arc, Mutex};

use lanai_hal::lock_mutex;
use lanai_userlib::{Discriminator, Listener};

use super::vi::export_attributes;
use crate::abi::{Handle, ReturnCode, ViAttributes};
use crate::call::{Out, Result, require, run_entry_point, timeout_from_ms, wait_in_slices};
use crate::objects::{NICS, Nic, PendingRequest, REQUESTS, VIS, Vi};
use crate::pointers::NetAddress;

/// Returns the listener for `discriminator`, which all handles of one NIC share. It stays open after the wait that
/// created it, so that no client is rejected between two waits.
fn open_listener(nic: &Nic, discriminator: Discriminator) -> Result<Arc<Listener>> {
    static LISTENER_CREATION: Mutex<()> = Mutex::new(());
    let _guard = lock_mutex(&LISTENER_CREATION);
    let existing = NICS.find_map(|other| {
        Arc::ptr_eq(&other.adapter, &nic.adapter)
            .then(|| lock_mutex(&other.listeners).get(&discriminator).cloned())?
    });
    let listener = existing.map_or_else(|| nic.adapter.listen(discriminator.clone()).map(Arc::new), Ok)?;
    lock_mutex(&nic.listeners).insert(discriminator, listener.clone());
    Ok(listener)
}

/// Runs `connect`, then writes the peer's attributes to `remote`.
fn connect_and_query_peer(
    vi: Handle,
    remote: Out<ViAttributes>,
    connect: impl FnOnce(&Vi) -> Result,
) -> Result {
    let (vi, out) = (VIS.get(vi)?, require(remote)?);
    connect(&vi)?;
    let attributes = vi.inner.remote_attributes().ok_or(ReturnCode::InvalidState)?;
    out.write(export_attributes(&attributes, Handle::NULL));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectWait(
    nic: Handle,
    local: NetAddress,
    timeout_ms: c_ulong,
    client: NetAddress,
    client_attributes: Out<ViAttributes>,
    request: Out<Handle>,
) -> c_int {
    run_entry_point(|| {
        client.require_non_null()?;
        let (attributes_out, request_out) = (require(client_attributes)?, require(request)?);
        let listener = open_listener(&*NICS.get(nic)?, local.discriminator()?.into())?;
        let request = wait_in_slices(timeout_from_ms(timeout_ms), |slice| {
            NICS.get(nic)?;
            Ok(listener.wait(slice)?)
        })?;
        client.write_address(request.client())?;
        attributes_out.write(export_attributes(&request.attributes(), Handle::NULL));
        request_out.write(REQUESTS.insert_with(|_| Ok(PendingRequest { nic, inner: Mutex::new(request) }))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectAccept(request: Handle, vi: Handle) -> c_int {
    run_entry_point(|| {
        lock_mutex(&REQUESTS.get(request)?.inner).accept(&VIS.get(vi)?.inner)?;
        REQUESTS.remove(request).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectReject(request: Handle) -> c_int {
    run_entry_point(|| REQUESTS.remove(request).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectRequest(
    vi: Handle,
    local: NetAddress,
    server: NetAddress,
    timeout_ms: c_ulong,
    server_attributes: Out<ViAttributes>,
) -> c_int {
    run_entry_point(|| {
        connect_and_query_peer(vi, server_attributes, |vi| {
            let timeout = timeout_from_ms(timeout_ms);
            Ok(vi.inner.connect(local.discriminator()?, &server.read_address()?, timeout)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectPeerRequest(
    vi: Handle,
    local: NetAddress,
    peer: NetAddress,
    timeout_ms: c_ulong,
) -> c_int {
    run_entry_point(|| {
        let timeout = timeout_from_ms(timeout_ms);
        Ok(VIS.get(vi)?.inner.start_peer_connect(local.discriminator()?, &peer.read_address()?, timeout)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectPeerDone(vi: Handle, peer_attributes: Out<ViAttributes>) -> c_int {
    run_entry_point(|| {
        connect_and_query_peer(vi, peer_attributes, |vi| {
            Ok(vi.inner.poll_peer_connect().ok_or(ReturnCode::NotDone)??)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipConnectPeerWait(vi: Handle, peer_attributes: Out<ViAttributes>) -> c_int {
    run_entry_point(|| connect_and_query_peer(vi, peer_attributes, |vi| Ok(vi.inner.wait_peer_connect()?)))
}

#[unsafe(no_mangle)]
extern "C" fn VipDisconnect(vi: Handle) -> c_int {
    run_entry_point(|| VIS.get(vi).map(|vi| vi.inner.disconnect()))
}
