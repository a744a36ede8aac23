use crate::{Fabric, Options, Unavailable};
pub(crate) fn open(options: &Options) -> Result<Box<dyn Fabric>, Unavailable> {
    Ok(crate::reference::open(options))
}
