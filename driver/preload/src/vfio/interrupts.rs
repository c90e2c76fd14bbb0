//! The interrupts of a device. The server signals the eventfds of INTx, MSI and MSI-X. Those of the error and request
//! interrupts are signalled only by the program's own loopback tests.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use lanai_driver::vfio_user::{disable_interrupts, enable_interrupts};
use lanai_protocol::pci::InterruptKind;
use lanai_protocol::vfio_user::{IrqInfo, IrqSet, PCI_IRQ_TYPE_COUNT};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_AUTOMASKED, VFIO_IRQ_INFO_NORESIZE, VFIO_IRQ_SET_ACTION_TYPE_MASK,
    VFIO_IRQ_SET_DATA_TYPE_MASK, VFIO_PCI_ERR_IRQ_INDEX,
};

use super::request::read_argument;
use crate::error::{Errno, Result, report_errno, require};
use crate::link::Link;
use crate::memory::file::{duplicate_privately, with_fd};
use crate::memory::user::UserAddress;

/// The data of a `VFIO_DEVICE_SET_IRQS`.
enum Selection {
    /// The vectors to which the action applies.
    Vectors(Vec<usize>),
    /// The eventfd of each vector, which is negative to remove the assignment.
    Eventfds(Vec<(usize, RawFd)>),
}

pub(super) struct Interrupts {
    /// Indexed by interrupt index.
    vector_counts: [usize; PCI_IRQ_TYPE_COUNT as usize],
    /// The enabled kind, and its number of vectors.
    enabled: Option<(InterruptKind, usize)>,
    /// Keyed by interrupt index and vector.
    eventfds: BTreeMap<(u32, usize), OwnedFd>,
}

impl Interrupts {
    pub(super) fn new(link: &Link, is_express: bool) -> Result<Interrupts> {
        let [intx, msi, msix] = [InterruptKind::Intx, InterruptKind::Msi, InterruptKind::MsiX]
            .map(|kind| link.send_request(|connection| connection.query_vector_count(kind)));
        let vector_counts = [intx?, msi?, msix?, is_express.into(), 1];
        Ok(Interrupts { vector_counts, enabled: None, eventfds: BTreeMap::new() })
    }

    pub(super) fn write_info(&self, argument: UserAddress) -> Result<()> {
        let IrqInfo { argsz, index, .. } = read_argument(argument)?;
        let count = *self.vector_counts.get(index as usize).ok_or(Errno::INVAL)? as u32;
        require(index != VFIO_PCI_ERR_IRQ_INDEX || count > 0)?;
        let flags = match InterruptKind::from_repr(index) {
            Some(InterruptKind::Intx) => IrqInfo::MASKABLE | VFIO_IRQ_INFO_AUTOMASKED,
            _ => VFIO_IRQ_INFO_NORESIZE,
        };
        argument.write(&IrqInfo { argsz, flags: IrqInfo::EVENTFD | flags, index, count })
    }

    /// Enables the vectors again after a reset.
    pub(super) fn restore(&self, link: &Link) -> Result<()> {
        let Some((kind, count)) = self.enabled else { return Ok(()) };
        link.send_request(|connection| enable_interrupts(connection, kind, count))
    }

    /// Executes `VFIO_DEVICE_SET_IRQS`.
    pub(super) fn configure(&mut self, link: &Link, argument: UserAddress) -> Result<()> {
        let request: IrqSet = read_argument(argument)?;
        let vectors = request.start as usize..request.start as usize + request.count as usize;
        let available = self.vector_counts.get(request.index as usize).copied().unwrap_or(0);
        require(request.flags & !(VFIO_IRQ_SET_DATA_TYPE_MASK | VFIO_IRQ_SET_ACTION_TYPE_MASK) == 0)?;
        require(vectors.start < available && vectors.end <= available)?;
        let selection = read_selection(request, argument, vectors.clone())?;
        let is_disable = vectors.is_empty() && request.flags & IrqSet::DATA_NONE != 0;
        match (request.flags & VFIO_IRQ_SET_ACTION_TYPE_MASK, InterruptKind::from_repr(request.index)) {
            (IrqSet::ACTION_TRIGGER, Some(kind)) if is_disable => self.disable(link, kind),
            (IrqSet::ACTION_TRIGGER, Some(kind)) => self.set_triggers(link, kind, vectors, selection),
            (IrqSet::ACTION_TRIGGER, None) => self.set_local_trigger(request, selection),
            (action @ (IrqSet::ACTION_MASK | IrqSet::ACTION_UNMASK), Some(kind @ InterruptKind::Intx)) => {
                require(self.enabled == Some((kind, 1)) && !vectors.is_empty())?;
                let Selection::Vectors(selected) = selection else {
                    let message =
                        "VFIO_DEVICE_SET_IRQS: masking or unmasking through an eventfd is not supported";
                    return Err(report_errno(Errno::NOTTY, message));
                };
                let set_mask = || {
                    link.send_request(|connection| {
                        connection.set_irqs(kind, IrqSet::DATA_NONE | action, vectors, &[])
                    })
                };
                if selected.is_empty() { Ok(()) } else { set_mask() }
            }
            _ => Err(Errno::NOTTY),
        }
    }

