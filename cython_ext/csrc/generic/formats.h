// Every weight type's packer and tile, compiled for the set that includes this.
#pragma once
#include "../types/floats.h"
#include "../types/iq4_nl.h"
#include "../types/iq4_xs.h"
#include "../types/mxfp4.h"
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

static const weight_format *const formats[GGML_TYPE_COUNT] = {
    [GGML_TYPE_F32] = &format_f32,
    [GGML_TYPE_F16] = &format_f16,
    [GGML_TYPE_BF16] = &format_bf16,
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
};
