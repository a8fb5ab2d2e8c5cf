// This is compiled into libllama, whose classes it needs, with access to their private members.
#include "kv_cells.h"

#include <algorithm>
#include <optional>
#include <typeinfo>

#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsa.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

namespace {

using caches = std::vector<llama_kv_cache *>;

// Not a subclass, which may keep more.
template <class kind> kind *exactly(llama_memory_t memory) {
    return typeid(*memory) == typeid(kind) ? static_cast<kind *>(memory) : nullptr;
}

std::optional<caches> caches_of(llama_memory_t memory) {
    if (auto *plain = exactly<llama_kv_cache>(memory)) return caches{plain};
    if (auto *sliding = exactly<llama_kv_cache_iswa>(memory)) return caches{sliding->get_base(), sliding->get_swa()};
    if (auto *sparse = exactly<llama_kv_cache_dsa>(memory)) return caches{sparse->get_mla(), sparse->get_lid()};
    if (auto *both = exactly<llama_kv_cache_dsa_iswa>(memory))
        return caches{both->kv_dsa->get_mla(), both->kv_dsa->get_lid(), both->get_swa()};
    if (auto *hybrid = exactly<llama_memory_hybrid>(memory)) return caches{hybrid->get_mem_attn()};
    // Its sliding window is saved with its recurrent state.
    if (auto *hybrid = exactly<llama_memory_hybrid_iswa>(memory)) return caches{hybrid->get_mem_attn()->get_base()};
    if (exactly<llama_memory_recurrent>(memory)) return caches{};
    return std::nullopt;
}

// In `tensor`, cell i has `size` bytes at `offset` + i * `size`.
struct strip {
    ggml_tensor *tensor;
    size_t offset, size;
};

std::vector<strip> strips_of(const llama_kv_cache &cache) {
    std::vector<strip> strips;
    for (const auto &layer : cache.layers) {
        strips.push_back({layer.k, 0, layer.k->nb[1]});
        if (!layer.v) continue;
        if (!cache.v_trans) strips.push_back({layer.v, 0, layer.v->nb[1]});
        for (int64_t value = 0; cache.v_trans && value < layer.v->ne[0]; value++)
            strips.push_back({layer.v, value * cache.get_size() * layer.v->nb[0], layer.v->nb[0]});
    }
    return strips;
}

// The bytes are strip after strip, each with `count` positions, of which `cells` hold the last.
template <class byte, class copy>
byte *copy_cells(const llama_kv_cache &cache, const std::vector<uint32_t> &cells, size_t count, byte *data, copy run) {
    for (const strip &s : strips_of(cache)) {
        data += (count - cells.size()) * s.size;
        for (size_t first = 0, end; first < cells.size(); first = end) {
            for (end = first + 1; end < cells.size() && cells[end] == cells[end - 1] + 1;) end++;
            run(s.tensor, data, s.offset + cells[first] * s.size, (end - first) * s.size);
            data += (end - first) * s.size;
        }
    }
    return data;
}

}  // namespace

int64_t dg_kv_cell_bytes(llama_memory_t memory) {
    const auto found = caches_of(memory);
    if (!found) return -1;
    int64_t bytes = 0;
    for (const llama_kv_cache *cache : *found)
        for (const strip &s : strips_of(*cache)) bytes += s.size;
    return bytes;
}

bool dg_kv_save(llama_memory_t memory, llama_seq_id sequence, int start, int count, uint8_t *data) {
    const caches all = *caches_of(memory);
    for (const llama_kv_cache *cache : all) {
        const llama_kv_cells &cells = cache->get_cells(sequence);
        std::vector<uint32_t> own(count, UINT32_MAX);
        for (uint32_t i = 0, used = cells.used_max_p1(); i < used; i++)
            if (cells.pos_in(i, start, start + count) && cells.seq_has(i, sequence)) own[cells.pos_get(i) - start] = i;
        if (std::count(own.begin(), own.end(), UINT32_MAX)) return false;
        data = copy_cells(*cache, own, count, data, ggml_backend_tensor_get);
    }
    return true;
}

bool dg_kv_restore(llama_memory_t memory, llama_seq_id sequence, int start, int count, int skip,
                   const llama_token *tokens, const uint8_t *data, dg_placed *placed, void *context) {
    const caches all = *caches_of(memory);
    const int rows = count - skip;
    for (llama_kv_cache *cache : all) {
        // The cells are taken as a pass over these tokens would take them.
        llama_batch_allocr allocator(cache->hparams.n_pos_per_embd());
        llama_ubatch batch = allocator.ubatch_reserve(rows, 1);
        batch.seq_id_unq[0] = sequence;
        for (int row = 0; row < rows; row++) {
            batch.token[row] = tokens[skip + row], batch.n_seq_id[row] = 1, batch.seq_id[row] = &sequence;
            for (uint32_t axis = 0; axis < batch.n_pos; axis++) batch.pos[axis * rows + row] = start + skip + row;
        }
        const llama_kv_cache::slot_info found = cache->find_slot(batch, false);
        if (found.empty()) return false;
        cache->apply_ubatch(found, batch);
        data = copy_cells(*cache, found.idxs[0], count, data, ggml_backend_tensor_set);
        for (const auto &layer : cache->layers) placed(context, layer.k, found.idxs[0].data(), start + skip, rows);
    }
    return true;
}
