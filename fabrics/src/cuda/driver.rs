//! Finds the driver, describes its devices, and turns its status codes into errors.

use std::ffi::{CStr, c_char};
use std::{fs, ptr};

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use joulemux_kernels::cuda::MIN_DRIVER_VERSION;

use crate::{FabricError, Silicon, Unavailable};

/// cudarc panics on a missing symbol, so [`start`] looks for each one, and [`call`] reaches no other.
macro_rules! symbols {
    ($($name:ident)*) => {
        const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
        pub(super) mod checked {
            pub(in crate::cuda) use cudarc::driver::sys::{$($name),*};
        }
    };
}

symbols! {
    cuDriverGetVersion cuInit cuGetErrorName
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceGetUuid cuDeviceGetPCIBusId
    cuDevicePrimaryCtxSetFlags_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxSetCurrent
    cuStreamCreate cuStreamSynchronize cuStreamDestroy_v2
    cuEventCreate cuEventRecord cuEventElapsedTime cuEventDestroy_v2
    cuModuleLoadData cuModuleGetFunction cuModuleUnload cuLaunchKernel
    cuStreamBeginCapture_v2 cuStreamEndCapture
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemHostGetDevicePointer_v2 cuMemFreeHost
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
}

/// Calls the driver, and gives a `Result` whose error names the call.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(stringify!($name), $crate::cuda::driver::checked::$name($($argument),*))
    };
}
pub(super) use call;

/// After one of these the context is unusable, and so is all that it holds.
const FATAL: [CUresult; 17] = [
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE,
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_NO_DEVICE,
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE,
    CUresult::CUDA_ERROR_UNKNOWN,
];

pub(super) fn check(call: &str, status: CUresult) -> Result<(), FabricError> {
    let detail = || format!("{call} gave {}", status_name(status));
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(FabricError::OutOfMemory(detail())),
        _ if FATAL.contains(&status) => Err(FabricError::Lost(detail())),
        _ => Err(FabricError::Driver(detail())),
    }
}

fn status_name(status: CUresult) -> String {
    let mut name = ptr::null();
    // SAFETY: on success the driver has pointed `name` at a static C string.
    unsafe {
        match checked::cuGetErrorName(status, &mut name) {
            CUresult::CUDA_SUCCESS => CStr::from_ptr(name).to_string_lossy().into_owned(),
            _ => format!("error {}", status as u32),
        }
    }
}

/// A driver that can load the kernels.
pub(super) struct Driver {
    pub(super) version: String,
    /// At least one.
    pub(super) device_count: i32,
}

pub(super) fn start() -> Result<Driver, Unavailable> {
    let install = |reason: String| Unavailable {
        reason,
        fix: "install NVIDIA driver 550 or newer; in a container, pass the GPU in, as with `--gpus all`".into(),
    };
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(install("no NVIDIA driver was found (libcuda.so.1)".into()));
    }
    // SAFETY: the library is present, and the symbol is not called.
    let is_missing = |name: &&&str| unsafe { sys::culib().get::<unsafe extern "C" fn()>(name.as_bytes()) }.is_err();
    if let Some(name) = SYMBOLS.iter().find(is_missing) {
        return Err(install(format!("the NVIDIA driver is too old or incomplete: it has no {name}")));
    }

    let does_not_start = |error| Unavailable {
        reason: format!("the NVIDIA driver does not start: {error}"),
        fix: "check that `nvidia-smi` works; after a driver upgrade, reboot".into(),
    };
    let mut version = 0;
    let mut device_count = 0;
    // SAFETY: `version` is valid for writing.
    unsafe { call!(cuDriverGetVersion(&mut version)) }.map_err(does_not_start)?;
    if version < MIN_DRIVER_VERSION {
        let [has, needs] = [version, MIN_DRIVER_VERSION].map(cuda_release);
        return Err(install(format!("the NVIDIA driver supports {has}, but the kernels need {needs} or newer")));
    }
    // SAFETY: the flags must be 0, and `device_count` is valid for writing.
    unsafe {
        match checked::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => Ok(()),
            status => check("cuInit", status).and_then(|()| call!(cuDeviceGetCount(&mut device_count))),
        }
    }
    .map_err(does_not_start)?;
    if device_count == 0 {
        return Err(Unavailable {
            reason: "the NVIDIA driver finds no GPU".into(),
            fix: "check that `nvidia-smi` lists one, and that CUDA_VISIBLE_DEVICES does not hide it".into(),
        });
    }
    // Builds of one CUDA release have different PTX compilers, so a verdict names the build if it can.
    let build = fs::read_to_string("/sys/module/nvidia/version").map(|build| format!(", driver {}", build.trim()));
    Ok(Driver { version: cuda_release(version) + &build.unwrap_or_default(), device_count })
}

fn cuda_release(version: i32) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

/// What the driver says of one device.
pub(super) struct Card {
    pub(super) device: CUdevice,
    pub(super) name: String,
    pub(super) compute_capability: (i32, i32),
    pub(super) silicon: Silicon,
}

impl Card {
    pub(super) fn describe(ordinal: i32) -> Result<Self, FabricError> {
        let mut device = 0;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        let mut name = [0; 256];
        let mut pci_address = [0; 32];
        // SAFETY: each pointer is valid for writing, for the length given with it.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device))?;
            // Unlike the second version, this names the whole card under MIG, which is what has a meter.
            call!(cuDeviceGetUuid(&mut uuid, device))?;
        }
        // SAFETY: as above. An integrated GPU may have no PCI address.
        let on_pci = unsafe { call!(cuDeviceGetPCIBusId(pci_address.as_mut_ptr(), pci_address.len() as i32, device)) };
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: `value` is valid for writing.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value)
        };
        Ok(Self {
            device,
            name: text(&name),
            compute_capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            silicon: Silicon::Gpu {
                integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                uuid: Some(bytemuck::cast(uuid.bytes)),
                pci_address: on_pci.ok().map(|()| text(&pci_address).to_lowercase()),
            },
        })
    }
}

fn text(buffer: &[c_char]) -> String {
    CStr::from_bytes_until_nul(bytemuck::cast_slice(buffer)).unwrap_or_default().to_string_lossy().into_owned()
}
