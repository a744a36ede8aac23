// A linear map whose weights are in a grouped format. An item is a quad and four rows, and the
// team's lanes share K.

const ONES = vec4u(EACH_BYTE);
const DIGIT = vec4u(16u);
const DIGIT_MASK = vec4i(0xffff);

// A quad's 64-bit totals, as digits in base 2^16 that have room for all carries.
struct Totals {
    low: vec4i,
    middle: vec4i,
    high: vec4i,
}

fn dot_unit(front: vec4u, back: vec4u, sum: i32, unit: Unit) -> i32 {
    return dot16(front, unit.front) * unit.scales.x + dot16(back, unit.back) * unit.scales.y + sum * unit.offset;
}

fn add_units(totals: Totals, row: u32, index: u32, units: array<Unit, 4>) -> Totals {
    if row >= args.rows {
        return totals;
    }
    let front = load_row(row, 2u * index);
    let back = load_row(row, 2u * index + 1u);
    let sum = dot16(front, ONES) + dot16(back, ONES);
    let dots = vec4i(
        dot_unit(front, back, sum, units[0]),
        dot_unit(front, back, sum, units[1]),
        dot_unit(front, back, sum, units[2]),
        dot_unit(front, back, sum, units[3]),
    );
    // A multiplier has at most 14 bits.
    let factor = multiplier(row, 2u * index);
    let low = (dots & DIGIT_MASK) * factor;
    let high = (dots >> DIGIT) * factor;
    let middle = totals.middle + (low >> DIGIT) + (high & DIGIT_MASK);
    return Totals(totals.low + (low & DIGIT_MASK), middle, totals.high + (high >> DIGIT));
}

fn joined(totals: Totals, column: u32) -> I64 {
    let low = add64(widen(totals.low[column]), shift_left64(widen(totals.middle[column]), 16u));
    return low + I64(0u, u32(totals.high[column]));
}

fn run(item: vec2u, lane: u32) {
    let row = 4u * item.y;
    let count = args.depth >> 1u;
    var totals = array<Totals, 4>();
    for (var index = lane; index < count; index += LANES) {
        var units = array<Unit, 4>();
        for (var column = 0u; column < 4u; column++) {
            units[column] = load_unit((4u * item.x + column) * args.b_stride, count, index);
        }
        for (var i = 0u; i < 4u; i++) {
            totals[i] = add_units(totals[i], row + i, index, units);
        }
    }
    for (var i = 0u; i < 4u && row + i < args.rows; i++) {
        let own = totals[i];
        let whole = Totals(team_sum(lane, own.low), team_sum(lane, own.middle), team_sum(lane, own.high));
        if lane == 0u {
            finish(row + i, item.x, array(joined(whole, 0u), joined(whole, 1u), joined(whole, 2u), joined(whole, 3u)));
        }
    }
}
