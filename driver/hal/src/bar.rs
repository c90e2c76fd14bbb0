//! Register access in a BAR: through a mapping where the backend provides one, and through the backend elsewhere.

use std::marker::PhantomData;
use std::sync::Arc;

use lanai_protocol::pci::Region;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{BarLayout, Barrier, Device, Error, MappedRegion, Result, ValidationError};

/// One BAR of a device. Values are read and written in the device's byte order.
#[derive(Clone)]
pub struct Bar {
    device: Arc<dyn Device>,
    index: u8,
    layout: BarLayout,
}

impl Bar {
    /// Maps BAR `index` of `device`.
    ///
    /// # Errors
    /// Those of [`Device::map_bar`].
    pub fn map(device: &Arc<dyn Device>, index: u8) -> Result<Bar> {
        Ok(Bar { device: device.clone(), index, layout: device.map_bar(index)? })
    }

    /// Returns the device to which the BAR belongs.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Returns the size of the BAR in bytes.
    pub fn size(&self) -> usize {
        self.layout.size
    }

    /// Returns the barrier that orders accesses to the BAR.
    pub fn barrier(&self) -> Barrier {
        self.device.barrier()
    }

    /// Returns the mapping of the `len` bytes at `offset`, for a ring or a doorbell.
    ///
    /// # Errors
    /// [`Error::DeviceProtocol`] if the range is not mapped, since such offsets come from the device.
    pub fn mapped_region(&self, offset: usize, len: usize) -> Result<MappedRegion> {
        self.find_mapping(offset, len).ok_or_else(|| Error::DeviceProtocol(self.bounds_error(offset, len)))
    }

    /// Returns the register at `offset` as a doorbell.
    ///
    /// # Errors
    /// [`Error::DeviceProtocol`] if the register is unaligned or outside the BAR, since such offsets come from the
    /// device.
    pub fn doorbell<T>(&self, offset: usize) -> Result<Doorbell<T>> {
        let mapping = self.check_access::<T>(offset, 1).map_err(Error::DeviceProtocol)?;
        Ok(Doorbell { mapping, bar: self.clone(), offset, value_type: PhantomData })
    }

    fn bounds_error(&self, offset: usize, len: usize) -> ValidationError {
        ValidationError::OutOfBounds { region: Region::Bar(self.index), offset, len }
    }

    fn find_mapping(&self, offset: usize, len: usize) -> Option<MappedRegion> {
        self.layout.mapped.iter().find_map(|(start, region)| region.get(offset.checked_sub(*start)?, len))
    }

    /// Validates an access to `count` registers at `offset`, and returns their mapping if they have one.
    fn check_access<T>(
        &self,
        offset: usize,
        count: usize,
    ) -> std::result::Result<Option<MappedRegion>, ValidationError> {
        let len = count * size_of::<T>();
        if !offset.is_multiple_of(align_of::<T>()) || offset.saturating_add(len) > self.size() {
            return Err(self.bounds_error(offset, len));
        }
        Ok(self.find_mapping(offset, len))
    }

    /// Reads the register at `offset`, with one access of the width of `T`.
    ///
    /// # Errors
    /// As [`Bar::read_all`].
    pub fn read<T: FromBytes + IntoBytes + Copy>(&self, offset: usize) -> Result<T> {
        let mut value = [T::new_zeroed()];
        self.read_all(offset, &mut value)?;
        Ok(value[0])
    }

    /// Reads consecutive registers from `offset` into `values`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the range is unaligned or outside the BAR, or the backend's error.
    pub fn read_all<T: FromBytes + IntoBytes + Copy>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let Some(region) = self.check_access::<T>(offset, values.len()).map_err(Error::Invalid)? else {
            return self.device.read(Region::Bar(self.index), offset, values.as_mut_bytes());
        };
        for (index, value) in values.iter_mut().enumerate() {
            *value = region.span().register(index * size_of::<T>()).read();
        }
        self.barrier().order_loads();
        // The mapping of a removed device stays accessible, but no longer holds register values.
        self.device.check_present()
    }

    /// Writes the register at `offset`, with one access of the width of `T`, after all earlier stores.
    ///
    /// # Errors
    /// As [`Bar::write_all`].
    pub fn write<T: FromBytes + IntoBytes + Immutable + Copy>(&self, offset: usize, value: T) -> Result<()> {
        self.write_all(offset, &[value])
    }

    /// Writes `values` to consecutive registers from `offset`, after all earlier stores. The last value is written
    /// after all the others.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the range is unaligned or outside the BAR, or the backend's error.
    pub fn write_all<T: FromBytes + IntoBytes + Immutable + Copy>(
        &self,
        offset: usize,
        values: &[T],
    ) -> Result<()> {
        let barrier = self.barrier();
        barrier.order_stores();
        let Some(region) = self.check_access::<T>(offset, values.len()).map_err(Error::Invalid)? else {
            return self.device.write(Region::Bar(self.index), offset, values.as_bytes());
        };
        for (index, value) in values.iter().enumerate() {
            if index > 0 && index + 1 == values.len() {
                barrier.order_stores();
            }
            region.span().register(index * size_of::<T>()).write(*value);
        }
        barrier.order_stores();
        Ok(())
    }
}

/// A register of type `T` that the data path writes to notify the device of new descriptors.
pub struct Doorbell<T> {
    /// A vfio-user server need not offer a mapping of any BAR; QEMU's offers none.
    mapping: Option<MappedRegion>,
    bar: Bar,
    offset: usize,
    value_type: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable + Copy> Doorbell<T> {
    /// Writes `value`, which is in the device's byte order, without waiting for the device. The caller orders its
    /// earlier stores.
    ///
    /// # Errors
    /// Those of [`Device::write_posted`].
    #[inline]
    pub fn ring(&self, value: T) -> Result<()> {
        let Some(mapping) = &self.mapping else {
            return self.bar.device.write_posted(Region::Bar(self.bar.index), self.offset, value.as_bytes());
        };
        mapping.span().register(0).write(value);
        Ok(())
    }
}
