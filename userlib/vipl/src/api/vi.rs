//! Creating, querying and destroying VIs.

use std::ffi::{c_int, c_ulong};
use std::sync::{Arc, Mutex};

use lanai_hal::lock_mutex;
use lanai_userlib::vi::{MAX_DEPTH, State};
use lanai_userlib::{Class, MAX_MESSAGE, Queue, Reliability, ViAttributes};

use crate::abi::{self, Boolean, Handle, ReturnCode};
use crate::call::{Out, Result, require, run_entry_point};
use crate::objects::{CQS, Cq, NICS, VIS, Vi, ViDependencies};
use crate::ptag::Ptag;

/// The highest 802.1p priority.
const MAX_QOS: usize = 7;

/// Validates the attributes of the VI `handle`, and converts them.
fn import_attributes(attributes: &abi::ViAttributes, ptag: &Ptag, handle: Handle) -> Result<ViAttributes> {
    let reliability =
        Reliability::from_repr(attributes.reliability.into()).ok_or(ReturnCode::InvalidReliability)?;
    let (max_message_len, rdma_read) = (attributes.max_transfer_size as usize, attributes.rdma_read != 0);
    if !(1..=MAX_MESSAGE).contains(&max_message_len) {
        return Err(ReturnCode::InvalidMtu);
    }
    if rdma_read && reliability == Reliability::Unreliable {
        return Err(ReturnCode::InvalidRdmaRead);
    }
    if attributes.qos > MAX_QOS {
        return Err(ReturnCode::InvalidQos);
    }
    Ok(ViAttributes {
        reliability,
        max_message_len,
        service: Class::from_priority(attributes.qos as u8).into(),
        tag: ptag.tag(),
        rdma_write: attributes.rdma_write != 0,
        rdma_read,
        depth: MAX_DEPTH,
        context: handle.0 as u64,
    })
}

/// Converts attributes to their C form. `ptag` is null for a peer's attributes, whose tag has no local handle.
pub(super) fn export_attributes(attributes: &ViAttributes, ptag: Handle) -> abi::ViAttributes {
    abi::ViAttributes {
        reliability: attributes.reliability as u16,
        max_transfer_size: attributes.max_message_len as c_ulong,
        qos: attributes.service.class().priority().into(),
        ptag,
        rdma_write: attributes.rdma_write.into(),
        rdma_read: attributes.rdma_read.into(),
    }
}

/// Resolves a completion queue handle, which must be null or belong to `nic`.
fn find_optional_cq(nic: Handle, cq: Handle) -> Result<Option<Arc<Cq>>> {
    if cq == Handle::NULL {
        return Ok(None);
    }
    require(CQS.get(cq).ok().filter(|cq| cq.nic == nic)).map(Some)
}

#[unsafe(no_mangle)]
extern "C" fn VipCreateVi(
    nic: Handle,
    attributes: Option<&abi::ViAttributes>,
    send_cq: Handle,
    receive_cq: Handle,
    vi_out: Out<Handle>,
) -> c_int {
    run_entry_point(|| {
        let (nic, attributes, vi_out) = (NICS.get(nic)?, require(attributes)?, require(vi_out)?);
        let cqs = [find_optional_cq(nic.handle, send_cq)?, find_optional_cq(nic.handle, receive_cq)?];
        let ptag = nic.ptags.acquire_ptag(attributes.ptag)?;
        vi_out.write(VIS.insert_with(|handle| {
            let attributes = import_attributes(attributes, &ptag, handle)?;
            let [send_cq, receive_cq] = cqs.each_ref().map(|cq| Some(&cq.as_ref()?.inner));
            let cq_dependencies = cqs.each_ref().map(|cq| Some(cq.as_ref()?.dependents.clone()));
            Ok(Vi {
                inner: nic.adapter.create_vi_with_queues(attributes, send_cq, receive_cq)?,
                nic,
                dependencies: Mutex::new(Some(ViDependencies { ptag, _completion_queues: cq_dependencies })),
                has_completion_queue: cqs.each_ref().map(Option::is_some),
                notifiers: Default::default(),
            })
        })?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipDestroyVi(handle: Handle) -> c_int {
    run_entry_point(|| {
        let vi = VIS.get(handle)?;
        let queued_count = vi.inner.queued_count(Queue::Send) + vi.inner.queued_count(Queue::Receive);
        if vi.inner.state() != State::Idle || queued_count != 0 {
            return Err(ReturnCode::InvalidState);
        }
        VIS.remove(handle)?;
        // A notifier thread may still hold the VI, but the caller may destroy its tag and completion queues now.
        *lock_mutex(&vi.dependencies) = None;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipQueryVi(
    vi: Handle,
    state_out: Out<c_int>,
    attributes_out: Out<abi::ViAttributes>,
    is_send_queue_empty: Out<Boolean>,
    is_receive_queue_empty: Out<Boolean>,
) -> c_int {
    run_entry_point(|| {
        let vi = VIS.get(vi)?;
        require(state_out)?.write(match vi.inner.state() {
            State::Idle => 0,
            State::Connected => 1,
            State::Pending => 2,
            State::Error(_) => 3,
        });
        let ptag = require(lock_mutex(&vi.dependencies).as_ref())?.ptag.handle();
        require(attributes_out)?.write(export_attributes(&vi.inner.attributes(), ptag));
        require(is_send_queue_empty)?.write((vi.inner.queued_count(Queue::Send) == 0).into());
        require(is_receive_queue_empty)?.write((vi.inner.queued_count(Queue::Receive) == 0).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipSetViAttributes(handle: Handle, attributes: Option<&abi::ViAttributes>) -> c_int {
    run_entry_point(|| {
        let (vi, attributes) = (VIS.get(handle)?, require(attributes)?);
        let ptag = vi.nic.ptags.acquire_ptag(attributes.ptag)?;
        let mut dependencies = lock_mutex(&vi.dependencies);
        let dependencies = require(dependencies.as_mut())?;
        vi.inner.set_attributes(import_attributes(attributes, &ptag, handle)?)?;
        dependencies.ptag = ptag;
        Ok(())
    })
}
