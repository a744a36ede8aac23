//! Finding adapters and opening one.

use std::env;
use std::rc::Rc;

use joulemux_kernels::SOURCE_DIGEST;
use joulemux_kernels::wgsl::{KernelSet, SEMANTICS_TEXT, Shader, Target};
use pollster::block_on;
use wgpu::{Adapter, AdapterInfo, DeviceType};

use super::{Device, DriverThreads, Webgpu};
use crate::fabric::kernel_digest;
use crate::{Fabric, FabricInfo, Opener, Silicon, Unavailable};

const KERNELS_VARIABLE: &str = "JOULEMUX_WEBGPU_KERNELS";

pub(crate) fn discover() -> Result<Vec<Opener>, Unavailable> {
    let forced = forced_set()?;
    let opener = |(index, info): (usize, AdapterInfo)| -> Opener {
        let sets = match forced {
            Some(set) => vec![set],
            None => preferred_sets(&info).into(),
        };
        let capacity_bytes = if is_software(&info) { host_memory_bytes() / 2 } else { u64::MAX };
        Box::new(move || {
            let opened = open(index, &info, Target::new(sets[0]), capacity_bytes)?;
            Ok(Box::new(Webgpu { sets, ..opened }) as Box<dyn Fabric>)
        })
    };
    Ok(list()?.into_iter().enumerate().map(opener).collect())
}

/// Barriers are slow on a software adapter, and pay on a real GPU.
pub(super) fn preferred_sets(info: &AdapterInfo) -> [KernelSet; 2] {
    if is_software(info) {
        [KernelSet::Invocation, KernelSet::Workgroup]
    } else {
        [KernelSet::Workgroup, KernelSet::Invocation]
    }
}

pub(super) fn list() -> Result<Vec<AdapterInfo>, Unavailable> {
    let (infos, _) = DriverThreads::started_by(|| adapters().iter().map(Adapter::get_info).collect::<Vec<_>>());
    if infos.is_empty() {
        return Err(Unavailable {
            reason: "no Vulkan driver with a usable device was found".into(),
            fix: "install the Vulkan loader (libvulkan1) and your GPU's Vulkan driver, or lavapipe from Mesa 25.0 or \
                  newer; if VK_DRIVER_FILES is set, check that it names a driver's file"
                .into(),
        });
    }
    Ok(infos)
}

/// Each fabric has an instance of its own, so that the driver's threads start here and work for it alone.
pub(super) fn open(
    index: usize,
    info: &AdapterInfo,
    target: Target,
    capacity_bytes: u64,
) -> Result<Webgpu, Unavailable> {
    let (opened, threads) = DriverThreads::started_by(|| {
        let adapter = adapters().into_iter().nth(index).filter(|adapter| order(&adapter.get_info()) == order(info));
        let adapter = adapter.ok_or_else(|| Unavailable {
            reason: format!("{} is no longer there", info.name),
            fix: "start again, to list the devices anew".into(),
        })?;
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: wgpu::Limits::default(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        block_on(adapter.request_device(&descriptor)).map_err(|error| Unavailable {
            reason: format!("{} cannot be opened with WebGPU's default limits: {error}", info.name),
            fix: "update its Vulkan driver".into(),
        })
    });
    let (device, queue) = opened?;
    let device = Rc::new(Device::new(device, queue, target, capacity_bytes));
    Ok(Webgpu { info: describe(info, target.set), adapter: info.clone(), sets: vec![target.set], device, threads })
}

fn adapters() -> Vec<Adapter> {
    // With no flags, a debug build loads no validation layer and runs the shaders of a release build.
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
    adapters.sort_by_cached_key(|adapter| order(&adapter.get_info()));
    adapters
}

/// Real GPUs come first, and a fabric's id does not depend on the order in which drivers load.
pub(super) fn order(info: &AdapterInfo) -> (u8, [String; 4]) {
    let rank = match info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    };
    (rank, [&info.device_pci_bus_id, &info.name, &info.driver, &info.driver_info].map(String::clone))
}

pub(super) fn describe(info: &AdapterInfo, set: KernelSet) -> FabricInfo {
    let silicon = match info.device_type {
        DeviceType::Cpu => Silicon::Host,
        device_type => Silicon::Gpu {
            integrated: device_type == DeviceType::IntegratedGpu,
            uuid: None,
            pci_address: Some(info.device_pci_bus_id.clone()).filter(|address| !address.is_empty()),
        },
    };
    let driver = format!("{} {}", info.driver, info.driver_info);
    let shaders = Shader::ALL.map(|shader| shader.source(set));
    FabricInfo {
        device: info.name.clone(),
        driver: format!("{}, {} kernels", driver.trim(), set.name()),
        kernel_digest: kernel_digest(shaders.iter().map(String::as_str).chain([
            set.name(),
            SEMANTICS_TEXT,
            SOURCE_DIGEST,
        ])),
        silicon,
    }
}

fn forced_set() -> Result<Option<KernelSet>, Unavailable> {
    let Some(name) = env::var_os(KERNELS_VARIABLE).filter(|name| !name.is_empty()) else { return Ok(None) };
    KernelSet::ALL.into_iter().find(|set| name == set.name()).map(Some).ok_or_else(|| Unavailable {
        reason: format!("{KERNELS_VARIABLE} is {name:?}, which names no set of kernels"),
        fix: format!("set it to {}, or unset it", KernelSet::ALL.map(KernelSet::name).join(" or ")),
    })
}

fn is_software(info: &AdapterInfo) -> bool {
    info.device_type == DeviceType::Cpu
}

/// A software adapter never refuses an allocation; the kernel would end the process instead.
fn host_memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    u64::from(info.mem_unit).saturating_mul(info.totalram as _)
}
