//! The libfabric functions that the provider calls. They are resolved in the copy of libfabric that loaded the
//! provider, so the build needs no library to link.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null};
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::parameters::PARAMETERS;
use crate::sys::*;

type DupinfoFn = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
type LogEnabledFn = unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int;
type LogFn = unsafe extern "C" fn(
    *const fi_provider,
    fi_log_level,
    fi_log_subsys,
    *const c_char,
    c_int,
    *const c_char,
    ...
);
type ParamDefineFn =
    unsafe extern "C" fn(*const fi_provider, *const c_char, fi_param_type, *const c_char, ...) -> c_int;

struct Library {
    provider: *const fi_provider,
    fi_dupinfo: DupinfoFn,
    fi_log_enabled: LogEnabledFn,
    fi_log: LogFn,
    fi_param_define: ParamDefineFn,
}

// SAFETY: `provider` points to a static, and is only passed to libfabric's thread-safe functions.
unsafe impl Send for Library {}
// SAFETY: as for `Send`.
unsafe impl Sync for Library {}

static LIBRARY: OnceLock<Library> = OnceLock::new();

fn resolve_symbols(provider: *const fi_provider) -> Option<Library> {
    // SAFETY: `RTLD_NOLOAD` loads nothing. If libfabric is linked statically, the null handle searches the program.
    let handle = unsafe { libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    // SAFETY: `handle` is libfabric's handle or the default one. The types match the declarations in its headers.
    unsafe {
        let resolve = |name: &CStr| NonNull::new(libc::dlsym(handle, name.as_ptr())).map(NonNull::as_ptr);
        Some(Library {
            provider,
            fi_dupinfo: transmute::<*mut c_void, DupinfoFn>(resolve(c"fi_dupinfo")?),
            fi_log_enabled: transmute::<*mut c_void, LogEnabledFn>(resolve(c"fi_log_enabled")?),
            fi_log: transmute::<*mut c_void, LogFn>(resolve(c"fi_log")?),
            fi_param_define: transmute::<*mut c_void, ParamDefineFn>(resolve(c"fi_param_define")?),
        })
    }
}

/// Resolves libfabric's functions, declares the provider's parameters and directs the log to libfabric. Returns false
/// if libfabric is not loaded.
///
/// # Safety
/// `provider` points to the static that describes this provider.
pub(crate) unsafe fn attach_library(provider: *const fi_provider) -> bool {
    let Some(library) = resolve_symbols(provider) else { return false };
    for (name, help) in PARAMETERS {
        // SAFETY: libfabric copies both strings, and the format takes one string.
        unsafe {
            (library.fi_param_define)(provider, name.as_ptr(), FI_PARAM_STRING, c"%s".as_ptr(), help.as_ptr())
        };
    }
    if log::set_logger(LIBRARY.get_or_init(|| library)).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
    true
}

/// Allocates a zeroed `fi_info` and its attributes, with the sizes that the loaded libfabric uses.
pub(crate) fn allocate_info() -> Option<&'static mut fi_info> {
    // SAFETY: for a null argument, `fi_dupinfo` returns null or new structures to which nothing else points.
    unsafe { (LIBRARY.get()?.fi_dupinfo)(null()).as_mut() }
}

fn convert_level(level: Level) -> fi_log_level {
    match level {
        Level::Error | Level::Warn => FI_LOG_WARN,
        Level::Info => FI_LOG_INFO,
        Level::Debug | Level::Trace => FI_LOG_DEBUG,
    }
}

impl Log for Library {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: `provider` is the structure that libfabric has registered.
        unsafe { (self.fi_log_enabled)(self.provider, convert_level(metadata.level()), FI_LOG_CORE) != 0 }
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let module = CString::new(record.target()).unwrap_or_default();
        let message = CString::new(record.args().to_string()).unwrap_or_default();
        let (level, line) = (convert_level(record.level()), record.line().unwrap_or(0) as c_int);
        let format = c"%s\n".as_ptr();
        // SAFETY: the format takes one string.
        unsafe {
            (self.fi_log)(self.provider, level, FI_LOG_CORE, module.as_ptr(), line, format, message.as_ptr())
        }
    }

    fn flush(&self) {}
}
