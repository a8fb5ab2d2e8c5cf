"""LiLiCorr's scorer: a small transformer over the likeliest candidates of every slot."""

from .ggml_api cimport *

# That of PyTorch's LayerNorm.
cdef float STATS_EPS = 1e-5


cdef int build_lattice(Backbone graph, T logits, T hidden, T context, Lattice *lattice) except -1:
    """`logits` and `hidden` have a row for each slot, and `context` is the text's newest row."""
    cdef Ctx c = graph.ctx
    scorer = graph.spec.lattice
    cdef long top_k = scorer.top_k, slots = logits.ne[1], width = scorer.hidden_size
    # ggml's top-k is in no order.
    cdef T rows = ggml_top_k(c, logits, top_k)
    rows = gather(c, rows, ggml_argsort(c, gather(c, logits, rows), GGML_SORT_ORDER_DESC))
    lattice.ids = ggml_reshape_1d(c, rows, top_k * slots)
    if graph.spec.draft_vocab_size:
        lattice.ids = gather(c, graph.weight("d2t"), lattice.ids)

    cdef T x = graph.embed(lattice.ids)
    if "lattice.token" in graph.tensors:
        x = graph.linear("lattice.token", x)
    x = ggml_add(c, x, embed_stats(graph, logits, rows))
    cdef T by_slot = ggml_add(c, graph.linear("lattice.hidden", hidden), graph.weight("lattice.slots"))
    x = ggml_add(c, ggml_reshape_3d(c, x, width, top_k, slots), ggml_reshape_3d(c, by_slot, width, 1, slots))
    x = ggml_reshape_2d(c, ggml_add(c, x, graph.weight("lattice.ranks")), width, top_k * slots)
    cdef T y
    for layer in range(scorer.layer_count):
        name = f"lattice.{layer}"
        x = ggml_add(c, x, attend(graph, name, graph.norm(f"{name}.attn_norm", x)))
        y = ggml_silu(c, graph.linear(f"{name}.up", graph.norm(f"{name}.ffn_norm", x)))
        x = ggml_add(c, x, graph.linear(f"{name}.down", y))
    x = graph.norm("lattice.final_norm", x)

    cdef T anchor = graph.norm("lattice.anchor_norm", context)
    y = ggml_concat(c, ggml_concat(c, x, ggml_repeat(c, anchor, x), 0), ggml_mul(c, x, anchor), 0)
    y = ggml_silu(c, graph.linear("lattice.factor", y))
    lattice.incoming = ggml_l2_norm(c, graph.linear("lattice.incoming", y), scorer.vector_eps)
    lattice.outgoing = ggml_l2_norm(c, graph.linear("lattice.outgoing", y), scorer.vector_eps)
    lattice.start = ggml_l2_norm(c, graph.linear("lattice.anchor", anchor), scorer.vector_eps)
    return 0


cdef T gather(Ctx c, T values, T indices) noexcept:
    """From each row of `values`, the entries that the same row of `indices` lists."""
    values = ggml_get_rows(c, ggml_reshape_3d(c, values, 1, values.ne[0], values.ne[1]), indices)
    return ggml_reshape_2d(c, values, indices.ne[0], indices.ne[1])


cdef T first_column(Ctx c, T x) noexcept:
    return ggml_cont(c, ggml_view_2d(c, x, 1, x.ne[1], x.nb[1], 0))


cdef T embed_stats(Backbone graph, T logits, T rows) except NULL:
    """Of each candidate: its log-probability, probability, gap to the best, rank, and being first."""
    cdef Ctx c = graph.ctx
    cdef long top_k = rows.ne[0], count = ggml_nelements(rows)
    cdef T values = gather(c, logits, rows)
    cdef T gap = ggml_sub(c, values, first_column(c, values))
    # By way of the best one, whose probability cannot underflow.
    cdef T best = first_column(c, gather(c, ggml_soft_max(c, logits), rows))
    cdef T log_probability = ggml_add(c, gap, ggml_log(c, best))
    cdef T rank = ggml_repeat(c, ggml_arange(c, 0, top_k, 1), gap)
    cdef T[4] others = [
        ggml_exp(c, log_probability),
        gap,
        ggml_scale(c, rank, 1.0 / max(top_k - 1, 1)),
        ggml_scale_bias(c, ggml_step(c, rank), -1, 1),
    ]
    cdef T x = ggml_reshape_2d(c, log_probability, 1, count)
    for i in range(4):
        x = ggml_concat(c, x, ggml_reshape_2d(c, others[i], 1, count), 0)
    x = ggml_mul(c, ggml_norm(c, x, STATS_EPS), graph.weight("lattice.stats_norm"))
    x = ggml_add(c, x, graph.weight("lattice.stats_norm_bias"))
    return graph.linear("lattice.stats_down", ggml_silu(c, graph.linear("lattice.stats_up", x)))


cdef T attend(Backbone graph, str name, T x) except NULL:
    """Every candidate sees every other, with a bias for how far apart their slots are."""
    cdef Ctx c = graph.ctx
    cdef long width = x.ne[0], count = x.ne[1], heads = graph.spec.lattice.head_count
    cdef long size = width // heads, i
    cdef T packed = graph.linear(f"{name}.qkv", x)
    cdef T[3] qkv
    for i in range(3):
        # As (head, candidate, value).
        qkv[i] = ggml_view_3d(
            c, packed, size, count, heads, packed.nb[1], size * sizeof(float), i * width * sizeof(float)
        )
        qkv[i] = ggml_cont(c, qkv[i])
    cdef T y = ggml_mul_mat(c, qkv[1], qkv[0])
    y = ggml_soft_max_ext(c, y, graph.weight("lattice.attention"), (<double>size) ** -0.5, 0)
    y = ggml_mul_mat(c, ggml_cont(c, ggml_permute(c, qkv[2], 1, 0, 2, 3)), y)
    return graph.linear(f"{name}.o", ggml_reshape_2d(c, ggml_cont(c, ggml_permute(c, y, 0, 2, 1, 3)), width, count))
