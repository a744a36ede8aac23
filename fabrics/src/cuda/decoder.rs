//! A resident model. A step is one upload of its rows, one graph launch and one read-back.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use joulemux_kernels::cuda::{Address, KvLayout, ModelLayout, PAGE_POSITIONS, StepShape, row_table};
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};

use super::Device;
use super::code::Graph;
use super::pool::Buffer;
use crate::{Decoder, FabricError};

const MAX_GRAPHS: usize = 32;

pub(super) struct CudaDecoder {
    /// The most recently used is last. These go before the code and the memory that they name.
    graphs: VecDeque<(StepShape, Graph)>,
    device: Rc<Device>,
    plan: Arc<Plan>,
    layout: ModelLayout,
    _memory: Buffer,
    kv: KvLayout,
    caches: HashMap<Slot, Cache>,
}

/// The KV cache of one slot.
struct Cache {
    /// The address of each page, with room for the whole context.
    page_table: Buffer,
    pages: Vec<Buffer>,
}

impl CudaDecoder {
    pub(super) fn new(device: &Rc<Device>, plan: &Arc<Plan>) -> Result<Self, FabricError> {
        let memory = device.pool.take_exact(ModelLayout::size_bytes(plan))?;
        let layout = ModelLayout::new(plan, memory.address());
        layout.write_constants(plan, |address, bytes| device.transfers.upload(address, bytes))?;
        device.transfers.finish()?;
        Ok(Self {
            graphs: VecDeque::new(),
            device: Rc::clone(device),
            plan: Arc::clone(plan),
            layout,
            _memory: memory,
            kv: KvLayout::new(plan.shape()),
            caches: HashMap::new(),
        })
    }

    /// Gives the slot exactly the pages that `positions` positions need.
    fn resize(&mut self, slot: Slot, positions: u32) -> Result<(), FabricError> {
        let Device { pool, transfers, .. } = &*self.device;
        if !self.caches.contains_key(&slot) {
            let most_pages = self.plan.shape().context.div_ceil(PAGE_POSITIONS as usize);
            let page_table = pool.take(most_pages * size_of::<Address>())?;
            self.caches.insert(slot, Cache { page_table, pages: Vec::new() });
        }
        let Cache { page_table, pages } = self.caches.get_mut(&slot).expect("made above");
        let needed = positions.div_ceil(PAGE_POSITIONS) as usize;
        pages.truncate(needed);
        while pages.len() < needed {
            let page = pool.take(PAGE_POSITIONS as usize * self.kv.position_bytes())?;
            let entry = page_table.address() + (pages.len() * size_of::<Address>()) as u64;
            transfers.upload(entry, &page.address().to_le_bytes())?;
            pages.push(page);
        }
        Ok(())
    }

    fn address_of(&self, slot: Slot, position: u32) -> Address {
        let page = &self.caches[&slot].pages[(position / PAGE_POSITIONS) as usize];
        page.address() + u64::from(position % PAGE_POSITIONS) * self.kv.position_bytes() as u64
    }

    fn launch(&mut self, shape: StepShape) -> Result<(), FabricError> {
        let known = self.graphs.iter().position(|(captured, _)| *captured == shape);
        let graph = match known.and_then(|index| self.graphs.remove(index)) {
            Some((_, graph)) => graph,
            None => self.device.code.capture(&shape.launches(&self.plan, &self.layout))?,
        };
        if self.graphs.len() == MAX_GRAPHS {
            self.graphs.pop_front();
        }
        graph.launch()?;
        self.graphs.push_back((shape, graph));
        Ok(())
    }
}

impl Decoder for CudaDecoder {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        for last in rows.chunk_by(|a, b| a.slot == b.slot).filter_map(<[Row]>::last) {
            self.resize(last.slot, last.position + 1)?;
        }
        let table = row_table(rows, |slot| self.caches[&slot].page_table.address());
        self.device.transfers.upload(self.layout.rows(), bytemuck::cast_slice(&table))?;
        self.launch(StepShape::of(self.plan.shape(), rows))?;
        self.device.transfers.download(self.layout.results(), bytemuck::cast_slice_mut(out))
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        let mut rows = KvRows::zeroed(self.plan.shape(), positions.clone());
        for part in KvLayout::split(positions) {
            let mut bytes = vec![0; part.len() * self.kv.position_bytes()];
            self.device.transfers.download(self.address_of(slot, part.start), &mut bytes)?;
            self.kv.unpack(&bytes, part, &mut rows);
        }
        Ok(rows)
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        self.resize(slot, rows.positions.end)?;
        for part in KvLayout::split(rows.positions.clone()) {
            self.device.transfers.upload(self.address_of(slot, part.start), &self.kv.pack(rows, part))?;
        }
        self.device.transfers.finish()
    }

    fn release(&mut self, slot: Slot) {
        self.caches.remove(&slot);
    }
}
