//! The operands of a GEMM or a softmax, read and checked.

use std::sync::Arc;

use joulemux_kernels::{Tensor, TensorPlan};
use serde_json::{Map, Value, json};

use super::cache::Operand;
use super::{Needs, OutputForm, Ref, Store, TensorJson, TensorOutput, npy};
use crate::JobError;

#[derive(Debug)]
pub(crate) struct TensorTask {
    pub(crate) operands: Operands,
    pub(crate) output: Option<OutputForm>,
}

#[derive(Debug)]
pub(crate) enum Operands {
    Gemm(Box<[TensorJson; 2]>),
    Softmax(Box<TensorJson>),
}

impl Operands {
    pub(crate) fn op(&self) -> &'static str {
        match self {
            Self::Gemm(_) => "gemm",
            Self::Softmax(_) => "softmax",
        }
    }

    /// Those that are sent by `ref`. A name that is none is reported when the operand is read.
    pub(crate) fn stored_names(&self) -> impl Iterator<Item = Ref> {
        self.all().iter().filter_map(|operand| operand.stored_name().ok()?)
    }

    fn all(&self) -> &[TensorJson] {
        match self {
            Self::Gemm(operands) => &**operands,
            Self::Softmax(x) => std::slice::from_ref(x),
        }
    }
}

/// A task that any fabric can run.
pub(crate) struct CheckedTask {
    pub(crate) op: &'static str,
    pub(crate) plan: Arc<TensorPlan<'static>>,
    /// A key for a right operand that was sent by `ref`, and so is worth keeping packed. It differs
    /// between callers, so that a weight's being resident tells nothing of another's tensors.
    pub(crate) stored_weight: Option<Ref>,
    /// The size of each operand that was sent by `ref`, and 0 for any other.
    pub(crate) stored_bytes: [u64; 2],
    pub(crate) result_bytes: u64,
    pub(crate) warnings: Vec<String>,
    inputs: Vec<(&'static str, Arc<Operand>)>,
    form: OutputForm,
    caller: String,
}

impl CheckedTask {
    pub(crate) fn new(task: TensorTask, store: &Store, caller: &str) -> Result<Self, JobError> {
        let needs = Needs::of(&task, store, caller)?;
        let weight = if let Operands::Gemm(operands) = &task.operands { operands[1].stored_name()? } else { None };
        let stored_weight = weight.map(|name| Store::private_key(caller, name));
        let checked = Self::read(&task.operands, &|name| store.operand(caller, name))?;
        let mut stored_bytes = [0; 2];
        for ((size_bytes, json), (_, operand)) in stored_bytes.iter_mut().zip(task.operands.all()).zip(&checked.inputs)
        {
            *size_bytes = json.stored_name()?.map_or(0, |_| operand.tensor.bytes().len() as u64);
        }
        let (result_bytes, form) = (needs.result_bytes(), needs.form);
        Ok(Self { stored_weight, stored_bytes, result_bytes, form, caller: caller.into(), ..checked })
    }

    /// A task whose refs name some of these `.npy` files. Only the kernels' own limits apply.
    pub(crate) fn offline(task: TensorTask, npy_files: &[Vec<u8>]) -> Result<Self, JobError> {
        let read = |file: &Vec<u8>| Ok(Operand::new(npy::parse(file)?.into_tensor(&mut Vec::new())?, None));
        let given = npy_files.iter().map(read).collect::<Result<Vec<_>, JobError>>()?;
        Self::read(&task.operands, &|name| {
            let found = given.iter().find(|operand| operand.digest() == name).cloned();
            found
                .ok_or_else(|| JobError::new("not_found", format!("no file holds the tensor {name}; add --input FILE")))
        })
    }

    fn read(operands: &Operands, find: &dyn Fn(Ref) -> Result<Arc<Operand>, JobError>) -> Result<Self, JobError> {
        let (mut warnings, mut inputs) = (Vec::new(), Vec::new());
        let mut read = |field: &'static str, json: &TensorJson| -> Result<Tensor, JobError> {
            let mut own = Vec::new();
            let operand = json.resolve(find, &mut own);
            let operand = if let Operands::Gemm(_) = operands { operand.and_then(Operand::for_gemm) } else { operand };
            let operand = operand.map_err(|error| error.in_field(field))?;
            warnings.extend(own.into_iter().map(|warning| format!("{field}: {warning}")));
            inputs.push((field, Arc::clone(&operand)));
            Ok(operand.tensor.clone())
        };
        let plan = Arc::new(match operands {
            Operands::Softmax(x) => TensorPlan::softmax(read("x", x)?)?,
            Operands::Gemm(operands) => TensorPlan::gemm(read("a", &operands[0])?, read("b", &operands[1])?)?,
        });
        let (op, form) = (operands.op(), OutputForm::Base64);
        Ok(Self {
            op,
            plan,
            stored_weight: None,
            stored_bytes: [0; 2],
            result_bytes: 0,
            warnings,
            inputs,
            form,
            caller: String::new(),
        })
    }

    /// What a receipt says of the operands.
    pub(crate) fn describe_inputs(&self) -> Map<String, Value> {
        self.inputs.iter().map(|(field, input)| ((*field).into(), describe(&input.tensor, input.digest()))).collect()
    }

    /// The result in the form that was asked for, and what a receipt says of it.
    pub(crate) fn output(&self, tensor: Tensor, store: &Store) -> Result<(TensorOutput, Value), JobError> {
        let digest = Ref::of(&tensor);
        if self.form == OutputForm::Ref {
            store.keep_result(&self.caller, digest, &tensor)?;
        }
        let described = describe(&tensor, digest);
        Ok((TensorOutput { tensor, digest, form: self.form }, described))
    }
}

fn describe(tensor: &Tensor, digest: Ref) -> Value {
    json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "digest": digest})
}
