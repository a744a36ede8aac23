//! The operands of a GEMM or a softmax, as they are sent and once they are read.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use joulemux_kernels::{Dtype, Refusal, Tensor, TensorPlan};
use serde::{Deserialize, Serialize};

use super::element::narrow_to_int8;
use super::{OutputForm, TensorInfo, TensorJson, TensorRef};
use crate::{JobError, Op};

/// A GEMM or a softmax, as it was asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorTask {
    /// The operation and its operands.
    pub operands: TensorOperands,
    /// The form of the result. The default follows its size.
    pub output: Option<OutputForm>,
}

/// An operation and its operands, whose values have not been read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TensorOperands {
    /// `a` and `b`.
    Gemm(Box<[TensorJson; 2]>),
    /// `x`.
    Softmax(Box<TensorJson>),
}

/// Operands that any fabric can run.
#[derive(Debug)]
pub struct TensorInputs {
    /// The checked work.
    pub plan: Arc<TensorPlan<'static>>,
    /// Each operand by its field, in order.
    pub operands: Vec<(&'static str, Arc<Operand>)>,
    /// What was rounded on the way.
    pub warnings: Vec<String>,
}

impl TensorOperands {
    /// The operation.
    pub fn op(&self) -> Op {
        match self {
            Self::Gemm(_) => Op::Gemm,
            Self::Softmax(_) => Op::Softmax,
        }
    }

    /// Each operand by its field, in order.
    pub fn fields(&self) -> Vec<(&'static str, &TensorJson)> {
        match self {
            Self::Gemm(operands) => vec![("a", &operands[0]), ("b", &operands[1])],
            Self::Softmax(x) => vec![("x", x)],
        }
    }

    /// Those that are sent by `ref`. A name that is none is reported when the operand is read.
    pub fn stored_refs(&self) -> Vec<TensorRef> {
        self.fields().into_iter().filter_map(|(_, operand)| operand.stored_ref().ok()?).collect()
    }

    /// Reads and checks the values. `find` gives those that are sent by `ref`.
    pub fn read(&self, find: &dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError>) -> Result<TensorInputs, JobError> {
        let mut operands = Vec::new();
        let mut warnings = Vec::new();
        for (field, json) in self.fields() {
            let mut own_warnings = Vec::new();
            let mut operand = json.resolve(find, &mut own_warnings);
            if self.op() == Op::Gemm {
                operand = operand.and_then(Operand::for_gemm);
            }
            operands.push((field, operand.map_err(|error| error.in_field(field))?));
            warnings.extend(own_warnings.into_iter().map(|warning| format!("{field}: {warning}")));
        }
        let tensor = |index: usize| operands[index].1.tensor.clone();
        let plan = match self {
            Self::Gemm(_) => TensorPlan::gemm(tensor(0), tensor(1)),
            Self::Softmax(_) => TensorPlan::softmax(tensor(0)),
        };
        let plan = plan.map_err(|refusal| self.blame(refusal))?;
        Ok(TensorInputs { plan: Arc::new(plan), operands, warnings })
    }

    /// A refusal of these operands. One of their shapes or types is laid to the first.
    pub fn blame(&self, refusal: Refusal) -> JobError {
        match (self, &refusal) {
            // An index along several axes is no path.
            (_, Refusal::NonFiniteInput { element, .. }) => {
                JobError { param: (!element.contains(',')).then(|| element.clone()), ..refusal.into() }
            }
            (Self::Gemm(_), Refusal::ShapeMismatch(_) | Refusal::UnsupportedDtype(_)) => {
                JobError::from(refusal).with_param("a")
            }
            (Self::Softmax(_), _) => JobError::from(refusal).with_param("x"),
            _ => refusal.into(),
        }
    }
}

impl TensorInputs {
    /// What a receipt says of the operands. It hashes those that have not been.
    pub fn describe(&self) -> BTreeMap<String, TensorInfo> {
        self.operands.iter().map(|(field, operand)| ((*field).into(), operand.info())).collect()
    }
}

/// A tensor, with what has been worked out from it.
#[derive(Debug)]
pub struct Operand {
    /// The values.
    pub tensor: Tensor,
    digest: OnceLock<TensorRef>,
    narrowed: OnceLock<Result<Arc<Self>, JobError>>,
}

impl Operand {
    /// With its digest, if that is known.
    pub fn new(tensor: Tensor, digest: Option<TensorRef>) -> Arc<Self> {
        Arc::new(Self { tensor, digest: digest.map(OnceLock::from).unwrap_or_default(), narrowed: OnceLock::new() })
    }

    /// Hashes the tensor the first time.
    pub fn digest(&self) -> TensorRef {
        *self.digest.get_or_init(|| TensorRef::of(&self.tensor))
    }

    /// The memory of its values, with the int8 copy that a GEMM may add.
    pub fn memory_bytes(&self) -> u64 {
        let size_bytes = self.tensor.bytes().len() as u64;
        if self.tensor.dtype() == Dtype::Int32 { size_bytes + size_bytes / 4 } else { size_bytes }
    }

    fn info(&self) -> TensorInfo {
        TensorInfo::of(&self.tensor, self.digest())
    }

    /// As a GEMM takes it: int32 is narrowed if every value fits.
    fn for_gemm(self: Arc<Self>) -> Result<Arc<Self>, JobError> {
        if self.tensor.dtype() != Dtype::Int32 {
            return Ok(self);
        }
        self.narrowed.get_or_init(|| Ok(Self::new(narrow_to_int8(&self.tensor)?, None))).clone()
    }
}
