//! Walks naga's IR for what drivers disagree on: floats, and unguarded integer operations.

use std::collections::BTreeSet;

use naga::valid::FunctionInfo;
use naga::{Arena, BinaryOperator, Expression, Function, Handle, Literal, MathFunction, Module, ScalarKind, TypeInner};
use serde_json::Value;

use super::{compile, every_shader};
use crate::wgsl::{SEMANTICS_TEXT, Shader};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Hazard {
    Float,
    Shift,
    Division,
    Remainder,
    Abs,
    Clamp,
    /// A built-in function that no required semantics case covers.
    Builtin,
}

fn hazards(source: &str) -> Vec<(Hazard, String)> {
    let (module, info) = compile(source);
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate().map(|(i, entry)| (&entry.function, info.get_entry_point(i)));
    let mut found = Vec::new();
    for (function, info) in functions.chain(entries) {
        let walk = Walk { module: &module, function, info };
        for (handle, _) in function.expressions.iter() {
            let text = || source[function.expressions.get_span(handle).to_range().unwrap_or_default()].to_owned();
            if let Some(hazard) = walk.hazard(handle) {
                found.push((hazard, text()));
            }
        }
    }
    let floats = module.types.iter().filter(|(_, ty)| is_float(&ty.inner));
    found.extend(floats.map(|(_, ty)| (Hazard::Float, format!("{:?}", ty.inner))));
    found
}

fn is_float(ty: &TypeInner) -> bool {
    matches!(ty.scalar_kind(), Some(ScalarKind::Float | ScalarKind::AbstractFloat))
}

struct Walk<'a> {
    module: &'a Module,
    function: &'a Function,
    info: &'a FunctionInfo,
}

impl Walk<'_> {
    fn hazard(&self, handle: Handle<Expression>) -> Option<Hazard> {
        use BinaryOperator::{Divide, Modulo, ShiftLeft, ShiftRight};
        use MathFunction::{Abs, Clamp, CountLeadingZeros, CountOneBits, Dot4I8Packed, Max, Min, Pack4xI8};
        let ty = self.type_of(handle);
        let unsigned = ty.scalar_kind() == Some(ScalarKind::Uint);
        let (hazard, guarded) = match self.function.expressions[handle] {
            _ if is_float(ty) => (Hazard::Float, false),
            Expression::Binary { op: ShiftLeft | ShiftRight, right, .. } => (Hazard::Shift, self.range(right)[1] < 32),
            Expression::Binary { op: Divide, right, .. } => (Hazard::Division, unsigned && self.range(right)[0] > 0),
            Expression::Binary { op: Modulo, right, .. } => (Hazard::Remainder, unsigned && self.range(right)[0] > 0),
            Expression::Math { fun: Abs, arg, .. } => (Hazard::Abs, self.range(arg)[0] > i32::MIN.into()),
            Expression::Math { fun: Clamp, arg1, arg2, .. } => {
                (Hazard::Clamp, self.range(arg1?)[1] <= self.range(arg2?)[0])
            }
            Expression::Math { fun, .. } => {
                (Hazard::Builtin, matches!(fun, Min | Max | CountLeadingZeros | CountOneBits | Dot4I8Packed | Pack4xI8))
            }
            _ => return None,
        };
        if guarded { None } else { Some(hazard) }
    }

    /// Bounds on every component, from constants and the three guards: `min`, `max` and a mask.
    fn range(&self, handle: Handle<Expression>) -> [i64; 2] {
        let unsigned = self.type_of(handle).scalar_kind() == Some(ScalarKind::Uint);
        let pairwise = |a, b, pick: fn(i64, i64) -> i64| [0, 1].map(|end| pick(self.range(a)[end], self.range(b)[end]));
        match self.function.expressions[handle] {
            Expression::Splat { value, .. } => self.range(value),
            Expression::Math { fun: MathFunction::Min, arg, arg1: Some(other), .. } => pairwise(arg, other, i64::min),
            Expression::Math { fun: MathFunction::Max, arg, arg1: Some(other), .. } => pairwise(arg, other, i64::max),
            Expression::Binary { op: BinaryOperator::And, left, right } if unsigned => {
                [0, pairwise(left, right, i64::min)[1]]
            }
            _ => self.constant_range(&self.function.expressions, handle).unwrap_or(if unsigned {
                [0, u32::MAX.into()]
            } else {
                [i32::MIN.into(), i32::MAX.into()]
            }),
        }
    }

    fn constant_range(&self, arena: &Arena<Expression>, handle: Handle<Expression>) -> Option<[i64; 2]> {
        match &arena[handle] {
            &Expression::Literal(Literal::U32(value)) => Some([value.into(); 2]),
            &Expression::Literal(Literal::I32(value)) => Some([value.into(); 2]),
            &Expression::Splat { value, .. } => self.constant_range(arena, value),
            &Expression::Constant(constant) => {
                self.constant_range(&self.module.global_expressions, self.module.constants[constant].init)
            }
            Expression::Compose { components, .. } => {
                components.iter().try_fold([i64::MAX, i64::MIN], |[min, max], &component| {
                    self.constant_range(arena, component).map(|[low, high]| [min.min(low), max.max(high)])
                })
            }
            _ => None,
        }
    }

    fn type_of(&self, handle: Handle<Expression>) -> &TypeInner {
        self.info[handle].ty.inner_with(&self.module.types)
    }
}

