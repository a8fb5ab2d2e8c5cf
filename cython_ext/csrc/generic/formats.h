// Every weight type's packer and tile, compiled for the set that includes this.
#pragma once
#include "../types/floats.h"
#include "../types/iq1.h"
#include "../types/iq2.h"
#include "../types/iq3.h"
#include "../types/iq4_nl.h"
#include "../types/iq4_xs.h"
#include "../types/mxfp4.h"
#include "../types/nvfp4.h"
#include "../types/q1_0.h"
#include "../types/q2_0.h"
#include "../types/q2_k.h"
#include "../types/q3_k.h"
#include "../types/q4_0.h"
#include "../types/q4_1.h"
#include "../types/q4_k.h"
#include "../types/q5_0.h"
#include "../types/q5_1.h"
#include "../types/q5_k.h"
#include "../types/q6_k.h"
#include "../types/q8_0.h"
#include "../types/tq1_0.h"
#include "../types/tq2_0.h"
#include "byte_keys.h"

// clang-format off
static const weight_format *const formats[GGML_TYPE_COUNT] = {
    [GGML_TYPE_F32] = &format_f32,
    [GGML_TYPE_F16] = &format_f16,
    [GGML_TYPE_BF16] = &format_bf16,
    [GGML_TYPE_F8_E4M3] = &format_f8,
    [GGML_TYPE_Q2_K] = &format_q2_k,
    [GGML_TYPE_Q3_K] = &format_q3_k,
    [GGML_TYPE_Q4_K] = &format_q4_k,
    [GGML_TYPE_Q5_K] = &format_q5_k,
    [GGML_TYPE_Q6_K] = &format_q6_k,
    [GGML_TYPE_IQ4_XS] = &format_iq4_xs,
    [GGML_TYPE_Q4_0] = &format_q4_0,
    [GGML_TYPE_Q4_1] = &format_q4_1,
    [GGML_TYPE_Q5_0] = &format_q5_0,
    [GGML_TYPE_Q5_1] = &format_q5_1,
    [GGML_TYPE_Q8_0] = &format_q8_0,
    [GGML_TYPE_IQ4_NL] = &format_iq4_nl,
    [GGML_TYPE_MXFP4] = &format_mxfp4,
    [GGML_TYPE_NVFP4] = &format_nvfp4,
    [GGML_TYPE_Q1_0] = &format_q1_0,
    [GGML_TYPE_Q2_0] = &format_q2_0,
    [GGML_TYPE_TQ1_0] = &format_tq1_0,
    [GGML_TYPE_TQ2_0] = &format_tq2_0,
    [GGML_TYPE_IQ1_S] = &format_iq1_s,
    [GGML_TYPE_IQ1_M] = &format_iq1_m,
    [GGML_TYPE_IQ2_XXS] = &format_iq2_xxs,
    [GGML_TYPE_IQ2_XS] = &format_iq2_xs,
    [GGML_TYPE_IQ2_S] = &format_iq2_s,
    [GGML_TYPE_IQ3_XXS] = &format_iq3_xxs,
    [GGML_TYPE_IQ3_S] = &format_iq3_s,
};
// clang-format on
