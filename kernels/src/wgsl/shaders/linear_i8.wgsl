// A linear map whose weights are int8.

fn store(row: u32, quad: u32, sums: vec4i) {
    let at = 4u * quad;
    let front = array(product(sums.x, scales[at].x), product(sums.y, scales[at + 1u].x));
    finish(row, quad, array(front[0], front[1], product(sums.z, scales[at + 2u].x), product(sums.w, scales[at + 3u].x)));
}