/// The kinds of hazard in a small shader that stores this expression.
fn hazards_of(expression: &str) -> Vec<Hazard> {
    let source = format!(
        "@group(0) @binding(0) var<storage, read_write> io: vec4u;
         fn count_passes(a: u32, b: u32) -> u32 {{ return a + b; }}
         fn helper(a: u32, b: u32, c: u32, x: i32, y: i32, z: i32) -> u32 {{ return u32({expression}); }}
         @compute @workgroup_size(1) fn main() {{ io.w = helper(io.x, io.y, io.z, i32(io.x), i32(io.y), i32(io.z)); }}"
    );
    hazards(&source).into_iter().map(|(hazard, _)| hazard).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn no_kernel_has_a_float_or_an_unguarded_operation() {
    for (set, shader) in every_shader().filter(|&(_, shader)| shader != Shader::Semantics) {
        assert_eq!(hazards(&shader.source(set)), [], "in {shader:?} of {set:?}");
    }
}

#[test]
fn each_kind_of_hazard_is_found() {
    let bad: [(Hazard, &[&str]); 7] = [
        (Hazard::Float, &["f32(a) * 0.5", "bitcast<f32>(a) < bitcast<f32>(b)", "unpack4x8unorm(a).x"]),
        (Hazard::Shift, &["a << b", "x >> b", "a >> (b & 63u)", "a << min(b, 32u)", "a >> (31u - (b & 63u))"]),
        (Hazard::Shift, &["(vec2u(a, b) << min(vec2u(b, c), vec2u(31u, 32u))).y", "a << max(b, 31u)"]),
        (Hazard::Division, &["a / b", "a / max(b, 0u)", "a / min(b, 1u)", "x / 3", "x / max(y, 1)"]),
        (Hazard::Remainder, &["a % b", "a % (b & 7u)", "x % 3"]),
        (Hazard::Abs, &["abs(x)", "abs(max(x, y))", "abs(vec2i(x, y)).x"]),
        (Hazard::Clamp, &["clamp(x, y, z)", "clamp(a, b, 9u)", "clamp(x, 0, z)"]),
    ];
    for (hazard, expressions) in bad {
        for expression in expressions {
            assert!(hazards_of(expression).contains(&hazard), "{expression} is a {hazard:?}");
        }
    }
    assert_eq!(hazards_of("extractBits(a, b, c)"), [Hazard::Builtin]);
    let in_an_entry_point = "@group(0) @binding(0) var<storage, read_write> io: vec2u;
        @compute @workgroup_size(1) fn main() { io.x >>= io.y; }";
    assert!(matches!(hazards(in_an_entry_point)[..], [(Hazard::Shift, _)]));
}

#[test]
fn a_semantics_case_is_required_exactly_if_a_kernel_may_use_it() {
    for case in serde_json::from_str::<Vec<Value>>(SEMANTICS_TEXT).unwrap() {
        let found = hazards_of(case["expression"].as_str().unwrap());
        assert_eq!(case["required"], found.is_empty(), "{} has {found:?}", case["name"]);
    }
}