    fn disable(&mut self, link: &Link, kind: InterruptKind) -> Result<()> {
        let (_, count) =
            self.enabled.take_if(|(enabled_kind, _)| *enabled_kind == kind).ok_or(Errno::INVAL)?;
        self.eventfds.retain(|(index, _), _| *index != kind as u32);
        link.send_request(|connection| disable_interrupts(connection, kind, count))
    }

    fn set_triggers(
        &mut self,
        link: &Link,
        kind: InterruptKind,
        vectors: Range<usize>,
        selection: Selection,
    ) -> Result<()> {
        require(
            self.enabled.is_none_or(|(enabled_kind, count)| enabled_kind == kind && vectors.end <= count),
        )?;
        let fds = match selection {
            Selection::Vectors(selected) => {
                require(self.enabled.is_some())?;
                return self.signal(kind as u32, &selected);
            }
            Selection::Eventfds(fds) => fds,
        };
        require(vectors.end > 0)?;
        let eventfds = fds.into_iter().map(|(vector, fd)| Ok((vector, duplicate_eventfd(fd)?)));
        for (vector, eventfd) in eventfds.collect::<Result<Vec<_>>>()? {
            let (flags, file) =
                (IrqSet::DATA_EVENTFD | IrqSet::ACTION_TRIGGER, eventfd.as_ref().map(AsFd::as_fd));
            link.send_request(|connection| {
                connection.set_irqs(kind, flags, vector..vector + 1, file.as_slice())
            })?;
            self.store_eventfd((kind as u32, vector), eventfd);
        }
        if self.enabled.is_none() {
            self.enabled = Some((kind, vectors.end));
            self.restore(link)?;
        }
        Ok(())
    }

    /// Handles the error or the request interrupt.
    fn set_local_trigger(&mut self, request: IrqSet, selection: Selection) -> Result<()> {
        let key = (request.index, 0);
        let has_data = request.flags & IrqSet::DATA_NONE == 0;
        require(if has_data { request.count > 0 } else { self.eventfds.contains_key(&key) })?;
        match selection {
            _ if request.count == 0 => self.store_eventfd(key, None),
            Selection::Vectors(selected) => self.signal(request.index, &selected)?,
            Selection::Eventfds(fds) => self.store_eventfd(key, duplicate_eventfd(fds[0].1)?),
        }
        Ok(())
    }

    fn store_eventfd(&mut self, key: (u32, usize), eventfd: Option<OwnedFd>) {
        self.eventfds.remove(&key);
        self.eventfds.extend(eventfd.map(|eventfd| (key, eventfd)));
    }

    fn signal(&self, index: u32, vectors: &[usize]) -> Result<()> {
        let mut eventfds = vectors.iter().filter_map(|vector| self.eventfds.get(&(index, *vector)));
        eventfds.try_for_each(|eventfd| rustix::io::write(eventfd, &1u64.to_ne_bytes()).map(drop))
    }
}

fn read_selection(request: IrqSet, argument: UserAddress, vectors: Range<usize>) -> Result<Selection> {
    let read_data = |item_size| {
        let mut data = vec![0; vectors.len() * item_size];
        require((request.argsz - IrqSet::SIZE) as usize >= data.len())?;
        argument.add(size_of::<IrqSet>()).read_bytes(&mut data).map(|()| data)
    };
    Ok(match request.flags & VFIO_IRQ_SET_DATA_TYPE_MASK {
        IrqSet::DATA_NONE => Selection::Vectors(vectors.collect()),
        IrqSet::DATA_BOOL => {
            let data = read_data(1)?;
            Selection::Vectors(
                vectors.zip(data).filter(|(_, byte)| *byte != 0).map(|(vector, _)| vector).collect(),
            )
        }
        IrqSet::DATA_EVENTFD => {
            let data = read_data(size_of::<RawFd>())?;
            Selection::Eventfds(
                vectors.zip(data.as_chunks().0.iter().copied().map(RawFd::from_ne_bytes)).collect(),
            )
        }
        _ => return Err(Errno::INVAL),
    })
}

/// Returns a duplicate of the eventfd `fd`, or `None` if `fd` is negative.
fn duplicate_eventfd(fd: RawFd) -> Result<Option<OwnedFd>> {
    if fd < 0 {
        return Ok(None);
    }
    let eventfd = with_fd(fd, duplicate_privately)?;
    require(
        fs::read_link(format!("/proc/thread-self/fd/{fd}"))
            .is_ok_and(|target| target.as_os_str() == "anon_inode:[eventfd]"),
    )?;
    Ok(Some(eventfd))
}
