// The short convolution of hybrid models, on ggml's threads.
//
// ggml walks all channels for each token, and so misses the cache at every step of a prompt.
#include "ops.h"

bool dg_convolution_supports(const struct ggml_tensor *node) {
    const struct ggml_tensor *inputs = node->src[0], *weights = node->src[1];
    return inputs->type == GGML_TYPE_F32 && weights->type == GGML_TYPE_F32 && weights->ne[0] == CONV_WIDTH
           && node->ne[0] % CONV_CHANNELS == 0 && ggml_is_contiguous(inputs) && ggml_is_contiguous(weights)
           && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

void dg_convolution(struct ggml_tensor *node, int thread, int threads, void *shared) {
    const float_kernels *floats = ((const workspace *)shared)->set->floats;
    const float *inputs = node->src[0]->data, *weights = node->src[1]->data;
    const int64_t channels = node->ne[0], tokens = node->ne[1], parts = node->ne[2] * channels / CONV_CHANNELS;
    for (int64_t part = parts * thread / threads; part < parts * (thread + 1) / threads; part++) {
        const int64_t row = part * CONV_CHANNELS, channel = row % channels;
        floats->convolve(inputs + row * node->src[0]->ne[0], weights + channel * CONV_WIDTH, tokens,
                         (float *)node->data + (row - channel) * tokens + channel, channels);
    }
}
