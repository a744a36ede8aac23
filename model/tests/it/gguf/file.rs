//! Writes small GGUF files byte by byte, so that a test can make them lie.

use std::collections::BTreeMap;

use joulemux_kernels::random;

const ALIGNMENT: usize = 32;
const WIDTH: usize = 256;
pub(crate) const CONTROL: i32 = 3;
pub(crate) const USER_DEFINED: i32 = 4;
/// The first ids of a seeded file.
pub(crate) const ADDED_TOKENS: [(&str, i32); 5] = [
    ("<unk>", 2),
    ("<s>", CONTROL),
    ("<|im_end|>", CONTROL),
    ("<|im_start|>", USER_DEFINED),
    ("<think>", USER_DEFINED),
];
pub(crate) const TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}\
    {{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone)]
pub(crate) enum Value {
    Count(u32),
    Number(f32),
    Flag(bool),
    Text(&'static str),
    Texts(Vec<String>),
    Integers(Vec<i32>),
    Numbers(Vec<f32>),
    /// A type's id and what follows it.
    Raw(u32, Vec<u8>),
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    /// The length of a row comes first.
    pub(crate) dimensions: Vec<u64>,
    pub(crate) type_id: u32,
    pub(crate) bytes: Vec<u8>,
    /// In place of the true one.
    pub(crate) offset: Option<u64>,
}

#[derive(Clone, Default)]
pub(crate) struct GgufFile {
    pub(crate) metadata: BTreeMap<String, Value>,
    pub(crate) tensors: Vec<Tensor>,
}

impl Value {
    fn encode(&self) -> (u32, Vec<u8>) {
        let list = |type_id: u32, items: Vec<Vec<u8>>| {
            (9, [&type_id.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat())
        };
        match self {
            Self::Count(count) => (4, count.to_le_bytes().into()),
            Self::Number(number) => (6, number.to_le_bytes().into()),
            Self::Flag(flag) => (7, vec![u8::from(*flag)]),
            Self::Text(text) => (8, encode_text(text)),
            Self::Texts(texts) => list(8, texts.iter().map(|text| encode_text(text)).collect()),
            Self::Integers(integers) => list(5, integers.iter().map(|integer| integer.to_le_bytes().into()).collect()),
            Self::Numbers(numbers) => list(6, numbers.iter().map(|number| number.to_le_bytes().into()).collect()),
            Self::Raw(type_id, bytes) => (*type_id, bytes.clone()),
        }
    }
}

fn encode_text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Tensor {
    /// Seeded float32 values.
    pub(crate) fn floats(name: &str, dimensions: &[usize]) -> Self {
        let seed = name.bytes().fold(0, |seed, byte| random::random64(seed, byte.into()));
        let values =
            random::floats(seed, dimensions.iter().product(), if dimensions.len() == 1 { [-1, 0] } else { [-6, -3] });
        Self {
            name: name.into(),
            dimensions: dimensions.iter().map(|&size| size as u64).collect(),
            type_id: 0,
            bytes: values.into_iter().flat_map(f32::to_le_bytes).collect(),
            offset: None,
        }
    }

    /// Turns a matrix into seeded blocks of Q4_K, or of Q6_K. Any bytes will do but those of a block's units.
    fn seed_blocks(&mut self, is_q6_k: bool) {
        let (type_id, block_bytes, unit_places) = if is_q6_k { (14, 210, &[208][..]) } else { (12, 144, &[0, 2][..]) };
        self.type_id = type_id;
        let blocks = self.bytes.len() / 4 / 256;
        let seed = u64::from_le_bytes(*self.bytes.first_chunk().unwrap());
        self.bytes = random::int8s(seed, blocks * block_bytes).into_iter().map(|byte| byte as u8).collect();
        for block in self.bytes.chunks_mut(block_bytes) {
            // The high bytes of float16 values. Q4_K's minimums are eight times its scales, which centres the weights.
            for (&place, high_byte) in unit_places.iter().zip([if is_q6_k { 0x04 } else { 0x0C }, 0x18]) {
                block[place + 1] = high_byte;
            }
        }
    }
}

/// GPT-2's letter for a byte.
pub(crate) fn letter(byte: u8) -> char {
    let unprintable = (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).position(|other| other == byte);
    unprintable.map_or(byte.into(), |index| char::from_u32(0x100 + index as u32).unwrap())
}

impl GgufFile {
    /// A Llama of one layer in Q4_K and Q6_K, whose tokens are [`ADDED_TOKENS`], each byte, and "ab".
    pub(crate) fn seeded() -> Self {
        let tokens = (0..=255).map(|byte| letter(byte).into()).chain(["ab".into()]);
        Self::with_tokens(tokens.collect()).with("tokenizer.ggml.merges", Value::Texts(vec!["a b".into()]))
    }

