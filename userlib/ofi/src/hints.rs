//! Reading an application's `fi_info`, and validating it against the provider's limits.

use std::ffi::{c_int, c_void};
use std::fmt::Debug;

use lanai_userlib::port::{MAX_EAGER, MAX_LEN};
use lanai_userlib::{Class, MAX_REGIONS, PortAddr};

use crate::error::{Result, reject_hints};
use crate::ffi::{borrow_slice, borrow_string};
use crate::limits::*;
use crate::sys::*;

const MAX_DSCP: u32 = 63;

/// A view of an `fi_info` and its attributes, each of which may be absent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hints<'a> {
    info: Option<&'a fi_info>,
}

/// Evaluates to a field of one of the structures in [`Hints`], or to 0, which means "any", if that is absent.
macro_rules! hint {
    ($hints:ident.$structure:ident.$field:ident) => {
        $hints.$structure().map_or(Default::default(), |structure| structure.$field)
    };
}
pub(crate) use hint;

/// Declares an accessor for each attribute pointer of `fi_info`.
macro_rules! attribute_accessors {
    ($($field:ident: $structure:ty),*) => {
        $(pub(crate) fn $field(self) -> Option<&'a $structure> {
            // SAFETY: guaranteed by the caller of `from_raw`.
            unsafe { self.info?.$field.as_ref() }
        })*
    };
}

/// Calls `$check` with the name, the requested value and the supported value of each listed field.
macro_rules! check_fields {
    ($hints:ident, $check:ident { $($structure:ident.$field:ident: $supported:expr),* $(,)? }) => {
        $($check(
            concat!(stringify!($structure), "->", stringify!($field)),
            hint!($hints.$structure.$field),
            $supported,
        )?;)*
    };
}

impl<'a> Hints<'a> {
    /// # Safety
    /// `info`, and each pointer in it and in its attributes, is null or valid for `'a`.
    pub(crate) unsafe fn from_raw(info: *const fi_info) -> Hints<'a> {
        // SAFETY: guaranteed by the caller.
        Hints { info: unsafe { info.as_ref() } }
    }

    pub(crate) fn info(self) -> Option<&'a fi_info> {
        self.info
    }

    attribute_accessors!(
        tx_attr: fi_tx_attr,
        rx_attr: fi_rx_attr,
        ep_attr: fi_ep_attr,
        domain_attr: fi_domain_attr,
        fabric_attr: fi_fabric_attr
    );

    pub(crate) fn domain_name(self) -> Option<String> {
        // SAFETY: guaranteed by the caller of `from_raw`.
        unsafe { borrow_string(self.domain_attr()?.name) }.map(String::from)
    }

    fn fabric_name(self) -> Option<String> {
        // SAFETY: guaranteed by the caller of `from_raw`.
        unsafe { borrow_string(self.fabric_attr()?.name) }.map(String::from)
    }

    pub(crate) fn source_address(self) -> Result<Option<PortAddr>> {
        // SAFETY: guaranteed by the caller of `from_raw`.
        self.info.map_or(Ok(None), |info| unsafe { read_address(info.src_addr, info.src_addrlen) })
    }

    pub(crate) fn destination_address(self) -> Result<Option<PortAddr>> {
        // SAFETY: guaranteed by the caller of `from_raw`.
        self.info.map_or(Ok(None), |info| unsafe { read_address(info.dest_addr, info.dest_addrlen) })
    }

    /// Returns the requested capabilities and those that they imply. If no primary capability is requested, returns
    /// all of them, including RMA if `allow_rma` is set.
    pub(crate) fn resolve_caps(self, allow_rma: bool) -> u64 {
        let mut caps = hint!(self.info.caps) | COMM_CAPS;
        if caps & (MESSAGE_CAPS | FI_RMA) == 0 {
            caps |= MESSAGE_CAPS | FI_DIRECTED_RECV | if allow_rma { FI_RMA } else { 0 };
        }
        add_default_modifiers(
            add_default_modifiers(caps) | hint!(self.tx_attr.caps) | hint!(self.rx_attr.caps),
        )
    }

    /// Returns the `mr_mode` for RMA, or `None` if the application does not let the provider choose the keys.
    pub(crate) fn select_rma_mode(self, api_version: u32) -> Option<c_int> {
        match self.domain_attr().map(|attributes| attributes.mr_mode) {
            None | Some(0) if api_version < API_VERSION_1_5 => Some(FI_MR_BASIC),
            Some(FI_MR_BASIC) => Some(FI_MR_BASIC),
            Some(allowed_modes) if allowed_modes & FI_MR_PROV_KEY == 0 => None,
            _ => Some(FI_MR_PROV_KEY),
        }
    }

    /// Fails with `FI_ENODATA` if any field requests more than the provider supports.
    pub(crate) fn validate(self) -> Result {
        check_equal("fabric_attr->name", self.fabric_name().as_deref(), PROVIDER_NAME.to_str().ok())?;
        check_equal("ep_attr->type", hint!(self.ep_attr.type_), FI_EP_RDM)?;
        check_fields!(self, check_equal {
            info.addr_format: FI_FORMAT_UNSPEC,
            ep_attr.protocol: PROTOCOL,
            ep_attr.protocol_version: PROTOCOL_VERSION,
        });
        check_fields!(self, check_subset {
            info.caps: ALL_CAPS,
            tx_attr.caps: ALL_CAPS,
            rx_attr.caps: ALL_CAPS,
            domain_attr.caps: COMM_CAPS,
            tx_attr.op_flags: OPERATION_FLAGS,
            rx_attr.op_flags: OPERATION_FLAGS,
            tx_attr.msg_order: FI_ORDER_SAS,
            rx_attr.msg_order: FI_ORDER_SAS,
            tx_attr.comp_order: 0,
            rx_attr.comp_order: 0,
        });
        check_fields!(self, check_maximum {
            tx_attr.inject_size: MAX_EAGER,
            tx_attr.iov_limit: MAX_IOV_COUNT,
            rx_attr.iov_limit: MAX_IOV_COUNT,
            tx_attr.rma_iov_limit: 1,
            ep_attr.max_msg_size: MAX_LEN,
            ep_attr.max_order_raw_size: 0,
            ep_attr.max_order_war_size: 0,
            ep_attr.max_order_waw_size: 0,
            ep_attr.tx_ctx_cnt: 1,
            ep_attr.rx_ctx_cnt: 1,
            ep_attr.auth_key_size: 0,
            domain_attr.auth_key_size: 0,
            domain_attr.cq_data_size: size_of::<u64>(),
            domain_attr.ep_cnt: MAX_ENDPOINTS,
            domain_attr.cq_cnt: 2 * MAX_ENDPOINTS,
            domain_attr.tx_ctx_cnt: MAX_ENDPOINTS,
            domain_attr.rx_ctx_cnt: MAX_ENDPOINTS,
            domain_attr.mr_key_size: size_of::<u64>(),
            domain_attr.max_ep_tx_ctx: 1,
            domain_attr.max_ep_rx_ctx: 1,
            domain_attr.max_ep_stx_ctx: 0,
            domain_attr.max_ep_srx_ctx: 0,
            domain_attr.cntr_cnt: 0,
            domain_attr.mr_iov_limit: 1,
            domain_attr.mr_cnt: MAX_REGIONS,
        });
        parse_traffic_class(hint!(self.tx_attr.tclass))?;
        parse_traffic_class(hint!(self.domain_attr.tclass))?;
        Ok(())
    }
}

