//! The served models, and loading and unloading them, in OpenAI's form.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The served models.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ModelList {
    /// Always `list`.
    #[schema(examples("list"))]
    pub object: String,
    /// In the order of their names.
    pub data: Vec<ModelCard>,
}

/// A served model.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ModelCard {
    /// Its name.
    pub id: String,
    /// Always `model`.
    #[schema(examples("model"))]
    pub object: String,
    /// When the service started, in seconds since 1970.
    pub created: u64,
    /// Always `joulemux`.
    pub owned_by: String,
    /// Its context in tokens, or null while it loads.
    #[schema(required)]
    pub max_model_len: Option<usize>,
}

/// A model to serve.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoadModelRequest {
    /// `NAME` or `ALIAS=NAME`, as `serve --model` takes it. A path is one on the service's machine.
    #[schema(examples("synthetic:tiny"))]
    pub model: String,
}

/// A model that is no longer served. Its files stay in the cache.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UnloadedModel {
    /// Its name.
    pub id: String,
    /// Always `model`.
    #[schema(examples("model"))]
    pub object: String,
    /// Always true.
    pub deleted: bool,
}