    /// The same with other tokens after [`ADDED_TOKENS`], and no merges.
    pub(crate) fn with_tokens(ordinary: Vec<String>) -> Self {
        let added = ADDED_TOKENS.map(|(name, token_type)| (name.to_owned(), token_type));
        let (tokens, types): (Vec<_>, _) = added.into_iter().chain(ordinary.into_iter().map(|name| (name, 1))).unzip();
        let mut tensors = vec![Tensor::floats("token_embd.weight", &[WIDTH, tokens.len()])];
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            tensors.push(Tensor::floats(&format!("{name}.weight"), &[WIDTH]));
        }
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] {
            let height = if matches!(name, "attn_k" | "attn_v") { WIDTH / 2 } else { WIDTH };
            tensors.push(Tensor::floats(&format!("blk.0.{name}.weight"), &[WIDTH, height]));
        }
        for matrix in tensors.iter_mut().filter(|tensor| tensor.dimensions.len() == 2) {
            matrix.seed_blocks(matrix.name.contains("attn_v") || matrix.name.contains("token_embd"));
        }
        let metadata = [
            ("general.architecture", Value::Text("llama")),
            ("llama.block_count", Value::Count(1)),
            ("llama.context_length", Value::Count(256)),
            ("llama.embedding_length", Value::Count(WIDTH as u32)),
            ("llama.feed_forward_length", Value::Count(WIDTH as u32)),
            ("llama.attention.head_count", Value::Count(4)),
            ("llama.attention.head_count_kv", Value::Count(2)),
            ("llama.attention.layer_norm_rms_epsilon", Value::Number(1e-5)),
            ("tokenizer.ggml.model", Value::Text("gpt2")),
            ("tokenizer.ggml.pre", Value::Text("gpt-2")),
            ("tokenizer.ggml.tokens", Value::Texts(tokens)),
            ("tokenizer.ggml.token_type", Value::Integers(types)),
            ("tokenizer.ggml.bos_token_id", Value::Count(1)),
            ("tokenizer.ggml.eos_token_id", Value::Count(2)),
            ("tokenizer.chat_template", Value::Text(TEMPLATE)),
        ];
        Self { metadata: metadata.map(|(key, value)| (key.into(), value)).into(), tensors }
    }

    pub(crate) fn with(mut self, key: &str, value: Value) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    pub(crate) fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    /// The parts' names and contents. As llama.cpp may leave it, the first holds the metadata and no tensor.
    pub(crate) fn split(&self, stem: &str) -> [(String, Self); 3] {
        let (early, late) = self.tensors.split_at(self.tensors.len() / 2);
        [0, 1, 2].map(|index| {
            let metadata = if index == 0 { self.metadata.clone() } else { BTreeMap::new() };
            let part = Self { metadata, tensors: [&[], early, late][usize::from(index)].into() }
                .with("split.no", Value::Raw(2, vec![index, 0]))
                .with("split.count", Value::Raw(2, vec![3, 0]))
                .with("split.tensors.count", Value::Raw(5, (self.tensors.len() as i32).to_le_bytes().into()));
            (format!("{stem}-{:05}-of-00003.gguf", index + 1), part)
        })
    }

    /// All that comes before the tensors' bytes.
    pub(crate) fn header(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend(
            [self.tensors.len(), self.metadata.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()),
        );
        for (key, value) in &self.metadata {
            let (type_id, value) = value.encode();
            bytes.extend([encode_text(key), type_id.to_le_bytes().into(), value].concat());
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            bytes.extend(encode_text(&tensor.name));
            bytes.extend((tensor.dimensions.len() as u32).to_le_bytes());
            bytes.extend(tensor.dimensions.iter().flat_map(|size| size.to_le_bytes()));
            bytes.extend(tensor.type_id.to_le_bytes());
            bytes.extend(tensor.offset.unwrap_or(offset).to_le_bytes());
            offset += tensor.bytes.len().next_multiple_of(ALIGNMENT) as u64;
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        for tensor in &self.tensors {
            bytes.extend(&tensor.bytes);
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        bytes
    }
}
