// Reads rows of weights in the formats of `decode/format.rs`. The kernel binds them as `b`, and has
// `WeightFormat::descriptor` in `args.format`.

const HAS_TABLE = 16u;
const HAS_OFFSETS = 32u;
const EACH_BYTE = 0x01010101u;

// 32 weights of a row: their values as signed bytes, a scale for each half, and their offset.
struct Unit {
    front: vec4u,
    back: vec4u,
    scales: vec2i,
    offset: i32,
}

// Of the row that starts at vector `start`.
fn row_word(start: u32, index: u32) -> u32 {
    return b[start + (index >> 2u)][index & 3u];
}

fn row_half(start: u32, index: u32) -> i32 {
    let word = row_word(start, index >> 1u);
    return i32(select(word << 16u, word, (index & 1u) != 0u)) >> 16u;
}

// `VALUE_TABLE`, for the code in the lowest byte of each word.
fn table_value(codes: vec4u) -> vec4u {
    let is_odd_word = (codes & vec4u(4u)) != vec4u();
    let low = select(vec4u(0xbfad9881u), vec4u(0xf6eaddcfu), is_odd_word);
    let high = select(vec4u(0x26190d01u), vec4u(0x71594535u), is_odd_word);
    return (select(low, high, (codes & vec4u(8u)) != vec4u()) >> ((codes << vec4u(3u)) & vec4u(24u))) & vec4u(255u);
}

// 16 values, from two words of low bits and the word that starts with their high bits.
fn unpack_values(low: vec2u, high: u32) -> vec4u {
    let high_bits = args.format & 3u;
    let high_mask = ((1u << high_bits) - 1u) * EACH_BYTE;
    let high_codes = (vec4u(high) >> ((vec4u(0u, 1u, 2u, 3u) * high_bits) & vec4u(7u))) & vec4u(high_mask);
    let codes = ((low.xxyy >> vec4u(0u, 4u, 0u, 4u)) & vec4u(15u * EACH_BYTE)) | (high_codes << vec4u(4u));
    if (args.format & HAS_TABLE) != 0u {
        var values = vec4u();
        for (var shift = 0u; shift < 32u; shift += 8u) {
            values |= table_value(codes >> vec4u(shift & 31u)) << vec4u(shift & 31u);
        }
        return values;
    }
    // No byte carries, and the XOR takes the 128 off again.
    return (codes + (128u - (8u << high_bits)) * EACH_BYTE) ^ vec4u(128u * EACH_BYTE);
}

// Unit `index` of a grouped row that has `units` of them.
fn load_unit(start: u32, units: u32, index: u32) -> Unit {
    let bits = args.format & 15u;
    let scales = 2u * bits * units;
    let own_scales = select(vec2u(index), 2u * index + vec2u(0u, 1u), bits == 6u) + scales;
    var unit = Unit(vec4u(), vec4u(), vec2i(row_half(start, own_scales.x), row_half(start, own_scales.y)), 0);
    if (args.format & HAS_OFFSETS) != 0u {
        unit.offset = row_half(start, scales + units + index);
    }
    if bits == 8u {
        unit.front = b[start + 2u * index] ^ vec4u(128u * EACH_BYTE);
        unit.back = b[start + 2u * index + 1u] ^ vec4u(128u * EACH_BYTE);
        return unit;
    }

    var high = vec2u();
    if bits == 5u {
        high = vec2u(row_word(start + units, index)) >> vec2u(0u, 4u);
    } else if bits == 6u {
        high = vec2u(row_word(start + units, 2u * index), row_word(start + units, 2u * index + 1u));
    }
    let low = b[start + index];
    unit.front = unpack_values(low.xy, high.x);
    unit.back = unpack_values(low.zw, high.y);
    return unit;
}
