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
    kv: Vec<KvLayout>,
    /// One for each of `kv`.
    caches: HashMap<Slot, Vec<Cache>>,
}

/// The KV cache of one slot, for the layers of one [`KvLayout`].
struct Cache {
    /// The address of each page, with room for the whole context.
    page_table: Buffer,
    /// How many entries of the table are in use.
    entries: usize,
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
            kv: KvLayout::of(plan),
            caches: HashMap::new(),
        })
    }

    /// Gives the slot exactly the pages that `positions` positions need.
    fn resize(&mut self, slot: Slot, positions: u32) -> Result<(), FabricError> {
        let Device { pool, transfers, .. } = &*self.device;
        if !self.caches.contains_key(&slot) {
            let most_pages = self.plan.shape().context.div_ceil(PAGE_POSITIONS as usize);
            let empty = |_| {
                Ok(Cache { page_table: pool.take(most_pages * size_of::<Address>())?, entries: 0, pages: Vec::new() })
            };
            self.caches.insert(slot, self.kv.iter().map(empty).collect::<Result<_, FabricError>>()?);
        }
        let needed = positions.div_ceil(PAGE_POSITIONS) as usize;
        for (kv, Cache { page_table, entries, pages }) in
            self.kv.iter().zip(self.caches.get_mut(&slot).expect("made above"))
        {
            pages.truncate(needed);
            *entries = needed.min(*entries);
            while *entries < needed {
                let page = kv.page_of(*entries);
                if page == pages.len() {
                    pages.push(pool.take(PAGE_POSITIONS as usize * kv.position_bytes())?);
                }
                let entry = page_table.address() + (*entries * size_of::<Address>()) as u64;
                transfers.upload(entry, &pages[page].address().to_le_bytes())?;
                *entries += 1;
            }
        }
        Ok(())
    }

    /// For each kind of page, the parts of `positions` that lie in one, with their addresses.
    fn parts(&self, slot: Slot, positions: Range<u32>) -> impl Iterator<Item = (&KvLayout, Range<u32>, Address)> {
        self.kv.iter().zip(&self.caches[&slot]).flat_map(move |(kv, cache)| {
            KvLayout::split(positions.clone()).map(move |part| {
                let page = &cache.pages[kv.page_of((part.start / PAGE_POSITIONS) as usize)];
                let address = page.address() + u64::from(part.start % PAGE_POSITIONS) * kv.position_bytes() as u64;
                (kv, part, address)
            })
        })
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
        let table = |kind: usize| row_table(rows, |slot| self.caches[&slot][kind].page_table.address());
        let tables: Vec<u64> = (0..self.kv.len()).flat_map(table).collect();
        self.device.transfers.upload(self.layout.rows(), bytemuck::cast_slice(&tables))?;
        self.launch(StepShape::of(self.plan.shape(), rows))?;
        self.device.transfers.download(self.layout.results(), bytemuck::cast_slice_mut(out))
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        let mut rows = KvRows::zeroed(self.plan.shape(), positions.clone());
        for (kv, part, address) in self.parts(slot, positions) {
            let mut bytes = vec![0; part.len() * kv.position_bytes()];
            self.device.transfers.download(address, &mut bytes)?;
            kv.unpack(&bytes, part, &mut rows);
        }
        Ok(rows)
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        self.resize(slot, rows.positions.end)?;
        for (kv, part, address) in self.parts(slot, rows.positions.clone()) {
            self.device.transfers.upload(address, &kv.pack(rows, part))?;
        }
        self.device.transfers.finish()
    }

    fn release(&mut self, slot: Slot) {
        self.caches.remove(&slot);
    }
}
