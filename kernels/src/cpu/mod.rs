//! CPU kernels.
/// An instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Isa;
impl Isa {
    /// Those here.
    pub fn available() -> Vec<Self> {
        vec![Self]
    }
}
