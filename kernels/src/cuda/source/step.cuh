// The rows of a decode step. They are read from memory, so one captured graph serves every step.
#pragma once
#include "fixed.cuh"

struct Row {
    u8* const* pages;  // The page table of the row's slot.
    u32 token, position;
    u32 selected;   // In entry i, the index of the i-th row that wants logits.
    u32 long_rope;  // 1 for the second set of RoPE's steps.
};

// `Saturation::flag`.
constexpr u32 HEADS_FLAG = 1, RESIDUAL_FLAG = 8;