/// Adds all modifiers, such as `FI_SEND` and `FI_RECV`, of each primary capability for which `caps` has none.
fn add_default_modifiers(mut caps: u64) -> u64 {
    let rma_modifiers = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    for (primary_caps, modifiers) in [(MESSAGE_CAPS, FI_SEND | FI_RECV), (FI_RMA, rma_modifiers)] {
        if caps & primary_caps != 0 && caps & modifiers == 0 {
            caps |= modifiers;
        }
    }
    caps
}

/// # Safety
/// `address` is null, or points to `len` bytes.
unsafe fn read_address(address: *const c_void, len: usize) -> Result<Option<PortAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: guaranteed by the caller.
    match unsafe { borrow_slice(address.cast::<u8>(), len) }.try_into() {
        Ok(bytes) => Ok(Some(PortAddr::from_bytes(bytes))),
        Err(_) => Err(reject_hints(format_args!("the address length is {len}; expected 8"))),
    }
}

/// Converts a `tclass` attribute. The top three bits of a DSCP value are its 802.1p priority.
pub(crate) fn parse_traffic_class(tclass: u32) -> Result<Class> {
    match tclass {
        FI_TC_UNSPEC | FI_TC_BEST_EFFORT => Ok(Class::BestEffort),
        FI_TC_NETWORK_CTRL => Ok(Class::Control),
        FI_TC_LOW_LATENCY => Ok(Class::Audio),
        FI_TC_DEDICATED_ACCESS => Ok(Class::ControlledLoad),
        FI_TC_BULK_DATA | FI_TC_SCAVENGER => Ok(Class::Background),
        _ if tclass & !MAX_DSCP == FI_TC_DSCP => Ok(Class::from_priority(tclass as u8 >> 3)),
        _ => Err(reject_hints(format_args!(
            "tclass is {tclass:#x}; expected an FI_TC_* class or a DSCP value"
        ))),
    }
}

/// Accepts `supported`, and the default value, which means "any".
pub(crate) fn check_equal<T: PartialEq + Default + Debug>(field: &str, requested: T, supported: T) -> Result {
    if requested != T::default() && requested != supported {
        return Err(reject_hints(format_args!("{field} is {requested:?}; expected {supported:?}")));
    }
    Ok(())
}

fn check_subset(field: &str, requested: u64, supported: u64) -> Result {
    match requested & !supported {
        0 => Ok(()),
        unsupported => Err(reject_hints(format_args!("{field} has the unsupported bits {unsupported:#x}"))),
    }
}

fn check_maximum(field: &str, requested: usize, maximum: usize) -> Result {
    if requested > maximum {
        return Err(reject_hints(format_args!("{field} is {requested}; expected at most {maximum}")));
    }
    Ok(())
}
